// libreport.so, for programs that load or link RecStore's.
#include <recore/recstore.hpp>

extern "C" __attribute__((visibility("default"))) bool report(const char* table, const char* id,
                                                              const char* metric, double value) {
  return recstore::framework::report(table, id, metric, value);
}

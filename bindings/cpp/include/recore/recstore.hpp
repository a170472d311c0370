// How the operators that follow RecStore's interfaces find their table.

#ifndef RECORE_RECSTORE_HPP
#define RECORE_RECSTORE_HPP

#include <cstddef>
#include <recore.hpp>
#include <string>

namespace recstore::framework {

// As recore_recstore_set_server.
inline void set_ps_config(std::string_view host, std::uint16_t port) {
  recore::detail::check(recore_recstore_set_server(recore::detail::c_text(host, "host").c_str(), port));
}

// As recore_recstore_set_backend.
inline void set_ps_backend(std::string_view name) {
  recore::detail::check(recore_recstore_set_backend(recore::detail::c_text(name, "name").c_str()));
}

inline std::string current_ps_backend() { return recore::detail::get<const char*>(recore_recstore_backend); }

// As recore_recstore_report. Says whether the event was taken.
inline bool report(const char* table_name, const char* unique_id, const char* metric_name,
                   double metric_value) noexcept {
  return recore_recstore_report(table_name, unique_id, metric_name, metric_value) == RECORE_OK;
}

namespace detail {

inline void check_width(const recore::Table& table, const std::string& what, std::size_t width) {
  if (const std::size_t actual = table.width(); actual != width) {
    throw recore::Error(RECORE_INVALID_ARGUMENT, what + " has rows of width " + std::to_string(actual) +
                                                     ", not " + std::to_string(width));
  }
}

// The table of that name in the store of that name, which must have rows of that width.
// With the default names, it is found as recore_recstore_table says.
inline recore::Table table(const std::string& store, const std::string& name, std::size_t width) {
  recore::Table found = store == "default" && name == "default"
                            ? recore::Table(recore::detail::get<recore_table*>(recore_recstore_table, width))
                            : recore::Store::find(store).table(name);
  check_width(found, "table \"" + name + '"', width);
  return found;
}

}  // namespace detail
}  // namespace recstore::framework

#endif  // RECORE_RECSTORE_HPP

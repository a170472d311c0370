// A cache's handle, on the stand-in for a GPU. tests/standin runs calls in one.
#include <recore/cache.hpp>

#include "check.hpp"

int main() {
  const recore::Table table = recore::Store::open().create_table("t", 2);
  const Keys keys{1, 2, 2};
  const auto prefetch = [&] { recore::Call().read(table, keys, {}).prefetch(); };
  prefetch();
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "only a read", recore::Call().write(table, keys, {}).prefetch());

  const char* const options = R"({"device": "cuda:0", "size": "1MiB"})";
  const recore::Cache cache({table}, options);
  prefetch();
  CHECK(has(cache.stats(), R"("rows":2)"));
  CHECK_THROWS(RECORE_ALREADY_EXISTS, "has a cache", recore::Cache({table}, options));
  cache.close();
  CHECK(has(recore::Cache({table}, options).stats(), R"("rows":0)"));
}

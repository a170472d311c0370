// Frozen files, string ids and Arrow's streams.
#include <fstream>

#include "check.hpp"

// As Arrow's own header has it.
struct ArrowArrayStream {
  void *get_schema, *get_next, *get_last_error;
  void (*release)(ArrowArrayStream*);
  void* private_data;
};

int main() {
  CHECK(recore::hash("") == 0x2d06800538d394c2 && recore::hash("abc") == 0x78af5f94892f3950);
  const recore::Store store = recore::Store::open(R"({"path": "store"})");
  const recore::Table table = store.create_table("t", 2);
  const Keys keys{-1, static_cast<long long>(recore::hash("abc"))};
  const Floats values{1, 2, 3, 4};
  table.write(keys, values);
  CHECK(has(store.freeze(R"({"path": "now.recore", "dtype": "f16"})"), R"("rows":2)"));
  CHECK_THROWS(RECORE_NOT_FOUND, "no checkpoint",
               recore::freeze(R"({"source": "store", "path": "head.recore"})"));
  store.checkpoint();
  CHECK(has(recore::freeze(R"({"source": "store", "path": "head.recore"})"), R"("id":1)"));

  const recore::Table frozen = recore::Store::open(R"({"path": "now.recore"})").table("t");
  CHECK(rows(frozen, keys) == values);
  CHECK_THROWS(RECORE_READ_ONLY, "frozen file", frozen.write(keys, values));

  // At an odd address, since nothing may count on the bytes' alignment.
  std::vector<std::uint8_t> bytes{0};
  std::ifstream file("head.recore", std::ios::binary);
  bytes.insert(bytes.end(), std::istreambuf_iterator<char>(file), {});
  const recore::Store lent = recore::Store::open_bytes({bytes.data() + 1, bytes.size() - 1});
  CHECK(rows(lent.table("t"), keys) == values);
  CHECK_THROWS(RECORE_DAMAGED, "cut short", recore::Store::open_bytes({bytes.data() + 1, bytes.size() - 2}));
  bytes = std::vector<std::uint8_t>();
  lent.close();

  ArrowArrayStream stream{};
  Keys hashes(2);
  table.arrow_stream(&stream);
  CHECK(stream.release != nullptr);
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "only strings", recore::hash(&stream, hashes));
  CHECK(stream.release == nullptr);
}

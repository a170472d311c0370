// Writes one row to ./store, and ends in the way that its argument names, without closing anything.

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <optional>
#include <recore.hpp>
#include <recore/server.hpp>

namespace {

const char* const options = R"({"path": "store"})";
const float row[] = {1, 2};

void write(const recore::Store& store) {
  const std::uint64_t keys[] = {7};
  store.create_table("t", 2).write(keys, row);
}

// It is made before the library's exit handler, and so destroyed after that has run.
struct WritesLast {
  std::optional<recore::Store> store;
  ~WritesLast() {
    if (store) write(*store);
  }
} last;

int in_c(bool frees) {
  const std::uint64_t key = 7;
  recore_store* store = nullptr;
  recore_table* table = nullptr;
  if (recore_store_open(options, &store) || recore_store_create_table(store, "t", 2, "{}", false, &table) ||
      recore_table_write(table, &key, 1, row, 2)) {
    return 1;
  }
  if (frees) {
    recore_store_free(store);
    recore_table_free(table);
    _exit(0);
  }
  return 0;
}

}  // namespace

int main(int, char** arguments) {
  const std::string end = arguments[1];
  if (end == "leak" || end == "free") return in_c(end == "free");
  if (end == "atexit") {
    std::atexit([] { in_c(false); });
    recore::Store::open();
    return 0;
  }
  if (end == "static") {
    last.store = recore::Store::open(options);
    return 0;
  }
  if (end == "server" || end == "server_exit") {
    const auto server = recore::Server::start(options);
    write(recore::Store::connect(R"({"servers": [")" + server.address() + "\"]}"));
    if (end == "server_exit") std::exit(0);
  } else {
    const auto store = recore::Store::open(options);
    write(store);
    if (end == "exit") std::exit(0);
    if (end == "handler") {
      std::signal(SIGSEGV, [](int) { std::exit(0); });
      const auto* unreadable = mmap(nullptr, 8, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      recore_table_write(store.table("t").handle(), static_cast<const std::uint64_t*>(unreadable), 1, row, 2);
    }
    if (end == "abort") std::raise(SIGKILL);
    if (end == "prepare_exit") {
      recore::prepare_exit();
      _exit(0);
    }
  }
  _exit(0);
}

// The HugeCTR adapter, and how it finds its table. RECORE_STORE names a directory, or servers.
// RECSTORE_PORT names a server of RecStore's protocol.
#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <recore/hugectr.hpp>
#include <thread>

#include "check.hpp"

namespace {

using recstore::framework::emb_read_hugectr;
using recstore::framework::emb_update_hugectr;
using recstore::framework::detail::table;

// The accessors of HugeCTR::Tensor2. Like it, this crashes if asked for the pointer of no buffer.
template <typename T>
class Tensor {
 public:
  Tensor(std::vector<size_t> sizes, T* start) : sizes_(sizes), start_(start ? new T*(start) : nullptr) {}

  const std::vector<size_t>& get_dimensions() const { return sizes_; }
  const T* get_ptr() const { return *start_; }
  T* get_ptr() { return *start_; }

 private:
  std::vector<size_t> sizes_;
  std::shared_ptr<T*> start_;
};

Keys ids{-1, 5, -1};
Floats buffer(6);
const Tensor<long long> keys({3}, ids.data());
Tensor<float> values({3, 2}, buffer.data());

void wrong_shapes_throw_and_make_no_table() {
  Tensor<float> flat({3}, buffer.data()), deep({3, 2, 1}, buffer.data()), fewer({2, 3}, buffer.data());
  const Tensor<long long> column({3, 1}, ids.data()), unset({}, nullptr);
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "[3] and [3]", emb_read_hugectr(keys, flat));
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "[3] and [3, 2, 1]", emb_read_hugectr(keys, deep));
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "[3] and [2, 3]", emb_update_hugectr(keys, fewer));
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "[3, 1] and [3, 2]", emb_update_hugectr(column, values));
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "[] and [3, 2]", emb_read_hugectr(unset, values));
  CHECK_THROWS(RECORE_NOT_FOUND, "default", recore::Store::find().table("default"));
}

void the_default_table_starts_at_zero_and_trains() {
  buffer.assign(6, 9);
  emb_read_hugectr(keys, values);
  CHECK(buffer == Floats(6, 0));
  buffer = {100, 0, 400, 800, 100, 100};
  emb_update_hugectr(keys, values);
  emb_read_hugectr(keys, values);
  CHECK(buffer == Floats{-2, -1, -4, -8, -2, -1});
}

void the_default_table_has_one_width() {
  Tensor<float> narrow({3, 1}, buffer.data()), none({0, 2}, nullptr);
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "\"default\" has rows of width 2, not 1",
               emb_read_hugectr(keys, narrow));
  emb_read_hugectr(Tensor<long long>({0}, nullptr), none);
}

void a_table_can_be_given() {
  const recore::Store store = recore::Store::open();
  const recore::Table mine = store.create_table("mine", 2, R"({"optimizer": {"kind": "sgd", "lr": 1}})");
  buffer = {1, 2, 3, 4, 5, 6};
  emb_update_hugectr(mine, keys, values);
  emb_read_hugectr(mine, keys, values);
  CHECK(buffer == Floats{-6, -8, -3, -4, -6, -8});

  const recore::Table narrow = store.create_table("narrow", 1);
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "width 1, not 2", emb_read_hugectr(narrow, keys, values));
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "width 1, not 2", emb_update_hugectr(narrow, keys, values));
}

// To the CPU, a GPU's memory is addresses that it may not touch. tests/standin has the cases with a driver.
void device_memory_needs_a_gpu() {
  void* nowhere = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const Tensor<long long> bad_keys({3}, static_cast<long long*>(nowhere));
  Tensor<float> bad_rows({3, 2}, static_cast<float*>(nowhere));
  CHECK_THROWS(RECORE_UNAVAILABLE, "CUDA", emb_read_hugectr(bad_keys, values));
  CHECK_THROWS(RECORE_UNAVAILABLE, "CUDA", emb_read_hugectr(keys, bad_rows));
  CHECK_THROWS(RECORE_UNAVAILABLE, "CUDA", emb_update_hugectr(keys, bad_rows));
}

void no_other_table_is_made() {
  CHECK_THROWS(RECORE_NOT_FOUND, "no table named \"item\"", table("default", "item", 2));
  CHECK_THROWS(RECORE_NOT_FOUND, "no store named \"other\"", table("other", "default", 2));
  recore::Store::open(R"({"path": "empty"})").close();
  const recore::Store reader = recore::Store::open(R"({"path": "empty", "name": "r", "read_only": true})");
  CHECK_THROWS(RECORE_NOT_FOUND, "no table named \"default\"", table("r", "default", 2));
}

void racing_threads_share_one_table() {
  const recore::Store store = recore::Store::find();
  for (int round = 0; round < 50; ++round) {
    std::atomic<int> absent{2};
    const auto write = [&](long long key) {
      for (--absent; absent > 0;) std::this_thread::yield();
      table("default", "default", 1).write(Keys{key}, Floats{1});
    };
    std::thread other(write, 1);
    write(2);
    other.join();
    CHECK(store.table("default").size() == 2);
    store.drop_table("default");
  }
}

}  // namespace

int main() {
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  const char* port = getenv("RECSTORE_PORT");
  if (port) recstore::framework::set_ps_config("", uint16_t(std::stoi(port)));
  if (port) recstore::framework::set_ps_backend("BRPC");
  CHECK(recstore::framework::current_ps_backend() == (port ? "brpc" : "hierkv"));
  if (!port) racing_threads_share_one_table();
  wrong_shapes_throw_and_make_no_table();
  the_default_table_starts_at_zero_and_trains();
  CHECK(recstore::framework::report("t", "id", "m", 1) && !recstore::framework::report(nullptr, "", "", 1));
  if (port) return 0;
  the_default_table_has_one_width();
  a_table_can_be_given();
  device_memory_needs_a_gpu();
  no_other_table_is_made();
}

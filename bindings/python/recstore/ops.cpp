// torch.ops.recstore_ops, on the store "recstore". Its table "WIDTH/NAME" is RecStore's one key space at that
// width.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <recore.hpp>
#include <recore/outputs.hpp>
#include <recore/recstore.hpp>
#include <vector>

namespace {

using torch::headeronly::DeviceType;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;

constexpr int64_t max_width = 65536;

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

// A prefetch is not told its width, and takes that of the last call.
std::atomic<int64_t> last_width{0};

std::string view_name(int64_t width, const std::string& name) {
  require(0 < width && width <= max_width,
          "the embedding dimension must be from 1 to 65536, not " + std::to_string(width));
  last_width = width;
  return std::to_string(width) + "/" + name;
}

recore::Table view(int64_t width, const std::string& name = "") {
  return recore::Store::find("recstore").table(view_name(width, name));
}

// A checked tensor in host memory.
template <typename T>
struct Values {
  Values(const Tensor& given, ScalarType type, int64_t dims, const char* rule) : tensor(given) {
    require(given.scalar_type() == type && given.dim() == dims && given.is_contiguous(), rule);
    if (!given.is_cpu()) tensor = torch::stable::to(given, torch::stable::Device(DeviceType::CPU));
  }

  T* data() const { return static_cast<T*>(tensor.data_ptr()); }
  size_t size() const { return tensor.numel(); }

  Tensor tensor;
};

struct Keys : Values<uint64_t> {
  explicit Keys(const Tensor& keys)
      : Values(keys, ScalarType::Long, 1, "keys must be a contiguous 1-dimensional tensor of int64") {}
};

struct Rows : Values<float> {
  Rows(const Tensor& rows, const Keys& keys)
      : Values(rows, ScalarType::Float, 2,
               "rows and gradients must be a contiguous 2-dimensional tensor of float32") {
    require(size_t(rows.size(0)) == keys.size(), "there are " + std::to_string(rows.size(0)) + " rows for " +
                                                     std::to_string(keys.size()) + " keys");
  }

  // New ones.
  Rows(const Keys& keys, int64_t width)
      : Rows(torch::stable::new_empty(keys.tensor, {int64_t(keys.size()), width}, ScalarType::Float), keys) {
    recore::detail::prefer_huge_pages(data(), size() * sizeof(float));
  }

  int64_t width() const { return tensor.size(1); }
};

Tensor emb_read(Tensor given, int64_t width) {
  const Keys keys(given);
  const recore::Table table = view(width);
  const Rows rows(keys, width);
  table.read(keys, rows);
  return given.is_cpu() ? rows.tensor : torch::stable::to(rows.tensor, given.device());
}

void emb_write(Tensor given, Tensor values) {
  const Keys keys(given);
  const Rows rows(values, keys);
  if (keys.size() > 0) view(rows.width()).write(keys, rows);
}

void emb_update_table(std::string name, Tensor given, Tensor grads) {
  const Keys keys(given);
  const Rows rows(grads, keys);
  require(!name.empty(), "the table's name is empty");
  if (keys.size() > 0) view(rows.width(), name).update(keys, rows);
}

void emb_update(Tensor, Tensor) {
  require(false, "emb_update is deprecated: call emb_update_table, with a table's name");
}

bool init_embedding_table(std::string name, int64_t rows, int64_t width, std::vector<int64_t>) {
  require(!name.empty() && rows > 0, "a table needs a name, and at least one row");
  recore::Store::find("recstore").create_table(view_name(width, name), width);
  return true;
}

struct Prefetch {
  Keys keys;
  std::optional<Rows> rows;
  // Last, so that it is waited for before the rows go.
  std::optional<recore::Future> future;
};

struct Prefetches {
  std::mutex mutex;
  std::map<int64_t, Prefetch> started;
  int64_t last_handle = 0;
};

// Never destroyed: PyTorch may be gone by then.
Prefetches& prefetches = *new Prefetches;

int64_t emb_prefetch(Tensor given) {
  Prefetch prefetch{Keys(torch::stable::clone(Keys(given).tensor)), {}, {}};
  if (const int64_t width = last_width) {
    const recore::Table table = view(width);
    const Rows& rows = prefetch.rows.emplace(prefetch.keys, width);
    prefetch.future = recore::Call().read(table, prefetch.keys, rows).start();
  }
  const std::lock_guard lock(prefetches.mutex);
  prefetches.started.emplace(++prefetches.last_handle, std::move(prefetch));
  return prefetches.last_handle;
}

Tensor emb_wait_result(int64_t handle, int64_t width) {
  view_name(width, "");
  std::unique_lock lock(prefetches.mutex);
  const auto node = prefetches.started.extract(handle);
  lock.unlock();
  require(!node.empty(), "there is no prefetch " + std::to_string(handle) + ", or its result was taken");
  const Prefetch& prefetch = node.mapped();
  if (prefetch.future) prefetch.future->wait();
  if (!prefetch.rows || prefetch.rows->width() < width) return emb_read(prefetch.keys.tensor, width);
  Tensor rows = prefetch.rows->tensor;
  return torch::stable::contiguous(torch::stable::narrow(rows, 1, 0, width));
}

void set_ps_config(std::string host, int64_t port, std::vector<int64_t>) {
  require(port <= 65535, "a port is at most 65535");
  recstore::framework::set_ps_config(host, std::max<int64_t>(port, 0));
}

void set_ps_backend(std::string name, std::vector<int64_t>) { recstore::framework::set_ps_backend(name); }

std::string current_ps_backend(std::vector<int64_t>) { return recstore::framework::current_ps_backend(); }

}  // namespace

// Neither is changed. The stable ABI has no other way to stop TorchScript from dropping or merging a call.
#define KEYS "Tensor(a! -> *) keys"
#define EFFECT "int[](a! -> *) effect=[]"

STABLE_TORCH_LIBRARY(recstore_ops, m) {
  m.def("emb_read(" KEYS ", int dim) -> Tensor");
  m.def("emb_write(" KEYS ", Tensor values) -> ()");
  m.def("emb_update_table(str table, " KEYS ", Tensor grads) -> ()");
  m.def("emb_update(" KEYS ", Tensor grads) -> ()");
  m.def("init_embedding_table(str table, int rows, int dim, " EFFECT ") -> bool");
  m.def("emb_prefetch(" KEYS ") -> int");
  m.def("emb_wait_result(int handle, int dim) -> Tensor");
  m.def("set_ps_config(str host, int port, " EFFECT ") -> ()");
  m.def("set_ps_backend(str backend, " EFFECT ") -> ()");
  m.def("current_ps_backend(" EFFECT ") -> str");
  m.def("local_lookup_flat(" KEYS ", int dim) -> Tensor");
  m.def("local_update_flat(str table, " KEYS ", Tensor grads) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(recstore_ops, CompositeExplicitAutograd, m) {
  m.impl("emb_read", TORCH_BOX(&emb_read));
  m.impl("emb_write", TORCH_BOX(&emb_write));
  m.impl("emb_update_table", TORCH_BOX(&emb_update_table));
  m.impl("emb_update", TORCH_BOX(&emb_update));
  m.impl("init_embedding_table", TORCH_BOX(&init_embedding_table));
  m.impl("emb_prefetch", TORCH_BOX(&emb_prefetch));
  m.impl("emb_wait_result", TORCH_BOX(&emb_wait_result));
  m.impl("set_ps_config", TORCH_BOX(&set_ps_config));
  m.impl("set_ps_backend", TORCH_BOX(&set_ps_backend));
  m.impl("current_ps_backend", TORCH_BOX(&current_ps_backend));
  m.impl("local_lookup_flat", TORCH_BOX(&emb_read));
  m.impl("local_update_flat", TORCH_BOX(&emb_update_table));
}

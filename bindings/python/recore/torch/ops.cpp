// PyTorch operators over recore's C ABI, on PyTorch's stable ABI. They find tables by name, in a store that
// is open or in a frozen file that is a tensor.
#include <dlfcn.h>
#include <pthread.h>
#include <recore.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <recore/outputs.hpp>
#include <sstream>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

namespace {

using torch::headeronly::DeviceType;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Ints = std::vector<int64_t>;
using Names = std::vector<std::string>;
using Padding = std::optional<int64_t>;

// The Python side finds the status in the message, to restore the error's type.
void check(recore_status status) {
  STD_TORCH_CHECK(status == RECORE_OK, "recore (status ", static_cast<int>(status),
                  "): ", recore_last_error());
}

#define REQUIRE(condition, ...) \
  STD_TORCH_CHECK(condition, "recore (status ", static_cast<int>(RECORE_INVALID_ARGUMENT), "): ", __VA_ARGS__)

template <typename T>
using Handle = std::unique_ptr<T, void (*)(T*)>;

template <typename T, typename Make>
Handle<T> own(void (*free)(T*), Make make) {
  T* handle = nullptr;
  check(make(&handle));
  return {handle, free};
}

// PyTorch's library for GPUs, which is loaded if there is a tensor on one. ROCm's build calls them "cuda"
// too.
struct GpuLibrary {
  std::string vendor;
  AOTITorchError (*current_stream)(int32_t device, void** stream);

  static GpuLibrary find() {
    for (const std::string vendor : {"cuda", "hip"}) {
      void* library = dlopen(("libtorch_" + vendor + ".so").c_str(), RTLD_LAZY | RTLD_NOLOAD);
      if (void* function = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr)
        return {vendor, reinterpret_cast<decltype(current_stream)>(function)};
    }
    throw std::runtime_error("recore: this build of PyTorch has neither CUDA nor ROCm");
  }
};

Tensor on_host(const Tensor& tensor) {
  return tensor.is_cpu() ? tensor : torch::stable::to(tensor, torch::stable::Device(DeviceType::CPU));
}

template <typename T>
T* data(const Tensor& tensor, ScalarType type, int64_t dims, const char* what) {
  REQUIRE(tensor.is_cpu() || tensor.is_cuda(), what, " must be on the CPU or a GPU");
  REQUIRE(tensor.scalar_type() == type && tensor.dim() == dims && tensor.is_contiguous(), what,
          " must be a contiguous ", dims, "-dimensional tensor of ", type);
  return static_cast<T*>(tensor.data_ptr());
}

const uint64_t* keys_of(const Tensor& keys) { return data<uint64_t>(keys, ScalarType::Long, 1, "keys"); }

float* rows_of(const Tensor& rows, int64_t count, int64_t width) {
  float* start = data<float>(rows, ScalarType::Float, 2, "rows and gradients");
  REQUIRE(rows.size(0) == count && rows.size(1) == width, "expected ", count, " rows of width ", width,
          ", got ", rows.size(0), " of width ", rows.size(1));
  return start;
}

// TorchRec's offsets are int32.
Ints widened(const Tensor& offsets) {
  const auto copy = [&](auto* start) { return Ints(start, start + offsets.numel()); };
  if (offsets.scalar_type() == ScalarType::Int)
    return copy(data<int32_t>(offsets, ScalarType::Int, 1, "offsets"));
  return copy(data<int64_t>(offsets, ScalarType::Long, 1, "offsets"));
}

// On that GPU, or with -1, on the device of `like`.
Tensor new_floats(const Tensor& like, const Ints& shape, int64_t gpu = -1) {
  Tensor floats = gpu < 0 ? torch::stable::new_empty(like, shape, ScalarType::Float)
                          : torch::stable::empty(shape, ScalarType::Float, std::nullopt,
                                                 torch::stable::Device(DeviceType::CUDA, gpu));
  if (floats.is_cpu()) recore::detail::prefer_huge_pages(floats.data_ptr(), floats.numel() * sizeof(float));
  return floats;
}

// The kernel's PF_FORKNOEXEC, in the seventh field after the process's name.
bool is_forked_child() {
  std::string stat, field;
  std::getline(std::ifstream("/proc/self/stat"), stat, '\0');
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  for (int at = 0; at < 7; ++at) fields >> field;
  return !fields || (std::stoul(field) & 0x40);
}

// OpenMP hangs in a child whose parent had started its threads, so they are ended before each fork. Either
// process starts them again when it needs them.
const bool openmp_survives_forks = [] {
  constexpr int soft = 1;
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  static const auto pause = reinterpret_cast<int (*)(int)>(dlsym(library, "omp_pause_resource_all"));
  return pause && !is_forked_child() && pthread_atfork([] { pause(soft); }, nullptr, nullptr) == 0;
}();

// PyTorch's threads spin for milliseconds after each operator, and would keep recore's off their cores. So
// they do the work, unless they are too few to matter.
bool on_pytorchs_threads(size_t threads, void (*task)(void*), void* context) noexcept {
  if (!openmp_survives_forks || 2 * torch::stable::get_num_threads() <= threads) return false;
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) { task(context); });
  return true;
}

// One call on some tables of a store.
class Call {
 public:
  Call(const std::string& store_name, const Names& names, Padding padding, bool missing_zeros = false)
      : padding_(padding), missing_zeros_(missing_zeros) {
    check(recore_set_thread_pool(on_pytorchs_threads));  // It stays, for the step that follows.
    auto store = own(recore_store_free, [&](auto out) { return recore_store_find(store_name.c_str(), out); });
    for (const auto& name : names) {
      tables_.push_back(own(recore_table_free,
                            [&](auto out) { return recore_store_table(store.get(), name.c_str(), out); }));
    }
  }

  recore_call* get() const { return call_.get(); }

  int64_t width(size_t part) const {
    size_t width = 0;
    check(recore_table_width(tables_.at(part).get(), &width));
    return width;
  }

  // Every tensor that the call is given must come through here. One on a GPU puts it on the current stream.
  const Tensor& use(const Tensor& tensor) {
    if (!tensor.is_cuda() || gpu_ == tensor.get_device_index()) return tensor;
    REQUIRE(gpu_ < 0, "the tensors of one call are on two GPUs");
    static const GpuLibrary library = GpuLibrary::find();
    gpu_ = tensor.get_device_index();
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(library.current_stream(gpu_, &stream));
    check(recore_call_set_device(get(), (library.vendor + ":" + std::to_string(gpu_)).c_str(), stream));
    return tensor;
  }

  // `add_part` is one of recore_call_add_*.
  template <typename Add>
  void add(Add add_part, size_t part, const uint64_t* keys, size_t count, float* rows, size_t rows_len) {
    check(add_part(get(), tables_.at(part).get(), keys, count, rows, rows_len));
    if (padding_) check(recore_call_set_padding(get(), *padding_));
    if (missing_zeros_) check(recore_call_set_missing_zeros(get()));
  }

  // Returns false if it was refused for a gradient that is not finite.
  bool run() const {
    const recore_status status = recore_call_run(get());
    if (status != RECORE_NON_FINITE) check(status);
    return status == RECORE_OK;
  }

 private:
  Handle<recore_call> call_ = own(recore_call_free, recore_call_new);
  std::vector<Handle<recore_table>> tables_;
  Padding padding_;
  bool missing_zeros_;
  int32_t gpu_ = -1;
};

// Bags laid out as in TorchRec's KeyedJaggedTensor: all of the first feature's, then all of the second's.
// Part p pools feature features[p] from tables[p] into the next block of the output's columns.
class Bags {
 public:
  Bags(Call& call, Ints features, Ints poolings, const Tensor& keys, const Tensor& offsets,
       const std::optional<Tensor>& weights, int64_t feature_count, int64_t width)
      : call_(call),
        features_(std::move(features)),
        poolings_(std::move(poolings)),
        keys_(keys_of(call.use(keys))),
        offsets_(widened(on_host(offsets))),
        width_(width) {
    const int64_t bags = offsets.numel() - 1;
    REQUIRE(feature_count > 0 && bags >= 0 && bags % feature_count == 0, "", offsets.numel(),
            " offsets do not give each of ", feature_count, " features the same number of bags");
    samples = bags / feature_count;
    REQUIRE(offsets_[0] == 0 && offsets_[bags] == keys.numel() &&
                std::is_sorted(offsets_.begin(), offsets_.end()),
            "offsets must start at 0, never fall, and end at the number of keys, ", keys.numel());
    if (weights) {
      weights_ = data<float>(call.use(*weights), ScalarType::Float, 1, "weights");
      REQUIRE(weights->numel() == keys.numel(), "there are ", weights->numel(), " weights for ", keys.numel(),
              " keys");
    }
    for (size_t part = 0; part < parts(); ++part) {
      REQUIRE(0 <= features_[part] && features_[part] < feature_count, "no such feature");
      columns_.push_back(columns_.back() + call.width(part));
    }
    REQUIRE(columns_.back() == width, "the tables' widths add up to ", columns_.back(), ", not ", width);
  }

  size_t parts() const { return features_.size(); }

  // A prefetch has no matrix.
  template <typename Add>
  void add(Add add_part, size_t part, const std::optional<Tensor>& matrix) {
    const int64_t* offsets = offsets_of(part);
    Ints& rebased = rebased_.emplace_back(offsets, offsets + samples + 1);
    for (int64_t& offset : rebased) offset -= offsets[0];
    float* rows = matrix ? rows_of(call_.use(*matrix), samples, width_) : nullptr;
    const size_t len = matrix && samples ? (samples - 1) * width_ + call_.width(part) : 0;
    call_.add(add_part, part, keys_ + offsets[0], rebased.back(), len ? rows + columns_[part] : nullptr, len);
    check(recore_call_set_bags(call_.get(), rebased.data(), rebased.size(), poolings_.at(part)));
    check(recore_call_set_stride(call_.get(), width_));
    if (weights_) check(recore_call_set_weights(call_.get(), weights_ + offsets[0], rebased.back()));
  }

  // A weight's gradient is its key's row times its bag's gradient. The keys and `grad` are on the host.
  void add_weight_grads(const Tensor& grad, Padding padding, float* out) {
    std::vector<std::vector<float>> rows(parts());
    for (size_t part = 0; part < parts(); ++part) {
      const int64_t* offsets = offsets_of(part);
      const size_t count = offsets[samples] - offsets[0];
      rows[part].resize(count * call_.width(part));
      call_.add(recore_call_add_read, part, keys_ + offsets[0], count, rows[part].data(), rows[part].size());
    }
    call_.run();
    const float* grads = rows_of(grad, samples, width_);
    for (size_t part = 0; part < parts(); ++part) {
      const int64_t *offsets = offsets_of(part), width = call_.width(part);
      const float* row = rows[part].data();
      for (int64_t bag = 0; bag < samples; ++bag) {
        const auto is_real = [&](uint64_t key) { return padding != static_cast<int64_t>(key); };
        const int64_t count = std::count_if(keys_ + offsets[bag], keys_ + offsets[bag + 1], is_real);
        const float divisor = poolings_.at(part) == RECORE_POOL_MEAN ? std::max<int64_t>(count, 1) : 1;
        for (int64_t key = offsets[bag]; key < offsets[bag + 1]; ++key, row += width) {
          if (!is_real(keys_[key])) continue;
          out[key] +=
              std::inner_product(row, row + width, grads + bag * width_ + columns_[part], 0.0f) / divisor;
        }
      }
    }
  }

  int64_t samples;

 private:
  const int64_t* offsets_of(size_t part) const { return offsets_.data() + features_.at(part) * samples; }

  Call& call_;
  Ints features_, poolings_;
  const uint64_t* keys_;
  Ints offsets_;
  const float* weights_ = nullptr;
  int64_t width_;
  Ints columns_{0};
  std::vector<Ints> rebased_;
};

auto gradient_adder(bool step) { return step ? recore_call_add_update : recore_call_add_accumulate; }

std::vector<Tensor> read_rows(std::string store, Names tables, Ints widths, Padding padding,
                              std::vector<Tensor> keys, bool missing_zeros, int64_t gpu) {
  Call call(store, tables, padding, missing_zeros);
  std::vector<Tensor> out;
  for (size_t part = 0; part < tables.size(); ++part) {
    const int64_t count = call.use(keys.at(part)).numel();
    const Tensor& rows = call.use(out.emplace_back(new_floats(keys[part], {count, widths.at(part)}, gpu)));
    call.add(recore_call_add_read, part, keys_of(keys[part]), count, rows_of(rows, count, call.width(part)),
             rows.numel());
  }
  call.run();
  return out;
}

void read_prefetch(std::string store, Names tables, Padding padding, std::vector<Tensor> keys) {
  Call call(store, tables, padding);
  for (size_t part = 0; part < tables.size(); ++part)
    call.add(recore_call_add_read, part, keys_of(call.use(keys.at(part))), keys[part].numel(), nullptr, 0);
  check(recore_call_prefetch(call.get()));
}

bool read_backward(std::string store, Names tables, Padding padding, std::vector<Tensor> keys,
                   std::vector<Tensor> grads, Ints parts, bool step) {
  Call call(store, tables, padding);
  for (const int64_t part : parts) {
    const int64_t count = call.use(keys.at(part)).numel();
    float* rows = rows_of(call.use(grads.at(part)), count, call.width(part));
    call.add(gradient_adder(step), part, keys_of(keys[part]), count, rows, grads[part].numel());
  }
  return call.run();
}

void update(std::string store, std::string table, Tensor keys, Tensor grads) {
  if (!read_backward(store, {table}, {}, {keys}, {grads}, {0}, true)) check(RECORE_NON_FINITE);
}

Tensor pool(std::string store, Names tables, Ints features, Ints poolings, int64_t feature_count,
            int64_t width, Padding padding, Tensor keys, Tensor offsets, std::optional<Tensor> weights,
            bool missing_zeros, int64_t gpu) {
  Call call(store, tables, padding, missing_zeros);
  Bags bags(call, features, poolings, keys, offsets, weights, feature_count, width);
  Tensor out = new_floats(keys, {bags.samples, width}, gpu);
  for (size_t part = 0; part < bags.parts(); ++part) bags.add(recore_call_add_read, part, out);
  call.run();
  return out;
}

void pool_prefetch(std::string store, Names tables, Ints features, Ints poolings, int64_t feature_count,
                   int64_t width, Padding padding, Tensor keys, Tensor offsets) {
  Call call(store, tables, padding);
  Bags bags(call, features, poolings, keys, offsets, {}, feature_count, width);
  for (size_t part = 0; part < bags.parts(); ++part) bags.add(recore_call_add_read, part, std::nullopt);
  check(recore_call_prefetch(call.get()));
}

bool pool_backward(std::string store, Names tables, Ints features, Ints poolings, int64_t feature_count,
                   int64_t width, Padding padding, Tensor keys, Tensor offsets, std::optional<Tensor> weights,
                   Tensor grad, Ints parts, bool step) {
  Call call(store, tables, padding);
  Bags bags(call, features, poolings, keys, offsets, weights, feature_count, width);
  for (const int64_t part : parts) bags.add(gradient_adder(step), part, grad);
  return call.run();
}

Tensor pool_weight_grads(std::string store, Names tables, Ints features, Ints poolings, int64_t feature_count,
                         int64_t width, Padding padding, Tensor keys, Tensor offsets, Tensor grad,
                         bool missing_zeros) {
  Call call(store, tables, padding, missing_zeros);
  const Tensor host_keys = on_host(keys);
  Bags bags(call, features, poolings, host_keys, offsets, {}, feature_count, width);
  Tensor out = new_floats(host_keys, {keys.numel()});
  float* sums = data<float>(out, ScalarType::Float, 1, "weights");
  std::fill_n(sums, out.numel(), 0.0f);
  bags.add_weight_grads(on_host(grad), padding, sums);
  return out;
}

// The stores of the frozen files that exported programs carry. A program passes its file at each call, and
// may free it between two, so a store is used only for the very bytes that it was opened on.
class FrozenFiles {
 public:
  struct Opened {
    std::string name;
    Handle<recore_store> store;
  };

  std::shared_ptr<const Opened> open(const Tensor& file) {
    REQUIRE(file.is_cpu(), "an exported program's tables must stay on the CPU");
    const auto* bytes = data<uint8_t>(file, ScalarType::Byte, 1, "a frozen file");
    const size_t len = file.numel();
    // A file ends with the checksum of its footer, which has a random salt.
    const std::string trailer(bytes + len - std::min<size_t>(len, 16), bytes + len);
    const std::lock_guard lock(mutex_);
    if (opened_.size() > MOST) opened_.clear();
    auto& found = opened_[{getpid(), bytes, len, trailer}];
    if (!found) {
      const std::string name = "exported-" + std::to_string(count_++),
                        options = R"({"name":")" + name + R"("})";
      const auto open = [&](auto out) { return recore_store_open_bytes(bytes, len, options.c_str(), out); };
      found = std::make_shared<Opened>(Opened{name, own(recore_store_free, open)});
    }
    return found;
  }

 private:
  static constexpr size_t MOST = 4096;

  std::mutex mutex_;
  std::map<std::tuple<pid_t, const uint8_t*, size_t, std::string>, std::shared_ptr<const Opened>> opened_;
  uint64_t count_ = 0;
};

// It is never destroyed, since other threads may be in calls as the process exits.
FrozenFiles& frozen_files = *new FrozenFiles;

std::vector<Tensor> read_frozen(Tensor file, Names tables, Ints widths, Padding padding,
                                std::vector<Tensor> keys, bool missing_zeros) {
  return read_rows(frozen_files.open(file)->name, tables, widths, padding, keys, missing_zeros, -1);
}

Tensor pool_frozen(Tensor file, Names tables, Ints features, Ints poolings, int64_t feature_count,
                   int64_t width, Padding padding, Tensor keys, Tensor offsets, std::optional<Tensor> weights,
                   bool missing_zeros) {
  return pool(frozen_files.open(file)->name, tables, features, poolings, feature_count, width, padding, keys,
              offsets, weights, missing_zeros, -1);
}

}  // namespace

#define LAYOUT                                                                                 \
  "str[] tables, int[] features, int[] poolings, int feature_count, int width, int? padding, " \
  "Tensor keys, Tensor offsets"
#define BAGS "str store, " LAYOUT

#define MISSING ", bool missing_zeros=False"
#define GPU ", int gpu=-1"

STABLE_TORCH_LIBRARY(recore, m) {
  m.def("read(str store, str[] tables, int[] widths, int? padding, Tensor[] keys" MISSING GPU
        ") -> Tensor[]");
  m.def("read_prefetch(str store, str[] tables, int? padding, Tensor[] keys) -> ()");
  m.def(
      "read_backward(str store, str[] tables, int? padding, Tensor[] keys, Tensor[] grads, int[] parts, bool "
      "step) -> bool");
  m.def("update(str store, str table, Tensor keys, Tensor grads) -> ()");
  m.def("pool(" BAGS ", Tensor? weights" MISSING GPU ") -> Tensor");
  m.def("pool_prefetch(" BAGS ") -> ()");
  m.def("pool_backward(" BAGS ", Tensor? weights, Tensor grad, int[] parts, bool step) -> bool");
  m.def("pool_weight_grads(" BAGS ", Tensor grad" MISSING ") -> Tensor");
  m.def(
      "read_frozen(Tensor file, str[] tables, int[] widths, int? padding, Tensor[] keys, bool missing_zeros) "
      "-> Tensor[]");
  m.def("pool_frozen(Tensor file, " LAYOUT ", Tensor? weights, bool missing_zeros) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(recore, CompositeExplicitAutograd, m) {
  m.impl("read", TORCH_BOX(&read_rows));
  m.impl("read_prefetch", TORCH_BOX(&read_prefetch));
  m.impl("read_backward", TORCH_BOX(&read_backward));
  m.impl("update", TORCH_BOX(&update));
  m.impl("pool", TORCH_BOX(&pool));
  m.impl("pool_prefetch", TORCH_BOX(&pool_prefetch));
  m.impl("pool_backward", TORCH_BOX(&pool_backward));
  m.impl("pool_weight_grads", TORCH_BOX(&pool_weight_grads));
  m.impl("read_frozen", TORCH_BOX(&read_frozen));
  m.impl("pool_frozen", TORCH_BOX(&pool_frozen));
}

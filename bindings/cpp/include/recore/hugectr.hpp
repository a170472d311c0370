// RecStore's HugeCTR adapter, for any tensor that has HugeCTR::Tensor2's get_dimensions() and get_ptr().
// Keys are [n] 64-bit integers, and rows [n, width] floats. Each is in host memory, or in that of the
// thread's current CUDA device. Copies are synchronous and on the default stream, as cudaMemcpy's are.

#ifndef RECORE_HUGECTR_HPP
#define RECORE_HUGECTR_HPP

#include <dlfcn.h>
#include <link.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <recore.hpp>
#include <recore/recstore.hpp>
#include <string>
#include <type_traits>
#include <utility>

namespace recstore::framework {

namespace detail {

// Asks the kernel, which reports a bad address where a load would crash. This requeue of no waiters only
// reads a word. It needs no GPU driver, and passes pinned and managed memory.
inline bool host_can_read(const void* address) {
  return syscall(SYS_futex, address, FUTEX_CMP_REQUEUE_PRIVATE, 0, nullptr, address, 0) >= 0 ||
         errno != EFAULT;
}

// CUDA's driver, if the program has loaded it. A search is slow, so it is made only after a library has come.
inline void* loaded_driver() {
  thread_local unsigned long long searched = 0;
  thread_local void* driver = nullptr;
  unsigned long long loads = 0;
  const auto count = [](dl_phdr_info* first, std::size_t, void* out) {
    *static_cast<unsigned long long*>(out) = first->dlpi_adds;
    return 1;
  };
  if (!driver && dl_iterate_phdr(count, &loads) && std::exchange(searched, loads) != loads)
    driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver;
}

// Gives the driver's status, or -1 if there is no driver. The arguments must have the function's own types.
template <typename... Arguments>
int call_driver(const char* name, Arguments... arguments) {
  void* const function = loaded_driver() ? dlsym(loaded_driver(), name) : nullptr;
  return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
}

// Whether it is pinned, managed or a device's. Asking starts no driver, and makes no context.
inline bool driver_knows(const void* address) {
  int memory_type_attribute = 2;
  unsigned type = 0;
  void* value = &type;
  return call_driver("cuPointerGetAttributes", 1u, &memory_type_attribute, &value, address) == 0 && type != 0;
}

// A thread that has no context gets GPU 0's for the wait, as it would from cudaMemcpy.
inline void wait_for_default_stream() {
  constexpr int no_context = 201;
  void *const stream = nullptr, *context = nullptr;
  int status = call_driver("cuStreamSynchronize", stream);
  if (status == no_context && call_driver("cuDevicePrimaryCtxRetain", &context, 0) == 0 &&
      call_driver("cuCtxPushCurrent_v2", context) == 0) {
    status = call_driver("cuStreamSynchronize", stream);
    call_driver("cuCtxPopCurrent_v2", &context);
  }
  if (status != 0)
    throw recore::Error(RECORE_DEVICE, "cuStreamSynchronize failed with status " + std::to_string(status));
}

template <typename Tensor>
std::string shape(const Tensor& tensor) {
  std::string text;
  for (const auto size : tensor.get_dimensions()) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// The width of the rows, given that there is one for each key.
template <typename Keys, typename Rows>
std::size_t row_width(const Keys& keys, const Rows& rows) {
  const auto& key_sizes = keys.get_dimensions();
  const auto& row_sizes = rows.get_dimensions();
  if (key_sizes.size() != 1 || row_sizes.size() != 2 || key_sizes[0] != row_sizes[0]) {
    throw recore::Error(RECORE_INVALID_ARGUMENT, "keys must have the shape [n], and rows [n, width]; got " +
                                                     shape(keys) + " and " + shape(rows));
  }
  return row_sizes[1];
}

template <typename Tensor>
auto elements(Tensor& tensor) {
  using Elements = recore::Span<std::remove_pointer_t<decltype(tensor.get_ptr())>>;
  std::size_t count = 1;
  for (const auto size : tensor.get_dimensions()) count *= size;
  // A Tensor2 without a buffer crashes when it is asked for its pointer.
  return count == 0 ? Elements() : Elements(tensor.get_ptr(), count);
}

// Says whether all are plain host memory, which needs no driver. Otherwise queued work may still be using
// them, and a call on the device does not wait for that if they are pinned.
template <typename... Spans>
bool await_unless_on_host(const Spans&... spans) {
  if (((spans.size() != 0 && driver_knows(spans.data())) || ...)) {
    wait_for_default_stream();
    return false;
  }
  return ((spans.size() == 0 || host_can_read(spans.data())) && ...);
}

}  // namespace detail

// Reads one row for each key.
template <typename Keys, typename Values>
void emb_read_hugectr(const recore::Table& table, const Keys& keys, Values& values) {
  detail::check_width(table, "the table", detail::row_width(keys, values));
  const auto ids = detail::elements(keys);
  const auto out = detail::elements(values);
  if (detail::await_unless_on_host(ids, out)) return table.read(ids, out);
  recore::Call().device("cuda").read(table, ids, out).start().wait();
}

// Takes one step of the table's optimizer, with one gradient for each key.
template <typename Keys, typename Grads>
void emb_update_hugectr(const recore::Table& table, const Keys& keys, const Grads& grads) {
  detail::check_width(table, "the table", detail::row_width(keys, grads));
  const auto ids = detail::elements(keys);
  const auto rows = detail::elements(grads);
  if (detail::await_unless_on_host(ids, rows)) return table.update(ids, rows);
  recore::Call().device("cuda").update(table, ids, rows).run();
  detail::wait_for_default_stream();  // A cache only queues its kernels.
}

// These two use the table that recore_recstore_table gives.

template <typename Keys, typename Values>
void emb_read_hugectr(const Keys& keys, Values& values) {
  emb_read_hugectr(detail::table("default", "default", detail::row_width(keys, values)), keys, values);
}

template <typename Keys, typename Grads>
void emb_update_hugectr(const Keys& keys, const Grads& grads) {
  emb_update_hugectr(detail::table("default", "default", detail::row_width(keys, grads)), keys, grads);
}

}  // namespace recstore::framework

#endif  // RECORE_HUGECTR_HPP

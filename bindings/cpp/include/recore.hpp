// recore for C++17: owning handles, spans and exceptions over recore.h, which says what each call does.
//
// - Every failure throws recore::Error, as does any call on an object that was moved from.
// - Store and Table are shared handles: copies name the same thing, and any thread may use them.
// - A store's last destructor checkpoints any changes, but can only print a failure. Store::close throws it.

#ifndef RECORE_HPP
#define RECORE_HPP

#include <recore.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace recore {

class Error : public std::runtime_error {
 public:
  Error(recore_status status, const std::string& message) : std::runtime_error(message), status_(status) {}

  recore_status status() const noexcept { return status_; }

 private:
  recore_status status_;
};

namespace detail {

template <typename T>
inline constexpr bool is_word = std::is_integral_v<T> && sizeof(T) == 8;

// Only the library reads through a span, so one 64-bit integer type may stand for another.
template <typename From, typename To>
inline constexpr bool can_span = (std::is_const_v<To> || !std::is_const_v<From>) &&
                                 (std::is_same_v<const From, const To> || (is_word<From> && is_word<To>));

template <typename Container>
using Element = std::remove_pointer_t<decltype(std::data(std::declval<Container&>()))>;

// Whether an argument's elements outlive the expression that it is in: it is no temporary, or only a view.
// A view has nothing to free, and its constness does not reach its elements.
template <typename Container, typename Plain = std::remove_cv_t<std::remove_reference_t<Container>>>
using Lasts = std::bool_constant<std::is_lvalue_reference_v<Container> ||
                                 (std::is_trivially_copyable_v<Plain> &&
                                  std::is_same_v<Element<Plain>, Element<const Plain>>)>;

}  // namespace detail

// Elements in a row in memory: `{pointer, size}`, an array, or a container that has data() and size().
// A span of 64-bit integers takes any type of them, signed or not.
template <typename T>
class Span {
 public:
  Span() = default;

  template <typename From, typename = std::enable_if_t<detail::can_span<From, T>>>
  Span(From* data, std::size_t size) : data_(reinterpret_cast<T*>(data)), size_(size) {}

  template <typename Container,
            typename = std::enable_if_t<detail::can_span<detail::Element<Container>, T> &&
                                        (std::is_const_v<T> || detail::Lasts<Container>::value)>>
  Span(Container&& container) : Span(std::data(container), static_cast<std::size_t>(std::size(container))) {}

  T* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }

 private:
  T* data_ = nullptr;
  std::size_t size_ = 0;
};

enum class Pooling : std::uint32_t { sum = RECORE_POOL_SUM, mean = RECORE_POOL_MEAN };

namespace detail {

// A span whose pointer is kept for later, and which so refuses a temporary container.
template <typename T>
struct Kept : Span<T> {
  Kept() = default;

  template <typename From, typename = std::enable_if_t<can_span<From, T>>>
  Kept(From* data, std::size_t size) : Span<T>(data, size) {}

  template <typename Container,
            typename = std::enable_if_t<can_span<Element<Container>, T> && Lasts<Container>::value>>
  Kept(Container&& container) : Span<T>(container) {}
};

inline void check(recore_status status) {
  if (status != RECORE_OK) throw Error(status, recore_last_error());
}

// Calls a function whose last parameter is its result.
template <typename Result, typename Function, typename... Arguments>
Result get(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

struct Free {
  void operator()(char* text) const noexcept { recore_text_free(text); }
  void operator()(recore_call* call) const noexcept { recore_call_free(call); }
  void operator()(recore_future* future) const noexcept { recore_future_free(future); }
  void operator()(recore_scan* scan) const noexcept { recore_scan_free(scan); }
  void operator()(recore_store* store) const noexcept { recore_store_free(store); }
  void operator()(recore_table* table) const noexcept { recore_table_free(table); }
};

template <typename T>
using Owned = std::unique_ptr<T, Free>;

template <typename Function, typename... Arguments>
std::string get_text(Function function, Arguments... arguments) {
  return Owned<char>(get<char*>(function, arguments...)).get();
}

// C would stop at a NUL, and so act on another name.
inline std::string c_text(std::string_view text, const char* what) {
  if (text.find('\0') != text.npos)
    throw Error(RECORE_INVALID_ARGUMENT, std::string(what) + " has a NUL in it");
  return std::string(text);
}

}  // namespace detail

// Work in the background. Destroying the future of a read waits for it, so declare the outputs first.
class Future {
 public:
  // Takes ownership.
  explicit Future(recore_future* handle) : handle_(handle) {}

  // Throws the error of the work, if it failed.
  void wait() const { wait_for(std::chrono::duration<double>(std::numeric_limits<double>::infinity())); }

  // As wait, but returns false if the time ran out first.
  bool wait_for(std::chrono::duration<double> time) const {
    const recore_status status = recore_future_wait(handle_.get(), time.count() < 0 ? 0 : time.count());
    if (status == RECORE_PENDING) return false;
    detail::check(status);
    return true;
  }

  // Whether the work has ended, well or badly.
  bool done() const { return detail::get<bool>(recore_future_done, handle_.get()); }

 private:
  detail::Owned<recore_future> handle_;
};

// Rows of one width under 64-bit keys. Rows and gradients are floats, one row after another.
class Table {
 public:
  // Takes ownership.
  explicit Table(recore_table* handle) : handle_(handle, detail::Free()) {}

  // For the C functions. This object still owns it.
  const recore_table* handle() const noexcept { return handle_.get(); }

  std::size_t width() const { return detail::get<std::size_t>(recore_table_width, handle()); }
  std::size_t state_width() const { return detail::get<std::size_t>(recore_table_state_width, handle()); }
  std::uint64_t size() const { return detail::get<std::uint64_t>(recore_table_len, handle()); }
  std::string settings() const { return detail::get_text(recore_table_settings, handle()); }
  std::string info() const { return detail::get_text(recore_table_info, handle()); }
  void configure(std::string_view settings) const {
    detail::check(recore_table_configure(handle(), detail::c_text(settings, "settings").c_str()));
  }
  bool offer(std::string_view offer) const {
    return detail::get<bool>(recore_table_offer, handle(), detail::c_text(offer, "offer").c_str());
  }
  std::string stats() const { return detail::get_text(recore_table_stats, handle()); }

  double lr() const { return detail::get<double>(recore_table_lr, handle()); }
  void set_lr(double lr) const { detail::check(recore_table_set_lr(handle(), lr)); }
  void schedule_lr(double lr, double unscaled, bool starts) const {
    detail::check(recore_table_schedule_lr(handle(), lr, unscaled, starts));
  }
  std::uint64_t steps() const { return detail::get<std::uint64_t>(recore_table_steps, handle()); }
  void set_steps(std::uint64_t steps) const { detail::check(recore_table_set_steps(handle(), steps)); }

  void read(Span<const std::uint64_t> keys, Span<float> out) const {
    detail::check(recore_table_read(handle(), keys.data(), keys.size(), out.data(), out.size()));
  }

  void pool(Span<const std::uint64_t> keys, Span<const std::int64_t> offsets, Pooling mode,
            Span<float> out) const {
    detail::check(recore_table_pool(handle(), keys.data(), keys.size(), offsets.data(), offsets.size(),
                                    static_cast<std::uint32_t>(mode), out.data(), out.size()));
  }

  void write(Span<const std::uint64_t> keys, Span<const float> rows) const {
    detail::check(recore_table_write(handle(), keys.data(), keys.size(), rows.data(), rows.size()));
  }

  void update(Span<const std::uint64_t> keys, Span<const float> grads) const {
    detail::check(recore_table_update(handle(), keys.data(), keys.size(), grads.data(), grads.size()));
  }

  void contains(Span<const std::uint64_t> keys, Span<std::uint8_t> found) const {
    detail::check(recore_table_contains(handle(), keys.data(), keys.size(), found.data(), found.size()));
  }

  // Returns how many of the keys had a row.
  std::uint64_t erase(Span<const std::uint64_t> keys) const {
    return detail::get<std::uint64_t>(recore_table_delete, handle(), keys.data(), keys.size());
  }

  void prefetch(Span<const std::uint64_t> keys) const {
    detail::check(recore_table_prefetch(handle(), keys.data(), keys.size()));
  }

  // Returns how many distinct keys have pending gradients.
  std::size_t gradients(Span<std::uint64_t> keys, Span<std::uint32_t> occurrences, Span<float> grads) const {
    return detail::get<std::size_t>(recore_table_gradients, handle(), keys.data(), keys.size(),
                                    occurrences.data(), occurrences.size(), grads.data(), grads.size());
  }

  void clear() const { detail::check(recore_table_clear(handle())); }

  // The caller releases the stream.
  void arrow_stream(ArrowArrayStream* stream) const {
    detail::check(recore_table_arrow_stream(handle(), stream));
  }

 private:
  std::shared_ptr<recore_table> handle_;
};

// A store of named tables. Options, settings, labels, stats and checkpoints are JSON.
class Store {
 public:
  // Takes ownership.
  explicit Store(recore_store* handle) : handle_(handle, detail::Free()) {}

  static Store open(std::string_view options = "{}") {
    return Store(detail::get<recore_store*>(recore_store_open, detail::c_text(options, "options").c_str()));
  }

  // A frozen file that is in memory. It must stay there while the store is read.
  static Store open_bytes(detail::Kept<const std::uint8_t> file, std::string_view options = "{}") {
    return Store(detail::get<recore_store*>(recore_store_open_bytes, file.data(), file.size(),
                                            detail::c_text(options, "options").c_str()));
  }

  static Store connect(std::string_view options) {
    return Store(
        detail::get<recore_store*>(recore_store_connect, detail::c_text(options, "options").c_str()));
  }

  static Store follow(std::string_view options) {
    return Store(detail::get<recore_store*>(recore_store_follow, detail::c_text(options, "options").c_str()));
  }

  static Store find(std::string_view name = "default") {
    return Store(detail::get<recore_store*>(recore_store_find, detail::c_text(name, "name").c_str()));
  }

  // For the C functions. This object still owns it.
  const recore_store* handle() const noexcept { return handle_.get(); }

  Table create_table(std::string_view name, std::size_t width, std::string_view settings = "{}",
                     bool exist_ok = false) const {
    return Table(detail::get<recore_table*>(recore_store_create_table, handle(),
                                            detail::c_text(name, "name").c_str(), width,
                                            detail::c_text(settings, "settings").c_str(), exist_ok));
  }

  Table table(std::string_view name) const {
    return Table(
        detail::get<recore_table*>(recore_store_table, handle(), detail::c_text(name, "name").c_str()));
  }

  void drop_table(std::string_view name) const {
    detail::check(recore_store_drop_table(handle(), detail::c_text(name, "name").c_str()));
  }

  std::string stats() const { return detail::get_text(recore_store_stats, handle()); }
  void flush() const { detail::check(recore_store_flush(handle())); }
  void close() const { detail::check(recore_store_close(handle())); }
  void abandon() const { detail::check(recore_store_abandon(handle())); }

  std::string checkpoint(std::string_view label = "{}") const {
    return detail::get_text(recore_store_checkpoint, handle(), detail::c_text(label, "label").c_str());
  }

  // Returns what checkpoint would, which counts only once the future has succeeded.
  std::pair<std::string, Future> checkpoint_start(std::string_view label = "{}") const {
    recore_future* started = nullptr;
    const detail::Owned<char> json(detail::get<char*>(recore_store_checkpoint_start, handle(),
                                                      detail::c_text(label, "label").c_str(), &started));
    Future future(started);
    return {json.get(), std::move(future)};
  }

  std::string checkpoints() const { return detail::get_text(recore_store_checkpoints, handle()); }
  std::string current_checkpoint() const {
    return detail::get_text(recore_store_current_checkpoint, handle());
  }

  // Returns whether the store moved.
  bool refresh() const { return detail::get<bool>(recore_store_refresh, handle()); }

  void rollback(std::string_view checkpoint) const {
    detail::check(recore_store_rollback(handle(), detail::c_text(checkpoint, "checkpoint").c_str()));
  }

  void drop_checkpoint(std::string_view checkpoint) const {
    detail::check(recore_store_drop_checkpoint(handle(), detail::c_text(checkpoint, "checkpoint").c_str()));
  }

  // Without a checkpoint, it copies the current one.
  std::string freeze(std::string_view options) const {
    return detail::get_text(recore_store_freeze, handle(), detail::c_text(options, "options").c_str());
  }

  void copy_checkpoint(std::string_view path, std::string_view checkpoint = "") const {
    detail::check(recore_store_copy_checkpoint(handle(), detail::c_text(path, "path").c_str(),
                                               detail::c_text(checkpoint, "checkpoint").c_str()));
  }

  void compact() const { detail::check(recore_store_compact(handle())); }

 private:
  std::shared_ptr<recore_store> handle_;
};

// Parts of one kind, for tables of one store. An option changes the last part added.
// It keeps pointers, not copies: the buffers must stay in place for as long as it is run or started.
class Call {
  template <typename T>
  using Kept = detail::Kept<T>;

 public:
  Call() : handle_(detail::get<recore_call*>(recore_call_new)) {}

  Call& read(const Table& table, Kept<const std::uint64_t> keys, Kept<float> out) {
    return apply(recore_call_add_read, table.handle(), keys.data(), keys.size(), out.data(), out.size());
  }

  Call& write(const Table& table, Kept<const std::uint64_t> keys, Kept<const float> rows) {
    return apply(recore_call_add_write, table.handle(), keys.data(), keys.size(), rows.data(), rows.size());
  }

  Call& update(const Table& table, Kept<const std::uint64_t> keys, Kept<const float> grads) {
    return apply(recore_call_add_update, table.handle(), keys.data(), keys.size(), grads.data(),
                 grads.size());
  }

  Call& accumulate(const Table& table, Kept<const std::uint64_t> keys, Kept<const float> grads) {
    return apply(recore_call_add_accumulate, table.handle(), keys.data(), keys.size(), grads.data(),
                 grads.size());
  }

  Call& bags(Kept<const std::int64_t> offsets, Pooling mode = Pooling::sum) {
    return apply(recore_call_set_bags, offsets.data(), offsets.size(), static_cast<std::uint32_t>(mode));
  }

  template <typename Key, typename = std::enable_if_t<std::is_integral_v<Key>>>
  Call& padding(Key key) {
    return apply(recore_call_set_padding, static_cast<std::uint64_t>(key));
  }

  Call& weights(Kept<const float> each) { return apply(recore_call_set_weights, each.data(), each.size()); }
  Call& stride(std::size_t floats) { return apply(recore_call_set_stride, floats); }
  Call& missing_zeros() { return apply(recore_call_set_missing_zeros); }
  Call& found(Kept<std::uint8_t> out) { return apply(recore_call_set_found, out.data(), out.size()); }
  Call& state_out(Kept<float> out) { return apply(recore_call_set_state_out, out.data(), out.size()); }
  Call& state_in(Kept<const float> state) {
    return apply(recore_call_set_state_in, state.data(), state.size());
  }

  // Lets the buffers of all parts be on a GPU, as in device("cuda:0", stream).
  Call& device(std::string_view name, void* stream = nullptr) {
    return apply(recore_call_set_device, detail::c_text(name, "device").c_str(), stream);
  }

  void run() const { detail::check(recore_call_run(handle_.get())); }

  // Prepares these reads, which are to come. Their outputs may be empty.
  void prefetch() const { detail::check(recore_call_prefetch(handle_.get())); }

  // Copies the inputs. The outputs must stay in place, untouched, until the future has ended.
  Future start() const { return Future(detail::get<recore_future*>(recore_call_start, handle_.get())); }

 private:
  template <typename Function, typename... Arguments>
  Call& apply(Function function, Arguments... arguments) {
    detail::check(function(handle_.get(), arguments...));
    return *this;
  }

  detail::Owned<recore_call> handle_;
};

// A walk through a table, in no particular order.
class Scan {
 public:
  explicit Scan(const Table& table) : handle_(detail::get<recore_scan*>(recore_scan_new, table.handle())) {}

  // Fills the start of each buffer, and returns the number of keys: zero only at the end.
  std::size_t next(Span<std::uint64_t> keys, Span<float> rows, Span<float> state = {}) {
    return detail::get<std::size_t>(recore_scan_next, handle_.get(), keys.data(), keys.size(), rows.data(),
                                    rows.size(), state.data(), state.size());
  }

 private:
  detail::Owned<recore_scan> handle_;
};

namespace detail {

inline std::vector<const recore_table*> handles(const std::vector<Table>& tables) {
  std::vector<const recore_table*> all;
  for (const Table& table : tables) all.push_back(table.handle());
  return all;
}

}  // namespace detail

// These act on the pending gradients that Call::accumulate has left in tables of one store.

inline void step(const std::vector<Table>& tables) {
  detail::check(recore_step(detail::handles(tables).data(), tables.size()));
}

// As step, but the gradients stay.
inline void apply_gradients(const std::vector<Table>& tables) {
  detail::check(recore_apply_gradients(detail::handles(tables).data(), tables.size()));
}

inline void discard(const std::vector<Table>& tables) {
  detail::check(recore_discard(detail::handles(tables).data(), tables.size()));
}

inline void scale_gradients(const std::vector<Table>& tables, double factor) {
  detail::check(recore_scale_gradients(detail::handles(tables).data(), tables.size(), factor));
}

inline double gradient_norm(const std::vector<Table>& tables, double order = 2) {
  return detail::get<double>(recore_gradient_norm, detail::handles(tables).data(), tables.size(), order);
}

// Those in a store's or a shard's directory, and its head. It does not open the store.
inline std::string list_checkpoints(std::string_view path) {
  return detail::get_text(recore_list_checkpoints, detail::c_text(path, "path").c_str());
}

// Of a store that is not open, which `options` names.
inline std::string freeze(std::string_view options) {
  return detail::get_text(recore_freeze, detail::c_text(options, "options").c_str());
}

// The key that a string id stands for.
inline std::uint64_t hash(std::string_view utf8) {
  const std::int64_t offsets[] = {0, static_cast<std::int64_t>(utf8.size())};
  std::uint64_t key = 0;
  detail::check(
      recore_hash(reinterpret_cast<const std::uint8_t*>(utf8.data()), utf8.size(), offsets, 2, &key, 1));
  return key;
}

// Those of a stream of strings, which it releases.
inline void hash(ArrowArrayStream* strings, Span<std::uint64_t> keys) {
  detail::check(recore_hash_arrow(strings, keys.data(), keys.size()));
}

// Lets the program end its waits for servers. It is called from the library, which no exception may cross.
inline void set_interrupt(bool (*is_interrupted)() noexcept) {
  detail::check(recore_set_interrupt(is_interrupted));
}

inline void prepare_exit() { detail::check(recore_prepare_exit()); }

// Null gives this thread's calls back to recore's own threads.
inline void set_thread_pool(bool (*pool)(std::size_t threads, void (*task)(void*), void* context)) {
  detail::check(recore_set_thread_pool(pool));
}

inline void trace_start(std::string_view options) {
  detail::check(recore_trace_start(detail::c_text(options, "options").c_str()));
}

inline void trace_stop() { detail::check(recore_trace_stop()); }

// The library's version, as "MAJOR.MINOR.PATCH".
inline std::string_view version() noexcept { return recore_version(); }

}  // namespace recore

#endif  // RECORE_HPP

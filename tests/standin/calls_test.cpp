// Table calls on the stand-in's device memory. The argument is "cuda" or "hip".
#include <sys/wait.h>
#include <unistd.h>

#include <numeric>
#include <recore/cache.hpp>
#include <recore/hugectr.hpp>
#include <thread>

#include "../cpp/check.hpp"
#include "standin.h"

extern "C" int hipGetLastError();

namespace {

using recore::Call;
using recore::Table;

std::string vendor, gpu;
Stream* const stream = standin_new_stream();
const recore::Store store = recore::Store::open();

// Device memory that a kernel on the stream has yet to fill.
template <typename T>
class OnGpu {
 public:
  OnGpu(std::vector<T> values, Stream* on = stream, int owner = 0)
      : values_(*new std::vector<T>(std::move(values))),
        start_(static_cast<T*>(standin_allocate(owner, bytes()))) {
    standin_queue(start_, values_.data(), bytes(), on);
  }

  T* data() const { return start_; }
  size_t size() const { return values_.size(); }

  // What a kernel that is queued now will see.
  std::vector<T> seen(Stream* on = stream) const {
    std::vector<T> values(size());
    standin_queue(values.data(), start_, bytes(), on);
    standin_run(on);
    return values;
  }

 private:
  size_t bytes() const { return size() * sizeof(T); }

  const std::vector<T>& values_;  // Never freed, since the kernel may run at any later time.
  T* start_;
};

using GpuKeys = OnGpu<long long>;
using GpuFloats = OnGpu<float>;

// The row of key k, from 1 to 9, starts at 10 k.
Table make_table(size_t width, const char* optimizer = "sgd") {
  static int count = 0;
  const std::string settings = R"({"optimizer": {"lr": 1, "kind": ")" + std::string(optimizer) + "\"}}";
  const Table table = store.create_table(std::to_string(++count), width, settings);
  for (long long key = 1; key < 10; ++key) {
    Floats row(width);
    std::iota(row.begin(), row.end(), 10 * key);
    table.write(Keys{key}, row);
  }
  return table;
}

Call call() { return std::move(Call().device(gpu, stream)); }

void only_keys_and_pooled_rows_cross_the_bus() {
  const GpuKeys keys({1, 2, 3, 9}), offsets({0, 3, 3, 4});
  const GpuFloats weights({1, 2, 3, -1}), out(Floats(6));
  const size_t before = standin_counts.bytes;
  call().read(make_table(2), keys, out).bags(offsets).weights(weights).run();
  CHECK(out.seen() == Floats{140, 146, 0, 0, -90, -91});
  CHECK(standin_counts.bytes - before == 4 * 8 + 4 * 8 + 4 * 4 + 6 * 4);
}

void writes_and_gradients_come_from_the_device() {
  const Table table = make_table(2), adagrad = make_table(1, "adagrad");
  const GpuKeys keys({1, 50});
  const GpuFloats grads({1, 2, 3, 4});
  call().update(table, keys, grads).run();
  CHECK(rows(table, {1, 50}) == Floats{9, 9, -3, -4});
  const GpuFloats more({1, 1, 1, 1});
  call().accumulate(table, keys, more).start().wait();
  recore::step({table});
  CHECK(rows(table, {1, 50}) == Floats{8, 8, -4, -5});

  const GpuKeys asked({50, 60});
  const GpuFloats values({5, 6}), state({7, 8}), out({1, 1}), state_out({1, 1});
  const OnGpu<uint8_t> found({9, 9});
  call().write(adagrad, keys, values).state_in(state).run();
  call().read(adagrad, asked, out).state_out(state_out).found(found).run();
  CHECK(out.seen() == Floats{6, 0} && state_out.seen() == Floats{8, 0});
  CHECK(found.seen() == std::vector<uint8_t>{1, 0});
}

void interleaved_parts_cross_as_one_and_leave_the_gaps() {
  const Table wide = make_table(2), narrow = make_table(1);
  const GpuKeys keys({1, 2, 3, 4});
  for (const size_t stride : {3u, 5u}) {
    const GpuFloats out(Floats(2 * stride, -1));
    const size_t before = standin_counts.copies;
    Call read = call();
    read.read(narrow, {keys.data() + 2, 2}, {out.data() + 2, stride + 1}).stride(stride);
    read.read(wide, {keys.data(), 2}, {out.data(), stride + 2}).stride(stride).run();
    CHECK(standin_counts.copies - before == 2);
    CHECK(out.seen() ==
          (stride == 3 ? Floats{10, 11, 30, 20, 21, 40} : Floats{10, 11, 30, -1, -1, 20, 21, 40, -1, -1}));
  }
  const GpuFloats grads({0, 1, 0, 0, 2, 0});
  call().update(narrow, {keys.data(), 2}, {grads.data() + 1, 4}).stride(3).run();
  CHECK(rows(narrow, {1, 2}) == Floats{9, 18});
}

void neighbouring_allocations_are_copied_apart() {
  const Table table = make_table(2);
  const GpuKeys first(Keys(64, 1)), second(Keys(64, 2));
  const GpuFloats one(Floats(128)), two(Floats(128));
  CHECK(first.data() + 64 == second.data());
  call().read(table, first, one).read(table, second, two).run();
  CHECK(one.seen()[127] == 11 && two.seen()[0] == 20);
}

void host_keys_do_not_wait_for_the_stream_and_no_buffer_is_reused_early() {
  const Table table = make_table(1);
  std::vector<GpuFloats> outs;
  standin_hold(stream, true);
  for (long long key = 1; key < 10; ++key) {
    const Keys keys{key};
    call().read(table, keys, outs.emplace_back(Floats{0})).run();
  }
  standin_hold(stream, false);
  for (size_t at = 0; at < outs.size(); ++at) CHECK(outs[at].seen() == Floats{10.0f * float(at + 1)});

  const StandinCounts before = standin_counts;
  const GpuKeys keys({3});
  Floats on_host(1);
  for (int round = 0; round < 100; ++round) call().read(table, keys, on_host).run();
  CHECK(on_host[0] == 30);
  CHECK(standin_counts.pinned_bytes == before.pinned_bytes && standin_counts.events == before.events);
}

void a_started_read_follows_the_stream_and_has_arrived_when_it_ends() {
  const Keys keys{4};
  const GpuFloats out({-1});
  standin_hold(stream, true);
  const recore::Future future = call().read(make_table(1), keys, out).start();
  CHECK(!future.done());
  standin_hold(stream, false);
  future.wait();
  CHECK(out.seen(standin_new_stream()) == Floats{40});
  CHECK(out.seen() == Floats{40});
}

void threads_share_a_device() {
  const Table table = make_table(1);
  const auto read = [&](long long key) {
    Stream* own = standin_new_stream();
    for (int round = 0; round < 100; ++round) {
      const GpuKeys keys({key}, own);
      const GpuFloats out({0}, own);
      Call().device(gpu, own).read(table, keys, out).run();
      CHECK(out.seen(own)[0] == 10.0f * float(key));
    }
  };
  std::thread other(read, 1);
  read(2);
  other.join();
}

void a_capture_of_another_stream_is_left_alone() {
  const GpuKeys keys({3});
  Floats out(1);
  Stream* other = standin_new_stream();
  standin_capture(other, true);
  call().read(make_table(1), keys, out).run();
  CHECK(out[0] == 30 && standin_may_wait() != SUCCESS);
  standin_capture(other, false);
}

void refused_calls_change_nothing() {
  const Table table = make_table(2);
  const GpuKeys keys({1, 2}), falling({0, 3, 2}), elsewhere({1, 2}, stream, 1);
  const GpuFloats out(Floats(4, -1));
  const auto refused = RECORE_INVALID_ARGUMENT;
  CHECK_THROWS(refused, "never fall", call().read(table, keys, out).bags(falling).run());
  CHECK_THROWS(refused, "need 4", call().read(table, keys, {out.data(), 3}).run());
  CHECK_THROWS(refused, "stride", call().update(table, keys, out).stride(0).run());
  CHECK_THROWS(refused, "need", call().update(table, keys, out).stride(SIZE_MAX).run());
  CHECK_THROWS(refused, "keys is on GPU 1, but the call is on", call().read(table, elsewhere, out).run());
  CHECK_THROWS(refused, "out runs past the end", call().read(table, keys, {out.data(), 1u << 28}).run());
  CHECK_THROWS(refused, "keys is neither", call().read(table, {keys.data() + 2, 2}, out).run());
  CHECK_THROWS(refused, "got \"", Call().device(vendor + ":-1"));
  CHECK_THROWS(refused, "no streams", Call().device("cpu", stream));
  CHECK_THROWS(RECORE_UNAVAILABLE, "the number of GPUs is 2", Call().device(vendor + ":2"));
  standin_capture(stream, true);
  CHECK_THROWS(refused, "captured", call().read(table, keys, out).run());
  standin_capture(stream, false);
  standin_counts.failing_copy = standin_counts.copies + 2;
  CHECK_THROWS(RECORE_DEVICE, "STANDIN_ERROR (719)", call().update(table, keys, out).run());
  CHECK(out.seen() == Floats(4, -1) && rows(table, {1}) == Floats{10, 11});
  call().read(table, {}, {}).run();
}

void the_threads_device_is_the_default_and_stays_current() {
  const Table table = make_table(1);
  const GpuKeys on_first({1}), on_second({2}, stream, 1);
  Floats out(1);
  *standin_current() = 1;
  call().read(table, on_first, out).run();
  CHECK(out[0] == 10 && *standin_current() == 1);
  Call().device(vendor, stream).read(table, on_second, out).run();
  CHECK(out[0] == 20 && hipGetLastError() == SUCCESS);
  *standin_current() = -1;
}

void a_forked_child_is_refused() {
  if (fork() == 0) {
    CHECK_THROWS(RECORE_FORKED, "fork", Call().device(gpu));
    std::_Exit(0);
  }
  int status = -1;
  CHECK(wait(&status) > 0 && status == 0);
}

template <typename T>
struct Tensor {
  std::vector<size_t> sizes;
  T* start;

  const std::vector<size_t>& get_dimensions() const { return sizes; }
  T* get_ptr() const { return start; }
};

void the_hugectr_adapter_is_synchronous(bool is_cached) {
  const Table table = make_table(2);
  const recore::Cache cache({is_cached ? table : make_table(2)}, R"({"device": "cuda:0", "size": 4096})");
  const GpuKeys ids({1, 2}, nullptr);
  const GpuFloats buffer({1, 1, 2, 2}, nullptr);
  const Tensor<long long> keys{{2}, ids.data()};
  Tensor<float> values{{2, 2}, buffer.data()};
  recstore::framework::emb_update_hugectr(table, keys, values);
  recstore::framework::emb_read_hugectr(table, keys, values);
  CHECK(buffer.seen(standin_new_stream()) == Floats{9, 10, 18, 19});
  CHECK(has(cache.stats(), is_cached ? R"("hits":2,"misses":0,"hit_rate":1.0,"reads":1)" : R"("reads":0)"));
  CHECK(rows(table, {1, 2}) == Floats{9, 10, 18, 19});
}

void started_calls_in_a_cache_have_ended_with_their_futures() {
  const Table table = make_table(2);
  const recore::Cache cache({table}, R"({"size": 4096, "device": ")" + gpu + "\"}");
  const Keys keys{1, 2};
  const GpuFloats grads({1, 1, 2, 2}), out(Floats(4));
  Call().device(gpu, stream).accumulate(table, keys, grads).start();
  const Floats spoiled(4, 100);
  Stream* const other = standin_new_stream();
  standin_queue(grads.data(), spoiled.data(), 16, other), standin_run(other);
  recore::step({table});
  Call().device(gpu, stream).read(table, keys, out).start().wait();
  CHECK(out.seen(other) == Floats{9, 10, 18, 19} && has(cache.stats(), R"("written_bytes":0)"));
}

// The host can read both, but a kernel on the default stream has yet to fill them.
void the_hugectr_adapter_waits_for_pinned_and_managed_memory() {
  for (const int current : {0, -1}) {
    for (const bool is_managed : {false, true}) {
      *standin_current() = current;
      const auto allocate = [&] {
        return is_managed ? standin_allocate_managed(8) : standin_allocate(PINNED, 8);
      };
      const Table table = make_table(2);
      const Tensor<long long> keys{{1}, static_cast<long long*>(allocate())};
      Tensor<float> values{{1, 2}, static_cast<float*>(allocate())};
      const Keys ids{1, 2};
      const Floats grads{1, 2};
      standin_queue(keys.start, &ids[0], 8, nullptr);
      standin_queue(values.start, grads.data(), 8, nullptr);
      recstore::framework::emb_update_hugectr(table, keys, values);
      CHECK(rows(table, {1}) == Floats{9, 9});
      standin_queue(keys.start, &ids[1], 8, nullptr);
      recstore::framework::emb_read_hugectr(table, keys, values);
      CHECK(Floats(values.start, values.start + 2) == Floats{20, 21} && *standin_current() == current);
    }
  }
}

}  // namespace

int main(int, char** arguments) {
  vendor = arguments[1];
  gpu = vendor + ":0";
  only_keys_and_pooled_rows_cross_the_bus();
  writes_and_gradients_come_from_the_device();
  interleaved_parts_cross_as_one_and_leave_the_gaps();
  neighbouring_allocations_are_copied_apart();
  host_keys_do_not_wait_for_the_stream_and_no_buffer_is_reused_early();
  a_started_read_follows_the_stream_and_has_arrived_when_it_ends();
  threads_share_a_device();
  a_capture_of_another_stream_is_left_alone();
  refused_calls_change_nothing();
  the_threads_device_is_the_default_and_stays_current();
  a_forked_child_is_refused();
  started_calls_in_a_cache_have_ended_with_their_futures();
  for (const bool is_cached : {false, true})
    if (vendor == "cuda") the_hugectr_adapter_is_synchronous(is_cached);
  if (vendor == "cuda") the_hugectr_adapter_waits_for_pinned_and_managed_memory();
}

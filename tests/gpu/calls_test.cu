// Table calls and the HugeCTR adapter among real kernels, in each kind of memory.
#include <cuda_runtime.h>

#include <recore/cache.hpp>
#include <recore/hugectr.hpp>
#include <thread>

#include "../cpp/check.hpp"

namespace {

constexpr size_t COUNT = 3000, WIDTH = 4;

enum class Memory { device, managed, pinned, pooled };

template <typename T>
struct Tensor {
  Tensor(Memory memory, std::vector<size_t> sizes) : sizes(sizes) {
    const size_t bytes = size() * sizeof(T);
    CHECK((memory == Memory::device    ? cudaMalloc(&start, bytes)
           : memory == Memory::managed ? cudaMallocManaged(&start, bytes)
           : memory == Memory::pinned  ? cudaMallocHost(&start, bytes)
                                       : cudaMallocAsync(&start, bytes, nullptr)) == cudaSuccess);
    CHECK(cudaMemset(start, 0, bytes) == cudaSuccess && cudaDeviceSynchronize() == cudaSuccess);
  }

  const std::vector<size_t>& get_dimensions() const { return sizes; }
  T* get_ptr() const { return start; }
  T* data() const { return start; }
  size_t size() const { return sizes[0] * (sizes.size() > 1 ? sizes[1] : 1); }

  std::vector<T> seen(cudaStream_t stream) const {
    std::vector<T> values(size());
    CHECK(cudaMemcpyAsync(values.data(), start, size() * sizeof(T), cudaMemcpyDefault, stream) ==
          cudaSuccess);
    CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
    return values;
  }

  std::vector<size_t> sizes;
  T* start;
};

// It is slow, so that whatever does not wait for it reads zeros.
__global__ void fill(long long* keys, float* grads) {
  for (const long long start = clock64(); clock64() - start < 20'000'000;) continue;
  for (size_t at = threadIdx.x; at < COUNT * WIDTH; at += blockDim.x) {
    keys[at / WIDTH] = at / WIDTH + 1;
    grads[at] = -float(at);
  }
}

struct Case {
  Case(Memory memory, cudaStream_t stream)
      : keys(memory, {COUNT}), grads(memory, {COUNT, WIDTH}), out(memory, {COUNT, WIDTH}) {
    fill<<<1, 256, 0, stream>>>(keys.start, grads.start);
    CHECK(cudaGetLastError() == cudaSuccess);
  }

  bool has_stepped(cudaStream_t stream) const {
    const Floats seen = out.seen(stream);
    for (size_t at = 0; at < seen.size(); ++at)
      if (seen[at] != float(at)) return false;
    return true;
  }

  const recore::Store store = recore::Store::open();
  const recore::Table table = store.create_table("t", WIDTH, R"({"optimizer": {"kind": "sgd", "lr": 1}})");
  Tensor<long long> keys;
  Tensor<float> grads, out;
};

void calls_follow_their_stream(Memory memory, cudaStream_t stream) {
  Case it(memory, stream);
  recore::Call().device("cuda:0", stream).update(it.table, it.keys, it.grads).run();
  recore::Call().device("cuda", stream).read(it.table, it.keys, it.out).run();
  CHECK(it.has_stepped(stream));
}

void a_cache_follows_the_stream(cudaStream_t stream) {
  Case it(Memory::device, stream);
  const recore::Cache cache({it.table}, R"({"device": "cuda:0", "size": "64MiB"})");
  recore::Call().device("cuda", stream).update(it.table, it.keys, it.grads).run();
  recore::Call().device("cuda", stream).read(it.table, it.keys, it.out).run();
  CHECK(it.has_stepped(stream) && has(cache.stats(), R"("written_bytes":0)"));
}

void a_started_read_has_arrived_for_any_stream(cudaStream_t stream) {
  Case it(Memory::device, stream);
  recore::Call().device("cuda", stream).update(it.table, it.keys, it.grads).start().wait();
  recore::Call().device("cuda", stream).read(it.table, it.keys, it.out).start().wait();
  CHECK(it.has_stepped(nullptr));
}

void the_hugectr_adapter_follows_the_default_stream(Memory memory, cudaStream_t other) {
  Case it(memory, nullptr);
  std::thread([&] { recstore::framework::emb_update_hugectr(it.table, it.keys, it.grads); }).join();
  recstore::framework::emb_read_hugectr(it.table, it.keys, it.out);
  CHECK(it.has_stepped(other));
}

void a_buffer_that_is_too_short_is_refused() {
  Case it(Memory::device, nullptr);
  CHECK_THROWS(RECORE_INVALID_ARGUMENT, "out runs past the end",
               recore::Call().device("cuda").read(it.table, it.keys, {it.out.data(), 1u << 28}).run());
}

}  // namespace

int main() {
  cudaStream_t stream;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  for (const Memory memory : {Memory::device, Memory::managed, Memory::pooled}) {
    for (const cudaStream_t on : {stream, cudaStreamLegacy, cudaStreamPerThread})
      calls_follow_their_stream(memory, on);
  }
  for (const cudaStream_t on : {stream, cudaStreamLegacy, cudaStreamPerThread})
    a_cache_follows_the_stream(on);
  a_started_read_has_arrived_for_any_stream(stream);
  for (const Memory memory : {Memory::device, Memory::managed, Memory::pinned, Memory::pooled})
    the_hugectr_adapter_follows_the_default_stream(memory, stream);
  a_buffer_that_is_too_short_is_refused();
}

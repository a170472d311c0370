// The library's own kernels, compiled for the host. Their threads run one at a time, in a random order.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <numeric>

#include "standin.h"

#pragma GCC optimize("no-strict-aliasing")

#define __global__
#define __device__
#define __noinline__
#define __shared__ static

namespace {

struct {
  unsigned x, y;
} gridDim, blockIdx, blockDim, threadIdx;

// Where the lanes of a warp wait for one another, each is a fiber.
struct Warp {
  static constexpr unsigned SIZE = 32, STACK_BYTES = 32 << 10;

  ucontext_t scheduler, lanes[SIZE];
  alignas(16) char stacks[SIZE][STACK_BYTES];
  const Kernel* kernel;
  const void* argument;
  // One bit for each lane.
  unsigned waiting, votes, ballot;

  void run(unsigned first_thread);
} warp;

unsigned __ballot_sync(unsigned, bool vote) {
  if (!warp.kernel) abort();
  const unsigned lane = threadIdx.x % Warp::SIZE;
  warp.waiting |= 1u << lane, warp.votes |= unsigned(vote) << lane;
  swapcontext(&warp.lanes[lane], &warp.scheduler);
  return warp.ballot;
}

void Warp::run(unsigned first_thread) {
  for (unsigned lane = 0; lane < SIZE; ++lane) {
    getcontext(&lanes[lane]);
    lanes[lane].uc_stack = {stacks[lane], 0, STACK_BYTES}, lanes[lane].uc_link = &scheduler;
    makecontext(&lanes[lane], [] { warp.kernel->run_thread(warp.argument); }, 0);
  }
  do {
    waiting = votes = 0;
    const unsigned start = standin_random(), stride = standin_random() | 1;
    for (unsigned turn = 0; turn < SIZE; ++turn) {
      const unsigned lane = (start + turn * stride) % SIZE;
      threadIdx.x = first_thread + lane;
      swapcontext(&scheduler, &lanes[lane]);
    }
    ballot = votes;
  } while (waiting == ~0u);
  if (waiting) fprintf(stderr, "a lane of %s left while others waited for it\n", kernel->name), abort();
}

void __syncwarp() { __ballot_sync(~0u, false); }
unsigned __popc(unsigned bits) { return __builtin_popcount(bits); }
unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
// There are none for floats.
unsigned atomicAdd(unsigned* at, unsigned more) { return __atomic_fetch_add(at, more, __ATOMIC_RELAXED); }
unsigned atomicOr(unsigned* at, unsigned more) { return __atomic_fetch_or(at, more, __ATOMIC_RELAXED); }

}  // namespace

#include "../../librecore/cache/src/kernels/kernels.cu"
#include "../../librecore/copy/src/gpu/kernels.cu"

namespace {

void download_unless_lost(Transfer it) {
  download(it);
  if (standin_counts.loses_downloads) it.flags[0] &= ~DIRTY;
}

template <auto function, typename Argument>
constexpr Kernel kernel_of(const char* name, void (*)(Argument), bool uses_warps = false) {
  return {name, sizeof(Argument), [](const void* it) { function(*static_cast<const Argument*>(it)); },
          uses_warps};
}

#define KERNEL(name, ...) kernel_of<name>(#name, name, ##__VA_ARGS__)

constexpr Kernel KERNELS[] = {
    KERNEL(copy_blocks),
    KERNEL(upload),
    kernel_of<download_unless_lost>("download", download),
    KERNEL(gather),
    KERNEL(pack),
    KERNEL(list_terms),
    KERNEL(count_digits, true),
    KERNEL(sum_counts),
    KERNEL(place_pairs, true),
    KERNEL(begin_step),
    KERNEL(find_groups),
    KERNEL(sum_chunks),
    KERNEL(sum_groups),
    KERNEL(measure),
    KERNEL(judge_step),
    KERNEL(prepare_rows),
    KERNEL(update_rows),
};

}  // namespace

int standin_find_kernel(const Kernel** kernel, const char* module, const char* name) {
  for (const Kernel& it : KERNELS)
    if (strcmp(it.name, name) == 0 && strstr(module, name)) return *kernel = &it, SUCCESS;
  return INVALID_VALUE;
}

void standin_run_kernel(const Kernel* kernel, unsigned blocks, unsigned rows, unsigned threads,
                        const void* argument) {
  const size_t unit = kernel->uses_warps ? Warp::SIZE : 1, count = size_t(blocks) * rows * threads / unit;
  size_t at = standin_random() % count, stride = standin_random() % count;
  while (std::gcd(stride, count) != 1) ++stride;
  gridDim = {blocks, rows}, blockDim = {threads, 1};
  warp.kernel = kernel->uses_warps ? kernel : nullptr, warp.argument = argument;
  for (size_t turn = 0; turn < count; ++turn, at = (at + stride) % count) {
    const size_t block = at * unit / threads;
    blockIdx = {unsigned(block % blocks), unsigned(block / blocks)}, threadIdx.x = at * unit % threads;
    kernel->uses_warps ? warp.run(threadIdx.x) : kernel->run_thread(argument);
  }
}

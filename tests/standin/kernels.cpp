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

constexpr unsigned A_WARP = 32, A_BLOCK = 256;

// Threads that wait for one another. Each is a fiber.
struct Fibers {
  static constexpr unsigned STACK_BYTES = 32 << 10;

  ucontext_t scheduler, contexts[A_BLOCK];
  alignas(16) char stacks[A_BLOCK][STACK_BYTES];
  const Kernel* kernel;
  const void* argument;
  unsigned waiting, votes, ballot;

  // Gives a bit for each lane's vote.
  unsigned wait(unsigned together, bool vote) {
    if (together != kernel->together) abort();
    ++waiting, votes |= unsigned(vote) << threadIdx.x % A_WARP;
    swapcontext(&contexts[threadIdx.x % together], &scheduler);
    return ballot;
  }

  void run(unsigned first_thread);
} fibers;

void Fibers::run(unsigned first_thread) {
  const unsigned count = kernel->together;
  for (unsigned at = 0; at < count; ++at) {
    getcontext(&contexts[at]);
    contexts[at].uc_stack = {stacks[at], 0, STACK_BYTES}, contexts[at].uc_link = &scheduler;
    makecontext(&contexts[at], [] { fibers.kernel->run_thread(fibers.argument); }, 0);
  }
  do {
    waiting = votes = 0;
    const unsigned start = standin_random(), stride = standin_random() | 1;
    for (unsigned turn = 0; turn < count; ++turn) {
      const unsigned at = (start + turn * stride) % count;
      threadIdx.x = first_thread + at;
      swapcontext(&scheduler, &contexts[at]);
    }
    ballot = votes;
  } while (waiting == count);
  if (waiting) fprintf(stderr, "a thread of %s left while others waited for it\n", kernel->name), abort();
}

unsigned __ballot_sync(unsigned, bool vote) { return fibers.wait(A_WARP, vote); }
void __syncwarp() { fibers.wait(A_WARP, false); }
void __syncthreads() { fibers.wait(A_BLOCK, false); }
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
constexpr Kernel kernel_of(const char* name, void (*)(Argument), unsigned together = 1) {
  return {name, sizeof(Argument), [](const void* it) { function(*static_cast<const Argument*>(it)); },
          together};
}

#define KERNEL(name, ...) kernel_of<name>(#name, name, ##__VA_ARGS__)

constexpr Kernel KERNELS[] = {
    KERNEL(copy_blocks),
    KERNEL(upload),
    kernel_of<download_unless_lost>("download", download),
    KERNEL(gather),
    KERNEL(pack),
    KERNEL(list_terms),
    KERNEL(count_digits, A_WARP),
    KERNEL(sum_counts),
    KERNEL(place_pairs, A_WARP),
    KERNEL(begin_step),
    KERNEL(find_groups),
    KERNEL(sum_long_groups, A_BLOCK),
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
  const size_t unit = kernel->together, count = size_t(blocks) * rows * threads / unit;
  size_t at = standin_random() % count, stride = standin_random() % count;
  while (std::gcd(stride, count) != 1) ++stride;
  gridDim = {blocks, rows}, blockDim = {threads, 1};
  fibers.kernel = kernel, fibers.argument = argument;
  for (size_t turn = 0; turn < count; ++turn, at = (at + stride) % count) {
    const size_t block = at * unit / threads;
    blockIdx = {unsigned(block % blocks), unsigned(block / blocks)}, threadIdx.x = at * unit % threads;
    unit > 1 ? fibers.run(threadIdx.x) : kernel->run_thread(argument);
  }
}

// The library's own kernels, compiled for the host.
#include <stdlib.h>

#include "standin.h"

#define __global__
#define __device__

static struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;

#include "../../librecore/copy/src/gpu/kernels.cu"

// It reads the list only now, as a GPU would, and runs the last thread first.
extern "C" void standin_copy_blocks(const Launch* launch) {
  const size_t count = launch->arguments[1];
  const auto* given =
      reinterpret_cast<const Block*>(standin_content(launch->arguments[0], count * sizeof(Block)));
  auto* blocks = static_cast<Block*>(malloc(count * sizeof(Block)));
  for (size_t at = 0; at < count; ++at) {
    const auto [to, from, bytes] = given[at];
    blocks[at] = {standin_content(to, bytes), standin_content(from, bytes), bytes};
  }
  blockDim.x = launch->threads;
  for (blockIdx.x = launch->blocks; blockIdx.x--;)
    for (threadIdx.x = blockDim.x; threadIdx.x--;) copy_blocks(blocks, count);
  free(blocks);
}

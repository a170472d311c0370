// recore's GPU kernels. After a change, `make kernels` compiles kernels.ptx again.

using Address = unsigned long long;

constexpr unsigned WARP = 32;

struct Block {
  Address to, from, bytes;
};

struct alignas(16) Vector {
  unsigned words[4];
};

template <typename Unit>
__device__ void copy_units(Block block, unsigned lane) {
  Unit* __restrict__ to = reinterpret_cast<Unit*>(block.to);
  const Unit* __restrict__ from = reinterpret_cast<const Unit*>(block.from);
  for (unsigned at = lane; at < unsigned(block.bytes / sizeof(Unit)); at += WARP) to[at] = from[at];
}

// A warp copies each block, in the widest units that fit. No destination overlaps anything else.
extern "C" __global__ void copy_blocks(const Block* blocks, Address count) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, lane = thread % WARP;
  if (thread / WARP >= count) return;
  const Block block = blocks[thread / WARP];
  const Address bits = block.to | block.from | block.bytes;
  if (bits % sizeof(Vector) == 0) {
    copy_units<Vector>(block, lane);
  } else if (bits % sizeof(unsigned) == 0) {
    copy_units<unsigned>(block, lane);
  } else {
    copy_units<char>(block, lane);
  }
}

// The copiers' kernel. After a change, `make kernels` compiles kernels.ptx again.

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

struct Blocks {
  const Block* blocks;
  Address count;
};

// A warp copies each block, in the widest units that fit. No destination overlaps anything else.
extern "C" __global__ void copy_blocks(Blocks list) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, lane = thread % WARP;
  if (thread / WARP >= list.count) return;
  const Block block = list.blocks[thread / WARP];
  const Address bits = block.to | block.from | block.bytes;
  if (bits % sizeof(Vector) == 0) {
    copy_units<Vector>(block, lane);
  } else if (bits % sizeof(unsigned) == 0) {
    copy_units<unsigned>(block, lane);
  } else {
    copy_units<char>(block, lane);
  }
}

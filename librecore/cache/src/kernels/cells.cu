// What all the kernels share: how a slot holds a row, and how threads divide rows among them.
//
// The files of this folder are one program, in the order of kernels.cu. It does the host's arithmetic in the
// host's order, so it must be compiled without fused multiply-adds.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// The slot of a padding key.
constexpr u32 NO_SLOT = ~0u;

enum : u32 { F32, F16, BF16, INT8 };
enum : u32 { EXISTS = 1, DIRTY = 2 };

struct Header {
  u64 key;
  u32 flags, unused;
};

// A slot has a header, and a cell with the row's values and then its state.
struct Cells {
  char* start;
  Header* headers;
  u64 cell_bytes;
};

// The values are padded to 16 bytes. An int8 row's state is its scale and its offset.
struct Shape {
  u32 dtype, width, state_width, state_offset;
};

// Four adjacent columns, which is what a thread takes at a time.
struct alignas(16) Quad {
  float at[4];
};

struct alignas(8) Halves {
  u16 at[4];
};

struct alignas(4) Levels {
  u8 at[4];
};

// 2^shift adjacent threads take each row. They share nothing, so they need not be in one warp.
struct Team {
  u64 row;
  u32 rank, size;

  __device__ explicit Team(u32 shift) : size(1u << shift) {
    const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    row = thread >> shift, rank = u32(thread) & (size - 1);
  }
};

#define EACH_LANE(lane) _Pragma("unroll") for (u32 lane = 0; lane < 4; ++lane)
#define EACH_QUAD(column, team, width) \
  for (u32 column = 4 * (team).rank; column < (width); column += 4 * (team).size)

__device__ inline u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }
__device__ inline bool is_finite(float value) { return magnitude_bits(value) < 0x7f800000; }

// Columns past the row's end read as zeros.
__device__ inline Quad load(const float* row, u32 column, u32 width) {
  if (column + 4 <= width && u64(row) % sizeof(Quad) == 0)
    return *reinterpret_cast<const Quad*>(row + column);
  Quad quad;
  EACH_LANE(lane) quad.at[lane] = column + lane < width ? row[column + lane] : 0.0f;
  return quad;
}

__device__ inline void store(float* row, u32 column, u32 width, Quad quad) {
  if (column + 4 <= width && u64(row) % sizeof(Quad) == 0) {
    *reinterpret_cast<Quad*>(row + column) = quad;
    return;
  }
  EACH_LANE(lane) if (column + lane < width) row[column + lane] = quad.at[lane];
}

__device__ inline char* cell_of(Cells cells, u32 slot) { return cells.start + slot * cells.cell_bytes; }

__device__ inline float* state_of(char* cell, Shape shape) {
  return reinterpret_cast<float*>(cell + shape.state_offset);
}

// As float32's bits: float16's largest value, its least normal one, and the difference of the two biases.
constexpr u32 F16_MAX = 0x477fe000, F16_NORMAL = 113 << 23, F16_BIAS = 112 << 23, BF16_MAX = 0x7f7f0000;

__device__ inline float widen(u32 dtype, u32 half) {
  if (dtype == BF16) return __uint_as_float(half << 16);
  const u32 rest = (half & 0x7fff) << 13;
  const u32 subnormal = __float_as_uint(__uint_as_float(rest | F16_NORMAL) - __uint_as_float(F16_NORMAL));
  const u32 normal = rest + (rest >= 0x7c00 << 13 ? 2 * F16_BIAS : F16_BIAS);
  return __uint_as_float((half & 0x8000) << 16 | (rest < 1 << 23 ? subnormal : normal));
}

// Rounds stochastically. A value that the type holds stays as it is, whatever the noise.
__device__ inline u16 narrow(u32 dtype, float value, u32 noise) {
  const u32 magnitude = magnitude_bits(value), sign = __float_as_uint(value) >> 16 & 0x8000;
  const u32 is_nan = magnitude > 0x7f800000, largest = dtype == BF16 ? BF16_MAX : F16_MAX;
  if (!is_finite(value)) return sign | (dtype == BF16 ? 0x7f80 | is_nan << 6 : 0x7c00 | is_nan << 9);
  const u32 finite = magnitude < largest ? magnitude : largest;
  if (dtype == BF16) return sign | (finite + (noise >> 16)) >> 16;
  const u32 subnormal = __float_as_uint(__uint_as_float(finite) + __uint_as_float(F16_NORMAL)) - F16_NORMAL;
  return sign | ((noise >> 19) + (finite >= F16_NORMAL ? finite - F16_BIAS : subnormal)) >> 13;
}

__device__ inline Quad load_values(char* cell, Shape shape, u32 column) {
  if (shape.dtype == F32) return reinterpret_cast<const Quad*>(cell)[column / 4];
  Quad quad;
  if (shape.dtype == INT8) {
    const Levels levels = reinterpret_cast<const Levels*>(cell)[column / 4];
    const float scale = state_of(cell, shape)[0], offset = state_of(cell, shape)[1];
    EACH_LANE(lane) quad.at[lane] = offset + scale * float(levels.at[lane]);
  } else {
    const Halves halves = reinterpret_cast<const Halves*>(cell)[column / 4];
    EACH_LANE(lane) quad.at[lane] = widen(shape.dtype, halves.at[lane]);
  }
  return quad;
}

__device__ inline u32 mix32(u32 x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// A row's stream of noise for one step.
__device__ inline u64 random_stream(u64 seed, u64 key) {
  u64 x = key ^ seed;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// An int8 row's values are given as its levels.
__device__ inline void store_values(char* cell, Shape shape, u32 column, Quad quad, u64 stream) {
  if (shape.dtype == F32) {
    reinterpret_cast<Quad*>(cell)[column / 4] = quad;
  } else if (shape.dtype == INT8) {
    Levels levels;
    EACH_LANE(lane) levels.at[lane] = u8(quad.at[lane]);
    reinterpret_cast<Levels*>(cell)[column / 4] = levels;
  } else {
    Halves halves;
    EACH_LANE(lane) {
      const u32 noise = mix32(mix32(u32(stream) + (column + lane) * 0x9e3779b9) ^ u32(stream >> 32));
      halves.at[lane] = narrow(shape.dtype, quad.at[lane], noise);
    }
    reinterpret_cast<Halves*>(cell)[column / 4] = halves;
  }
}

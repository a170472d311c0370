// A stable radix sort of a step's occurrences by slot. It puts equal keys side by side, in the order that
// they came, so that their sum needs no atomics and is the same on every run.
//
// A pass sorts by one byte. A warp of 32 lanes takes each tile; on an AMD GPU, that may be half of a
// wavefront.

#if defined(__HIP_DEVICE_COMPILE__)
#define BALLOT(is_set) u32(__ballot(is_set) >> (__lane_id() & 32))
#define SYNC_WARP() (__threadfence_block(), __builtin_amdgcn_wave_barrier(), __threadfence_block())
#elif defined(__HIPCC_RTC__)
#define BALLOT(is_set) 0u
#define SYNC_WARP()
#else
#define BALLOT(is_set) __ballot_sync(~0u, is_set)
#define SYNC_WARP() __syncwarp()
#endif

constexpr u32 LANES = 32, WARPS = 8, DIGITS = 256, TILE = 1024;

struct Pass {
  const Pair* from;
  Pair* to;
  // For each tile and digit: how many the tile has, and how many the tiles before it have. The totals follow.
  u32 *counts, *before;
  u32 count, tiles, shift;
};

__device__ inline u32 digit_of(Pair pair, u32 shift) { return pair.slot >> shift & (DIGITS - 1); }

extern "C" __global__ void count_digits(Pass pass) {
  __shared__ u32 of_block[WARPS][DIGITS];
  u32* counts = of_block[threadIdx.x / LANES];
  const u32 tile = blockIdx.x * WARPS + threadIdx.x / LANES, lane = threadIdx.x % LANES;
  if (tile >= pass.tiles) return;
  for (u32 digit = lane; digit < DIGITS; digit += LANES) counts[digit] = 0;
  SYNC_WARP();
#pragma unroll 8
  for (u32 at = tile * TILE + lane; at < (tile + 1) * TILE; at += LANES)
    if (at < pass.count) atomicAdd(&counts[digit_of(pass.from[at], pass.shift)], 1u);
  SYNC_WARP();
  for (u32 digit = lane; digit < DIGITS; digit += LANES) pass.counts[tile * DIGITS + digit] = counts[digit];
}

// A thread takes each digit. It loads many counts before it stores any, so that the loads overlap.
extern "C" __global__ void sum_counts(Pass pass) {
  constexpr u32 RUN = 64;
  u32 total = 0;
  for (u32 first = 0; first <= pass.tiles; first += RUN) {
    u32 counts[RUN];
#pragma unroll
    for (u32 at = 0; at < RUN; ++at)
      counts[at] = first + at < pass.tiles ? pass.counts[(first + at) * DIGITS + threadIdx.x] : 0;
#pragma unroll
    for (u32 at = 0; at < RUN; total += counts[at++])
      if (first + at <= pass.tiles) pass.before[(first + at) * DIGITS + threadIdx.x] = total;
  }
}

extern "C" __global__ void place_pairs(Pass pass) {
  __shared__ u32 of_block[WARPS][DIGITS];
  u32* places = of_block[threadIdx.x / LANES];
  const u32 tile = blockIdx.x * WARPS + threadIdx.x / LANES, lane = threadIdx.x % LANES;
  if (tile >= pass.tiles) return;
  const u32 *totals = pass.before + pass.tiles * DIGITS, first_digit = lane * (DIGITS / LANES);
  u32 smaller = 0;
  for (u32 digit = 0; digit < first_digit; ++digit) smaller += totals[digit];
  for (u32 digit = first_digit; digit < first_digit + DIGITS / LANES; smaller += totals[digit++])
    places[digit] = smaller + pass.before[tile * DIGITS + digit];

  for (u32 first = tile * TILE; first < (tile + 1) * TILE && first < pass.count; first += LANES) {
    const bool is_there = first + lane < pass.count;
    const Pair pair = is_there ? pass.from[first + lane] : Pair{};
    const u32 digit = digit_of(pair, pass.shift);
    // The lanes that have this one's digit.
    u32 equal = BALLOT(is_there);
#pragma unroll
    for (u32 bit = 1; bit < DIGITS; bit *= 2) {
      const u32 set = BALLOT((digit & bit) != 0);
      equal &= digit & bit ? set : ~set;
    }
    const u32 rank = __popc(equal & ((1u << lane) - 1));
    SYNC_WARP();
    const u32 place = places[digit] + rank;
    SYNC_WARP();
    if (is_there) pass.to[place] = pair;
    if (is_there && rank == 0) places[digit] += __popc(equal);
  }
}

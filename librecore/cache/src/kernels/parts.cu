// The kernels that go through a call's parts: blockIdx.y is the part, and a team takes each of its rows.

constexpr u32 MAX_PARTS = 32;

enum : u32 { MEAN = 1, MISSING_ZEROS = 2, HAS_PADDING = 4 };

struct Part {
  // One for each key.
  const u32* slots;
  // Null if each key is a row of its own.
  const u32* offsets;
  // Null if all are 1.
  const float* weights;
  // The caller's results or gradients, and where `pack` copies them.
  float *rows, *packed;
  u64 stride;
  Shape shape;
  u32 row_count, flags, shift;
  // In a step: the number of the part's first key and that of its table, and what multiplies its gradients.
  u32 first, table;
  float scale;
};

// An occurrence of a key in a step.
struct alignas(8) Pair {
  u32 slot, number;
};

// What an occurrence adds to its key's gradient.
struct alignas(16) Term {
  const float* gradient;
  float weight;
  u32 table;
};

struct Parts {
  Cells cells;
  Pair* pairs;
  Term* terms;
  Part parts[MAX_PARTS];
};

// The keys of one of the part's rows.
struct Bag {
  u32 start, end;

  __device__ Bag(const Part& part, u32 row)
      : start(part.offsets ? part.offsets[row] : row), end(part.offsets ? part.offsets[row + 1] : row + 1) {}

  // What its sum is divided by.
  __device__ float divisor(const Part& part) const {
    u32 count = part.flags & MEAN ? end - start : 0;
    if (count && part.flags & HAS_PADDING)
      for (u32 at = start; at < end; ++at) count -= part.slots[at] == NO_SLOT;
    return count > 1 ? float(count) : 1.0f;
  }
};

// Reads a row for each key, or pools one for each bag.
extern "C" __global__ void gather(Parts all) {
  const Part part = all.parts[blockIdx.y];
  const Team team(part.shift);
  if (team.row >= part.row_count) return;
  const Bag bag(part, u32(team.row));
  const float divisor = bag.divisor(part);
  EACH_QUAD(column, team, part.shape.width) {
    Quad sum = {};
#pragma unroll 4
    for (u32 at = bag.start; at < bag.end; ++at) {
      const u32 slot = part.slots[at];
      if (slot == NO_SLOT || (part.flags & MISSING_ZEROS && !(all.cells.headers[slot].flags & EXISTS)))
        continue;
      const Quad row = load_values(cell_of(all.cells, slot), part.shape, column);
      const float weight = part.weights ? part.weights[at] : 1.0f;
      EACH_LANE(lane) sum.at[lane] = part.offsets ? sum.at[lane] + weight * row.at[lane] : row.at[lane];
    }
    if (divisor != 1.0f) EACH_LANE(lane) sum.at[lane] /= divisor;
    store(part.rows + team.row * part.stride, column, part.shape.width, sum);
  }
}

// Copies gradients that must outlast their call.
extern "C" __global__ void pack(Parts all) {
  const Part part = all.parts[blockIdx.y];
  const Team team(part.shift);
  const u32 width = part.shape.width;
  if (team.row >= part.row_count) return;
  EACH_QUAD(column, team, width)
  store(part.packed + team.row * width, column, width,
        load(part.rows + team.row * part.stride, column, width));
}

// Here the team divides the bag's keys, and not its columns.
extern "C" __global__ void list_terms(Parts all) {
  const Part part = all.parts[blockIdx.y];
  const Team team(part.shift);
  if (team.row >= part.row_count) return;
  const Bag bag(part, u32(team.row));
  const float share = part.scale / bag.divisor(part);
  for (u32 at = bag.start + team.rank; at < bag.end; at += team.size) {
    const float weight = part.weights ? share * part.weights[at] : share;
    all.pairs[part.first + at] = Pair{part.slots[at], part.first + at};
    all.terms[part.first + at] = Term{part.rows + team.row * part.stride, weight, part.table};
  }
}

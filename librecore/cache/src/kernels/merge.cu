// Summing the gradients of equal keys, once their occurrences are sorted.
//
// Every key's terms are added one by one, in their order, so that the sum has the host's bits. A team takes
// each key, unless that has more than LONG occurrences. Then whole blocks load its terms, for a few threads
// to add.

constexpr u32 LONG = 128;

// What a table does with a gradient that is not finite.
enum : u32 { REFUSE, SKIP, ALLOW };

// A table's part in a step, as the host gives it.
struct TableStep {
  Shape shape;
  u32 on_nonfinite;
  // The host cannot know how many of the steps before this one the table took, and so which number this one
  // has. It gives a rule for each case. `untaken` counts on the device the steps that were not taken, of
  // which the host knows `known_untaken`.
  u32 first_rule, rule_count, known_untaken;
  u32* untaken;
};

struct Table {
  TableStep step;
  Rule rule;
  u32 is_nonfinite, takes_step;
};

enum : u32 { NONFINITE = 1, LARGE = 2, UNCHANGED = 4 };

// One key's occurrences. Groups come in no particular order.
struct alignas(16) Group {
  u32 start, end, slot, table, flags;
  // The size at which its gradient is clipped, and its learning rate.
  float limit, lr;
};

struct Counts {
  u32 groups, long_groups;
};

struct Step {
  Cells cells;
  // These three are pinned. There is a verdict for each table.
  const TableStep* given;
  const Rule* rules;
  u32* verdicts;
  Table* tables;
  Counts* counts;
  const Pair* pairs;
  const Term* terms;
  Term* sorted_terms;
  Group* groups;
  // The numbers of the long ones.
  u32* long_groups;
  // `stride` floats for each group: its sum, and at `squares`, unless that is 0, the sum of the squares.
  float* sums;
  u32 table_count, pair_count, stride, squares, shift;
};

extern "C" __global__ void begin_step(Step step) {
  const u64 number = Team(0).row;
  if (number == 0) *step.counts = Counts{};
  if (number >= step.table_count) return;
  const TableStep given = step.given[number];
  const u32 missed = given.rule_count > 1 ? *given.untaken - given.known_untaken : 0;
  step.tables[number] = Table{given, step.rules[given.first_rule + missed], 0, 0};
}

// A thread takes each occurrence, and the first of a key makes its group.
extern "C" __global__ void find_groups(Step step) {
  const u64 start = Team(0).row;
  if (start >= step.pair_count) return;
  const Pair pair = step.pairs[start];
  const Term term = step.sorted_terms[start] = step.terms[pair.number];
  if (pair.slot == NO_SLOT || (start > 0 && step.pairs[start - 1].slot == pair.slot)) return;
  const auto has = [&](u32 offset) {
    return start + offset < step.pair_count && step.pairs[start + offset].slot == pair.slot;
  };
  u32 last = 0, leap = 1;
  for (; has(last + leap); leap *= 2) last += leap;
  for (; leap > 0; leap /= 2) last += has(last + leap) ? leap : 0;

  const u32 number = atomicAdd(&step.counts->groups, 1u);
  step.groups[number] = Group{u32(start), u32(start) + last + 1, pair.slot, term.table};
  if (last >= LONG) step.long_groups[atomicAdd(&step.counts->long_groups, 1u)] = number;
}

struct Sums {
  Quad values, squares;
};

// It loads several terms before it adds any, so that the loads overlap.
__device__ inline Sums sum_terms(const Term* terms, u32 count, u32 column, u32 width) {
  constexpr u32 RUN = 4;
  Sums sums = {{{-0.0f, -0.0f, -0.0f, -0.0f}}, {}};
  for (u32 first = 0; first < count; first += RUN) {
    Term run[RUN];
    Quad gradients[RUN];
#pragma unroll
    for (u32 at = 0; at < RUN; ++at)
      if (first + at < count) run[at] = terms[first + at];
#pragma unroll
    for (u32 at = 0; at < RUN; ++at)
      if (first + at < count) gradients[at] = load(run[at].gradient, column, width);
#pragma unroll
    for (u32 at = 0; at < RUN; ++at) {
      if (first + at < count) EACH_LANE(lane) {
          const float value = run[at].weight * gradients[at].at[lane];
          sums.values.at[lane] += value, sums.squares.at[lane] += value * value;
        }
    }
  }
  return sums;
}

__device__ inline Sums load_sums(const Step& step, u64 number, u32 column) {
  const Quad* start = reinterpret_cast<const Quad*>(step.sums + number * step.stride + column);
  return {start[0], step.squares ? start[step.squares / 4] : Quad{}};
}

__device__ inline void store_sums(const Step& step, u64 number, u32 column, Sums sums) {
  Quad* start = reinterpret_cast<Quad*>(step.sums + number * step.stride + column);
  start[0] = sums.values;
  if (step.squares) start[step.squares / 4] = sums.squares;
}

// A block takes SLICE columns of a long group. While some threads add one round of terms, the gradients of
// the next are on their way, and so are the terms of the round after.
extern "C" __global__ void sum_long_groups(Step step) {
  constexpr u32 SLICE = 8, RUN = 4, LOADERS = 128, ROUND = RUN * LOADERS;
  // The extra quad puts the columns in different banks.
  __shared__ Quad staged[SLICE][ROUND / 4 + 1];
  const u32 slices = ((step.squares ? step.squares : step.stride) + SLICE - 1) / SLICE;
  const u32 loader = threadIdx.x / 2, own_quad = threadIdx.x % 2 * 4;
  for (u64 item = blockIdx.x; item < u64(step.counts->long_groups) * slices; item += gridDim.x) {
    const u32 number = step.long_groups[item / slices], first_column = u32(item % slices) * SLICE;
    const Group group = step.groups[number];
    const u32 width = step.tables[group.table].step.shape.width;
    if (first_column >= width) continue;
    Term terms[RUN] = {};
    Quad gradients[RUN] = {};
    float weights[RUN] = {}, sum = threadIdx.x < SLICE ? -0.0f : 0.0f;
    for (u32 first = group.start; first < group.end + 2 * ROUND; first += ROUND) {
#pragma unroll
      for (u32 run = 0; run < RUN; ++run) {
        const u32 at = run * LOADERS + loader;
        EACH_LANE(lane) staged[own_quad + lane][at / 4].at[at % 4] = weights[run] * gradients[run].at[lane];
        // Adding -0 changes no sum.
        weights[run] = terms[run].gradient ? terms[run].weight : -0.0f;
        gradients[run] =
            terms[run].gradient ? load(terms[run].gradient, first_column + own_quad, width) : Quad{};
        terms[run] = first + at < group.end ? step.sorted_terms[first + at] : Term{};
      }
      if (first < group.start + 2 * ROUND) continue;
      __syncthreads();
      if (threadIdx.x < 2 * SLICE) {
        const u32 left = group.end + 2 * ROUND - first, count = left < ROUND ? left : ROUND;
#pragma unroll 8
        for (u32 at = 0; at < (count + 3) / 4; ++at) {
          const Quad values = staged[threadIdx.x % SLICE][at];
          EACH_LANE(lane) sum += values.at[lane] * (threadIdx.x < SLICE ? 1.0f : values.at[lane]);
        }
      }
      __syncthreads();
    }
    const u32 column = first_column + threadIdx.x % SLICE;
    if (column < width && threadIdx.x < (step.squares ? 2 : 1) * SLICE)
      step.sums[u64(number) * step.stride + threadIdx.x / SLICE * step.squares + column] = sum;
  }
}

// Also adds weight decay, and marks the gradients that are not finite, or so large that a step might
// overflow.
extern "C" __global__ void sum_groups(Step step) {
  const Team team(step.shift);
  if (team.row >= step.counts->groups) return;
  Group& group = step.groups[team.row];
  Table& table = step.tables[group.table];
  const Shape shape = table.step.shape;
  const float weight_decay = table.rule.weight_decay, safe = table.rule.safe_gradient;
  const u32 count = group.end - group.start;
  u32 flags = 0;
  EACH_QUAD(column, team, shape.width) {
    Sums sums = count > LONG ? load_sums(step, team.row, column)
                             : sum_terms(step.sorted_terms + group.start, count, column, shape.width);
    const Quad row =
        weight_decay != 0.0f ? load_values(cell_of(step.cells, group.slot), shape, column) : Quad{};
    EACH_LANE(lane) {
      float &value = sums.values.at[lane], &square = sums.squares.at[lane];
      if (column + lane >= shape.width) value = square = 0.0f;
      if (!is_finite(value)) flags |= NONFINITE;
      if (weight_decay != 0.0f && column + lane < shape.width) value += weight_decay * row.at[lane];
      if (!(fabsf(value) < safe) || (step.squares && !(square < safe * safe))) flags |= LARGE;
    }
    store_sums(step, team.row, column, sums);
  }
  if (flags) atomicOr(&group.flags, flags);
  if (flags & NONFINITE) atomicOr(&table.is_nonfinite, 1u);
}

struct Norm {
  Step step;
  double order;
  // Pinned: for each team, the sum of the magnitudes to that power, or for an infinite order, the largest.
  double* results;
};

// Each thread gives one result. A gradient that is not finite makes them NaN.
extern "C" __global__ void measure(Norm norm) {
  const Step& step = norm.step;
  const bool is_largest = norm.order > 1e300;
  double total = 0.0;
  for (Team team(step.shift); team.row < step.counts->groups; team.row += teams_in_grid(step.shift)) {
    const Table& table = step.tables[step.groups[team.row].table];
    EACH_QUAD(column, team, table.step.shape.width) {
      const Quad sum = load_sums(step, team.row, column).values;
      for (const float value : sum.at) {
        const double size = fabs(double(value));
        if (is_largest) {
          total = size > total ? size : total;
        } else {
          total += norm.order == 2.0 ? size * size : norm.order == 1.0 ? size : pow(size, norm.order);
        }
      }
    }
    if (table.is_nonfinite) total = __uint_as_float(0x7fc00000);
  }
  norm.results[Team(0).row] = total;
}

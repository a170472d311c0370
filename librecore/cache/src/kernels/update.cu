// Moving each key of a step once, by its summed gradient.

// What became of a table's step. If one is at FAULT, the others are REFUSED with it.
enum : u32 { TAKEN, SKIPPED, FAULT, REFUSED };

// One thread runs it.
extern "C" __global__ void judge_step(Step step) {
  if (Team(0).row != 0) return;
  const auto objects = [](const Table& table, u32 how) {
    return table.is_nonfinite && table.step.on_nonfinite == how;
  };
  bool is_refused = false;
  for (u32 at = 0; at < step.table_count; ++at) is_refused |= objects(step.tables[at], REFUSE);
  for (u32 at = 0; at < step.table_count; ++at) {
    Table& table = step.tables[at];
    const u32 verdict = objects(table, REFUSE) ? FAULT
                        : is_refused           ? REFUSED
                        : objects(table, SKIP) ? SKIPPED
                                               : TAKEN;
    step.verdicts[at] = verdict, table.takes_step = verdict == TAKEN;
    if (verdict != TAKEN) ++*table.step.untaken;
  }
}

// Of a gradient that is clipped at `limit`. It adds in 16 lanes, as the host does.
__device__ inline float mean_square(const float* gradient, u32 width, float limit) {
  float lanes[16] = {};
  u32 column = 0;
  for (; column + 16 <= width; column += 16) {
#pragma unroll
    for (u32 first = 0; first < 16; first += 4) {
      const Quad quad = *reinterpret_cast<const Quad*>(gradient + column + first);
      EACH_LANE(lane) lanes[first + lane] += clip(quad.at[lane], limit) * clip(quad.at[lane], limit);
    }
  }
  EACH_LANE(lane) lanes[lane] = (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 4] + lanes[lane + 12]);
  float sum = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  for (; column < width; ++column) sum += clip(gradient[column], limit) * clip(gradient[column], limit);
  return sum / float(width);
}

// Four columns of a row, with their state. Row-wise Adagrad's is not among that.
struct Columns {
  Quad values, state[MAX_BUFFERS];
  u32 buffers;

  __device__ Columns(char* cell, Shape shape, const Rule& rule, u32 column)
      : values(load_values(cell, shape, column)), buffers(0) {
#pragma unroll
    for (u32 at = 0; at < MAX_BUFFERS; ++at) {
      const bool is_there = rule.formula != ROW_WISE_ADAGRAD && at * shape.width < shape.state_width;
      state[at] = is_there ? load(state_of(cell, shape) + at * shape.width, column, shape.width) : Quad{};
      buffers += is_there;
    }
  }

  __device__ void update(const Rule& rule, float lr, Sums sums, float limit) {
    EACH_LANE(lane) {
      const Column old = {values.at[lane], state[0].at[lane], state[1].at[lane], state[2].at[lane]};
      const Column now = updated(rule, lr, old, clip(sums.values.at[lane], limit),
                                 clip(sums.squares.at[lane], limit * limit));
      values.at[lane] = now.w, state[0].at[lane] = now.a, state[1].at[lane] = now.b,
      state[2].at[lane] = now.c;
    }
  }
};

// The bits of the largest magnitudes in a row. As integers they keep their order, with NaN above infinity.
struct Sizes {
  u32 values, state;

  __device__ static void include(u32& largest, Quad quad, u32 count) {
    EACH_LANE(lane)
    if (lane < count && magnitude_bits(quad.at[lane]) > largest) largest = magnitude_bits(quad.at[lane]);
  }

  __device__ void include(const Columns& columns, u32 count) {
    include(values, columns.values, count);
#pragma unroll
    for (u32 at = 0; at < MAX_BUFFERS; ++at)
      include(state, columns.state[at], at < columns.buffers ? count : 0);
  }
};

// Sets the group's rate for a gradient that is clipped at its limit, and gives row-wise Adagrad's new sum.
__device__ inline float set_rate(const Step& step, u64 number, Group& group) {
  const Table& table = step.tables[group.table];
  group.lr = table.rule.lr;
  if (table.rule.formula != ROW_WISE_ADAGRAD) return 0.0f;
  const float sum = *state_of(cell_of(step.cells, group.slot), table.step.shape) +
                    mean_square(step.sums + number * step.stride, table.step.shape.width, group.limit);
  group.lr /= sqrtf(sum) + table.rule.eps;
  return sum;
}

// As the engine's `apply_clipped`: halves the group's limit until the row and its state would stay finite.
__device__ inline void find_limit(const Step& step, u64 number, Group& group) {
  constexpr u32 LARGEST = 0x7f7fffff, LARGEST_MOMENTUM = (127 + 90) << 23;
  const Rule& rule = step.tables[group.table].rule;
  const Shape shape = step.tables[group.table].step.shape;
  char* cell = cell_of(step.cells, group.slot);
  for (;;) {
    Sizes before = {0, rule.formula == ROW_WISE_ADAGRAD ? magnitude_bits(*state_of(cell, shape)) : 0};
    Sizes after = {0, magnitude_bits(set_rate(step, number, group))}, given = {};
    for (u32 column = 0; column < shape.width; column += 4) {
      const Sums sums = load_sums(step, number, column);
      Columns columns(cell, shape, rule, column);
      before.include(columns, shape.width - column);
      columns.update(rule, group.lr, sums, group.limit);
      after.include(columns, shape.width - column);
      Sizes::include(given.values, sums.values, 4), Sizes::include(given.state, sums.squares, 4);
    }
    const bool has_momentum = rule.formula == MOMENTUM || rule.formula == KERAS_MOMENTUM;
    const u32 most = !has_momentum                     ? LARGEST
                     : before.state > LARGEST_MOMENTUM ? before.state
                                                       : LARGEST_MOMENTUM;
    if (before.values > LARGEST || before.state > LARGEST || (after.values <= LARGEST && after.state <= most))
      return;
    if (group.limit == 0.0f) break;
    const bool uses_squares = rule.formula > KERAS_MOMENTUM;
    const float square = uses_squares ? clip(__uint_as_float(given.state), group.limit * group.limit) : 0.0f;
    const float size = fmaxf(__uint_as_float(given.values), sqrtf(square));
    group.limit = fminf(fminf(group.limit, size), __uint_as_float(LARGEST)) / 2.0f;
  }
  group.flags |= UNCHANGED;
}

// A thread takes each group, for all that concerns its row as a whole.
extern "C" __global__ void prepare_rows(Step step) {
  const u64 number = Team(0).row;
  if (number >= step.counts->groups) return;
  Group group = step.groups[number];
  const Table& table = step.tables[group.table];
  if (!table.takes_step) return;
  step.cells.headers[group.slot].flags = EXISTS | DIRTY;
  group.limit = __uint_as_float(0x7f800000);
  // A table that allows a gradient that is not finite gets its result.
  if (group.flags == LARGE) find_limit(step, number, group);
  const float sum = set_rate(step, number, group);
  if (table.rule.formula == ROW_WISE_ADAGRAD && !(group.flags & UNCHANGED))
    *state_of(cell_of(step.cells, group.slot), table.step.shape) = sum;
  step.groups[number] = group;
}

extern "C" __global__ void update_rows(Step step) {
  const Team team(step.shift);
  if (team.row >= step.counts->groups) return;
  const Group group = step.groups[team.row];
  const Table& table = step.tables[group.table];
  if (!table.takes_step || group.flags & UNCHANGED) return;
  const Shape shape = table.step.shape;
  char* cell = cell_of(step.cells, group.slot);
  const u64 stream =
      shape.dtype == F32 ? 0 : random_stream(table.rule.rounding_seed, step.cells.headers[group.slot].key);
  EACH_QUAD(column, team, shape.width) {
    Columns columns(cell, shape, table.rule, column);
    columns.update(table.rule, group.lr, load_sums(step, team.row, column), group.limit);
    store_values(cell, shape, column, columns.values, stream);
#pragma unroll
    for (u32 at = 0; at < MAX_BUFFERS; ++at)
      if (at < columns.buffers)
        store(state_of(cell, shape) + at * shape.width, column, shape.width, columns.state[at]);
  }
}

// Moving rows between slots and pinned memory. Few blocks run these, since they mostly wait for the bus.

// One table's rows. The arrays are pinned, with an entry for each row.
struct Transfer {
  Cells cells;
  Shape shape;
  float *rows, *state;
  u64* keys;
  const u32* slots;
  u8* flags;
  u32 count, shift;
};

__device__ inline u64 teams_in_grid(u32 shift) { return u64(gridDim.x) * blockDim.x >> shift; }

extern "C" __global__ void upload(Transfer it) {
  const u32 width = it.shape.width, state_width = it.shape.state_width;
  for (Team team(it.shift); team.row < it.count; team.row += teams_in_grid(it.shift)) {
    const u32 slot = it.slots[team.row];
    char* cell = cell_of(it.cells, slot);
    EACH_QUAD(column, team, width)
    store_values(cell, it.shape, column, load(it.rows + team.row * width, column, width), 0);
    EACH_QUAD(column, team, state_width) {
      const Quad state = load(it.state + team.row * state_width, column, state_width);
      store(state_of(cell, it.shape), column, state_width, state);
    }
  }
  // A thread for each, so that they cross the bus many at a time.
  for (Team team(0); team.row < it.count; team.row += teams_in_grid(0))
    it.cells.headers[it.slots[team.row]] = Header{it.keys[team.row], it.flags[team.row], 0};
}

// Gives each row's flags, and marks it clean.
extern "C" __global__ void download(Transfer it) {
  const u32 width = it.shape.width, state_width = it.shape.state_width;
  for (Team team(it.shift); team.row < it.count; team.row += teams_in_grid(it.shift)) {
    char* cell = cell_of(it.cells, it.slots[team.row]);
    EACH_QUAD(column, team, width)
    store(it.rows + team.row * width, column, width, load_values(cell, it.shape, column));
    EACH_QUAD(column, team, state_width) {
      const Quad state = load(state_of(cell, it.shape), column, state_width);
      store(it.state + team.row * state_width, column, state_width, state);
    }
  }
  for (Team team(0); team.row < it.count; team.row += teams_in_grid(0)) {
    u32& flags = it.cells.headers[it.slots[team.row]].flags;
    it.flags[team.row] = u8(flags);
    flags &= ~DIRTY;
  }
}

//! How the cache's memory is divided into slots, and which tables are write-back.

use recore_engine::{DType, Format};

use crate::context::Context;
use crate::directory::MAX_SLOTS;
use crate::kernels::{Cells, HEADER_BYTES, Shape};

/// The unit in which a GPU reads its memory.
const SECTOR: usize = 32;

/// What decides the layout, besides the tables' settings.
#[derive(Clone, Copy)]
pub struct Policy {
    /// Whether the store has no other writer, and will take any row that is written back.
    pub may_write_back: bool,
    /// Until a gradient comes, slots have no room for optimizer state.
    pub has_trained: bool,
}

#[derive(Clone, Copy)]
pub struct TableLayout {
    pub shape: Shape,
    pub writes_back: bool,
    /// Whether a slot has all that a step needs.
    pub has_state: bool,
}

/// Every slot has room for a row of any of the tables. It changes only while the cache is empty.
pub struct Layout {
    pub tables: Vec<TableLayout>,
    pub cells: Cells,
    pub slots: usize,
}

impl Layout {
    pub fn new(context: &Context, policy: Policy) -> Self {
        let of_table = |table: &std::sync::Arc<recore_engine::TableHandle>| {
            let (settings, width) = (table.settings(), table.width());
            // Only the store knows which keys a step admits, and which rows it drops.
            let writes_back =
                policy.may_write_back && settings.keeps_every_row() && settings.dtype != DType::Int8;
            let (value_bytes, state_width) = match settings.dtype {
                DType::Int8 => (width, 2),
                dtype if writes_back && policy.has_trained => {
                    (Format::new(dtype, width).bytes(), table.state_width())
                }
                dtype => (Format::new(dtype, width).bytes(), 0),
            };
            let shape = Shape {
                dtype: settings.dtype as u32,
                width: width as u32,
                state_width: state_width as u32,
                state_offset: value_bytes.next_multiple_of(16) as u32,
            };
            TableLayout { shape, writes_back, has_state: state_width == table.state_width() }
        };
        let tables = Vec::from_iter(context.tables.iter().map(of_table));
        let bytes =
            tables.iter().map(|it| it.shape.state_offset as usize + 4 * it.shape.state_width as usize);
        let cell_bytes = bytes.max().unwrap_or(1).next_multiple_of(SECTOR);
        let (start, slots) =
            (context.memory.address(), (context.size / (cell_bytes + HEADER_BYTES)).min(MAX_SLOTS));
        let names = |writes_back| {
            let chosen = context.tables.iter().zip(&tables).filter(|(_, it)| it.writes_back == writes_back);
            chosen.map(|(table, _)| table.name().into()).collect()
        };
        context
            .counters
            .update(|stats| (stats.write_back, stats.write_through) = (names(true), names(false)));
        Self { tables, cells: Cells { start, headers: start + slots * cell_bytes, cell_bytes }, slots }
    }
}

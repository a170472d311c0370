//! Rows in memory. All unsafe access to them is here.

mod frequency;
mod gather;
mod reader;
mod row_meta;
mod rows;
mod slots;
mod writer;

pub use frequency::Frequency;
pub use gather::ReadTask;
pub use reader::{FoundRows, RowReader};
pub use row_meta::{RowMeta, RowState, SlotState};
pub use rows::{MemTable, RowGuard};
pub use slots::Slots;
pub use writer::{MemWriter, Reservation};

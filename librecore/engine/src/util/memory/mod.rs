//! Memory that never moves, taken from the kernel and returned to it when a table goes.

mod arena;
mod budget;
mod bus_errors;
mod cells;
mod column;
mod fallible;
mod mapping;
mod vector;

pub use arena::{Arena, AtomicSlice};
pub use budget::{Budget, Charge};
pub use bus_errors::GuardedMap;
pub use cells::Cells;
pub use column::Column;
pub use fallible::{try_filled, try_to_vec, try_with_capacity};
pub use mapping::{AlignedBuffer, HUGE_PAGE, LINE, Mapping, PAGE};
pub use vector::MappedVec;

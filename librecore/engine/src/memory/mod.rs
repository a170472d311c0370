//! Memory that never moves, taken from the kernel and returned to it when a table goes.

mod arena;
mod budget;
mod cells;
mod column;
mod mapping;
mod vector;

pub use arena::{Arena, AtomicSpan, Span};
pub use budget::{Budget, Charge};
pub use cells::Cells;
pub use column::Column;
pub use mapping::{Buffer, Mapping};
pub use vector::MappedVec;

/// Bytes in a cache line.
pub const LINE: usize = 64;

/// What direct reads and writes are aligned to, at most.
pub const PAGE: usize = 4096;

/// As `Vec::with_capacity`, for sizes that a caller controls: a refusal is an error, not an abort.
pub fn with_room<T>(items: usize) -> recore_common::Result<Vec<T>> {
    let mut empty = Vec::new();
    empty.try_reserve_exact(items)?;
    Ok(empty)
}

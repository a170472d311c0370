//! Memory that never moves, taken from the kernel and returned to it when a table goes.

mod arena;
mod budget;
mod column;
mod mapping;

pub use arena::{Arena, AtomicSpan, Span};
pub use budget::{Budget, Charge};
pub use column::Column;

/// Bytes in a cache line.
pub const LINE: usize = 64;

//! Vector code, compiled for each instruction set.

#[macro_use]
mod dispatch;

mod convert;
mod isa;
mod math;
mod prefetch;
#[cfg_attr(all(test, not(miri)), path = "../../../tests/interleavings/racy.rs")]
mod racy;
mod racy_floats;

pub use convert::{Cell, DType, Format, Rounding};
pub use isa::Kernels;
pub use math::{
    Floats, LaneOp, add_scaled, largest_bits, largest_magnitude, map_columns, set_scaled, sum_of_squares,
};
pub use prefetch::{prefetch, prefetch_floats, prefetch_near, prefetch_values};
#[cfg(all(test, not(miri)))]
pub use racy::reset_racy_words;
pub use racy::{racy_lanes, racy_load, racy_read, racy_store, racy_write};
pub use racy_floats::RacyFloats;

//! Vector code, compiled for each instruction set.

mod convert;
mod dispatch;
mod isa;
mod math;
mod prefetch;
#[cfg_attr(all(test, not(miri)), path = "../../../tests/interleavings/racy.rs")]
mod racy;

pub use convert::{DType, Format, Rounding};
pub use isa::Kernels;
pub use math::{
    add_scaled, largest_bits, largest_magnitude, map_columns, set_scaled, split_state, sum_of_squares,
};
pub use prefetch::{prefetch, prefetch_floats, prefetch_values};
#[cfg(all(test, not(miri)))]
pub use racy::reset_racy_words;
pub use racy::{racy_load, racy_store};

//! Knows nothing of tables: memory, vector kernels, hashes and threads.

mod hash;
mod json;
#[macro_use]
mod kernels;
mod memory;
mod position;
pub mod sync;
mod threads;

pub use hash::{mix, random_bits, random_stream};
pub use json::is_default;
#[cfg(all(test, not(miri)))]
pub use kernels::reset_racy_words;
pub use kernels::{
    Cell, DType, Floats, Format, Kernels, RacyFloats, Rounding, add_scaled, largest_bits, largest_magnitude,
    map_columns, prefetch, prefetch_floats, prefetch_values, racy_load, racy_read, racy_store, set_scaled,
    sum_of_squares,
};
pub use memory::{
    AlignedBuffer, Arena, AtomicSlice, Budget, Cells, Charge, Column, LINE, MappedVec, Mapping, PAGE,
    try_filled, try_to_vec, try_with_capacity,
};
pub use position::Hash;
pub use threads::{on_nice_threads, on_threads, with_helpers};

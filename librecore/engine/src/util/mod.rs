//! Knows nothing of tables: memory, vector kernels, hashes and threads.

mod hash;
mod json;
#[macro_use]
mod kernels;
mod memory;
mod position;
pub mod sync;
mod threads;

pub use hash::{key_of_text, mix, random_bits, random_stream, unmix};
pub use json::is_default;
pub use kernels::*;
pub use memory::*;
pub use position::Hash;
pub use threads::{on_nice_threads, on_threads, with_helpers};

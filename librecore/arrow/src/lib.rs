//! Keys and rows as Arrow arrays.

mod batches;
mod keys;

pub use batches::{KEY, ROW, STATE, batch_of, schema_of};
pub use keys::{is_text, write_keys};

//! One call on the rows of several tables. The caller holds the barrier.

mod prepare;
mod read;
mod records;
mod update;
mod write;

pub use prepare::modify_rows;
pub use read::{mark_found, prefetch_cold, prefetch_hot, read_rows};
pub use records::{import, read_records};
pub use update::{flat_rule, take_steps};
pub use write::{delete_keys, set_steps, write_rows};

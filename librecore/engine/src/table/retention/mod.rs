//! Which keys get a row, and when a row is dropped.

mod admission;
mod policy;
mod queue;

pub use admission::{Admission, CounterSnapshot};
pub use policy::{Retention, carry_stamps};
pub use queue::EvictionQueue;

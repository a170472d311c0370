//! Safe types over libibverbs. Each keeps alive what it was made from, so teardown is always in order.

pub mod abi;
mod completions;
mod device;
mod library;
mod memory;
mod queue_pair;
#[cfg(test)]
mod tests;

pub use completions::CompletionQueue;
pub use device::{Device, SYSFS};
pub use memory::{RegisteredBuffer, Registration, RemoteRegion, iova, unwritable};
pub use queue_pair::{Opcode, QueuePair, WorkRequest};

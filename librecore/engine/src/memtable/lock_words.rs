//! The memory of the row locks. Unit tests put loom's atomics in its place.

pub type LockWords = crate::util::Cells<std::sync::atomic::AtomicU64>;

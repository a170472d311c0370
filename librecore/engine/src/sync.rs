//! The primitives that the index is built from. `tests/protocol.rs` swaps in loom's.

pub use std::sync::Mutex;
pub use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, fence};

/// Waits for a bucket's lock: spins first, then makes way for a holder that lost its core.
pub fn back_off(attempt: u32) {
    match attempt {
        0..64 => std::hint::spin_loop(),
        64..256 => std::thread::yield_now(),
        _ => std::thread::sleep(std::time::Duration::from_micros(50)),
    }
}

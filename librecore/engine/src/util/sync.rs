//! The primitives that the index is built from. Unit tests get loom's, unless they run under Miri.

#[cfg(any(not(test), miri))]
pub use std::sync::{Mutex, atomic::*};

#[cfg(all(test, not(miri)))]
pub use loom::sync::{Mutex, atomic::*};

/// Waits for a bucket's or a row's lock: spins first, then makes way for a holder that lost its core.
pub fn back_off(attempt: u32) {
    match attempt {
        #[cfg(all(test, not(miri)))]
        _ if true => loom::thread::yield_now(),
        0..64 => std::hint::spin_loop(),
        64..256 => std::thread::yield_now(),
        _ => std::thread::sleep(std::time::Duration::from_micros(50)),
    }
}

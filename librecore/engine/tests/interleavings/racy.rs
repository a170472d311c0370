//! Stands in for the racy copies under loom: each word of a row is also one of loom's atomics.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU32;

use super::{Kernels, LaneOp};

type Words = (Vec<usize>, std::rc::Rc<[AtomicU32]>);

thread_local!(static WORDS: RefCell<Words> = RefCell::default());

/// Comes before any thread starts, since loom takes the making of an atomic for a plain write.
pub fn reset_racy_words() {
    WORDS.set((Vec::new(), (0..16).map(|_| AtomicU32::new(0)).collect()));
}

fn with_word<R>(address: usize, body: impl FnOnce(&AtomicU32) -> R) -> R {
    let (at, words) = WORDS.with_borrow_mut(|(addresses, words)| {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
        (addresses.iter().position(|&it| it == address).unwrap(), words.clone())
    });
    body(&words[at])
}

pub unsafe fn racy_load(_: Kernels, shared: *const u8, target: &mut [u8]) {
    for (at, bytes) in target.as_chunks_mut().0.iter_mut().enumerate() {
        *bytes = with_word(shared.addr() + 4 * at, |word| word.load(Relaxed)).to_ne_bytes();
    }
}

pub unsafe fn racy_store(_: Kernels, shared: *mut u8, source: &[u8]) {
    for (at, &bytes) in source.as_chunks().0.iter().enumerate() {
        with_word(shared.addr() + 4 * at, |word| word.store(u32::from_ne_bytes(bytes), Relaxed));
        // SAFETY: as the caller promised. Loom runs one thread at a time, and holders of the lock read these.
        unsafe { shared.add(4 * at).cast::<[u8; 4]>().write(bytes) };
    }
}

pub unsafe fn racy_read<T: bytemuck::Pod>(kernels: Kernels, shared: *const u8) -> T {
    let mut value = T::zeroed();
    // SAFETY: it only uses the address.
    unsafe { racy_load(kernels, shared, bytemuck::bytes_of_mut(&mut value)) };
    value
}

pub unsafe fn racy_write<T: bytemuck::Pod>(kernels: Kernels, shared: *mut u8, value: T) {
    // SAFETY: as the caller promised.
    unsafe { racy_store(kernels, shared, bytemuck::bytes_of(&value)) }
}

pub unsafe fn racy_lanes(_: Kernels, _: LaneOp, _: *const u8, _: [f32; 16]) -> Option<[f32; 16]> {
    None
}

//! Sockets that a forked child does not keep. Its copy would hide the parent's death from the peer.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// A forked child must neither use nor drop its copy of this.
pub struct CloseOnFork<T: AsRawFd>(T);

impl<T: AsRawFd> CloseOnFork<T> {
    pub fn new(socket: T) -> Self {
        watch_forks();
        SOCKETS.lock().unwrap().insert(socket.as_raw_fd());
        Self(socket)
    }
}

impl<T: AsRawFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        SOCKETS.lock().unwrap().remove(&self.0.as_raw_fd());
    }
}

fn watch_forks() {
    thread_local!(static HELD: Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { Cell::new(None) });
    extern "C" fn before() {
        _ = HELD.try_with(|held| held.set(SOCKETS.lock().ok()));
    }
    extern "C" fn in_parent() {
        _ = HELD.try_with(Cell::take);
    }
    extern "C" fn in_child() {
        let Ok(Some(mut sockets)) = HELD.try_with(Cell::take) else { return };
        for socket in std::mem::take(&mut *sockets) {
            // SAFETY: it is open, and the child has no thread or usable handle that could reach it again.
            unsafe { libc::close(socket) };
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handlers cannot unwind, and glibc's allocator is usable by the time the child's runs.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}

//! Sockets that a forked child does not keep. Its copy would hide the parent's death from the peer.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

use scopeguard::{ScopeGuard, guard};

static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// A forked child must neither use nor drop its copy of this.
pub type CloseOnFork<T> = ScopeGuard<T, fn(T)>;

pub fn close_on_fork<T: AsRawFd>(socket: T) -> CloseOnFork<T> {
    watch_forks();
    SOCKETS.lock().unwrap().insert(socket.as_raw_fd());
    guard(socket, |socket| _ = SOCKETS.lock().unwrap().remove(&socket.as_raw_fd()))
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

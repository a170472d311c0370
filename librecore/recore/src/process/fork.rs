//! State that stays usable across a fork, and telling a parent's objects from a child's.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once};

use recore_common::{Result, error};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// Held across every fork, and around every use of a `ForkSafe`.
static FORK_LOCK: Mutex<()> = Mutex::new(());

/// How many forks lie between the first process and the one that made something.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(u64);

impl Generation {
    /// For what is being made now, which a later fork must be able to tell from its own.
    pub fn current() -> Self {
        watch_forks();
        Self(FORKS.load(Relaxed))
    }

    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    /// A child has neither its parent's threads nor its tables' memory, and may find their locks held.
    pub fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        Err(error!(
            Forked,
            "this handle was made before a fork, and only the parent process can use it; \
             make the call in the parent, or open a new one in the child"
        ))
    }
}

/// A mutex that no child finds locked by a thread that it lacks. Locking one inside another deadlocks.
pub struct ForkSafe<T>(Mutex<T>);

impl<T> ForkSafe<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        watch_forks();
        let _no_fork = FORK_LOCK.lock().unwrap();
        body(&mut self.0.lock().unwrap())
    }

    /// For a thread that may hold the lock already.
    pub fn try_with<R>(&self, body: impl FnOnce(&mut T) -> R) -> Option<R> {
        let _no_fork = FORK_LOCK.try_lock().ok()?;
        Some(body(&mut self.0.lock().unwrap()))
    }
}

/// A value of which a child has its own, since it may find its parent's locked.
pub struct PerProcess<T>(ForkSafe<BTreeMap<Generation, Arc<T>>>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(ForkSafe::new(BTreeMap::new()))
    }

    pub fn get(&self) -> Arc<T> {
        self.0.with(|all| all.entry(Generation::current()).or_default().clone())
    }
}

fn watch_forks() {
    thread_local!(static HELD: Cell<Option<MutexGuard<'static, ()>>> = const { Cell::new(None) });
    extern "C" fn before() {
        _ = HELD.try_with(|held| held.set(FORK_LOCK.lock().ok()));
    }
    extern "C" fn in_parent() {
        _ = HELD.try_with(Cell::take);
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        recore_common::interrupt::after_fork();
        recore_common::trace::after_fork();
        recore_common::workers::after_fork();
        in_parent();
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handlers cannot unwind, and the child's only changes atomics and releases a futex.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}

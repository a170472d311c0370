//! The process's open stores, servers and thread pools, and what a fork does to them.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, Weak};

use recore_common::{Result, Workers, bail, error};

use crate::default;
use crate::server::Hosted;
use crate::store::Store;

struct Registry {
    stores: BTreeMap<String, (Generation, Weak<Store>)>,
    servers: Vec<(Generation, Weak<Hosted>)>,
    pools: BTreeMap<(Generation, usize), Weak<Workers>>,
    defaults: BTreeMap<Generation, Arc<default::Slot>>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    stores: BTreeMap::new(),
    servers: Vec::new(),
    pools: BTreeMap::new(),
    defaults: BTreeMap::new(),
});
static FORKS: AtomicU64 = AtomicU64::new(0);

/// How many forks lie between the first process and the one that made something.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(u64);

impl Generation {
    pub fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    /// For what is being made now, which a later fork must be able to tell from its own.
    pub fn watched() -> Self {
        watch_forks();
        Self::current()
    }

    /// A child has neither its parent's threads nor its tables' memory, and may find their locks held.
    pub fn check(self) -> Result<()> {
        if self == Self::current() {
            return Ok(());
        }
        Err(error!(
            Forked,
            "this handle was made before a fork, and only the parent process can use it; \
             make the call in the parent, or open a new one in the child"
        ))
    }
}

/// Random, since a saved graph may hold it, and must not find another process's store under it.
pub fn fresh_name() -> String {
    format!("store-{:016x}", RandomState::new().hash_one(std::process::id()))
}

fn check_free_in(stores: &mut BTreeMap<String, (Generation, Weak<Store>)>, name: &str) -> Result<()> {
    stores.retain(|_, (_, store)| store.strong_count() > 0);
    if stores.get(name).is_some_and(|(born, _)| born.check().is_ok()) {
        bail!(AlreadyExists, "a store named {name:?} is already open");
    }
    Ok(())
}

/// For refusing a name before a directory is read or changed.
pub fn check_free(name: &str) -> Result<()> {
    check_free_in(&mut lock().stores, name)
}

pub fn add(store: &Arc<Store>) -> Result<()> {
    let Registry { stores, defaults, .. } = &mut *lock();
    check_free_in(stores, store.name())?;
    if store.name() == default::NAME {
        defaults.entry(Generation::current()).or_default().is_spent.store(true, Relaxed);
    }
    stores.insert(store.name().into(), (Generation::current(), Arc::downgrade(store)));
    Ok(())
}

pub fn remove(name: &str) {
    lock().stores.remove(name);
}

pub fn find(name: &str) -> Result<Arc<Store>> {
    let entry = lock().stores.get(name).cloned();
    let store = entry.map(|(born, store)| born.check().map(|()| store.upgrade())).transpose()?.flatten();
    store.ok_or_else(|| error!(NotFound, "no store named {name:?} is open in this process"))
}

/// Those of this process, and none of a parent's.
fn own<'a, T: 'a>(all: impl Iterator<Item = &'a (Generation, Weak<T>)>) -> Vec<Arc<T>> {
    all.filter(|(born, _)| born.check().is_ok()).filter_map(|(_, it)| it.upgrade()).collect()
}

pub fn stores() -> Vec<Arc<Store>> {
    own(lock().stores.values())
}

/// Whether an exit may have anything to save. It does not wait, since this thread may hold the lock.
pub fn has_written_paths() -> bool {
    REGISTRY.try_lock().map_or(true, |registry| {
        own(registry.stores.values()).iter().any(|store| store.path().is_some())
            || own(registry.servers.iter()).iter().any(|server| server.path.is_some())
    })
}

pub fn add_server(server: &Arc<Hosted>) {
    let servers = &mut lock().servers;
    servers.retain(|(_, server)| server.strong_count() > 0);
    servers.push((Generation::current(), Arc::downgrade(server)));
}

pub fn servers() -> Vec<Arc<Hosted>> {
    own(lock().servers.iter())
}

/// A child has its own, since it may find its parent's locked.
pub fn default_slot() -> Arc<default::Slot> {
    lock().defaults.entry(Generation::current()).or_default().clone()
}

/// Runs the handler among the program's own, and again after them all, since those may change rows.
pub fn at_exit(handler: extern "C" fn()) {
    static HANDLER: OnceLock<extern "C" fn()> = OnceLock::new();
    extern "C" fn run_last() {
        HANDLER.get().into_iter().for_each(|handler| handler());
    }
    // SAFETY: the section holds pointers to functions of this type, which the loader calls once, at exit.
    #[unsafe(link_section = ".fini_array")]
    #[used]
    static RUN_LAST: extern "C" fn() = run_last;
    _ = HANDLER.set(handler);
    // SAFETY: the handler is a safe function of this library, which is linked so that it is never unloaded.
    unsafe { libc::atexit(handler) };
}

/// Stores that ask for the same number of threads share one pool.
pub fn workers(threads: usize) -> Result<Arc<Workers>> {
    let (pools, key) = (&mut lock().pools, (Generation::current(), threads));
    let workers =
        pools.get(&key).and_then(Weak::upgrade).map_or_else(|| Workers::new(threads).map(Arc::new), Ok)?;
    pools.insert(key, Arc::downgrade(&workers));
    Ok(workers)
}

fn lock() -> MutexGuard<'static, Registry> {
    watch_forks();
    REGISTRY.lock().unwrap()
}

/// Holds the registry's lock across every fork, so that no child finds it taken by a thread it lacks.
fn watch_forks() {
    thread_local!(static HELD: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) });
    extern "C" fn before() {
        _ = HELD.try_with(|held| held.set(REGISTRY.lock().ok()));
    }
    extern "C" fn in_parent() {
        _ = HELD.try_with(Cell::take);
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        recore_common::interrupt::after_fork();
        recore_common::trace::after_fork();
        in_parent();
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handlers cannot unwind, and the child's only changes atomics and releases a futex.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}

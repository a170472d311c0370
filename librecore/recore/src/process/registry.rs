//! Objects that the process finds by name, and its thread pools.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use recore_common::{Result, Workers};

use super::fork::{ForkSafe, Generation};

/// It keeps none of them alive. A child may reuse its parent's names.
pub struct Registry<T>(ForkSafe<BTreeMap<String, (Generation, Weak<T>)>>);

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self(ForkSafe::new(BTreeMap::new()))
    }

    /// Fails if the name is a parent's.
    pub fn get(&self, name: &str) -> Result<Option<Arc<T>>> {
        let entry = self.0.with(|all| all.get(name).cloned());
        entry.map_or(Ok(None), |(born, value)| born.check().map(|()| value.upgrade()))
    }

    /// Says whether the name is free. If so, `value` takes it.
    pub fn try_insert(&self, name: &str, value: Option<&Arc<T>>) -> bool {
        self.0.with(|all| {
            all.retain(|_, (_, value)| value.strong_count() > 0);
            let is_free = all.get(name).is_none_or(|(born, _)| !born.is_current());
            if let Some(value) = value.filter(|_| is_free) {
                all.insert(name.into(), (Generation::current(), Arc::downgrade(value)));
            }
            is_free
        })
    }

    pub fn remove(&self, name: &str) {
        self.0.with(|all| all.remove(name));
    }
}

/// Stores that ask for the same number of threads share one pool.
pub fn workers(threads: usize) -> Result<Arc<Workers>> {
    static POOLS: ForkSafe<BTreeMap<(Generation, usize), Weak<Workers>>> = ForkSafe::new(BTreeMap::new());
    POOLS.with(|pools| {
        let pool = pools.entry((Generation::current(), threads)).or_default();
        let workers = pool.upgrade().map_or_else(|| Workers::new(threads).map(Arc::new), Ok)?;
        *pool = Arc::downgrade(&workers);
        Ok(workers)
    })
}

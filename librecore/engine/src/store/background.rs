//! The threads of a store with a directory: one compacts or follows, and one prefetches.

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use recore_common::{Result, contain_panic, spawn};

use crate::{Engine, Table};

/// How often a writer looks for waste: while there is none, and between rounds, which lets a checkpoint in.
const IDLE: Duration = Duration::from_millis(200);
const BUSY: Duration = Duration::from_millis(1);
/// So that a full disk is not written to all the time.
const AFTER_FAILURE: Duration = Duration::from_secs(5);

/// Prefetches beyond this many are dropped: the disk is behind, and they would come too late.
const WAITING_PREFETCHES: usize = 256;

/// A thread that ends when its channel closes.
struct Chore<T>(Mutex<Option<(SyncSender<T>, JoinHandle<()>)>>);

impl<T: Send + 'static> Chore<T> {
    fn start(
        is_needed: bool,
        name: &str,
        room: usize,
        work: impl FnOnce(Receiver<T>) + Send + 'static,
    ) -> Result<Self> {
        let (sender, receiver) = sync_channel(room);
        let thread = is_needed.then(|| spawn(name, || work(receiver))).transpose()?;
        Ok(Self(Mutex::new(thread.map(|thread| (sender, thread)))))
    }
}

impl<T> Chore<T> {
    fn stop(&self) {
        let running = self.0.lock().unwrap().take();
        if let Some((sender, thread)) = running {
            drop(sender);
            _ = thread.join();
        }
    }
}

impl<T> Drop for Chore<T> {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Shared {
    /// A reader that was moved to one checkpoint stays there.
    is_pinned: Mutex<bool>,
    error: Mutex<Option<String>>,
}

pub struct Background {
    upkeep: Chore<()>,
    prefetcher: Chore<(Arc<Table>, Vec<u64>)>,
    shared: Arc<Shared>,
}

impl Background {
    pub fn start(engine: &Arc<Engine>, follow: Option<Duration>, is_pinned: bool) -> Result<Self> {
        let shared = Arc::new(Shared { is_pinned: is_pinned.into(), error: Mutex::default() });
        let (kept, fetching, state) = (engine.clone(), engine.clone(), shared.clone());
        let has_upkeep = follow.is_some() || engine.check_can_checkpoint().is_ok();
        let upkeep = Chore::start(has_upkeep, "recore-upkeep", 0, move |stop| {
            let mut pause = follow.unwrap_or(IDLE);
            while stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let result = contain_panic(|| {
                    if follow.is_some() { state.follow(&kept) } else { kept.compact_a_little() }
                });
                pause = follow
                    .unwrap_or(result.as_ref().map_or(AFTER_FAILURE, |&more| if more { BUSY } else { IDLE }));
                *state.error.lock().unwrap() = result.err().map(|cause| cause.to_string());
            }
        })?;
        let prefetcher = Chore::<(Arc<Table>, Vec<u64>)>::start(
            engine.is_tiered(),
            "recore-prefetch",
            WAITING_PREFETCHES,
            move |hints| {
                // The call that wants the rows will meet any failure itself.
                hints
                    .into_iter()
                    .for_each(|(table, keys)| _ = contain_panic(|| fetching.prefetch(&table, &keys)));
            },
        )?;
        Ok(Self { upkeep, prefetcher, shared })
    }

    pub fn prefetch(&self, table: &Arc<Table>, keys: &[u64]) -> Result<()> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(keys.len())?;
        copy.extend_from_slice(keys);
        if let Some((hints, _)) = &*self.prefetcher.0.lock().unwrap() {
            _ = hints.try_send((table.clone(), copy));
        }
        Ok(())
    }

    /// Runs a switch that was asked for, and then follows no more, or follows again.
    pub fn switch<R>(&self, pins: bool, switch: impl FnOnce() -> Result<R>) -> Result<R> {
        let mut is_pinned = self.shared.is_pinned.lock().unwrap();
        switch().inspect(|_| *is_pinned = pins)
    }

    /// Why the last attempt to compact or to follow failed, if it did.
    pub fn error(&self) -> Option<String> {
        self.shared.error.lock().unwrap().clone()
    }

    pub fn stop(&self) {
        self.upkeep.stop();
        self.prefetcher.stop();
    }
}

impl Shared {
    fn follow(&self, engine: &Engine) -> Result<bool> {
        let is_pinned = self.is_pinned.lock().unwrap();
        if *is_pinned { Ok(false) } else { engine.refresh() }
    }
}

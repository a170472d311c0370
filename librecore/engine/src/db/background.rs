//! The threads of a store with a directory: one saves and compacts, or follows; one syncs the log; and others
//! prefetch.

use std::ops::RangeInclusive;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use recore_common::{Result, contain_panic, spawn};

use super::{Db, Directory, Hint, Hints, Log, prefetch_now, run_hints};
use crate::batch::TableHandle;

/// How often a writer looks for waste: while there is none, and between rounds, which lets a checkpoint in.
const IDLE: Duration = Duration::from_millis(200);
const BUSY: Duration = Duration::from_millis(1);
/// So that a full disk is not written to all the time.
const AFTER_FAILURE: Duration = Duration::from_secs(5);

/// Between two syncs of the log. With the time that one takes, the longest is well within a second.
const SYNC_INTERVALS: RangeInclusive<f64> = 0.01..=0.2;
/// A busy log is synced about every so many bytes. It then keeps reusing a few pages of the kernel's cache, which
/// are far quicker to write to than fresh ones.
const SYNC_BYTES: f64 = 8e6;

/// Prefetches beyond this many are dropped: the disk is behind, and they would come too late.
const WAITING_PREFETCHES: usize = 256;

/// A thread that ends when its channel closes.
struct BackgroundThread<T>(Mutex<Option<(SyncSender<T>, JoinHandle<()>)>>);

impl<T: Send + 'static> BackgroundThread<T> {
    fn start(
        &self,
        name: &str,
        capacity: usize,
        work: impl FnOnce(Receiver<T>) + Send + 'static,
    ) -> Result<()> {
        let (sender, receiver) = sync_channel(capacity);
        spawn(name, || work(receiver)).map(|thread| *self.0.lock().unwrap() = Some((sender, thread)))
    }

    fn stop(&self) {
        let running = self.0.lock().unwrap().take();
        if let Some((sender, thread)) = running {
            drop(sender);
            _ = thread.join();
        }
    }
}

pub struct Background {
    maintenance: BackgroundThread<()>,
    syncer: BackgroundThread<()>,
    prefetcher: BackgroundThread<Arc<Hint>>,
    hints: Hints,
    error: Arc<Mutex<Option<String>>>,
}

impl Background {
    pub fn stopped() -> Self {
        let [maintenance, syncer] = [(); 2].map(|()| BackgroundThread(None.into()));
        Self {
            maintenance,
            syncer,
            prefetcher: BackgroundThread(None.into()),
            hints: Hints::default(),
            error: Arc::default(),
        }
    }

    pub fn start(&self, db: Arc<Db>, directory: Arc<Directory>, follow: Option<Duration>) -> Result<()> {
        let (error, log) = (self.error.clone(), directory.log().clone());
        if log.is_on() {
            self.syncer.start("recore-log", 0, move |stop| sync_log(&log, stop))?;
        }
        let maintain = move |stop: Receiver<()>| {
            let mut pause = follow.unwrap_or(IDLE);
            while stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let result = contain_panic(|| match follow {
                    Some(_) => directory.follow(),
                    // Compaction may be what makes room for the save.
                    None => directory.save_if_due().and(directory.compact_round()),
                });
                pause = follow
                    .unwrap_or(result.as_ref().map_or(AFTER_FAILURE, |&more| if more { BUSY } else { IDLE }));
                *error.lock().unwrap() = result.err().map(|cause| cause.message);
            }
        };
        if follow.is_some() || db.check_writable().is_ok() {
            self.maintenance.start("recore-maintain", 0, maintain)?;
        }
        if !db.resources().is_tiered() {
            return Ok(());
        }
        self.prefetcher.start("recore-prefetch", WAITING_PREFETCHES, move |hints| run_hints(&db, hints))
    }

    /// With no thread for it, the caller does the work.
    pub fn prefetch(&self, db: &Db, table: &Arc<TableHandle>, keys: &[u64]) -> Result<()> {
        let Some(thread) = self.prefetcher.0.lock().unwrap().as_ref().map(|it| it.0.clone()) else {
            return prefetch_now(db, table, keys);
        };
        self.hints.add(table, keys).map(|hint| _ = thread.try_send(hint))
    }

    pub fn hints(&self) -> &Hints {
        &self.hints
    }

    /// Why the last attempt to save, compact or follow failed, if it did.
    pub fn error(&self) -> Option<String> {
        self.error.lock().unwrap().clone()
    }

    pub fn stop(&self) {
        self.maintenance.stop();
        self.syncer.stop();
        self.prefetcher.stop();
    }
}

/// A failure refuses the next mutation, and makes a save due.
fn sync_log(log: &Log, stop: Receiver<()>) {
    let (mut pause, mut last) = (*SYNC_INTERVALS.end(), (Instant::now(), 0));
    while stop.recv_timeout(Duration::from_secs_f64(pause)) == Err(RecvTimeoutError::Timeout) {
        let (time, bytes) = std::mem::replace(&mut last, (Instant::now(), log.written_bytes()));
        let seconds_a_byte = time.elapsed().as_secs_f64() / last.1.saturating_sub(bytes).max(1) as f64;
        pause = (SYNC_BYTES * seconds_a_byte).clamp(*SYNC_INTERVALS.start(), *SYNC_INTERVALS.end());
        _ = log.sync();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop();
    }
}

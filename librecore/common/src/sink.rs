//! Hands items to a background thread, and drops them if it lags.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, Thread};
use std::time::Duration;

use crate::error::Result;
use crate::future::Future;
use crate::spawn;

/// The thread looks for items this often, which spares their senders from waking it.
pub const TICK: Duration = Duration::from_millis(100);

/// How long `finish` waits for a thread that is stuck.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

/// It must be finished before it is dropped, or its thread goes on.
pub struct Sink<T> {
    items: SyncSender<T>,
    dropped: AtomicU64,
    thread: Thread,
    state: Arc<(AtomicBool, Future)>,
}

impl<T: Send + 'static> Sink<T> {
    /// `consume` gets what has come at each tick. After it fails, all items are dropped.
    pub fn start(
        name: &str,
        capacity: usize,
        mut consume: impl FnMut(Vec<T>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let ((items, received), state) = (sync_channel(capacity), Arc::<(AtomicBool, Future)>::default());
        let shared = state.clone();
        let work = move || {
            let ((is_finished, end), mut result, mut is_last) = (&*shared, Ok(()), false);
            while !is_last && result.is_ok() {
                thread::park_timeout(TICK);
                is_last = is_finished.load(Acquire);
                result = consume(received.try_iter().take(capacity).collect());
            }
            drop(consume);
            end.complete(result);
        };
        Ok(Self { items, dropped: 0.into(), thread: spawn(name, work)?.thread().clone(), state })
    }

    /// It never waits. Returns false if the item was dropped.
    pub fn send(&self, item: T) -> bool {
        self.items.try_send(item).inspect_err(|_| _ = self.dropped.fetch_add(1, Relaxed)).is_ok()
    }

    /// How many items were dropped because the queue was full.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// Waits a little for the items so far to be taken.
    pub fn finish(&self) -> Result<()> {
        self.state.0.store(true, Release);
        self.thread.unpark();
        self.state.1.wait(FINISH_TIMEOUT)
    }
}

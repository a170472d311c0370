//! A connection's queue pairs. Callers post what fits, and a thread posts the rest as the queues drain.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::{iter, mem};

use recore_common::{Error, Result, contain_panic, error, spawn};
use serde_json::Value;

use super::messages::{Messages, RECEIVED, SENT};
use super::settings::Completion;
use super::transfers::Transfers;
use super::verbs::abi::ibv_wc;
use super::verbs::{CompletionQueue, QueuePair, Registration, RemoteRegion, iova, unwritable};
use crate::memory::{Direction, Region, Transfer};
use crate::net::ConnectionState;

pub struct Queues {
    pub transfers: Transfers,
    pub messages: Messages,
}

impl Queues {
    pub fn pairs(&self) -> impl Iterator<Item = &QueuePair> {
        iter::once(&self.messages.pair).chain(self.transfers.pairs())
    }
}

/// Any failed request ends it, since a reliable queue pair cannot go on past one.
pub struct Link {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    info: Value,
}

struct Shared {
    /// Or why they are gone.
    queues: Mutex<Result<Queues>>,
    completions: Arc<CompletionQueue>,
    connection: Arc<ConnectionState>,
}

impl Link {
    pub(super) fn new(
        queues: Queues,
        completions: Arc<CompletionQueue>,
        waiting: Completion,
        connection: Arc<ConnectionState>,
        info: Value,
    ) -> Result<Self> {
        let shared = Arc::new(Shared { queues: Mutex::new(Ok(queues)), completions, connection });
        let worker = shared.clone();
        let thread = spawn("recore-rdma", move || {
            if let Err(cause) = contain_panic(|| worker.run(waiting)) {
                worker.fail(&cause);
            }
        })?;
        Ok(Self { shared, thread: Some(thread), info })
    }

    /// What the peer needs in order to reach one of this side's regions.
    pub fn expose(&self, region: &Arc<Region>) -> Result<RemoteRegion> {
        let keys = Registration::keys_of(region, self.shared.completions.device())?;
        Ok(RemoteRegion { address: iova(region), key: keys.remote })
    }

    /// Never blocks. A region that cannot be registered fails only this transfer.
    pub fn start(&self, transfer: Transfer, remote: RemoteRegion) {
        let keys = match Registration::keys_of(&transfer.local, self.shared.completions.device()) {
            Ok(keys) if keys.is_writable || transfer.direction == Direction::Write => keys,
            Ok(_) => return transfer.outcome.set(Err(unwritable())),
            Err(cause) => return transfer.outcome.set(Err(cause)),
        };
        let posted = match &mut *self.shared.lock() {
            Ok(Queues { transfers, .. }) => transfers.start(transfer, keys.local, remote),
            Err(cause) => return transfer.outcome.set(Err(cause.clone())),
        };
        posted.unwrap_or_else(|cause| self.shared.fail(&cause));
    }

    /// Never blocks.
    pub fn send(&self, message: Vec<u8>) {
        let posted = self.shared.lock().as_mut().map_or(Ok(()), |queues| queues.messages.send(message));
        posted.unwrap_or_else(|cause| self.shared.fail(&cause));
    }

    /// Once this returns, the adapter moves no more bytes for either side. Only the first cause counts.
    pub fn close(&self, cause: &Error) {
        self.shared.close(cause);
    }

    pub fn info(&self) -> Value {
        self.info.clone()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close(&error!(Closed, "the connection is closed"));
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    /// After a panic, the queues must still be torn down.
    fn lock(&self) -> MutexGuard<'_, Result<Queues>> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The connection is ended first, so that whoever sees a transfer fail finds it ended.
    fn fail(&self, cause: &Error) {
        self.connection.end(cause.clone());
        self.close(cause);
    }

    /// Destroying a queue pair is what drains it: unlike a wait for its flushed requests, that also ends
    /// when the adapter has died.
    fn close(&self, cause: &Error) {
        let mut state = self.lock();
        if state.is_ok()
            && let Ok(queues) = mem::replace(&mut *state, Err(cause.clone()))
        {
            queues.pairs().for_each(QueuePair::halt);
            queues.transfers.abort(cause);
            self.completions.interrupt();
        }
    }

    /// Until the link is closed or fails.
    fn run(&self, waiting: Completion) -> Result<()> {
        let (mut polled, mut is_armed) = ([ibv_wc::default(); 32], false);
        while !self.completions.is_interrupted() {
            match (self.completions.poll(&mut polled)?, waiting) {
                ([], Completion::Poll) => thread::yield_now(),
                ([], Completion::Event) if is_armed => is_armed = self.completions.sleep().map(|()| false)?,
                ([], Completion::Event) => is_armed = self.completions.arm().map(|()| true)?,
                (completions, _) => self.handle(completions)?,
            }
        }
        Ok(())
    }

    fn handle(&self, completions: &[ibv_wc]) -> Result<()> {
        let (mut finished, mut arrivals) = (Vec::new(), Vec::new());
        let mut state = self.lock();
        let Ok(Queues { transfers, messages }) = &mut *state else { return Ok(()) };
        let handled = completions.iter().try_for_each(|completion| {
            self.completions.outcome(completion)?;
            match completion.wr_id {
                SENT => messages.sent(),
                RECEIVED => arrivals.extend(messages.received(completion)?),
                queue => finished.extend(transfers.retire(queue)),
            }
            Ok(())
        });
        let posted = handled.and_then(|()| messages.post()).and_then(|()| transfers.post());
        // Those that we wake will want the lock.
        drop(state);
        finished.into_iter().for_each(|transfer| transfer.outcome.set(Ok(())));
        arrivals.into_iter().for_each(|message| self.connection.deliver(message));
        posted
    }
}

//! A connection's state on any transport: received messages, flow control, deadlines, and its first error.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use recore_common::{Error, Result, bail, error};

use super::errors::protocol_error;
use super::socket::Socket;
use super::watchdog::{Timer, Watchdog};

/// Larger data goes by transfers.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// The most that a side's unreceived messages may cost. It fits the largest message and a `CREDIT_BATCH`.
const MAX_CREDIT: usize = 8 << 20;
const CREDIT_BATCH: usize = 2 << 20;

/// The most requests that a side has in flight.
pub const MAX_REQUESTS: usize = 128;

fn cost(message_bytes: usize) -> usize {
    message_bytes + 256
}

pub struct ConnectionState {
    peer: String,
    timeout: Duration,
    watchdog: Watchdog,
    state: Mutex<Inner>,
    changed: Condvar,
}

#[derive(Default)]
struct Inner {
    /// The first cause. Its lock is the last that a thread takes, so any thread may end the connection.
    end: Option<Error>,
    socket: Option<Arc<Socket>>,
    requests: usize,
    /// What waits for the peer, numbered in order. Only the oldest is timed, so a long queue is no fault.
    waits: BTreeSet<u64>,
    wait_count: u64,
    oldest_deadline: Option<Instant>,
    has_timer: bool,
    inbox: VecDeque<Vec<u8>>,
    /// The cost of the messages that have come, and whose credit has not gone back; and of those received.
    incoming: usize,
    received: usize,
    outgoing: usize,
    sent_count: u64,
    delivered_count: u64,
    /// How many messages the peer had sent when it closed.
    last: Option<u64>,
}

/// Held during a wait for the peer. Dropping it says that the peer was in time.
pub struct DeadlineGuard {
    connection: Arc<ConnectionState>,
    number: u64,
    /// Whether it counts towards `MAX_REQUESTS`.
    is_request: bool,
}

impl Drop for DeadlineGuard {
    fn drop(&mut self) {
        let mut state = self.connection.lock();
        if state.waits.first() == Some(&self.number) {
            state.oldest_deadline = (state.waits.len() > 1).then(|| Instant::now() + self.connection.timeout);
        }
        state.waits.remove(&self.number);
        state.requests -= usize::from(self.is_request);
        if self.is_request && state.requests + 1 == MAX_REQUESTS {
            self.connection.changed.notify_all();
        }
    }
}

impl ConnectionState {
    pub fn new(peer: &str, timeout: Duration, watchdog: Watchdog) -> Arc<Self> {
        let (state, changed) = Default::default();
        Arc::new(Self { peer: peer.into(), timeout, watchdog, state, changed })
    }

    pub fn peer(&self) -> &str {
        &self.peer
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.state.lock().unwrap()
    }

    /// Until `is_ready`, the connection ends, or the time runs out.
    fn wait(&self, time: Duration, is_ready: impl Fn(&Inner) -> bool) -> MutexGuard<'_, Inner> {
        let goes_on = |state: &mut Inner| state.end.is_none() && !is_ready(state);
        self.changed.wait_timeout_while(self.lock(), time, goes_on).unwrap().0
    }

    /// Ending the connection shuts down this socket, whose reader then ends all the rest.
    pub fn attach(&self, socket: &Arc<Socket>) -> Result<()> {
        self.lock().socket = Some(socket.clone());
        self.check()
    }

    /// Returns the first cause.
    pub fn end(&self, cause: Error) -> Error {
        let mut state = self.lock();
        let cause = state.end.get_or_insert(cause).clone();
        state.socket.take().inspect(|socket| socket.shutdown());
        self.changed.notify_all();
        cause
    }

    /// Later calls say that this side closed it, whatever came before.
    pub fn close(&self) {
        let closed = error!(Closed, "the connection to {} is closed", self.peer);
        self.end(closed.clone());
        let mut state = self.lock();
        (state.end, state.inbox) = (Some(closed), VecDeque::new());
    }

    pub fn has_messages(&self) -> bool {
        !self.lock().inbox.is_empty()
    }

    pub fn check(&self) -> Result<()> {
        self.lock().end.clone().map_or(Ok(()), Err)
    }

    /// Ends the connection unless the guard is dropped in time.
    pub fn start_deadline(self: &Arc<Self>) -> DeadlineGuard {
        self.guard(&mut self.lock(), false)
    }

    /// As `start_deadline`, but first blocks while `MAX_REQUESTS` are in flight.
    pub fn start_request(self: &Arc<Self>) -> Result<DeadlineGuard> {
        let mut state = self.wait(Duration::MAX, |state| state.requests < MAX_REQUESTS);
        state.end.clone().map_or_else(|| Ok(self.guard(&mut state, true)), Err)
    }

    fn guard(self: &Arc<Self>, state: &mut Inner, is_request: bool) -> DeadlineGuard {
        state.requests += usize::from(is_request);
        state.wait_count += 1;
        state.waits.insert(state.wait_count);
        let deadline = *state.oldest_deadline.get_or_insert_with(|| Instant::now() + self.timeout);
        if !std::mem::replace(&mut state.has_timer, true) {
            self.watchdog.schedule(deadline, self);
        }
        DeadlineGuard { connection: self.clone(), number: state.wait_count, is_request }
    }

    pub fn protocol_error(&self, rule: &str) -> Error {
        protocol_error(&self.peer, rule)
    }

    /// Waits until there is credit for a message of this size.
    pub fn take_credit(&self, bytes: usize, time: Duration) -> Result<()> {
        let has_credit = |state: &Inner| state.outgoing + cost(bytes) <= MAX_CREDIT;
        let mut state = self.wait(time, has_credit);
        state.end.clone().map_or(Ok(()), Err)?;
        if !has_credit(&state) {
            bail!(Pending, "{} has not received its messages, so no more was sent", self.peer);
        }
        state.outgoing += cost(bytes);
        state.sent_count += 1;
        Ok(())
    }

    pub fn add_credit(&self, credit: usize) -> Result<()> {
        let mut state = self.lock();
        state.outgoing =
            state.outgoing.checked_sub(credit).ok_or_else(|| self.protocol_error("too much credit"))?;
        self.changed.notify_all();
        Ok(())
    }

    /// It never waits, so any thread may call it.
    pub fn deliver(&self, message: Vec<u8>) {
        let mut state = self.lock();
        if state.incoming + cost(message.len()) > MAX_CREDIT {
            drop(state);
            self.end(self.protocol_error("more messages than there was credit for"));
            return;
        }
        state.incoming += cost(message.len());
        state.delivered_count += 1;
        state.inbox.push_back(message);
        self.changed.notify_all();
        self.end_if_complete(state);
    }

    /// The next message, even after the end, and any credit that is now due to the peer.
    pub fn receive(&self, time: Duration) -> Result<(Vec<u8>, Option<usize>)> {
        let mut state = self.wait(time, |state| !state.inbox.is_empty());
        let none = || error!(Pending, "no message has come from {}", self.peer);
        let message = state.inbox.pop_front().ok_or_else(|| state.end.clone().unwrap_or_else(none))?;
        state.received += cost(message.len());
        let credit = (state.received >= CREDIT_BATCH).then(|| std::mem::take(&mut state.received));
        state.incoming -= credit.unwrap_or(0);
        Ok((message, credit))
    }

    pub fn sent_count(&self) -> u64 {
        self.lock().sent_count
    }

    /// The peer is closing. This side ends the connection once it has all `count` messages.
    pub fn expect_last(&self, count: u64) {
        let mut state = self.lock();
        state.last = Some(count);
        self.end_if_complete(state);
    }

    fn end_if_complete(&self, state: MutexGuard<Inner>) {
        if state.last.is_some_and(|last| state.delivered_count >= last) {
            drop(state);
            self.end(error!(Disconnected, "{} has closed the connection", self.peer));
        }
    }

    /// After a goodbye.
    pub fn wait_for_end(&self) -> Result<()> {
        let late = || error!(Deadline, "{} did not answer, and may not have its last messages", self.peer);
        self.wait(self.timeout, |_| false).end.as_ref().map(drop).ok_or_else(late)
    }
}

impl Timer for ConnectionState {
    fn fire(&self, now: Instant) -> Option<Instant> {
        let mut state = self.lock();
        let deadline = state.oldest_deadline;
        state.has_timer = deadline.is_some();
        drop(state);
        if deadline? > now {
            return deadline;
        }
        let (peer, timeout) = (&self.peer, self.timeout);
        self.end(error!(
            Deadline,
            "a transfer with {peer} took over {timeout:?}, so its connection was ended"
        ));
        None
    }
}

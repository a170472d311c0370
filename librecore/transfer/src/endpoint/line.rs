//! What a connection has on any transport: its messages, its limits, and the cause of its end.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use recore_common::{Error, Result, bail, error};

use super::rdma::Events;
use super::stream::Socket;
use super::talk;

/// Larger data goes by transfers.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// The most that a side's unreceived messages may cost. It holds the largest beside an unreturned batch.
const WINDOW: usize = 8 << 20;
const CREDIT_BATCH: usize = 2 << 20;

/// The most requests that a side has in flight.
pub const DEPTH: usize = 128;

fn cost(message_bytes: usize) -> usize {
    message_bytes + 256
}

pub struct Line {
    pub peer: String,
    timeout: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The first cause. Its lock is the last that a thread takes, so any thread may end the line.
    end: Option<Error>,
    socket: Option<Arc<Socket>>,
    requests: usize,
    /// What waits for the peer, numbered in order. Only the oldest is timed, so a long queue is no fault.
    watches: BTreeSet<u64>,
    watch_count: u64,
    oldest_deadline: Option<Instant>,
    has_alarm: bool,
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

/// One of the `DEPTH` places for a request.
pub struct Place(Arc<Line>);

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.requests -= 1;
        if state.requests + 1 == DEPTH {
            self.0.changed.notify_all();
        }
    }
}

/// Dropping it says that the peer was in time.
pub struct Watch(Arc<Line>, u64);

impl Drop for Watch {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        if state.watches.first() == Some(&self.1) {
            state.oldest_deadline = (state.watches.len() > 1).then(|| Instant::now() + self.0.timeout);
        }
        state.watches.remove(&self.1);
    }
}

impl Line {
    pub fn new(peer: &str, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { peer: peer.into(), timeout, state: Mutex::default(), changed: Condvar::new() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Until `is_ready`, the line ends, or the time runs out.
    fn wait(&self, time: Duration, is_ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let goes_on = |state: &mut State| state.end.is_none() && !is_ready(state);
        self.changed.wait_timeout_while(self.lock(), time, goes_on).unwrap().0
    }

    /// Ending the line shuts this socket, whose reader then ends all the rest.
    pub fn attach(&self, socket: &Arc<Socket>) -> Result<()> {
        self.lock().socket = Some(socket.clone());
        self.check()
    }

    /// Returns the first cause.
    pub fn end(&self, cause: Error) -> Error {
        let mut state = self.lock();
        let cause = state.end.get_or_insert(cause).clone();
        state.socket.take().inspect(|socket| socket.shut());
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

    /// Also gives the time for an alarm, unless the line has one.
    pub fn watch(self: &Arc<Self>) -> (Watch, Option<Instant>) {
        let state = &mut *self.lock();
        state.watch_count += 1;
        state.watches.insert(state.watch_count);
        let deadline = *state.oldest_deadline.get_or_insert_with(|| Instant::now() + self.timeout);
        let had_alarm = std::mem::replace(&mut state.has_alarm, true);
        (Watch(self.clone(), state.watch_count), (!had_alarm).then_some(deadline))
    }

    /// At an alarm. Gives the time for the next, if it needs one.
    pub fn check_deadline(&self, now: Instant) -> Option<Instant> {
        let mut state = self.lock();
        let deadline = state.oldest_deadline;
        state.has_alarm = deadline.is_some();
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

    pub fn broken_rule(&self, rule: &str) -> Error {
        talk::broken_rule(&self.peer, rule)
    }

    /// Waits for room. Each request that holds a place has a deadline.
    pub fn take_place(self: &Arc<Self>) -> Result<Place> {
        let mut state = self.wait(Duration::MAX, |state| state.requests < DEPTH);
        state.end.clone().map_or(Ok(()), Err)?;
        state.requests += 1;
        Ok(Place(self.clone()))
    }

    /// Waits until the peer has room for a message of this size.
    pub fn take_credit(&self, bytes: usize, time: Duration) -> Result<()> {
        let has_room = |state: &State| state.outgoing + cost(bytes) <= WINDOW;
        let mut state = self.wait(time, has_room);
        state.end.clone().map_or(Ok(()), Err)?;
        if !has_room(&state) {
            bail!(Pending, "{} has not received its messages, so no more was sent", self.peer);
        }
        state.outgoing += cost(bytes);
        state.sent_count += 1;
        Ok(())
    }

    pub fn add_credit(&self, credit: usize) -> Result<()> {
        let mut state = self.lock();
        state.outgoing =
            state.outgoing.checked_sub(credit).ok_or_else(|| self.broken_rule("too much credit"))?;
        self.changed.notify_all();
        Ok(())
    }

    /// The next message, and any credit that is now due to the peer. Those that came outlast the line.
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

    /// The peer is closing, and waits for this side to end the line once it has all of `count` messages.
    pub fn expect_last(&self, count: u64) {
        let mut state = self.lock();
        state.last = Some(count);
        self.end_if_complete(state);
    }

    fn end_if_complete(&self, state: MutexGuard<State>) {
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

impl Events for Line {
    fn deliver(&self, message: Vec<u8>) {
        let mut state = self.lock();
        if state.incoming + cost(message.len()) > WINDOW {
            drop(state);
            return self.fail(self.broken_rule("more messages than there was credit for"));
        }
        state.incoming += cost(message.len());
        state.delivered_count += 1;
        state.inbox.push_back(message);
        self.changed.notify_all();
        self.end_if_complete(state);
    }

    fn fail(&self, cause: Error) {
        self.end(cause);
    }
}

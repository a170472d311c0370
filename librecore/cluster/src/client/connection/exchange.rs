//! Requests to all the shards at once, on the caller's thread, retried through broken connections until a deadline.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use recore_common::trace::{self, Attributes, Context, Layer, Span};
use recore_common::{Error, Result, Status, error, interrupt};
use recore_transfer::{Channel, Transport, WINDOW};

use super::cluster::Cluster;
use super::maps::is_transient;
use super::pool::Session;
use super::view::View;
use crate::wire::{self, Header, Kind, MutationResult, Traced, malformed};

/// How long one shard's reply is awaited before the others are polled.
const TIME_SLICE: Duration = Duration::from_millis(10);

/// The backoff between attempts at a shard doubles from the first to the second.
const MIN_BACKOFF: Duration = Duration::from_millis(1);
const MAX_BACKOFF: Duration = Duration::from_millis(200);

/// How often shards that wait for the others hear that the holder of their lock is alive.
const HEARTBEAT: Duration = Duration::from_millis(200);

/// In a cluster, a server that is silent for this long may have been left out of the map.
const SUSPICION: Duration = Duration::from_secs(1);
/// So a connection or a frame gets only that long, and more once this many attempts have failed.
const QUICK_ATTEMPTS: u32 = 4;

/// How an exchange differs from a read.
#[derive(Clone, Copy, Default)]
pub struct Policy {
    /// The other shards' replies are still wanted after one shard has failed.
    pub outlasts_failure: bool,
    /// Any frame from a shard extends the deadline.
    pub uses_heartbeats: bool,
    /// A broken connection fails the exchange.
    pub never_reconnects: bool,
    /// It goes on, on the connections that it has, when the cluster's map changes.
    pub outlasts_map: bool,
}

/// One call's requests, and what is done with their replies.
pub trait Exchange {
    fn requests(&self, shard: usize) -> usize;

    /// For a trace: the keys of all the shard's requests.
    fn keys(&self, _shard: usize) -> Option<usize> {
        None
    }

    /// Whether it may be sent to the shard, which is connected. An error is returned to the caller as it is.
    fn check(&self, cluster: &Cluster, shard: usize, knows_session: bool) -> Result<()>;

    /// After a connection has broken, its unanswered requests are sent again. Each frame has until `deadline()`.
    fn send(
        &mut self,
        shard: usize,
        request: usize,
        channel: &mut Channel,
        deadline: &dyn Fn() -> Instant,
    ) -> Result<()>;

    /// Takes a frame of the reply.
    fn receive(&mut self, shard: usize, request: usize, frame: &[u8]) -> Result<()>;

    fn policy(&self) -> Policy {
        Policy::default()
    }
}

pub struct Failure {
    pub cause: Error,
    /// Whether it is the shard's own reply to the request.
    pub is_reply: bool,
}

/// Each shard's, if it had one.
type Failures = Vec<Option<Failure>>;

impl Cluster {
    /// Fails with the first shard that does.
    pub fn exchange(&self, session: &mut Session, call: &mut impl Exchange, deadline: Instant) -> Result<()> {
        let first = self.try_exchange(session, call, deadline).into_iter().flatten().next();
        first.map_or(Ok(()), |failure| Err(failure.cause))
    }

    pub fn try_exchange(&self, session: &mut Session, call: &mut impl Exchange, until: Instant) -> Failures {
        let view = session.view.clone();
        let shards = view.shards().map(|_| ShardState::default()).collect();
        let has_requests = view.shards().any(|shard| call.requests(shard) > 0);
        let span = if has_requests { Span::child(Layer::Client, "exchange") } else { Span::default() };
        let (is_sampled, now) = (span.context().is_some(), Instant::now());
        let traced_since = (is_sampled || trace::is_timed()).then_some(now);
        let mut driver = Driver {
            cluster: self,
            view,
            session,
            call,
            shards,
            deadline: until,
            heard: now,
            traced_since,
            is_sampled,
        };
        driver.run();
        trace::add_if_slow(
            Layer::Transport,
            driver.view.shards().filter_map(|shard| driver.past_span(shard)),
        );
        // A late reply must not be taken for another request's, nor a later request for part of this trace.
        for (state, channel) in driver.shards.iter().zip(&mut driver.session.channels) {
            channel.take_if(|_| state.sent > state.answered || state.span.is_some());
        }
        driver.shards.into_iter().map(|state| state.failure).collect()
    }
}

#[derive(Default)]
struct ShardState {
    sent: usize,
    answered: usize,
    faults: u32,
    timeouts: u32,
    /// After a fault: what it was, and when to try again.
    retry: Option<(Error, Instant)>,
    failure: Option<Failure>,
    /// From the first request to the last reply.
    span: Option<Span>,
    /// The same period, which makes a span if the call turns out to be slow.
    began: Option<Instant>,
    ended: Option<Instant>,
}

struct Driver<'a, E> {
    cluster: &'a Cluster,
    view: Arc<View>,
    session: &'a mut Session,
    call: &'a mut E,
    shards: Vec<ShardState>,
    deadline: Instant,
    /// When it began, or last got a frame.
    heard: Instant,
    /// When it began, if it is being traced or may yet be.
    traced_since: Option<Instant>,
    is_sampled: bool,
}

impl<E: Exchange> Driver<'_, E> {
    fn is_open(&self, shard: usize) -> bool {
        self.shards[shard].failure.is_none() && self.shards[shard].answered < self.call.requests(shard)
    }

    fn is_awaited(&self, shard: usize) -> bool {
        self.is_open(shard) && self.shards[shard].sent > self.shards[shard].answered
    }

    fn attributes(&self, shard: usize) -> Attributes {
        let (keys, address) = (self.call.keys(shard), Some(self.view.address(shard).into()));
        Attributes { keys, shard: Some(shard), address, ..Attributes::default() }
    }

    fn past_span(&self, shard: usize) -> Option<(&'static str, Range<Instant>, Attributes)> {
        let ShardState { began, ended, .. } = self.shards[shard];
        // Every channel begins as TCP.
        let transport = self.session.channels[shard].as_ref().map_or(Transport::Tcp, Channel::transport);
        Some((transport.name(), began?..ended.unwrap_or_else(Instant::now), self.attributes(shard)))
    }

    /// A trace must not blame the others for the time that a connection or a send to this shard blocked.
    fn excuse_others(&mut self, blocked: usize, time: Duration) {
        if time > TIME_SLICE {
            let others = self
                .shards
                .iter_mut()
                .enumerate()
                .filter(|(shard, it)| *shard != blocked && it.ended.is_none());
            for (_, ShardState { span, began, .. }) in others {
                span.iter_mut().for_each(|span| span.postpone(time));
                began.iter_mut().for_each(|began| *began += time);
            }
        }
    }

    fn run(&mut self) {
        let (policy, mut last_heartbeat) = (self.call.policy(), Instant::now());
        while let Some(first) = self.view.shards().find(|&shard| self.is_open(shard)) {
            for shard in self.view.shards() {
                let began = self.traced_since.map(|_| Instant::now());
                _ = self.send(shard).map_err(|cause| self.fault(shard, cause));
                began.into_iter().for_each(|began| self.excuse_others(shard, began.elapsed()));
            }
            let is_sent = self.view.shards().any(|shard| self.is_awaited(shard));
            for shard in self.view.shards() {
                _ = self.receive(shard).map_err(|cause| self.fault(shard, cause));
            }
            let mut failures = self.shards.iter().filter_map(|it| it.failure.as_ref());
            // A cluster's servers answer a mutation only once all have got it.
            let is_final = |it: &Failure| {
                it.cause.status == Status::Interrupted || !it.is_reply && self.view.map().is_some()
            };
            if failures.any(|it| !policy.outlasts_failure || is_final(it)) {
                return;
            }
            let now = Instant::now();
            if let Some(open) = self.view.map().and_then(|_| self.view.shards().find(|&it| self.is_open(it)))
            {
                if !policy.outlasts_map && self.cluster.is_outdated(&self.view) {
                    return self.fail(open, error!(Disconnected, "the cluster's map has changed"));
                }
                if now > self.heard + SUSPICION {
                    self.cluster.look_for_map();
                }
            }
            if now >= self.deadline {
                // A shard that could not be reached may have used up the others' time, so it is blamed first.
                let open = self.view.shards().filter(|&shard| self.is_open(shard));
                let late = open.min_by_key(|&shard| self.shards[shard].retry.is_none());
                return late.into_iter().for_each(|shard| self.give_up(shard));
            }
            if policy.uses_heartbeats && now > last_heartbeat + HEARTBEAT {
                last_heartbeat = now;
                self.send_heartbeats();
            }
            if !is_sent && self.is_open(first) {
                thread::sleep(MIN_BACKOFF);
                _ = interrupt::check().map_err(|cause| self.fault(first, cause));
            }
        }
    }

    fn send(&mut self, shard: usize) -> Result<()> {
        if !self.is_open(shard) || self.shards[shard].retry.as_ref().is_some_and(|it| it.1 > Instant::now()) {
            return Ok(());
        }
        let (is_new, until) = (self.session.channels[shard].is_none(), self.deadline);
        if is_new && self.cluster.is_outdated(&self.view) {
            return Err(error!(Disconnected, "the cluster's map has changed"));
        }
        let patience = SUSPICION * (1 << self.shards[shard].timeouts.saturating_sub(QUICK_ATTEMPTS).min(16));
        let patience = self.view.map().map(|_| patience);
        let deadline = move || patience.map_or(until, |patience| until.min(Instant::now() + patience));
        if self.traced_since.is_some() {
            self.shards[shard].began.get_or_insert_with(Instant::now);
        }
        let is_known = !is_new || self.cluster.connect(self.session, shard, deadline())?.knows_session;
        let attributes =
            (self.is_sampled && self.shards[shard].span.is_none()).then(|| self.attributes(shard));
        let state = &mut self.shards[shard];
        match self.call.check(self.cluster, shard, is_known) {
            Ok(()) => state.retry = None,
            Err(cause) if is_transient(&cause) => return Err(cause),
            Err(cause) => {
                state.failure = Some(Failure { cause, is_reply: false });
                return Ok(());
            }
        }
        let channel = self.session.channels[shard].as_mut().expect("it is connected");
        if let Some(attributes) = attributes {
            let span =
                Span::concurrent(Layer::Transport, channel.transport().name()).with(|it| *it = attributes);
            // No request is unanswered yet, so the server takes this at once, and it needs no place in the window.
            if let Some(Context { trace, parent, weight }) = state.span.insert(span).context() {
                let traced = Traced { trace, parent, weight, requests: self.call.requests(shard) as u32 };
                wire::send(channel, Kind::Trace, bytemuck::bytes_of(&traced), deadline)?;
            }
        }
        while state.sent < self.call.requests(shard).min(state.answered + WINDOW) {
            state.sent += 1;
            self.call.send(shard, state.sent - 1, channel, &deadline)?;
        }
        Ok(())
    }

    fn receive(&mut self, shard: usize) -> Result<()> {
        if !self.is_awaited(shard) {
            return Ok(());
        }
        // A trace must not blame one shard for the wait for another, so it polls each far more often.
        let others_wait = || self.view.shards().any(|other| other != shard && self.is_awaited(other));
        let since = self.traced_since.filter(|_| others_wait());
        let slice = since.map_or(TIME_SLICE, |since| (since.elapsed() / 8).min(TIME_SLICE));
        let channel = self.session.channels[shard].as_mut().expect("it was sent a request");
        let frame = channel.receive(self.deadline.min(Instant::now() + slice));
        if frame.status() == Status::Pending {
            return if slice < TIME_SLICE { Ok(()) } else { interrupt::check() };
        }
        let (frame, state) = (frame?, &mut self.shards[shard]);
        let kind = Header::parse(frame)?.0;
        match kind {
            Kind::Heartbeat => {}
            Kind::Continuation | Kind::Reply => self.call.receive(shard, state.answered, frame)?,
            Kind::ErrorReply => {
                let cause = self.view.blame(shard, wire::from_json(&frame[Header::BYTES..])?);
                match cause.status {
                    Status::NotFound => self.cluster.pool().clear_confirmed(),
                    Status::LostUpdates => _ = self.cluster.consistency().record_loss(cause.clone()),
                    _ => {}
                }
                state.failure = Some(Failure { cause, is_reply: true });
            }
            _ => return Err(malformed("kind")),
        }
        state.answered += usize::from(matches!(kind, Kind::Reply | Kind::ErrorReply));
        if state.answered == self.call.requests(shard) {
            (state.span, state.ended) = (None, state.began.map(|_| Instant::now()));
            channel.release();
        }
        if self.view.map().is_some() {
            self.heard = Instant::now();
        }
        if self.call.policy().uses_heartbeats {
            self.deadline = self.cluster.deadline();
        }
        Ok(())
    }

    fn fault(&mut self, shard: usize, cause: Error) {
        if !is_transient(&cause) {
            return self.fail(shard, cause);
        }
        self.cluster.look_for_map();
        let state = &mut self.shards[shard];
        state.timeouts += u32::from(cause.status == Status::Deadline);
        let backoff = MAX_BACKOFF.min(MIN_BACKOFF * (1 << state.faults.min(16)));
        (state.sent, state.faults) = (state.answered, state.faults + 1);
        state.retry = Some((cause, Instant::now() + backoff));
        self.session.channels[shard] = None;
        if self.call.policy().never_reconnects && self.is_open(shard) {
            self.give_up(shard);
        }
    }

    fn give_up(&mut self, shard: usize) {
        let cause = match self.shards[shard].retry.take().filter(|it| it.0.status == Status::Disconnected) {
            Some((cause, _)) if self.call.policy().never_reconnects => cause,
            Some((cause, _)) => cause.within(&self.cluster.timed_out().message),
            None => self.cluster.timed_out(),
        };
        self.fail(shard, cause);
    }

    fn fail(&mut self, shard: usize, cause: Error) {
        let cause = self.view.blame(shard, cause);
        self.shards[shard].failure = Some(Failure { cause, is_reply: false });
    }

    fn send_heartbeats(&mut self) {
        for (state, channel) in self.shards.iter().zip(&mut self.session.channels) {
            let send = |it: &mut Channel| wire::send(it, Kind::Heartbeat, &[], || Instant::now() + HEARTBEAT);
            channel.take_if(|it| state.sent == state.answered && send(it).is_err());
        }
    }
}

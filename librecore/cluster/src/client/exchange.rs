//! Requests to all the shards at once, on the caller's thread, through broken connections, up to a deadline.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use recore_common::trace::{Context, Layer, Span};
use recore_common::{Error, Result, Status, error, interrupt};
use recore_transfer::{Channel, WINDOW};
use serde::de::DeserializeOwned;

use super::Client;
use super::lane::{self, Lane};
use crate::wire::{self, Ask, Header, Kind, MAX_JSON_BYTES, Traced, malformed};

/// How long one shard's reply is awaited before the others are looked at.
const TURN: Duration = Duration::from_millis(10);

/// Between tries at a shard: the first pause, which then doubles, and the longest.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(200));

/// How often shards that wait for the others hear that the holder of their lock is alive.
const PING: Duration = Duration::from_millis(200);

pub trait Exchange {
    /// Whether one shard's failure leaves the others' replies still wanted.
    const OUTLASTS_FAILURE: bool = false;
    /// Whether any word from a shard puts off the deadline.
    const IS_PATIENT: bool = false;

    fn requests(&self, shard: usize) -> usize;

    /// For a trace: those of all the shard's requests.
    fn keys(&self, _shard: usize) -> Option<usize> {
        None
    }

    /// After a connection has broken, its unanswered requests are sent again.
    fn send(&mut self, shard: usize, request: usize, channel: &mut Channel, deadline: Instant) -> Result<()>;

    /// Takes a frame of the reply.
    fn take(&mut self, shard: usize, request: usize, frame: &[u8]) -> Result<()>;

    /// Whether it may be sent to the shard, which is connected, and may not know the session.
    fn check(&self, client: &Client, _shard: usize, _knows_session: bool) -> Result<()> {
        client.check_consistent()
    }

    /// Whether a broken connection is made again.
    fn reconnects(&self) -> bool {
        true
    }
}

pub struct Failure {
    /// It names the shard.
    pub cause: Error,
    /// Whether the shard itself gave it, in answer to the request.
    pub is_refusal: bool,
}

#[derive(Default)]
struct Progress {
    sent: usize,
    answered: usize,
    faults: u32,
    /// After a fault: what it was, and when to try again.
    retry: Option<(Error, Instant)>,
    failure: Option<Failure>,
    /// From the first request to the last reply.
    span: Option<Span>,
}

struct Round<'a, E> {
    client: &'a Client,
    lane: &'a mut Lane,
    exchange: &'a mut E,
    shards: Vec<Progress>,
    deadline: Instant,
    /// When it began, if it is being traced.
    traced_since: Option<Instant>,
}

impl<E: Exchange> Round<'_, E> {
    fn is_open(&self, shard: usize) -> bool {
        self.shards[shard].failure.is_none() && self.shards[shard].answered < self.exchange.requests(shard)
    }

    fn is_awaited(&self, shard: usize) -> bool {
        self.is_open(shard) && self.shards[shard].sent > self.shards[shard].answered
    }

    fn run(&mut self) {
        let mut last_ping = Instant::now();
        while let Some(first) = self.client.shards().find(|&shard| self.is_open(shard)) {
            for shard in self.client.shards() {
                _ = self.send(shard).map_err(|cause| self.fault(shard, cause));
            }
            let is_sent = self.client.shards().any(|shard| self.is_awaited(shard));
            for shard in self.client.shards() {
                _ = self.receive(shard).map_err(|cause| self.fault(shard, cause));
            }
            let mut failures = self.shards.iter().filter_map(|it| it.failure.as_ref());
            if failures.any(|it| {
                !E::OUTLASTS_FAILURE || matches!(it.cause, Error { status: Status::Interrupted, .. })
            }) {
                return;
            }
            let now = Instant::now();
            if now >= self.deadline {
                // A shard that could not be reached may have used up the others' time.
                let faulty = self
                    .client
                    .shards()
                    .find(|&shard| self.is_open(shard) && self.shards[shard].retry.is_some());
                let late = faulty.or_else(|| self.client.shards().find(|&shard| self.is_open(shard)));
                return late.into_iter().for_each(|shard| self.give_up(shard));
            }
            if E::IS_PATIENT && now > last_ping + PING {
                last_ping = now;
                self.ping();
            }
            if !is_sent && self.is_open(first) {
                thread::sleep(PAUSES.0);
                _ = interrupt::check().map_err(|cause| self.fault(first, cause));
            }
        }
    }

    fn send(&mut self, shard: usize) -> Result<()> {
        if !self.is_open(shard) || self.shards[shard].retry.as_ref().is_some_and(|it| it.1 > Instant::now()) {
            return Ok(());
        }
        let is_new = self.lane.channels[shard].is_none();
        let is_known = !is_new || self.lane.greet(self.client, shard, self.deadline)?.knows_session;
        self.exchange.check(self.client, shard, is_known)?;
        let (progress, channel) = (&mut self.shards[shard], self.lane.channels[shard].as_mut());
        let channel = channel.expect("it is connected");
        progress.retry = None;
        if self.traced_since.is_some() && progress.span.is_none() {
            let span = Span::concurrent(Layer::Transport, channel.transport().name()).with(|it| {
                it.keys = self.exchange.keys(shard);
                (it.shard, it.address) = (Some(shard), Some(self.client.options.servers[shard].clone()));
            });
            // No request is unanswered yet, so the server takes this at once, and it needs no place in the window.
            if let Some(Context { trace, parent, weight }) = progress.span.insert(span).context() {
                let traced = Traced { trace, parent, weight, requests: self.exchange.requests(shard) as u32 };
                lane::send(channel, Kind::Trace, bytemuck::bytes_of(&traced), self.deadline)?;
            }
        }
        while progress.sent < self.exchange.requests(shard).min(progress.answered + WINDOW) {
            progress.sent += 1;
            self.exchange.send(shard, progress.sent - 1, channel, self.deadline)?;
        }
        Ok(())
    }

    fn receive(&mut self, shard: usize) -> Result<()> {
        if !self.is_awaited(shard) {
            return Ok(());
        }
        // A trace must not blame one shard for the wait for another, so it looks at each far more often.
        let others_wait = || self.client.shards().any(|other| other != shard && self.is_awaited(other));
        let since = self.traced_since.filter(|_| others_wait());
        let turn = since.map_or(TURN, |since| (since.elapsed() / 8).min(TURN));
        let channel = self.lane.channels[shard].as_mut().expect("it was sent a request");
        let frame = match channel.receive(self.deadline.min(Instant::now() + turn)) {
            Err(Error { status: Status::Pending, .. }) if turn < TURN => return Ok(()),
            Err(Error { status: Status::Pending, .. }) => return interrupt::check(),
            frame => frame?,
        };
        let (progress, kind) = (&mut self.shards[shard], Header::parse(frame)?.0);
        match kind {
            Kind::Working => {}
            Kind::More | Kind::Done => self.exchange.take(shard, progress.answered, frame)?,
            Kind::Refused => {
                let cause = self.client.at(shard, wire::from_json(&frame[Header::BYTES..])?);
                match cause {
                    Error { status: Status::NotFound, .. } => self.client.confirmed.lock().unwrap().clear(),
                    Error { status: Status::LostUpdates, .. } => _ = self.client.note_loss(cause.clone()),
                    _ => {}
                }
                progress.failure = Some(Failure { cause, is_refusal: true });
            }
            _ => return Err(malformed("kind")),
        }
        progress.answered += usize::from(matches!(kind, Kind::Done | Kind::Refused));
        if progress.answered == self.exchange.requests(shard) {
            progress.span = None;
            channel.release();
        }
        if E::IS_PATIENT {
            self.deadline = self.client.deadline();
        }
        Ok(())
    }

    fn fault(&mut self, shard: usize, cause: Error) {
        let progress = &mut self.shards[shard];
        if let Error { status: Status::Disconnected, .. } | Error { status: Status::Deadline, .. } = cause {
            let pause = PAUSES.1.min(PAUSES.0 * (1 << progress.faults.min(16)));
            (progress.sent, progress.faults) = (progress.answered, progress.faults + 1);
            progress.retry = Some((cause, Instant::now() + pause));
            self.lane.channels[shard] = None;
            if !self.exchange.reconnects() {
                self.give_up(shard);
            }
        } else {
            progress.failure = Some(Failure { cause: self.client.at(shard, cause), is_refusal: false });
        }
    }

    fn give_up(&mut self, shard: usize) {
        if self.is_open(shard) {
            let late = self.client.lateness();
            let cause = match self.shards[shard].retry.take() {
                Some((cause @ Error { status: Status::Disconnected, .. }, _))
                    if !self.exchange.reconnects() =>
                {
                    cause
                }
                Some((cause @ Error { status: Status::Disconnected, .. }, _)) => cause.within(&late),
                _ => error!(Deadline, "{late}"),
            };
            self.shards[shard].failure =
                Some(Failure { cause: self.client.at(shard, cause), is_refusal: false });
        }
    }

    fn ping(&mut self) {
        for (_, channel) in
            self.shards.iter().zip(&mut self.lane.channels).filter(|(it, _)| it.sent == it.answered)
        {
            channel.take_if(|it| lane::send(it, Kind::Working, &[], Instant::now() + PING).is_err());
        }
    }
}

impl Client {
    /// Gives each shard's failure, if it had one.
    pub(super) fn try_exchange<E: Exchange>(
        &self,
        lane: &mut Lane,
        exchange: &mut E,
        deadline: Instant,
    ) -> Vec<Option<Failure>> {
        let shards = self.shards().map(|_| Progress::default()).collect();
        let span = if self.shards().any(|shard| exchange.requests(shard) > 0) {
            Span::child(Layer::Client, "exchange")
        } else {
            Span::default()
        };
        let traced_since = span.context().map(|_| Instant::now());
        let mut round = Round { client: self, lane, exchange, shards, deadline, traced_since };
        round.run();
        // A reply that comes later must not be taken for another's, nor a later request for part of this trace.
        for (progress, channel) in round.shards.iter().zip(&mut round.lane.channels) {
            channel.take_if(|_| progress.sent > progress.answered || progress.span.is_some());
        }
        round.shards.into_iter().map(|progress| progress.failure).collect()
    }

    pub(super) fn exchange(&self, lane: &mut Lane, exchange: &mut impl Exchange) -> Result<()> {
        let first = self.try_exchange(lane, exchange, self.deadline()).into_iter().flatten().next();
        first.map_or(Ok(()), |failure| Err(failure.cause))
    }

    /// Gives the replies of `shards`, in order. It fails as soon as a connection breaks, unless it `reconnects`.
    pub(super) fn ask<T: DeserializeOwned>(
        &self,
        lane: &mut Lane,
        shards: Range<usize>,
        ask: &Ask,
        reconnects: bool,
    ) -> Result<Vec<T>> {
        let replies = self.shards().map(|shard| shards.contains(&shard).then(Vec::new)).collect();
        lane.is_watching &= !ask.ends_watch();
        let needs_rows = matches!(ask, Ask::SetRates { .. } | Ask::TableStats { .. } | Ask::List { .. });
        let mut asking = Asking { body: wire::to_json(ask), replies, reconnects, needs_rows };
        self.exchange(lane, &mut asking)?;
        let parse = |shard: usize| wire::from_json(asking.replies[shard].as_deref().unwrap_or_default());
        shards.map(|shard| parse(shard).map_err(|cause| self.at(shard, cause))).collect()
    }

    pub(super) fn ask_all<T: DeserializeOwned>(&self, lane: &mut Lane, ask: &Ask) -> Result<Vec<T>> {
        self.ask(lane, self.shards(), ask, true)
    }

    pub(super) fn ask_one<T: DeserializeOwned>(&self, lane: &mut Lane, shard: usize, ask: &Ask) -> Result<T> {
        self.ask(lane, shard..shard + 1, ask, true).map(|mut replies| replies.remove(0))
    }
}

struct Asking {
    body: Vec<u8>,
    /// `None` for a shard that is not asked.
    replies: Vec<Option<Vec<u8>>>,
    reconnects: bool,
    needs_rows: bool,
}

impl Exchange for Asking {
    const IS_PATIENT: bool = true;

    fn check(&self, client: &Client, _: usize, _: bool) -> Result<()> {
        if self.needs_rows { client.check_consistent() } else { Ok(()) }
    }

    fn reconnects(&self) -> bool {
        self.reconnects
    }

    fn requests(&self, shard: usize) -> usize {
        self.replies[shard].is_some().into()
    }

    fn send(&mut self, shard: usize, _: usize, channel: &mut Channel, deadline: Instant) -> Result<()> {
        self.replies[shard] = Some(Vec::new());
        lane::send(channel, Kind::Ask, &self.body, deadline)
    }

    fn take(&mut self, shard: usize, _: usize, frame: &[u8]) -> Result<()> {
        let reply = self.replies[shard].get_or_insert_default();
        reply.extend_from_slice(&frame[Header::BYTES..]);
        if reply.len() > MAX_JSON_BYTES { Err(malformed("length")) } else { Ok(()) }
    }
}

//! The client's view of its servers, and how it connects to them.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, error, random};
use recore_engine::JsonObject;
use recore_transfer::{Channel, Endpoint};
use scopeguard::ScopeGuard;
use serde::de::DeserializeOwned;

use super::consistency::Consistency;
use super::membership::Membership;
use super::pool::{ConnectionPool, Session};
use crate::wire::{self, ControlRequest, Header, Hello, HelloReply, Kind, MAX_JSON_BYTES, RankId, malformed};

const POLL_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Cluster {
    client_id: u64,
    rank: Option<RankId>,
    endpoint: Arc<Endpoint>,
    timeout: Duration,
    membership: Membership,
    consistency: Consistency,
    pool: ConnectionPool,
    polling: Mutex<Option<Session>>,
}

impl Cluster {
    /// A `rank` that `is_apart` skips the barriers, but its group still counts as one author of rollbacks.
    pub fn new(
        endpoint: Arc<Endpoint>,
        timeout: Duration,
        addresses: Vec<String>,
        rank: Option<RankId>,
        is_apart: bool,
    ) -> Self {
        let client_id = random();
        let author = rank.as_ref().map_or_else(|| format!("{client_id:016x}"), |rank| rank.group.clone());
        let (membership, consistency) = (Membership::new(addresses), Consistency::new(author));
        let (rank, pool) = (rank.filter(|_| !is_apart), ConnectionPool::default());
        Self { client_id, rank, endpoint, timeout, membership, consistency, pool, polling: Mutex::default() }
    }

    pub fn client_id(&self) -> u64 {
        self.client_id
    }

    /// `None` unless the client trains synchronously.
    pub fn rank(&self) -> Option<&RankId> {
        self.rank.as_ref()
    }

    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    pub fn consistency(&self) -> &Consistency {
        &self.consistency
    }

    pub fn pool(&self) -> &ConnectionPool {
        &self.pool
    }

    pub fn shards(&self) -> Range<usize> {
        self.membership.shards()
    }

    /// It returns to the pool when the guard is dropped.
    pub fn session(&self) -> ScopeGuard<Session, impl FnOnce(Session)> {
        self.pool.take(self.shards().len())
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    pub(super) fn timed_out(&self) -> Error {
        error!(Deadline, "no answer within {:?}", self.timeout)
    }

    /// Gives the session a new connection to the shard. Its errors do not name the shard.
    pub fn connect(&self, session: &mut Session, shard: usize, deadline: Instant) -> Result<HelloReply> {
        let head = self.membership.head();
        let (channel, reply) = self.open(session, shard, deadline)?;
        if self.membership.recognize(shard, &reply, head)? {
            self.consistency.observe(&self.membership, shard, &reply);
        }
        session.channels[shard] = Some(channel);
        session.is_watching &= shard > 0;
        Ok(reply)
    }

    fn open(&self, session: &Session, shard: usize, deadline: Instant) -> Result<(Channel, HelloReply)> {
        let mut channel = self.endpoint.open_channel(self.membership.address(shard), deadline)?;
        let hello = ControlRequest::Hello(Hello {
            versions: vec![wire::VERSION],
            session: session.id,
            client: Some(self.client_id),
            finished: session.finished,
            timeout_ms: self.timeout.as_millis().try_into().unwrap_or(u32::MAX),
            rank: self.rank.clone(),
        });
        self.round_trip(&mut channel, &hello, deadline).map(|reply| (channel, reply))
    }

    /// One request, with no retry.
    fn round_trip<T: DeserializeOwned>(
        &self,
        channel: &mut Channel,
        request: &ControlRequest,
        deadline: Instant,
    ) -> Result<T> {
        // A server that is full says so and closes the connection, perhaps before the request is sent.
        let sent = wire::send(channel, Kind::Control, &wire::to_json(request), || deadline);
        let mut body = Vec::new();
        loop {
            let frame =
                channel.receive(deadline).map_err(|cause| match sent.clone().err().unwrap_or(cause) {
                    Error { status: Status::Pending, .. } => self.timed_out(),
                    cause => cause,
                })?;
            let kind = Header::parse(frame)?.0;
            body.extend_from_slice(&frame[Header::BYTES..]);
            match kind {
                Kind::Continuation if body.len() < MAX_JSON_BYTES => {}
                Kind::Reply => return wire::from_json(&body),
                Kind::ErrorReply => return Err(wire::from_json(&body)?),
                _ => return Err(malformed("kind")),
            }
        }
    }

    /// One shard's hello and stats, through a connection of its own, whether or not it belongs to the store.
    pub fn probe(&self, shard: usize) -> Result<(HelloReply, JsonObject)> {
        let (mut session, deadline) = (Session::new(1), self.deadline());
        let (channel, hello) = self.open(&session, shard, deadline)?;
        let stats = self.round_trip(session.channels[0].insert(channel), &ControlRequest::Stats, deadline);
        session.end();
        Ok((hello, stats?))
    }

    /// The stats of the shards that answer soon. It has a session of its own, so that it affects no call.
    pub fn poll_stats(&self) -> Vec<JsonObject> {
        let mut session = self.polling.lock().unwrap();
        let session = session.get_or_insert_with(|| Session::new(self.shards().len()));
        let poll = |shard: usize| {
            let (deadline, channel) = (Instant::now() + POLL_TIMEOUT, session.channels[shard].take());
            let mut channel = channel.or_else(|| Some(self.open(session, shard, deadline).ok()?.0))?;
            let mut stats: JsonObject =
                self.round_trip(&mut channel, &ControlRequest::Stats, deadline).ok()?;
            stats.insert("address".into(), self.membership.address(shard).into());
            session.channels[shard] = Some(channel);
            Some(stats)
        };
        self.shards().filter_map(poll).collect()
    }

    pub fn close(&self) {
        self.pool.close();
        self.polling.lock().unwrap().take().into_iter().for_each(Session::end);
    }
}

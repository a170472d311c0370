//! The client's view of its servers, and how it connects to them.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, bail, error, random};
use recore_engine::JsonObject;
use recore_replication::Map;
use recore_transfer::{Channel, Endpoint};
use scopeguard::ScopeGuard;
use serde::de::DeserializeOwned;

use super::consistency::Consistency;
use super::membership::Membership;
use super::pool::{ConnectionPool, Session};
use super::view::View;
use crate::registry::Registry;
use crate::wire::{self, ControlRequest, Header, Hello, HelloReply, Kind, MAX_JSON_BYTES, RankId, malformed};

const POLL_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Cluster {
    client_id: u64,
    rank: Option<RankId>,
    endpoint: Arc<Endpoint>,
    timeout: Duration,
    view: Mutex<Arc<View>>,
    /// `None` for a fixed list of servers.
    lookups: Option<MapLookups>,
    membership: Membership,
    consistency: Consistency,
    pool: ConnectionPool,
    polling: Mutex<Option<Session>>,
}

/// Where the servers are.
pub enum Servers {
    Fixed(Vec<String>),
    Cluster(Box<Registry>),
}

pub(super) struct MapLookups {
    registry: Box<Registry>,
    cluster: Weak<Cluster>,
    /// When the last ended, unless one is under way.
    ended: Mutex<Option<Instant>>,
}

impl MapLookups {
    /// Unless the last was within that time.
    pub fn begin(&self, interval: Duration) -> Option<Arc<Cluster>> {
        self.ended.lock().unwrap().take_if(|it| it.elapsed() >= interval).and_then(|_| self.cluster.upgrade())
    }

    pub fn end(&self) {
        *self.ended.lock().unwrap() = Some(Instant::now());
    }
}

impl Cluster {
    /// A `rank` that `is_apart` skips the barriers, but its group still counts as one author of rollbacks.
    pub fn new(
        endpoint: Arc<Endpoint>,
        timeout: Duration,
        servers: Servers,
        rank: Option<RankId>,
        is_apart: bool,
    ) -> Arc<Self> {
        let client_id = random();
        let author = rank.as_ref().map_or_else(|| format!("{client_id:016x}"), |rank| rank.group.clone());
        let (view, registry) = match servers {
            Servers::Fixed(addresses) => (View::fixed(addresses), None),
            Servers::Cluster(registry) => (View::default(), Some(registry)),
        };
        Arc::new_cyclic(|cluster| Self {
            client_id,
            rank: rank.filter(|_| !is_apart),
            endpoint,
            timeout,
            view: Mutex::new(view.into()),
            lookups: registry.map(|registry| MapLookups {
                registry,
                cluster: cluster.clone(),
                ended: Some(Instant::now()).into(),
            }),
            membership: Membership::default(),
            consistency: Consistency::new(author),
            pool: ConnectionPool::default(),
            polling: Mutex::default(),
        })
    }

    /// `None` for a fixed list of servers.
    pub fn registry(&self) -> Option<&Registry> {
        self.lookups.as_ref().map(|it| &*it.registry)
    }

    pub(super) fn lookups(&self) -> Option<&MapLookups> {
        self.lookups.as_ref()
    }

    /// The latest that it knows.
    pub fn view(&self) -> Arc<View> {
        self.view.lock().unwrap().clone()
    }

    pub fn is_outdated(&self, view: &Arc<View>) -> bool {
        self.lookups.is_some() && !Arc::ptr_eq(&self.view.lock().unwrap(), view)
    }

    /// Unless it has a later one.
    pub(super) fn adopt(&self, map: Map) -> Result<()> {
        let mut view = self.view.lock().unwrap();
        if view.map().is_some_and(|own| own.store != map.store) {
            let cause = error!(LostUpdates, "the cluster has been formed anew; connect again");
            return Err(self.consistency.record_final_loss(cause));
        }
        if !map.is_valid() {
            return Err(malformed("map"));
        }
        if !map.members.is_empty() && view.map().is_none_or(|own| own.epoch < map.epoch) {
            *view = View::of(map).into();
            self.pool.clear_confirmed();
        }
        Ok(())
    }

    pub fn check_directories(&self) -> Result<()> {
        self.membership.check_directories(&self.view())
    }

    pub fn check_can_checkpoint(&self) -> Result<()> {
        self.check_directories().and(self.membership.check_writable())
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

    /// It returns to the pool when the guard is dropped.
    pub fn session(&self) -> ScopeGuard<Session, impl FnOnce(Session)> {
        self.pool.take(self.view())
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
        let (head, view) = (self.membership.head(), session.view.clone());
        let (channel, mut reply) = self.open(session, shard, deadline)?;
        let is_known = self.membership.recognize(&view, shard, &reply, head)?;
        if let Some(map) = reply.map.take().filter(|_| view.map().is_some()) {
            self.adopt(map)?;
            bail!(Disconnected, "the cluster's map has changed");
        }
        if is_known {
            self.consistency.observe(&self.membership, &view, shard, &reply);
        }
        session.channels[shard] = Some(channel);
        session.is_watching &= shard > 0;
        Ok(reply)
    }

    fn open(&self, session: &Session, shard: usize, deadline: Instant) -> Result<(Channel, HelloReply)> {
        let mut channel = self.endpoint.open_channel(session.view.address(shard), deadline)?;
        let hello = ControlRequest::Hello(Hello {
            versions: vec![wire::VERSION],
            session: session.id,
            client: Some(self.client_id),
            finished: session.finished,
            timeout_ms: self.timeout.as_millis().try_into().unwrap_or(u32::MAX),
            rank: self.rank.clone(),
            map_epoch: session.view.map().map(|map| map.epoch),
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

    /// A server's hello and its reply, through a connection of its own, whether or not it belongs to the store.
    pub fn probe<T: DeserializeOwned>(
        &self,
        address: &str,
        request: &ControlRequest,
    ) -> Result<(HelloReply, T)> {
        let (mut session, deadline) =
            (Session::new(View::fixed(vec![address.into()]).into()), self.deadline());
        let (channel, hello) = self.open(&session, 0, deadline)?;
        let reply = self.round_trip(session.channels[0].insert(channel), request, deadline);
        session.end();
        Ok((hello, reply?))
    }

    /// The stats of the shards that answer soon. It has a session of its own, so that it affects no call.
    pub fn poll_stats(&self) -> Vec<JsonObject> {
        let mut session = self.polling.lock().unwrap();
        let view = self.view();
        let session = session.get_or_insert_with(|| Session::new(view.clone()));
        session.move_to(view.clone());
        let poll = |shard: usize| {
            let (deadline, channel) = (Instant::now() + POLL_TIMEOUT, session.channels[shard].take());
            let mut channel = channel.or_else(|| Some(self.open(session, shard, deadline).ok()?.0))?;
            let mut stats: JsonObject =
                self.round_trip(&mut channel, &ControlRequest::Stats, deadline).ok()?;
            stats.insert("address".into(), view.address(shard).into());
            session.channels[shard] = Some(channel);
            Some(stats)
        };
        view.shards().filter_map(poll).collect()
    }

    pub fn close(&self) {
        self.pool.close();
        self.polling.lock().unwrap().take().into_iter().for_each(Session::end);
    }
}

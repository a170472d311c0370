//! Control requests, and the checks of the store that need them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use recore_common::{Error, Result, Status, bail, error};
use recore_engine::PartitionSet;
use recore_transfer::Channel;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::cluster::Cluster;
use super::exchange::{Exchange, Policy};
use super::pool::Session;
use super::progress::ClusterProgress;
use super::view::View;
use crate::wire::{self, ControlRequest, Header, Kind, MAX_JSON_BYTES, ShardProgress, malformed};

type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// The same request, to each of some shards.
struct Broadcast<'a> {
    kind: Kind,
    body: Vec<u8>,
    /// `None` for a shard that is not asked.
    replies: Vec<Option<Vec<u8>>>,
    /// If there is one, it gets each frame's body instead.
    sink: Option<Sink<'a>>,
    needs_rows: bool,
    policy: Policy,
}

impl Broadcast<'_> {
    fn new(request: &ControlRequest, is_asked: impl Iterator<Item = bool>, reconnects: bool) -> Self {
        use ControlRequest::{Changes, List, Poll, ReadSaved, SetRates, TableStats};
        let needs_rows =
            matches!(request, SetRates { .. } | TableStats { .. } | List { .. } | Changes { .. } | Poll(_));
        let (body, replies) = (wire::to_json(request), is_asked.map(|it| it.then(Vec::new)).collect());
        let outlasts_map = matches!(request, ReadSaved { .. });
        let policy = Policy {
            uses_heartbeats: true,
            never_reconnects: !reconnects,
            outlasts_map,
            ..Policy::default()
        };
        Self { kind: Kind::Control, body, replies, sink: None, needs_rows, policy }
    }
}

impl Exchange for Broadcast<'_> {
    fn requests(&self, shard: usize) -> usize {
        self.replies[shard].is_some().into()
    }

    fn check(&self, cluster: &Cluster, _: usize, _: bool) -> Result<()> {
        if self.needs_rows { cluster.check_consistent() } else { Ok(()) }
    }

    fn send(
        &mut self,
        shard: usize,
        _: usize,
        channel: &mut Channel,
        deadline: &dyn Fn() -> Instant,
    ) -> Result<()> {
        self.replies[shard] = Some(Vec::new());
        wire::send(channel, self.kind, &self.body, deadline)
    }

    fn receive(&mut self, shard: usize, _: usize, frame: &[u8]) -> Result<()> {
        if let Some(sink) = &mut self.sink {
            return sink(&frame[Header::BYTES..]);
        }
        let reply = self.replies[shard].get_or_insert_default();
        reply.extend_from_slice(&frame[Header::BYTES..]);
        if reply.len() > MAX_JSON_BYTES { Err(malformed("length")) } else { Ok(()) }
    }

    fn policy(&self) -> Policy {
        self.policy
    }
}

impl Cluster {
    /// Returns the replies of `shards`, in order. It fails as soon as a connection breaks, unless it `reconnects`.
    pub fn request_on<T: DeserializeOwned>(
        &self,
        session: &mut Session,
        shards: Range<usize>,
        request: &ControlRequest,
        reconnects: bool,
    ) -> Result<Vec<T>> {
        session.is_watching &= !request.ends_watch();
        let mut call =
            Broadcast::new(request, session.view.shards().map(|it| shards.contains(&it)), reconnects);
        self.exchange(session, &mut call, self.deadline())?;
        let parse = |shard: usize| wire::from_json(call.replies[shard].as_deref().unwrap_or_default());
        shards.map(|shard| parse(shard).map_err(|cause| session.view.blame(shard, cause))).collect()
    }

    /// It needs every partition.
    pub fn request_all<T: DeserializeOwned>(&self, request: &ControlRequest) -> Result<Vec<T>> {
        self.request_all_on(&mut self.session(), request)
    }

    pub fn request_all_on<T: DeserializeOwned>(
        &self,
        session: &mut Session,
        request: &ControlRequest,
    ) -> Result<Vec<T>> {
        let call = |session: &mut Session| self.request_on(session, session.view.shards(), request, true);
        self.on_latest_map(session, || PartitionSet::ALL, self.deadline(), call)
    }

    /// Every shard's reply, as it came. It fails as soon as a connection does, or if a partition is lost.
    pub fn request_bytes(&self, request: &ControlRequest) -> Result<(Arc<View>, Vec<Vec<u8>>)> {
        let mut session = self.session();
        session.view.check_has(|| PartitionSet::ALL).inspect_err(|_| self.look_for_map())?;
        let mut call = Broadcast::new(request, session.view.shards().map(|_| true), false);
        self.exchange(&mut session, &mut call, self.deadline())?;
        Ok((session.view.clone(), call.replies.into_iter().flatten().collect()))
    }

    /// Sends one shard records for the checkpoint that is being restored.
    pub fn send_records(&self, session: &mut Session, shard: usize, body: Vec<u8>) -> Result<()> {
        let call =
            Broadcast::new(&ControlRequest::Status, session.view.shards().map(|it| it == shard), false);
        self.exchange(session, &mut Broadcast { kind: Kind::Restore, body, ..call }, self.deadline())
    }

    /// One shard's reply, as it came.
    pub fn request_bytes_on(
        &self,
        session: &mut Session,
        shard: usize,
        request: &ControlRequest,
    ) -> Result<Vec<u8>> {
        let mut call = Broadcast::new(request, session.view.shards().map(|it| it == shard), true);
        self.exchange(session, &mut call, self.deadline())?;
        Ok(call.replies.swap_remove(shard).unwrap_or_default())
    }

    /// To shard 0.
    pub fn request_leader<T: DeserializeOwned>(
        &self,
        session: &mut Session,
        request: &ControlRequest,
    ) -> Result<T> {
        let call = |session: &mut Session| self.request_on(session, 0..1, request, true);
        Ok(self.on_latest_map(session, PartitionSet::default, self.deadline(), call)?.remove(0))
    }

    /// Gives `sink` the body of each frame of every shard's reply. It never reconnects, so none comes twice.
    pub fn stream(&self, session: &mut Session, request: &ControlRequest, sink: Sink) -> Result<()> {
        let call = Broadcast::new(request, session.view.shards().map(|_| true), false);
        self.exchange(session, &mut Broadcast { sink: Some(sink), ..call }, self.deadline())
    }

    /// Replaces those of the session's connections that are missing, or known to be broken.
    pub(super) fn reconnect(&self, session: &mut Session, deadline: Instant) -> Result<()> {
        session.channels.iter_mut().for_each(|channel| _ = channel.take_if(|it| it.check().is_err()));
        if session.channels.iter().all(Option::is_some) {
            return Ok(());
        }
        let missing = session.channels.iter().map(Option::is_none);
        let ping = Broadcast::new(&ControlRequest::describe(""), missing, true);
        let mut ping = Broadcast { needs_rows: true, policy: Policy::default(), ..ping };
        self.exchange(session, &mut ping, deadline)
    }

    /// Connects for the first time. If it `joins` them, servers that belong to no store yet become one.
    pub fn establish(&self, joins: bool) -> Result<()> {
        if let Some(registry) = self.registry() {
            let greet = |it: &mut Session| {
                self.request_on::<IgnoredAny>(it, it.view.shards(), &ControlRequest::Status, true)
            };
            self.fetch_first_map(registry)?;
            return self
                .on_latest_map(&mut self.session(), PartitionSet::default, self.deadline(), greet)
                .map(drop);
        }
        let (membership, view, mut session, deadline) =
            (self.membership(), self.view(), self.session(), self.deadline());
        let connect = |session: &mut Session, shard| {
            self.connect(session, shard, deadline).map_err(|cause| view.blame(shard, cause))
        };
        let replies = view.shards().map(|shard| connect(&mut session, shard)).collect::<Result<_>>()?;
        let replies = membership.establish(&view, replies)?;
        self.consistency().reset(replies.iter().map(|it| it.incarnation));
        // The damaged ones first: the remedy for lost updates does not work until they are rolled back.
        let (damaged, others): (Vec<_>, Vec<_>) = view.shards().partition(|&it| replies[it].damage.is_some());
        for shard in damaged.into_iter().chain(others) {
            self.consistency().observe(membership, &view, shard, &replies[shard]);
        }
        if replies.iter().any(|it| it.members.is_empty()) {
            if !joins || membership.check_writable().is_err() {
                bail!(
                    Unavailable,
                    "these servers are no store yet; they become one when a program that may write connects to them"
                );
            }
            // Clients that race with two orders begin at the same server, so only one gets further.
            let first = view.shards().min_by_key(|&shard| replies[shard].id).unwrap_or(0);
            let join = ControlRequest::Join { members: replies.iter().map(|it| it.id).collect() };
            self.request_on::<()>(&mut session, first..first + 1, &join, true)?;
            self.request_on::<()>(&mut session, view.shards(), &join, true)?;
        }
        // A checkpoint may have been taken since the earlier ones answered.
        let mut behind = view.shards().filter(|&shard| replies[shard].latest < membership.head());
        behind.try_for_each(|shard| connect(&mut session, shard).map(drop))
    }

    /// Fails if updates have been lost, or a rollback has undone the client's own.
    pub fn check_consistent(&self) -> Result<()> {
        self.check_no_loss().and_then(|()| self.consistency().check_not_undone())
    }

    /// Fails if the shards' rows do not belong together.
    pub fn check_no_loss(&self) -> Result<()> {
        for (shard, start) in self.consistency().unchecked_restarts()? {
            self.check_restart(shard)?;
            self.consistency().record_checked(shard, start);
        }
        Ok(())
    }

    /// A shard that has started from an old copy of its directory cannot tell, but its digest is behind. While it
    /// has applied nothing, another can be ahead of it only by each session's last mutation.
    fn check_restart(&self, shard: usize) -> Result<()> {
        let (other, mut session) = (usize::from(shard == 0), Session::new(self.view()));
        let mut progress = |at, if_just_started| {
            let request = ControlRequest::Progress { if_just_started };
            match self.request_on(&mut session, at..at + 1, &request, true) {
                // A server of an earlier release does not know the request.
                Err(Error { status: Status::Unavailable, .. }) => Ok(None::<ShardProgress>),
                replies => Ok(replies?.remove(0)),
            }
        };
        let both: Result<_> =
            progress(other, false).and_then(|theirs| Ok(theirs.zip(progress(shard, true)?)));
        session.end();
        self.consistency().loss().map_or(Ok(()), Err)?;
        if !both?.is_some_and(|(theirs, its)| ClusterProgress::new(&[theirs, its]).have_diverged()) {
            return Ok(());
        }
        let cause = error!(
            LostUpdates,
            "it has not had the same changes as shard {other}: one of the two has lost power or been repaired, or \
             was started from an old copy of its directory. Start it with its own, or connect with `recover`, which \
             goes back to the last checkpoint, and keeps the rows as they are now in another"
        );
        Err(self.consistency().record_loss(self.view().blame(shard, cause)))
    }

    /// Ends a loss that another client has recovered from.
    pub fn recheck_loss(&self) -> Result<()> {
        let (mut session, deadline) = (self.session(), self.deadline());
        self.look_for_map();
        for shard in session.view.shards() {
            match self.connect(&mut session, shard, deadline) {
                Ok(reply) if !reply.has_lost_updates => {}
                Err(cause) if cause.status == Status::Interrupted => return Err(cause),
                _ => return Ok(()),
            }
        }
        self.consistency().expire_loss();
        Ok(())
    }
}

//! Each session's last mutation, by which a shard recognizes a retry.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use recore_common::{Result, Status, error};

use crate::server::request::MutationRequest;
use crate::wire::{
    MutationResult, Outcome, PartitionResults, Presence, Sequences, SessionState, ShardProgress, digest_term,
};

/// Past this many, the one that has been disconnected longest is forgotten.
const MAX_SESSIONS: usize = 16 * 1024;

/// A session that has been disconnected for longer counts as gone.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct SessionTable {
    sessions: HashMap<u64, Session>,
    digest: u64,
    /// In a cluster: that of the last mutation.
    pub(super) lsn: u64,
    /// Whether any mutation has begun, or the digest has been set, since the server started.
    pub(super) has_advanced: bool,
}

struct Session {
    last: Option<Outcome>,
    /// Its mutation is being applied, or waits at the fence.
    is_claimed: bool,
    connections: usize,
    last_seen: Instant,
}

impl Session {
    fn new(last: Option<Outcome>) -> Self {
        Self { last, is_claimed: false, connections: 0, last_seen: Instant::now() }
    }

    /// A session begins a mutation only once the one before has finished.
    fn reached(&self) -> u64 {
        self.last.as_ref().map_or(0, |last| last.sequence.saturating_sub((!last.result.is_final()).into()))
    }

    fn state(&self) -> SessionState {
        let presence = match self.connections {
            0 if self.last_seen.elapsed() < GRACE => Presence::Disconnected,
            0 => Presence::Gone,
            _ => Presence::Connected,
        };
        let is_applied = self.last.as_ref().is_some_and(|last| last.result.counts_in_digest());
        SessionState { reached: self.reached(), is_applied, presence }
    }

    /// Makes its mutations up to `sequence` count as finished, with this result.
    fn skip_to(&mut self, sequence: u64, result: Result<u64>) {
        if sequence > self.reached() {
            self.last = Some(Outcome { sequence, attempt: 0, result, partitions: Vec::new() });
        }
    }

    fn is_idle(&self) -> bool {
        self.connections == 0 && !self.is_claimed
    }
}

impl SessionTable {
    pub fn new(saved: BTreeMap<u64, Option<Outcome>>, digest: u64, lsn: u64) -> Self {
        let sessions = saved.into_iter().map(|(id, last)| (id, Session::new(last))).collect();
        Self { sessions, digest, lsn, has_advanced: false }
    }

    /// Takes another member's. The sessions that are connected here stay so.
    pub fn adopt(&mut self, saved: BTreeMap<u64, Option<Outcome>>, digest: u64, lsn: u64) {
        let own = std::mem::replace(self, Self::new(saved, digest, lsn)).sessions;
        for (id, session) in own.into_iter().filter(|it| !it.1.is_idle()) {
            let last = self.sessions.remove(&id).and_then(|it| it.last);
            self.sessions.insert(id, Session { last, ..session });
        }
    }

    pub fn lsn(&self) -> u64 {
        self.lsn
    }

    pub fn set_lsn(&mut self, lsn: u64) {
        self.lsn = lsn;
    }

    /// Those of the session's last mutation.
    pub fn partition_results(&self, id: u64) -> PartitionResults {
        self.sessions.get(&id).and_then(|it| it.last.as_ref()).map_or(Vec::new(), |it| it.partitions.clone())
    }

    pub fn saved(&self) -> BTreeMap<u64, Option<Outcome>> {
        self.sessions.iter().map(|(&id, session)| (id, session.last.clone())).collect()
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn set_digest(&mut self, digest: u64) {
        (self.digest, self.has_advanced) = (digest, true);
    }

    pub fn has_advanced(&self) -> bool {
        self.has_advanced
    }

    /// As `HelloReply::applied`.
    pub fn applied(&self, id: u64) -> u64 {
        let last = self.sessions.get(&id).and_then(|it| it.last.as_ref());
        last.filter(|last| last.result.is_applied()).map_or(0, |last| last.sequence)
    }

    /// Counts a new connection. Returns whether its session was known.
    pub fn connect(&mut self, id: u64, finished: u64) -> bool {
        let is_known = self.sessions.contains_key(&id);
        if !is_known && self.sessions.len() >= MAX_SESSIONS {
            let idle = self.sessions.iter().filter(|(_, session)| session.is_idle());
            let oldest = idle.min_by_key(|(_, session)| session.last_seen).map(|(&id, _)| id);
            oldest.map(|oldest| self.sessions.remove(&oldest));
        }
        let session = self.sessions.entry(id).or_insert_with(|| Session::new(None));
        session.connections += 1;
        session.skip_to(finished, Err(error!(InvalidArgument, "that mutation has finished")));
        is_known
    }

    pub fn replay_hello(&mut self, id: u64, finished: u64) {
        self.connect(id, finished);
        self.disconnect(id);
    }

    pub fn replay_outcome(&mut self, id: u64, outcome: Outcome) {
        self.replay_hello(id, 0);
        if outcome.result.counts_in_digest() {
            self.digest = self.digest.wrapping_add(digest_term(id, outcome.sequence));
        }
        self.sessions.entry(id).and_modify(|session| session.last = Some(outcome));
    }

    pub(super) fn disconnect(&mut self, id: u64) {
        let session = self.sessions.get_mut(&id).expect("a session with a connection is kept");
        (session.connections, session.last_seen) = (session.connections - 1, Instant::now());
    }

    /// Forgets the session if it is idle, and returns whether it did.
    pub fn forget(&mut self, id: u64) -> bool {
        self.sessions.get(&id).is_some_and(Session::is_idle) && self.sessions.remove(&id).is_some()
    }

    pub(super) fn progress(&self) -> ShardProgress {
        let sessions = self.sessions.iter().map(|(&id, it)| (id, it.state())).collect();
        ShardProgress { digest: self.digest, sessions, lsn: self.lsn }
    }

    pub(super) fn have_reached(&self, targets: &Sequences) -> bool {
        targets.iter().all(|(id, &sequence)| self.sessions.get(id).is_none_or(|it| it.reached() >= sequence))
    }

    /// The stored result, unless that attempt of that mutation has yet to run.
    pub(super) fn result_of(&self, id: u64, sequence: u64, attempt: u32) -> Option<Result<u64>> {
        let last = self.sessions.get(&id)?.last.as_ref()?;
        if last.sequence > sequence {
            return Some(Err(error!(Disconnected, "the session has moved on")));
        }
        let is_retry = last.sequence == sequence && (last.result.is_final() || attempt <= last.attempt);
        is_retry.then(|| last.result.clone())
    }

    pub(super) fn is_claimed(&self, id: u64) -> bool {
        self.sessions.get(&id).is_some_and(|session| session.is_claimed)
    }

    pub fn claim(&mut self, request: &MutationRequest) {
        self.sessions.entry(request.session).or_insert_with(|| Session::new(None)).is_claimed = true;
    }

    pub(super) fn add_to_digest(&mut self, request: &MutationRequest) {
        self.digest = self.digest.wrapping_add(digest_term(request.session, request.sequence));
    }

    /// Ends the claim, and stores the result unless it only closes the connection.
    pub(super) fn finish(
        &mut self,
        request: &MutationRequest,
        result: &Result<u64>,
        partitions: &[(u64, u64)],
    ) {
        let &MutationRequest { session, sequence, attempt, .. } = request;
        let Some(session) = self.sessions.get_mut(&session) else { return };
        session.is_claimed = false;
        if result.status() != Status::Disconnected {
            session.last =
                Some(Outcome { sequence, attempt, result: result.clone(), partitions: partitions.into() });
        }
    }

    pub(super) fn undo(&mut self, targets: &Sequences) {
        for (&id, &sequence) in targets {
            if self.sessions.len() < MAX_SESSIONS || self.sessions.contains_key(&id) {
                self.sessions.entry(id).or_insert_with(|| Session::new(None)).skip_to(sequence, Ok(0));
            }
        }
    }
}

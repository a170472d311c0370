//! The shared state itself.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, RwLock};
use std::time::{Duration, Instant};

use recore_common::{Result, bail};
use recore_engine::mix;
use recore_replication::{Id, Map, Node, Replica};
use recore_transfer::Endpoint;

use super::term::{LEASE, Term};
use crate::server::member::intents::{Intent, Intents, Recovered};
use crate::server::member::peer::Peer;
use crate::server::member::watchdog::Watchdog;
use crate::server::request::MutationRequest;
use crate::server::shard::Shard;
use crate::server::watchers::Watchers;
use crate::wire::digest_term;

pub struct Member {
    pub(super) shard: Arc<Shard>,
    node: Node,
    url: String,
    peers: Arc<Endpoint>,
    pub(super) intents: Intents,
    pub(super) watchdog: Watchdog,
    state: Mutex<State>,
    pub(super) changed: Condvar,
    lockers: Watchers,
    is_draining: AtomicBool,
    /// One task at a time changes the partitions that are not held. Each has a number, and holds the read lock for each step.
    task: AtomicU64,
    task_steps: RwLock<()>,
}

pub(super) struct State {
    /// The last that it has adopted.
    pub map: Option<Arc<Map>>,
    /// Set while that map's epoch runs.
    pub term: Option<Term>,
    /// The connection that sealed it last, until that starts it, and the epoch that is over for good.
    pub sealed_by: Option<u64>,
    pub sealed_epoch: u64,
    pub replica: Replica,
    pub pending: HashMap<Id, Pending>,
    pub is_applying: bool,
    /// The members of its last term, unless it has had none, and until when any of them may have a lease.
    pub promised: (Option<Vec<u64>>, Instant),
    /// Why it is not serving, if that is known.
    pub problem: Option<String>,
    pub is_stopping: bool,
}

/// A mutation that it has voted on.
pub(super) struct Pending {
    pub requests: Arc<Vec<MutationRequest>>,
    /// There is none if it has refused.
    pub intent: Option<Intent>,
    pub outcome: Arc<OnceLock<Result<u64>>>,
}

pub(super) type Guard<'a> = MutexGuard<'a, State>;

pub(super) fn id_of(requests: &[MutationRequest]) -> Id {
    requests.iter().fold(0, |id, it| mix(id ^ digest_term(it.session, it.sequence)))
}

impl Member {
    pub fn new(
        shard: Arc<Shard>,
        node: Node,
        url: String,
        peers: Arc<Endpoint>,
        intents: Intents,
    ) -> Result<Self> {
        let applied = shard.sequencer.sessions(|it| it.lsn());
        let (mut replica, mut pending) = (Replica::at(applied), HashMap::new());
        let mut recovered = intents.recover()?;
        // After a power loss, an earlier attempt may be there too.
        recovered.sort_by_key(|it| std::cmp::Reverse((it.requests[0].map_epoch, it.lsn)));
        for Recovered { intent, requests, lsn } in recovered {
            let id = id_of(&requests);
            if lsn.is_some_and(|lsn| lsn <= applied) || pending.contains_key(&id) {
                intents.free(intent);
                continue;
            }
            replica.add(id, requests[0].map_epoch.unwrap_or(0), lsn);
            shard.sequencer.sessions(|it| requests.iter().for_each(|request| it.claim(request)));
            pending.insert(
                id,
                Pending { requests: requests.into(), intent: Some(intent), outcome: Arc::default() },
            );
        }
        let state = State {
            map: None,
            term: None,
            sealed_by: None,
            sealed_epoch: 0,
            replica,
            pending,
            is_applying: false,
            promised: (None, Instant::now() + LEASE * u32::from(shard.meta().cluster.is_some())),
            problem: None,
            is_stopping: false,
        };
        let (changed, lockers, is_draining, task, task_steps) = Default::default();
        Ok(Self {
            shard,
            node,
            url,
            peers,
            intents,
            watchdog: Watchdog::default(),
            state: state.into(),
            changed,
            lockers,
            is_draining,
            task,
            task_steps,
        })
    }

    pub fn shard(&self) -> &Arc<Shard> {
        &self.shard
    }

    pub fn node(&self) -> Node {
        Node { is_draining: self.is_draining.load(SeqCst), ..self.node.clone() }
    }

    pub fn id(&self) -> u64 {
        self.node.id
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// The clients' connections that hold the catalog lock, or wait for it.
    pub fn lockers(&self) -> &Watchers {
        &self.lockers
    }

    /// It then answers no other member.
    pub fn has_stalled(&self) -> bool {
        self.watchdog.has_stalled()
    }

    pub fn drain(&self) {
        self.is_draining.store(true, SeqCst);
    }

    pub fn connect(&self, to: &Node) -> Result<Peer> {
        Peer::open(&self.peers, to)
    }

    pub(super) fn lock(&self) -> Guard<'_> {
        self.state.lock().unwrap()
    }

    /// It ends early if the server is stopping.
    pub(super) fn wait<'a>(
        &self,
        state: Guard<'a>,
        time: Duration,
        is_ready: impl Fn(&State) -> bool,
    ) -> Guard<'a> {
        self.changed
            .wait_timeout_while(state, time, |state| !state.is_stopping && !is_ready(state))
            .unwrap()
            .0
    }

    /// It takes no more part in its epoch.
    pub(super) fn end_term(&self, state: &mut State, cause: &str) {
        if state.term.take().is_some() {
            tracing::debug!(cause, "left the epoch");
            self.lockers.close_all();
            self.shard.watchers.close_all();
        }
        self.changed.notify_all();
    }

    pub fn stop(&self) {
        let mut state = self.lock();
        state.is_stopping = true;
        self.task.fetch_add(1, SeqCst);
        self.end_term(&mut state, "the server is stopping");
    }

    /// How long the members that it had before a restart may still have leases.
    pub fn promised_before_restart(&self) -> Duration {
        match self.lock().promised {
            (None, until) => until.saturating_duration_since(Instant::now()),
            _ => Duration::ZERO,
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.lock().is_stopping
    }

    /// Logs it, if it is new.
    pub fn set_problem(&self, problem: Option<String>) {
        if std::mem::replace(&mut self.lock().problem, problem.clone()) != problem {
            problem.inspect(|cause| tracing::warn!(cause, "waiting for the cluster"));
        }
    }

    /// Ends any other task, and returns the new one's number.
    pub fn begin_task(&self) -> u64 {
        let task = self.task.fetch_add(1, SeqCst) + 1;
        drop(self.task_steps.write());
        task
    }

    pub fn check_task(&self, task: u64) -> Result<()> {
        if self.task.load(SeqCst) != task {
            bail!(Unavailable, "the copy was called off");
        }
        Ok(())
    }

    pub fn end_task(&self, task: u64) {
        _ = self.task.compare_exchange(task, task + 1, SeqCst, SeqCst);
    }

    /// No later task begins until it returns.
    pub fn step<T>(&self, task: u64, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let _step = self.task_steps.read();
        self.check_task(task).and_then(|()| step())
    }
}

//! A member's own threads. Each waits on something else, so that none holds up another.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, bail, contain_panic, random, spawn};

use super::coordinator::{Coordinator, Reason};
use super::migration::{free_leftovers, has_leftovers};
use super::rebalancer::Rebalancer;
use super::state::{LEASE, Member};
use crate::registry::Registry;
use crate::server::watchers::Watchers;

const TICK: Duration = Duration::from_millis(25);
/// Between two renewals of its lease in etcd, and two looks for work.
const INTERVAL: Duration = Duration::from_millis(250);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Members try to repair an outage one after another, this far apart.
const STAGGER: Duration = Duration::from_millis(100);

pub struct Agent {
    member: Arc<Member>,
    copies: Arc<Watchers>,
    registration: Mutex<Option<JoinHandle<()>>>,
}

/// Until the server stops. `step` returns how long to wait.
fn repeat(
    name: &str,
    member: &Arc<Member>,
    mut step: impl FnMut() -> Result<Duration> + Send + 'static,
) -> Result<JoinHandle<()>> {
    let (member, task, mut last_failure) = (member.clone(), name.to_owned(), None);
    spawn(name, move || {
        while !member.is_stopping() {
            let result = contain_panic(&mut step);
            let failure =
                result.as_ref().err().map(|it| it.message.clone()).filter(|_| !member.is_stopping());
            if std::mem::replace(&mut last_failure, failure.clone()) != failure {
                failure.inspect(|cause| tracing::warn!(task, cause, "failed, and will try again"));
            }
            // A step's scoped threads unpark this one too, so one park may return at once.
            let until = Instant::now() + result.unwrap_or(AFTER_FAILURE);
            while !member.is_stopping() && Instant::now() < until {
                thread::park_timeout(until.saturating_duration_since(Instant::now()));
            }
        }
    })
}

impl Agent {
    /// It fails for what no wait would mend. While etcd is away, it starts, and waits.
    pub fn start(member: &Arc<Member>) -> Result<Self> {
        let registry = Registry::new(member.url())?;
        match registry.list().map(|it| it.map) {
            Ok(Some(map)) if member.report()?.report.is_foreign_to(&map) => bail!(
                AlreadyExists,
                "the directory has another store than {}; start the server with an empty one. To bring a store's rows \
                 into a cluster, start its servers before any other",
                member.url()
            ),
            Ok(_) | Err(Error { status: Status::Disconnected, .. }) => {}
            Err(cause) => return Err(cause),
        }
        let (lease, copies) = (Arc::new(AtomicI64::new(0)), Arc::<Watchers>::default());
        let coordinator = Arc::new(Coordinator::new(member.clone(), lease.clone())?);
        let agent = Self { member: member.clone(), copies: copies.clone(), registration: None.into() };

        let (own, registered) = (
            member.clone(),
            scopeguard::guard((registry, lease), |(registry, lease)| {
                _ = registry.unregister(lease.load(SeqCst))
            }),
        );
        let register = move || {
            // If it were taken in sooner, all calls would wait for those leases.
            let wait = own.promised_before_restart();
            if !wait.is_zero() {
                return Ok(wait);
            }
            let mut lease = registered.1.load(SeqCst);
            let result = registered.0.register(&own.node(), &mut lease);
            registered.1.store(lease, SeqCst);
            // After a crash, its old lease has yet to expire.
            match result {
                Err(Error { status: Status::Locked, message }) => own.set_problem(Some(message)),
                result => result?,
            }
            Ok(INTERVAL)
        };
        *agent.registration.lock().unwrap() = Some(repeat("recore-register", member, register)?);

        let own = member.clone();
        repeat("recore-ping", member, move || {
            own.ping();
            Ok(TICK)
        })?;
        let mut supervisor = Supervisor {
            member: member.clone(),
            coordinator: coordinator.clone(),
            outage: None,
            position: 0,
        };
        repeat("recore-supervise", member, move || Ok(supervisor.step()))?;

        let rebalancer = Rebalancer { member: member.clone(), coordinator, copies };
        repeat("recore-rebalance", member, move || {
            let member = &rebalancer.member;
            let led = member.serving(INTERVAL).filter(|map| map.position(member.id()) == Some(0));
            Ok(if led.map_or(Ok(false), |map| rebalancer.step(&map))? { Duration::ZERO } else { INTERVAL })
        })?;

        let (own, mut cleaned) = (member.clone(), member.shard().meta().held());
        repeat("recore-free", member, move || {
            let (held, is_settled) =
                (own.shard().meta().held(), own.serving(Duration::ZERO).is_some_and(|map| map.is_settled));
            cleaned = cleaned.union(held);
            if is_settled
                && own.shard().check_consistent().is_ok()
                && (held != cleaned || has_leftovers(&own))
            {
                free_leftovers(&own).map(|()| cleaned = held)?;
            }
            Ok(INTERVAL)
        })?;
        Ok(agent)
    }

    /// It waits only for its key to leave etcd. The other threads can change nothing any more.
    pub fn stop(&self) {
        self.member.stop();
        self.copies.close_all();
        if let Some(thread) = self.registration.lock().unwrap().take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Notices when the server is not serving, and then tries to change the map.
struct Supervisor {
    member: Arc<Member>,
    coordinator: Arc<Coordinator>,
    /// When it began.
    outage: Option<Instant>,
    /// Among the members, when it last was one.
    position: usize,
}

impl Supervisor {
    fn step(&mut self) -> Duration {
        if let Some(map) = self.member.serving(Duration::ZERO) {
            (self.outage, self.position) = (None, map.position(self.member.id()).unwrap_or(0));
            self.coordinator.release_lock();
            return TICK;
        }
        let outage = self.outage.get_or_insert_with(Instant::now).elapsed();
        if outage < STAGGER * self.position.min(5) as u32 {
            return TICK;
        }
        let jitter = |time: Duration| time.mul_f64(0.5 + (random() % 512) as f64 / 1024.0);
        match self.repair(outage) {
            Ok(wait) => jitter(wait),
            Err(cause) => {
                self.member.set_problem(Some(cause.message));
                self.coordinator.release_lock();
                jitter(LEASE / 3)
            }
        }
    }

    fn repair(&self, outage: Duration) -> Result<Duration> {
        let listing = self.coordinator.registry().list()?;
        if let Some(map) = listing.map.filter(|map| map.position(self.member.id()).is_none()) {
            if self.member.report()?.report.is_foreign_to(&map) {
                bail!(
                    AlreadyExists,
                    "its directory has another store than the cluster; start it with an empty one"
                );
            }
            // Then it is the leader that takes this server in.
            if listing.servers.iter().any(|it| map.position(it.id).is_some()) {
                let why = if self.member.node().is_draining {
                    "it has left the cluster, and can be stopped"
                } else {
                    "it is about to join"
                };
                bail!(Unavailable, "{why}");
            }
        }
        self.coordinator.reconfigure(Reason::Outage(outage))?;
        Ok(if self.member.serving(TICK).is_some() { TICK } else { 2 * STAGGER })
    }
}

//! Keeping up with a cluster's map. A server that has a later one says so in its hello. A call that is kept waiting
//! also has it looked up, since the server that it waits for may be the one that has failed.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, bail, interrupt, spawn};
use recore_engine::PartitionSet;

use super::cluster::Cluster;
use super::pool::Session;
use super::view::View;
use crate::registry::Registry;

const LOOKUP_INTERVAL: Duration = Duration::from_millis(150);

/// At the first connection, etcd gets as long as it takes to choose a new leader.
const ETCD_PATIENCE: Duration = Duration::from_secs(5);

pub fn is_transient(cause: &Error) -> bool {
    matches!(cause.status, Status::Disconnected | Status::Deadline)
}

fn pause() -> Result<()> {
    thread::sleep(interrupt::INTERVAL);
    interrupt::check()
}

impl Cluster {
    /// For a cluster that has just been made, it waits for the servers to form it.
    pub(super) fn fetch_first_map(&self, registry: &Registry) -> Result<()> {
        let (began, deadline) = (Instant::now(), self.deadline());
        loop {
            match registry.list() {
                Ok(listing) => match listing.map.filter(|map| !map.members.is_empty()) {
                    Some(map) => return self.adopt(map),
                    None if Instant::now() < deadline => {}
                    None => bail!(
                        Unavailable,
                        "{} is not serving: it has {} of the {} servers that it needs; `recore status` says what each waits for",
                        registry.url(),
                        listing.servers.len(),
                        listing.settings.replicas
                    ),
                },
                Err(cause) if is_transient(&cause) && began.elapsed() < ETCD_PATIENCE.min(self.timeout()) => {
                }
                Err(cause) => return Err(cause),
            }
            pause()?;
        }
    }

    /// It does not wait, and does nothing if it has only just been done.
    pub fn look_for_map(&self) {
        let Some(cluster) = self.lookups().and_then(|it| it.begin(LOOKUP_INTERVAL)) else { return };
        _ = spawn("recore-map", move || {
            let cluster = scopeguard::guard(cluster, |it| it.lookups().iter().for_each(|it| it.end()));
            if let Some(Ok(map)) = cluster.registry().map(Registry::map) {
                return map.into_iter().for_each(|map| _ = cluster.adopt(map));
            }
            let mut session = Session::new(cluster.view());
            _ = session.view.shards().find(|&shard| {
                cluster.connect(&mut session, shard, Instant::now() + 4 * LOOKUP_INTERVAL).is_ok()
                    || cluster.is_outdated(&session.view)
            });
            session.end();
        });
    }

    /// The latest view, once it has the partitions that `needed` gives.
    pub fn view_with(&self, needed: impl Fn() -> PartitionSet, deadline: Instant) -> Result<Arc<View>> {
        loop {
            let view = self.view();
            match view.check_has(&needed) {
                Err(_) if Instant::now() < deadline => self.look_for_map(),
                checked => return checked.map(|()| view),
            }
            pause()?;
        }
    }

    pub fn whole_view(&self, deadline: Instant) -> Result<Arc<View>> {
        self.view_with(|| PartitionSet::ALL, deadline)
    }

    /// Whether a call that failed so should be made again, on the map that has come since.
    pub fn is_overtaken(&self, view: &Arc<View>, cause: &Error, deadline: Instant) -> bool {
        is_transient(cause) && self.is_outdated(view) && Instant::now() < deadline
    }

    /// For a call that can be repeated.
    pub fn on_latest_map<T>(
        &self,
        session: &mut Session,
        needed: impl Fn() -> PartitionSet,
        deadline: Instant,
        mut call: impl FnMut(&mut Session) -> Result<T>,
    ) -> Result<T> {
        loop {
            session.move_to(self.view_with(&needed, deadline)?);
            match call(session) {
                Err(cause) if self.is_overtaken(&session.view, &cause, deadline) => {}
                result => return result,
            }
        }
    }
}

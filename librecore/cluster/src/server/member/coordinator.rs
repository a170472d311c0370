//! Changing the map. Any server may, and etcd lets only one succeed.
//!
//! It seals the servers, and writes a map with those that can finish the old epoch. Once they have, and so are all at
//! one LSN, it writes another if servers join or partitions move. Then it starts them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use recore_common::{Error, Result, Status, bail, error, random};
use recore_engine::{Catalog, PartitionSet};
use recore_replication::{Map, Move, Node, Plan, Report};

use super::peer::Peer;
use super::state::Member;
use crate::registry::{Listing, Registry};
use crate::threads::for_each_at_once;
use crate::wire::{MemberReport, PeerRequest};

/// After this, servers that hold every partition go on without the others, even if those are more.
const MINORITY_DELAY: Duration = Duration::from_secs(2);

pub struct Coordinator {
    member: Arc<Member>,
    registry: Registry,
    /// The server's, in etcd, or zero.
    lease: Arc<AtomicI64>,
    /// Held for an attempt.
    busy: Mutex<()>,
    /// Whether etcd's lock may be this server's.
    may_have_lock: AtomicBool,
}

pub enum Reason<'a> {
    /// The server has not been serving for this long.
    Outage(Duration),
    /// The leader of this map has servers to add, or copies that have caught up.
    Planned(&'a Map, Option<Copies<'a>>),
}

pub struct Copies<'a> {
    pub plan: &'a Plan,
    pub moves: &'a [Move],
    /// The connections on which they were made.
    pub targets: &'a mut [Peer],
}

/// The servers that have answered so far, by id.
struct Servers(BTreeMap<u64, (Peer, MemberReport)>);

impl Servers {
    fn reports(&self) -> Vec<Report> {
        self.0.values().map(|it| it.1.report.clone()).collect()
    }

    /// Leaves out those that fail.
    fn update(&mut self, request: &PeerRequest) {
        let answers = for_each_at_once(std::mem::take(&mut self.0), |(id, (mut peer, _))| {
            let report = peer
                .call(request)
                .inspect_err(|cause| tracing::warn!(cause = cause.message, "a server has failed"))?;
            Ok((id, (peer, report)))
        });
        self.0 = answers.into_iter().flatten().collect();
    }

    /// Each one's result, in the order of their ids.
    fn ask(&mut self, ids: &[u64], request: &PeerRequest) -> Vec<(u64, Result<()>)> {
        let asked = self.0.iter_mut().filter(|it| ids.contains(it.0));
        for_each_at_once(asked, |(&id, (peer, _))| Ok((id, peer.call(request))))
            .into_iter()
            .flatten()
            .collect()
    }

    fn tell(&mut self, ids: &[u64], request: &PeerRequest) -> Result<()> {
        let results = self.ask(ids, request);
        if results.len() < ids.len() {
            bail!(Disconnected, "a member has failed during the change");
        }
        results.into_iter().try_for_each(|it| it.1)
    }

    /// A commit or a drop may have reached only some of them.
    fn latest_catalog(&self, of: impl Iterator<Item = u64>) -> Option<Catalog> {
        let catalogs = of
            .filter_map(|id| self.0.get(&id))
            .filter_map(|it| Some((it.1.report.rollbacks, it.1.catalog.as_ref()?)));
        let age = |&(rollbacks, it): &(u64, &Catalog)| {
            (std::cmp::Reverse((it.next_id, rollbacks)), it.checkpoints.len())
        };
        catalogs.min_by_key(age).map(|it| it.1.clone())
    }
}

fn ids(map: &Map) -> Vec<u64> {
    map.members.iter().map(|it| it.id).collect()
}

pub fn uids(catalog: &Catalog) -> Vec<String> {
    catalog.checkpoints.iter().map(|it| it.uid.clone()).collect()
}

impl Coordinator {
    pub fn new(member: Arc<Member>, lease: Arc<AtomicI64>) -> Result<Self> {
        Ok(Self {
            registry: Registry::new(member.url())?,
            member,
            lease,
            busy: Mutex::default(),
            may_have_lock: false.into(),
        })
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Returns false, having done nothing, if another is at work.
    pub fn reconfigure(&self, reason: Reason) -> Result<bool> {
        let (Ok(busy), lease @ 1..) = (self.busy.try_lock(), self.lease.load(SeqCst)) else {
            return Ok(false);
        };
        self.may_have_lock.store(true, SeqCst);
        if !self.registry.try_lock(lease)? {
            self.may_have_lock.store(false, SeqCst);
            return Ok(false);
        }
        let result = self.attempt(reason);
        drop(busy);
        self.release_lock();
        result.map(|()| true)
    }

    /// It must be called again if etcd was away.
    pub fn release_lock(&self) {
        let Ok(_busy) = self.busy.try_lock() else { return };
        if self.may_have_lock.load(SeqCst) && self.registry.unlock(self.lease.load(SeqCst)).is_ok() {
            self.may_have_lock.store(false, SeqCst);
        }
    }

    /// Those that answer, and the ids of those that are silent.
    fn probe(&self, listing: &Listing) -> (Servers, Vec<u64>) {
        let known =
            listing.map.iter().flat_map(|map| map.members.iter().chain(map.absent.iter().map(|it| &it.node)));
        let nodes: BTreeMap<u64, &Node> = known.chain(&listing.servers).map(|it| (it.id, it)).collect();
        let peers = for_each_at_once(nodes.values(), |node| {
            let mut peer = self.member.connect(node)?;
            match peer.call(&PeerRequest::Probe) {
                Err(cause @ Error { status: Status::Deadline | Status::Disconnected, .. }) => Err(cause),
                answer => Ok(answer.map(|report| (peer, report))),
            }
        });
        let silent = nodes.keys().zip(&peers).filter(|it| it.1.is_err()).map(|it| *it.0).collect();
        (
            Servers(nodes.into_keys().zip(peers).filter_map(|(id, it)| Some((id, it.ok()?.ok()?))).collect()),
            silent,
        )
    }

    fn attempt(&self, reason: Reason) -> Result<()> {
        let listing = self.registry.list()?;
        // Its first lease may be on its way.
        let is_serving =
            || self.member.has_term() && self.member.serving(Duration::from_millis(100)).is_some();
        match (&reason, &listing.map) {
            (Reason::Outage(_), _) if is_serving() => return Ok(()),
            (Reason::Planned(planned, _), map) if map.as_ref() != Some(planned) => {
                bail!(Unavailable, "the map has changed")
            }
            _ => {}
        }
        let (mut servers, silent) = self.probe(&listing);
        // etcd may have been restored from a backup.
        let is_outdated = |map: &Map| {
            servers.reports().iter().any(|it| it.store == Some(map.store) && it.epoch > map.epoch)
        };
        let old = listing.map.clone().filter(|map| !is_outdated(map));
        let (store, replicas) = (random(), listing.settings.replicas);
        let form = |servers: &Servers| {
            Map::form(store, replicas, &servers.reports()).map_err(|why| error!(Unavailable, "{why}"))
        };
        match &old {
            Some(old) => {
                servers.0.retain(|_, it| !it.1.report.is_foreign_to(old));
                check_may_go_on(old, &listing.servers, &silent, &reason)?;
            }
            None => {
                let formed = ids(&form(&servers)?);
                servers.0.retain(|id, _| formed.contains(id));
            }
        }

        servers.update(&PeerRequest::Seal(old.clone()));
        let (old, sealed) =
            (old.map_or_else(|| form(&servers), Ok)?, Vec::from_iter(servers.0.keys().copied()));
        let away = old.members.iter().find(|it| !sealed.contains(&it.id));
        if let Some(away) = away.filter(|_| !old.can_fail_over(&servers.reports())) {
            bail!(Unavailable, "it waits for a member of the last epoch, such as {}", away.address);
        }
        let mut cut = old.fail_over(&servers.reports());
        self.arrange(&mut cut);
        let revision = self.registry.replace_map(listing.map_revision, &cut)?;
        servers.update(&PeerRequest::Adopt(cut.clone()));

        // A target may count a copy as whole although its move has failed. Only a later epoch undoes that.
        let has_copies = matches!(reason, Reason::Planned(_, Some(_)));
        let (mut next, catalog) = self.extend(&cut, &mut servers, reason)?;
        self.arrange(&mut next);
        if let Some(mut catalog) = catalog {
            catalog.keep = listing.settings.keep.unwrap_or(catalog.keep);
            servers.tell(&ids(&next), &PeerRequest::Follow(catalog))?;
        }
        // A server that is added knows nothing of the last leases, and a failover could leave it the only member.
        if next.members.iter().any(|it| cut.position(it.id).is_none()) {
            servers.tell(&ids(&cut), &PeerRequest::AwaitLeases { sealed: sealed.clone() })?;
        }
        if next != cut || has_copies {
            next.epoch += 1;
            self.registry.replace_map(revision, &next)?;
            servers.update(&PeerRequest::Adopt(next.clone()));
        }
        log(&old, &next);
        servers.tell(&ids(&next), &PeerRequest::Start { sealed })
    }

    /// This server becomes the leader, since it has just reached all the others.
    fn arrange(&self, map: &mut Map) {
        let mut order = Vec::from_iter(0..map.members.len());
        order.sort_by_key(|&at| map.members[at].id != self.member.id());
        map.select(&order);
        map.balance_primaries();
    }

    /// Adds the servers that have come, and the copies that have been made. Also returns the store's list of checkpoints.
    fn extend(&self, cut: &Map, servers: &mut Servers, reason: Reason) -> Result<(Map, Option<Catalog>)> {
        let catalog =
            servers.latest_catalog(ids(cut).into_iter().chain(cut.absent.iter().map(|it| it.node.id)));
        let (mut next, checkpoints) = (cut.clone(), catalog.as_ref().map_or(Vec::new(), uids));
        let behind = next.readmit(&servers.reports(), &checkpoints);
        servers.tell(&behind, &PeerRequest::MarkLost)?;
        if !behind.is_empty() || !next.lost().is_empty() {
            return Ok((next, catalog));
        }
        if let Reason::Planned(planned_for, copies) = reason {
            let is_new = |it: &Report| {
                next.position(it.node.id).is_none()
                    && !it.node.is_draining
                    && it.held.is_empty()
                    && it.store.is_some()
            };
            let new = Vec::from_iter(servers.reports().into_iter().filter(is_new).map(|it| it.node.id));
            let reset =
                PeerRequest::Reset { store: cut.store, epoch: cut.epoch, source: next.members[0].clone() };
            let is_unchanged = ids(&next) == ids(planned_for);
            if let Some(Copies { plan, moves, targets }) = copies.filter(|_| is_unchanged) {
                let finish = PeerRequest::FinishCopy { epoch: cut.epoch, checkpoints };
                match for_each_at_once(targets, |peer| peer.call(&finish)).into_iter().collect::<Result<()>>()
                {
                    Ok(()) => plan.apply(planned_for, moves, &mut next),
                    Err(cause) => {
                        tracing::warn!(cause = cause.message, "a move has failed, and will be tried again")
                    }
                }
            }
            for (id, result) in servers.ask(&new, &reset) {
                match result {
                    Ok(()) => next.add(servers.0[&id].1.report.node.clone(), PartitionSet::default()),
                    Err(cause) => tracing::warn!(cause = cause.message, "a server cannot join"),
                }
            }
            let stays = |&at: &usize| !next.members[at].is_draining || !next.held_by(at).is_empty();
            next.select(&Vec::from_iter((0..next.members.len()).filter(stays)));
        }
        next.is_settled = Plan::new(&next).is_met_by(&next);
        Ok((next, catalog))
    }
}

/// A server that is itself cut off must not take the cluster from the others.
fn check_may_go_on(map: &Map, registered: &[Node], silent: &[u64], reason: &Reason) -> Result<()> {
    let is_silent = |&at: &u16| silent.contains(&map.members[usize::from(at)].id);
    let away = Vec::from_iter(map.members.iter().filter(|it| silent.contains(&it.id)));
    let Some(first) = away.first() else { return Ok(()) };
    let Reason::Outage(time) = *reason else { bail!(Disconnected, "{} does not answer", first.address) };
    let Some(alive) = away.iter().find(|it| registered.iter().any(|node| node.id == it.id)) else {
        return Ok(());
    };
    let loses_none = map.holders.iter().all(|it| it.is_empty() || !it.iter().all(is_silent));
    if !loses_none || 2 * away.len() >= map.members.len() && time < MINORITY_DELAY {
        bail!(Disconnected, "it cannot reach {}, which is still registered in etcd", alive.address);
    }
    Ok(())
}

fn log(old: &Map, new: &Map) {
    let only_in = |one: &Map, other: &Map| {
        Vec::from_iter(
            one.members.iter().filter(|it| other.position(it.id).is_none()).map(|it| it.address.as_str()),
        )
        .join(" ")
    };
    let (epoch, left, joined, lost) = (new.epoch, only_in(old, new), only_in(new, old), new.lost().len());
    match (lost, left.is_empty()) {
        (0, true) => tracing::info!(epoch, joined, "changed the map"),
        (0, false) => tracing::warn!(epoch, left, joined, "changed the map"),
        _ => tracing::error!(
            epoch,
            left,
            joined,
            lost,
            "changed the map, in which some partitions have no copy"
        ),
    }
}

//! The leader's work: taking in new servers, and moving partitions until the map is as planned.

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard, TryLockError};
use std::thread;
use std::time::Duration;

use recore_common::{Result, bail, random};
use recore_replication::{Map, Node, Plan, Report};

use super::coordinator::{Coordinator, Copies, Reason, uids};
use super::state::Member;
use crate::server::watchers::Watchers;
use crate::threads::for_each_at_once;
use crate::wire::{MemberReport, PeerRequest};

pub struct Rebalancer {
    pub member: Arc<Member>,
    pub coordinator: Arc<Coordinator>,
    /// Its connections on which copies are being made.
    pub copies: Arc<Watchers>,
}

impl Rebalancer {
    /// Makes one change, if any is due, and says whether it did. The server is the leader of that map.
    pub fn step(&self, map: &Map) -> Result<bool> {
        let listing = self.coordinator.registry().list()?;
        if listing.map.as_ref() != Some(map) {
            if self.member.serving(Duration::ZERO).is_some_and(|now| *now == *map) {
                self.member.resign();
            }
            return Ok(false);
        }
        let outsiders = listing.servers.iter().filter(|it| map.position(it.id).is_none());
        let outsiders = for_each_at_once(outsiders, |node| {
            let mut peer = self.member.connect(node)?;
            let probed: MemberReport = peer.call(&PeerRequest::Probe)?;
            // It finishes its last mutations once it has the map.
            let has_pending =
                map.absent.iter().any(|it| it.node.id == node.id) && probed.report.applied < map.cut.lsn;
            if has_pending { peer.call(&PeerRequest::Seal(Some(map.clone()))) } else { Ok(probed) }
        });
        let mut outsiders = Vec::from_iter(outsiders.into_iter().flatten().map(|it| it.report));
        outsiders.retain(|it| !it.is_foreign_to(map));
        let (own, checkpoints) = (self.member.report()?.report, uids(&self.member.shard().catalog()?));

        if !map.lost().is_empty() {
            let mut healed = map.clone();
            healed.readmit(&[outsiders, vec![own]].concat(), &checkpoints);
            return if healed != *map { self.change(map) } else { Ok(false) };
        }
        outsiders.retain(|it| !it.node.is_draining);
        let is_level = |it: &Report| it.is_level_with(&own, &checkpoints);
        let reset = PeerRequest::Reset { store: map.store, epoch: map.epoch, source: self.member.node() };
        // The bulk of a reset is done before any call has to wait.
        let prepared = for_each_at_once(&outsiders, |it| {
            if is_level(it) { Ok(()) } else { self.member.connect(&it.node)?.call(&reset) }
        });
        let has_changed = |node: &Node| map.position(node.id).is_some_and(|at| map.members[at] != *node);
        if prepared.iter().any(Result::is_ok) || listing.servers.iter().any(has_changed) {
            return self.change(map);
        }
        if !map.is_settled {
            return self.move_some(map);
        }
        prepared.into_iter().collect::<Result<()>>().map(|()| false)
    }

    /// No checkpoint or rollback is under way while the map changes as planned.
    fn lock_catalog(&self, map: &Map) -> Result<MutexGuard<'_, ()>> {
        loop {
            match self.member.shard().catalog_lock.try_lock() {
                Ok(lock) => return Ok(lock),
                Err(TryLockError::Poisoned(lock)) => return Ok(lock.into_inner()),
                Err(_) if self.member.check_serving(Some(map.epoch)).is_ok() => {
                    thread::sleep(Duration::from_millis(2))
                }
                Err(_) => bail!(Unavailable, "the map has changed"),
            }
        }
    }

    fn change(&self, map: &Map) -> Result<bool> {
        let _lock = self.lock_catalog(map)?;
        self.coordinator.reconfigure(Reason::Planned(map, None))
    }

    fn move_some(&self, map: &Map) -> Result<bool> {
        self.member.shard().check_consistent()?;
        let plan = Plan::new(map);
        let moves = plan.moves(map);
        let node = |id| map.members[map.position(id).expect("moves are between members")].clone();
        let mut sources = BTreeMap::<u64, Vec<_>>::new();
        moves
            .iter()
            .for_each(|it| sources.entry(it.target).or_default().push((node(it.source), it.partitions)));
        let mut targets =
            sources.keys().map(|&id| self.member.connect(&node(id))).collect::<Result<Vec<_>>>()?;
        targets.iter().for_each(|peer| self.copies.add(random(), peer.closer()));
        let _end = scopeguard::guard((), |()| self.copies.close_all());
        let mut catch_up = || {
            let checkpoints = uids(&self.member.shard().catalog()?);
            let results = for_each_at_once(targets.iter_mut().zip(sources.values()), |(peer, sources)| {
                let request =
                    PeerRequest::Copy { sources: sources.clone(), checkpoints: checkpoints.clone() };
                peer.call::<()>(&request).inspect_err(|_| self.copies.close_all())
            });
            results
                .into_iter()
                .filter_map(Result::err)
                .min_by_key(|it| it.status == recore_common::Status::Closed)
                .map_or(Ok(()), Err)
        };
        catch_up()?;
        let _lock = self.lock_catalog(map)?;
        // For any checkpoint that was taken meanwhile.
        catch_up()?;
        self.coordinator.reconfigure(Reason::Planned(
            map,
            Some(Copies { plan: &plan, moves: &moves, targets: &mut targets }),
        ))
    }
}

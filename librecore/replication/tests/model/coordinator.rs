//! One attempt to change the map, after `member/coordinator.rs` and `member/rebalancer.rs`.
//!
//! Each call to a server is a step, in any order. The checks that only keep a minority from taking over are
//! left out, so it may go on with any of the servers.

use recore_engine::PartitionSet;
use recore_replication::{Map, Plan, Report};

use crate::cluster::Cluster;
use crate::compact::{Set, Shared};
use crate::scenario::{Bug, ById, PARTITIONS, SERVERS, node};
use crate::server::Migration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    Outage,
    Join,
    Move,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    Seal,
    AdoptCut,
    /// With the map to extend.
    FinishCopy(Shared<Map>),
    AdoptNext,
    Start,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attempt {
    pub phase: Phase,
    reason: Reason,
    /// The leader's map, unless it is for an outage.
    planned_for: Option<Shared<Map>>,
    /// What it last read from etcd, or wrote.
    pub map: Shared<Map>,
    /// The servers that it has yet to call in this phase. For `FinishCopy`, the targets that have yet to
    /// succeed.
    pub awaited: Set,
    sealed: Set,
    /// Of the servers that have answered its last request.
    reports: [Option<Shared<Report>>; SERVERS],
}

impl Attempt {
    fn reports(&self) -> Vec<Report> {
        self.reports.iter().flatten().map(|it| Report::clone(it)).collect()
    }

    pub fn answered(&self) -> Set {
        (0..SERVERS).filter(|&it| self.reports[it].is_some()).collect()
    }

    /// The servers that it may be running on. The choice matters only once it makes that one the leader.
    pub fn hosts(&self) -> Set {
        self.planned_for.as_ref().map_or(self.sealed, |map| map.ids().take(1).collect())
    }

    fn enter(&mut self, phase: Phase, awaited: Set) {
        (self.phase, self.awaited, self.reports) = (phase, awaited, Default::default());
    }
}

fn arrange(map: &mut Map, leader: Option<usize>) {
    let mut order = Vec::from_iter(0..map.members.len());
    order.sort_by_key(|&at| Some(map.members[at].id as usize) != leader);
    map.select(&order);
    map.balance_primaries();
}

/// Each step returns `None` if it is not enabled.
impl Cluster {
    /// It replaces the attempt in that slot, whose coordinator has died.
    pub fn begin(&mut self, slot: usize, reason: Reason) -> Option<()> {
        let map = self.etcd.clone();
        self.end(slot);
        if reason == Reason::Move {
            self.pre_copy(&map)?;
        }
        self.attempts[slot] = Some(Attempt {
            phase: Phase::Seal,
            reason,
            planned_for: (reason != Reason::Outage).then(|| map.clone()),
            map,
            awaited: (0..SERVERS).collect(),
            sealed: Set::default(),
            reports: Default::default(),
        });
        Some(())
    }

    fn end(&mut self, slot: usize) {
        self.attempts[slot] = None;
        for server in 0..SERVERS {
            if self.servers[server].sealed_by == Some(slot) {
                self.server(server).sealed_by = None;
            }
        }
    }

    fn pre_copy(&mut self, map: &Map) -> Option<()> {
        let mut sources = [[None; PARTITIONS]; SERVERS];
        for it in Plan::new(map).moves(map) {
            for partition in (0..PARTITIONS).filter(|&partition| it.partitions.contains(partition)) {
                Some(()).filter(|()| !self.servers[it.target as usize].disk.held.contains(partition))?;
                self.copy(partition, it.source as usize, it.target as usize)?;
                sources[it.target as usize][partition] = Some(it.source as usize);
            }
        }
        for (target, sources) in sources.into_iter().enumerate().filter(|it| it.1 != [None; PARTITIONS]) {
            self.server(target).migration = Some(Migration { sources, finish: None });
        }
        Some(())
    }

    fn copy(&mut self, partition: usize, source: usize, target: usize) -> Option<()> {
        let source = &self.servers[source].disk;
        let rows = source.held.contains(partition).then_some(source.rows[partition])?;
        self.server(target).disk.rows[partition] = rows;
        Some(())
    }

    /// The request may come after its coordinator has given up on it.
    pub fn finish_copy(&mut self, target: usize) -> Option<()> {
        let Migration { sources, finish } = self.server(target).migration.take()?;
        let epoch = finish.filter(|&it| self.servers[target].is_sealed_in(it))?;
        for (partition, source) in sources.into_iter().enumerate() {
            let Some(source) = source else { continue };
            let applied = [source, target].map(|it| self.server(it).report().applied);
            Some(()).filter(|()| applied[0] == applied[1])?;
            self.copy(partition, source, target)?;
            self.server(target).add_held(epoch, partition);
        }
        for attempt in self.attempts.iter_mut().flatten() {
            if matches!(attempt.phase, Phase::FinishCopy(_)) && attempt.map.epoch == epoch {
                attempt.awaited.remove(target);
            }
        }
        Some(())
    }

    pub fn call(&mut self, slot: usize, to: usize) -> Option<()> {
        let mut attempt = self.attempts[slot].take()?;
        let (server, map) = (self.server(to), &attempt.map);
        attempt.awaited.remove(to);
        match attempt.phase {
            Phase::Seal => {
                attempt.reports[to] = server.seal(slot, map).map(Shared::from);
                attempt.sealed.insert(to);
            }
            Phase::AdoptCut => attempt.reports[to] = server.adopt(slot, map).map(Shared::from),
            Phase::FinishCopy(_) => return None,
            Phase::AdoptNext => _ = server.adopt(slot, map),
            Phase::Start => _ = server.start(slot, attempt.sealed),
        }
        if attempt.phase == Phase::AdoptNext && attempt.awaited.intersection(map.servers()).is_empty() {
            attempt.enter(Phase::Start, attempt.map.servers());
        }
        match attempt.phase == Phase::Start && attempt.awaited.is_empty() {
            true => self.end(slot),
            false => self.attempts[slot] = Some(attempt),
        }
        Some(())
    }

    /// An attempt that fails does no more, which is the same as one that stalls.
    fn replace_map(&mut self, attempt: &mut Attempt, map: Map, bug: Option<Bug>) -> Option<()> {
        Some(()).filter(|()| self.etcd == attempt.map || bug == Some(Bug::NoCompareAndSwap))?;
        self.etcd = map.into();
        attempt.map = self.etcd.clone();
        Some(())
    }

    pub fn cut(&mut self, slot: usize, host: usize, bug: Option<Bug>) -> Option<()> {
        let mut attempt = self.attempts[slot].take()?;
        let reports = attempt.reports();
        Some(()).filter(|()| attempt.map.can_fail_over(&reports) || bug == Some(Bug::BlindFailover))?;
        let mut cut = attempt.map.fail_over(&reports);
        arrange(&mut cut, Some(host));
        self.replace_map(&mut attempt, cut, bug)?;
        attempt.enter(Phase::AdoptCut, attempt.sealed);
        self.attempts[slot] = Some(attempt);
        Some(())
    }

    /// Every member of the cut has adopted it, or else `Follow` would fail.
    pub fn extend(&mut self, slot: usize, bug: Option<Bug>) -> Option<()> {
        let mut attempt = self.attempts[slot].take()?;
        let mut next = Map::clone(&attempt.map);
        let behind = next.readmit(&attempt.reports(), &[]);
        behind.iter().for_each(|&id| self.server(id as usize).disk.has_lost_updates = true);
        if !behind.is_empty() || !next.lost().is_empty() {
            return self.flip(slot, attempt, next, false, bug);
        }
        let is_due = |map: &Shared<Map>| attempt.reason == Reason::Move && map.ids().eq(next.ids());
        let Some(planned_for) = attempt.planned_for.clone().filter(is_due) else {
            self.admit(&attempt, &mut next);
            return self.flip(slot, attempt, next, false, bug);
        };
        let moves = Plan::new(&planned_for).moves(&planned_for);
        attempt.awaited = moves.iter().map(|it| it.target as usize).collect();
        for target in attempt.awaited.iter() {
            self.server(target).migration.iter_mut().for_each(|it| it.finish = Some(attempt.map.epoch));
        }
        attempt.phase = Phase::FinishCopy(next.into());
        self.attempts[slot] = Some(attempt);
        Some(())
    }

    pub fn end_move(&mut self, slot: usize, has_succeeded: bool, bug: Option<Bug>) -> Option<()> {
        let attempt = self.attempts[slot].take()?;
        let (Phase::FinishCopy(next), Some(planned_for)) = (&attempt.phase, &attempt.planned_for) else {
            return None;
        };
        let (mut next, plan) = (Map::clone(next), Plan::new(planned_for));
        if has_succeeded {
            plan.apply(planned_for, &plan.moves(planned_for), &mut next);
        }
        self.admit(&attempt, &mut next);
        self.flip(slot, attempt, next, bug != Some(Bug::FailedMoveKeepsEpoch), bug)
    }

    fn admit(&mut self, attempt: &Attempt, next: &mut Map) {
        for report in attempt.reports.iter().flatten().filter(|_| attempt.planned_for.is_some()) {
            let (server, log) = (report.node.id as usize, self.servers[next.members[0].id as usize].disk.log);
            let is_new = !next.servers().contains(server) && report.held.is_empty();
            if is_new && self.server(server).reset(attempt.map.epoch, log).is_some() {
                next.add(node(server), PartitionSet::default());
            }
        }
        next.is_settled = Plan::new(next).is_met_by(next);
    }

    /// If it `must`, it writes even a map that has not changed.
    fn flip(
        &mut self,
        slot: usize,
        mut attempt: Attempt,
        mut next: Map,
        must: bool,
        bug: Option<Bug>,
    ) -> Option<()> {
        arrange(&mut next, None);
        if next.members.len() > attempt.map.members.len() && bug != Some(Bug::AdmissionBeforeLeasesEnd) {
            attempt.map.ids().for_each(|member| self.server(member).await_leases(attempt.sealed));
        }
        if must || next != *attempt.map {
            next.epoch += 1;
            self.replace_map(&mut attempt, next, bug)?;
            attempt.enter(Phase::AdoptNext, attempt.answered());
        } else {
            attempt.enter(Phase::Start, next.servers());
        }
        self.attempts[slot] = Some(attempt);
        Some(())
    }
}

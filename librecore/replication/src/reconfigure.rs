//! The next map, from the reports of servers that have been sealed.

use recore_engine::{PARTITIONS, PartitionSet};
use serde::{Deserialize, Serialize};

use crate::map::{Absent, Cut, Map, Node};
use crate::order::Id;
use crate::placement::Plan;

/// What a server has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Report {
    pub node: Node,
    /// The cluster that its directory belongs to, if any yet.
    pub store: Option<u64>,
    /// Of the last map that listed it. Without one, `members` are the shards of its store, if it has a store.
    pub epoch: u64,
    pub members: Vec<u64>,
    /// The partitions that it has whole, as of `applied`.
    pub held: PartitionSet,
    pub applied: u64,
    /// The mutations after that whose LSNs it has accepted.
    pub accepted: Vec<Id>,
    /// The epoch of rollbacks that it is in, and the digest of the mutations since.
    pub rollbacks: u64,
    pub digest: u64,
    pub has_lost_updates: bool,
    /// The uids of those that it has its part of.
    pub checkpoints: Vec<String>,
}

impl Report {
    /// Whether it has a store of its own, or is part of another cluster.
    pub fn is_foreign_to(&self, map: &Map) -> bool {
        map.position(self.node.id).is_none()
            && map.absent.iter().all(|it| it.node.id != self.node.id)
            && self.store.map_or(!self.members.is_empty(), |it| it != map.store)
    }

    /// Whether its partitions are as they would be if it had been a member all along, as `member` has.
    pub fn is_level_with(&self, member: &Self, checkpoints: &[String]) -> bool {
        let state = |it: &Self| (it.store, it.applied, it.rollbacks, it.digest, it.has_lost_updates);
        state(self) == state(member)
            && !self.held.is_empty()
            && checkpoints.iter().all(|it| self.checkpoints.contains(it))
    }

    fn last_accepted(&self) -> u64 {
        self.applied.saturating_add(self.accepted.len() as u64)
    }
}

fn find(reports: &[Report], id: u64) -> Option<&Report> {
    reports.iter().find(|it| it.node.id == id)
}

impl Map {
    /// What to `fail_over` from when etcd has no map: the servers of an existing store, or else enough new
    /// ones. If there is none yet, it says what is missing.
    pub fn form(store: u64, replicas: usize, reports: &[Report]) -> Result<Self, String> {
        let (members, holders) = (Vec::new(), vec![Vec::new(); PARTITIONS]);
        let mut map = Self {
            store,
            epoch: 0,
            replicas,
            members,
            holders,
            cut: Cut::default(),
            absent: Vec::new(),
            is_settled: true,
        };
        let Some(newest) = reports.iter().filter(|it| !it.members.is_empty()).max_by_key(|it| it.epoch)
        else {
            if reports.len() < replicas {
                return Err(format!("it needs {replicas} servers to start, and has {}", reports.len()));
            }
            reports.iter().for_each(|it| map.add(it.node.clone(), PartitionSet::default()));
            return Ok(Self { holders: Plan::new(&map).holders().into(), ..map });
        };
        let (address, count) = (&newest.node.address, newest.members.len());
        let own: Option<Vec<_>> = newest.members.iter().map(|&id| find(reports, id)).collect();
        let own = own
            .ok_or_else(|| format!("{address} is one of a store's {count} servers; start the others too"))?;
        if newest.store.is_none() && own.iter().any(|it| it.has_lost_updates || it.digest != newest.digest) {
            return Err(format!(
                "the servers of {address}'s store have not had the same changes; start them without --cluster, and recover it first"
            ));
        }
        own.iter().for_each(|it| map.add(it.node.clone(), it.held));
        match map.lost().len() {
            0 => Ok(Self { epoch: newest.epoch, ..map }),
            lost => Err(format!("the servers of {address}'s store lack {lost} partitions")),
        }
    }

    /// Whether `fail_over` can tell where this epoch ends. Unless a member that is up to date has reported,
    /// one that is silent may have applied mutations that the cut would leave out, and have a lease that none
    /// waits for.
    pub fn can_fail_over(&self, reports: &[Report]) -> bool {
        let mut members = self.members.iter().map(|it| find(reports, it.id));
        let is_current = |it: &Report| !it.has_lost_updates && it.last_accepted() >= self.cut.lsn;
        members.clone().flatten().any(is_current) || members.all(|it| it.is_some())
    }

    /// Ends this map's epoch. Only the members that can reach its end stay. The reports came after this map
    /// was adopted.
    pub fn fail_over(&self, reports: &[Report]) -> Self {
        let reported =
            self.members.iter().enumerate().filter_map(|(at, it)| Some((at, find(reports, it.id)?)));
        let mut current = Vec::from_iter(reported.filter(|it| !it.1.has_lost_updates));
        let applied = current.iter().map(|it| it.1.applied).fold(self.cut.lsn, u64::max);
        let rollbacks = current.iter().map(|it| it.1.rollbacks).max();
        current.retain(|(_, it)| it.last_accepted() >= applied && Some(it.rollbacks) == rollbacks);

        let mut next = Self { epoch: self.epoch + 1, ..self.clone() };
        // Whatever one of them has not accepted, no server has applied.
        let lsn = current.iter().map(|it| it.1.last_accepted()).min().unwrap_or(applied);
        if lsn > self.cut.lsn {
            let tail = |it: &Report| {
                it.accepted[(applied - it.applied) as usize..(lsn - it.applied) as usize].into()
            };
            next.cut =
                Cut { epoch: self.epoch, lsn, tail: current.first().map_or(Vec::new(), |it| tail(it.1)) };
        }
        for &(at, report) in &current {
            next.members[at] = report.node.clone();
            self.held_by(at)
                .without(report.held)
                .iter()
                .for_each(|it| next.holders[it].retain(|&it| it != at as u16));
        }
        let kept = Vec::from_iter(current.iter().map(|it| it.0));
        let left = (0..self.members.len()).filter(|at| !kept.contains(at));
        next.absent.extend(left.map(|at| Absent { node: self.members[at].clone(), held: self.held_by(at) }));
        next.select(&kept);
        next.is_settled &= kept.len() == self.members.len();
        next.forget_absent();
        next
    }

    fn forget_absent(&mut self) {
        if self.lost().is_empty() {
            self.absent.clear();
        }
    }

    /// Takes back the servers that have missed nothing. If all the last holders of the lost partitions are
    /// back, and have missed something, it takes the least behind, and returns them: they must first record
    /// that they have lost updates. The reports came after this map was adopted, and `checkpoints` are the
    /// store's.
    pub fn readmit(&mut self, reports: &[Report], checkpoints: &[String]) -> Vec<u64> {
        let absent = self.absent.clone();
        let back = Vec::from_iter(absent.iter().filter_map(|it| Some((find(reports, it.node.id)?, it.held))));
        let members = Vec::from_iter(self.members.iter().filter_map(|it| find(reports, it.id)));
        let rollbacks =
            members.iter().copied().chain(back.iter().map(|it| it.0)).map(|it| it.rollbacks).max();
        for &(report, held) in &back {
            if !report.has_lost_updates
                && report.applied == self.cut.lsn
                && Some(report.rollbacks) == rollbacks
            {
                self.add(report.node.clone(), held.intersection(report.held));
            }
        }
        for report in reports.iter().filter(|it| !it.node.is_draining) {
            let is_level = members.first().is_some_and(|member| report.is_level_with(member, checkpoints));
            if is_level && self.position(report.node.id).is_none() {
                self.add(report.node.clone(), report.held);
            }
        }

        let may_be_elsewhere = |partition| {
            absent.iter().any(|it| it.held.contains(partition) && find(reports, it.node.id).is_none())
        };
        let (lost, current) = (self.lost(), self.members.len());
        if !lost.iter().any(may_be_elsewhere) {
            let merit = |it: &Report| (!it.has_lost_updates, it.rollbacks, it.applied);
            let has = |(report, held): (&Report, PartitionSet), partition| {
                held.intersection(report.held).contains(partition)
            };
            let best = |partition| back.iter().filter(|it| has(**it, partition)).map(|it| merit(it.0)).max();
            for &it in &back {
                let kept = PartitionSet::from_iter(
                    lost.iter()
                        .filter(|&partition| has(it, partition) && best(partition) == Some(merit(it.0))),
                );
                if !kept.is_empty() && self.position(it.0.node.id).is_none() {
                    self.add(it.0.node.clone(), kept);
                }
            }
        }
        self.forget_absent();
        self.members[current..].iter().map(|it| it.id).collect()
    }
}

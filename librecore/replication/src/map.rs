//! Which servers hold each partition.

use recore_engine::{PARTITIONS, PartitionSet};
use serde::{Deserialize, Serialize};

/// A server, as it has registered.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node {
    /// Its directory's.
    pub id: u64,
    pub address: String,
    pub host: String,
    /// Empty if it has none.
    pub zone: String,
    /// Whether it is to give up its partitions, and leave.
    pub is_draining: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Map {
    /// Tells the cluster's directories from those of any other.
    pub store: u64,
    pub epoch: u64,
    /// The copies that each partition should have.
    pub replicas: usize,
    /// The first is the leader.
    pub members: Vec<Node>,
    /// For each partition: its holders' positions in `members`, the primary first. It is lost while it has none.
    pub holders: Vec<Vec<u16>>,
    pub cut: Cut,
    /// While any partition is lost: the servers that have left since the last mutation.
    pub absent: Vec<Absent>,
    /// Whether no more partitions were to move, so that servers may free those that they no longer hold.
    pub is_settled: bool,
}

/// Where the mutations of earlier epochs end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cut {
    /// The last that had any.
    pub epoch: u64,
    pub lsn: u64,
    /// The ids of the last ones, in order, for a server that left before it had heard their LSNs.
    pub tail: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Absent {
    pub node: Node,
    pub held: PartitionSet,
}

impl Map {
    /// Whether it can be used without a panic.
    pub fn is_valid(&self) -> bool {
        let are_valid = |holders: &Vec<u16>| {
            let is_member = |at: usize| usize::from(holders[at]) < self.members.len();
            (0..holders.len()).all(|at| is_member(at) && !holders[..at].contains(&holders[at]))
        };
        self.members.len() <= PARTITIONS
            && self.holders.len() == PARTITIONS
            && self.holders.iter().all(are_valid)
            && self.cut.tail.len() as u64 <= self.cut.lsn
            && self.epoch.max(self.cut.lsn) < 1 << 62
    }

    pub fn position(&self, id: u64) -> Option<usize> {
        self.members.iter().position(|member| member.id == id)
    }

    pub fn partitions_where(&self, is_it: impl Fn(&[u16]) -> bool) -> PartitionSet {
        (0..self.holders.len()).filter(|&partition| is_it(&self.holders[partition])).collect()
    }

    pub fn held_by(&self, member: usize) -> PartitionSet {
        self.partitions_where(|holders| holders.contains(&(member as u16)))
    }

    pub fn primaries_of(&self, member: usize) -> PartitionSet {
        self.partitions_where(|holders| holders.first() == Some(&(member as u16)))
    }

    pub fn lost(&self) -> PartitionSet {
        self.partitions_where(<[u16]>::is_empty)
    }

    /// The fewest copies that any partition has.
    pub fn least_copies(&self) -> usize {
        self.holders.iter().map(Vec::len).min().unwrap_or(0)
    }

    pub fn add(&mut self, node: Node, held: PartitionSet) {
        held.iter().for_each(|partition| self.holders[partition].push(self.members.len() as u16));
        self.absent.retain(|it| it.node.id != node.id);
        self.members.push(node);
    }

    /// Keeps only these members, in this order.
    pub fn select(&mut self, kept: &[usize]) {
        let position = |old: &u16| kept.iter().position(|&it| it == usize::from(*old)).map(|it| it as u16);
        self.holders.iter_mut().for_each(|holders| *holders = holders.iter().filter_map(position).collect());
        self.members = kept.iter().map(|&at| self.members[at].clone()).collect();
    }
}

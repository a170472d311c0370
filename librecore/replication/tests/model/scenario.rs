//! The first map, the bounds of a search, and the bugs that can be planted.

use recore_replication::{Cut, Map, Node};

use crate::compact::Set;

/// A server's id is its index.
pub const SERVERS: usize = 3;
/// The crate takes the number of partitions from the map, so these maps have no others.
pub const PARTITIONS: usize = 2;
pub const MAX_MUTATIONS: usize = 2;
pub const STORE: u64 = 1;

pub type Holders = [[u16; 2]; PARTITIONS];

/// Server 1 shares a partition with each of the others.
pub const EVEN: Holders = [[0, 1], [2, 1]];
/// Server 2 has joined, and has yet to take its share.
pub const JOINED: Holders = [[0, 1], [1, 0]];

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub holders: Holders,
    /// Each comes from its own client, and has keys in every partition.
    pub mutations: usize,
    /// How many may be at work at once. etcd's lock can expire, so it is left out.
    pub coordinators: usize,
    pub budget: Budget,
    pub bug: Option<Bug>,
}

/// How many more times each may happen. Any server, coordinator or link may also stall for good, at no cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Budget {
    /// Attempts to change the map, by a server that is not serving.
    pub failovers: u8,
    /// Attempts by the leader, to take in a server or to move partitions.
    pub plans: u8,
    pub crashes: u8,
    /// Of a link, or of the connection on which a copy is made.
    pub breaks: u8,
    /// Votes that are refusals, or are withdrawn.
    pub aborts: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// The leader acknowledges a mutation once it has ordered it.
    EarlyAcknowledgement,
    /// A server takes requests that were routed by an older map.
    NoEpochCheck,
    /// An epoch begins while a deposed server may have a lease.
    NoLeaseWait,
    /// A coordinator writes its map over another's.
    NoCompareAndSwap,
    /// A coordinator ends an epoch of which it has heard from no member.
    BlindFailover,
    /// A server is added to the map while a deposed one may have a lease, of which it knows nothing.
    AdmissionBeforeLeasesEnd,
    /// After a move has failed, the servers run the epoch in which its copies were to finish.
    FailedMoveKeepsEpoch,
}

impl Scenario {
    pub fn new(holders: Holders, mutations: usize, budget: Budget) -> Self {
        Self { holders, mutations, coordinators: 1, budget, bug: None }
    }

    pub fn competing(self) -> Self {
        Self { coordinators: 2, ..self }
    }

    pub fn first_map(&self) -> Map {
        Map {
            store: STORE,
            epoch: 1,
            replicas: 2,
            members: (0..SERVERS).map(node).collect(),
            holders: self.holders.map(Vec::from).into(),
            cut: Cut::default(),
            absent: Vec::new(),
            is_settled: self.holders == EVEN,
        }
    }
}

pub fn node(server: usize) -> Node {
    Node { id: server as u64, ..Node::default() }
}

/// A map in terms of servers' ids, not their positions.
pub trait ById {
    fn ids(&self) -> impl Iterator<Item = usize>;
    fn holders_of(&self, partition: usize) -> impl Iterator<Item = usize>;

    fn servers(&self) -> Set {
        self.ids().collect()
    }

    fn share_of(&self, server: usize) -> Set {
        (0..PARTITIONS).filter(|&partition| self.holders_of(partition).any(|it| it == server)).collect()
    }
}

impl ById for Map {
    fn ids(&self) -> impl Iterator<Item = usize> {
        self.members.iter().map(|it| it.id as usize)
    }

    fn holders_of(&self, partition: usize) -> impl Iterator<Item = usize> {
        self.holders[partition].iter().map(|&at| self.members[usize::from(at)].id as usize)
    }
}

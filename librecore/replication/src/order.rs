//! Giving mutations one order within an epoch.
//!
//! A client sends each member its part of a mutation, and each votes. The leader gives the next LSN to one that has all
//! the votes, and commits it once all have accepted that. Links keep their messages in order. `E` is why a member refuses.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::map::Map;

/// A mutation's, which all its attempts share.
pub type Id = u64;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToLeader<E> {
    Vote {
        id: Id,
        refusal: Option<E>,
    },
    /// It is answered by `Abort`, unless the mutation has been decided.
    Withdraw {
        id: Id,
    },
    Accepted {
        lsn: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToMember<E> {
    Order { id: Id, lsn: u64 },
    Commit { lsn: u64 },
    Abort { id: Id, refusal: Option<E> },
}

pub enum Recipient {
    Sender,
    All,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Leader<E> {
    /// By mutation, and then by member.
    votes: BTreeMap<Id, BTreeMap<usize, Option<E>>>,
    ordered: u64,
    /// By member.
    accepted: Vec<u64>,
}

impl<E> Leader<E> {
    pub fn new(map: &Map) -> Self {
        Self { votes: BTreeMap::new(), ordered: map.cut.lsn, accepted: vec![map.cut.lsn; map.members.len()] }
    }

    fn committed(&self) -> u64 {
        self.accepted.iter().copied().fold(self.ordered, u64::min)
    }

    pub fn receive(&mut self, member: usize, message: ToLeader<E>) -> Option<(Recipient, ToMember<E>)> {
        match message {
            ToLeader::Vote { id, refusal } => {
                let votes = self.votes.entry(id).or_default();
                votes.insert(member, refusal);
                if votes.len() < self.accepted.len() {
                    return None;
                }
                if let refusal @ Some(_) = self.votes.remove(&id)?.into_values().flatten().next() {
                    return Some((Recipient::All, ToMember::Abort { id, refusal }));
                }
                self.ordered += 1;
                Some((Recipient::All, ToMember::Order { id, lsn: self.ordered }))
            }
            ToLeader::Withdraw { id } => {
                let refusal = self.votes.get_mut(&id)?.remove(&member)?;
                self.votes.retain(|_, votes| !votes.is_empty());
                Some((Recipient::Sender, ToMember::Abort { id, refusal }))
            }
            ToLeader::Accepted { lsn } => {
                let before = self.committed();
                self.accepted[member] = lsn;
                (self.committed() > before)
                    .then(|| (Recipient::All, ToMember::Commit { lsn: self.committed() }))
            }
        }
    }
}

/// A member's mutations between its vote and their end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Replica {
    /// Each with the epoch of its vote, and any LSN.
    pending: BTreeMap<Id, (u64, Option<u64>)>,
    committed: u64,
    applied: u64,
}

impl Replica {
    pub fn at(applied: u64) -> Self {
        Self { pending: BTreeMap::new(), committed: applied, applied }
    }

    pub fn applied(&self) -> u64 {
        self.applied
    }

    /// Whether it has applied all that it knows to be committed.
    pub fn is_drained(&self) -> bool {
        self.applied >= self.committed
    }

    /// The latest in which it has a mutation pending.
    pub fn epoch(&self) -> u64 {
        self.pending.values().map(|it| it.0).max().unwrap_or(0)
    }

    pub fn add(&mut self, id: Id, epoch: u64, lsn: Option<u64>) {
        self.pending.insert(id, (epoch, lsn));
    }

    pub fn order(&mut self, id: Id, lsn: u64) {
        self.pending.entry(id).and_modify(|it| it.1 = Some(lsn));
    }

    pub fn commit(&mut self, lsn: u64) {
        self.committed = self.committed.max(lsn);
    }

    pub fn abort(&mut self, id: Id) {
        self.pending.remove(&id);
    }

    fn find(&self, lsn: u64) -> Option<Id> {
        self.pending.iter().find(|(_, it)| it.1 == Some(lsn)).map(|(&id, _)| id)
    }

    /// Those that follow the last that it has applied, with no gap.
    pub fn accepted(&self) -> Vec<Id> {
        (self.applied + 1..).map_while(|lsn| self.find(lsn)).collect()
    }

    /// The one to apply now.
    pub fn next(&self) -> Option<Id> {
        self.find(self.applied + 1).filter(|_| !self.is_drained())
    }

    /// It has applied `next`.
    pub fn advance(&mut self) {
        self.next().and_then(|id| self.pending.remove(&id));
        self.applied += 1;
    }

    /// Decides the mutations of epochs before the map's. Returns those that it must not apply.
    pub fn resolve(&mut self, Map { epoch, cut, .. }: &Map) -> Vec<Id> {
        for (id, lsn) in cut.tail.iter().rev().zip((1..=cut.lsn).rev()) {
            self.pending
                .get_mut(id)
                .filter(|it| it.0 == cut.epoch)
                .into_iter()
                .for_each(|it| it.1 = Some(lsn));
        }
        let in_cut = self.accepted().into_iter().take_while(|id| self.pending[id].0 == cut.epoch).count();
        self.commit(cut.lsn.min(self.applied + in_cut as u64));
        let due = self.applied + 1..=self.committed;
        let is_aborted =
            |(voted, lsn): &(u64, Option<u64>)| voted < epoch && !lsn.is_some_and(|it| due.contains(&it));
        let aborted = Vec::from_iter(self.pending.iter().filter(|it| is_aborted(it.1)).map(|(&id, _)| id));
        aborted.iter().for_each(|&id| self.abort(id));
        aborted
    }
}

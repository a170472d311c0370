//! The requests of ranks that wait for the rest of their group.

use std::collections::{BTreeMap, HashMap};

use crate::server::request::MutationRequest;
use crate::wire::RankId;

#[derive(Default)]
pub struct RankBarrier {
    /// By the group's name and size, and then by rank. Each request has a ticket, which tells it from a retry.
    groups: HashMap<(String, u32), BTreeMap<u32, (u64, MutationRequest)>>,
    tickets: u64,
}

/// One request's place at the barrier.
pub struct Waiter {
    group: (String, u32),
    rank: u32,
    ticket: u64,
}

impl RankBarrier {
    /// The last rank to arrive gets all the group's requests, in rank order. The others must wait.
    pub fn arrive(&mut self, id: &RankId, request: MutationRequest) -> Result<Vec<MutationRequest>, Waiter> {
        self.tickets += 1;
        let group = (id.group.clone(), id.size);
        let arrived = self.groups.entry(group.clone()).or_default();
        arrived.insert(id.rank, (self.tickets, request));
        if arrived.len() < id.size as usize {
            return Err(Waiter { group, rank: id.rank, ticket: self.tickets });
        }
        Ok(self.groups.remove(&group).into_iter().flatten().map(|(_, (_, request))| request).collect())
    }

    /// False once the group is complete, or another request has replaced this one.
    pub fn is_waiting(&self, Waiter { group, rank, ticket }: &Waiter) -> bool {
        self.groups.get(group).and_then(|it| it.get(rank)).is_some_and(|it| it.0 == *ticket)
    }

    /// Withdraws a request that is waiting. Returns the first few ranks that have not arrived.
    pub fn withdraw(&mut self, Waiter { group, rank, .. }: Waiter) -> Vec<u32> {
        let mut arrived = self.groups.remove(&group).unwrap_or_default();
        let absent = (0..group.1).filter(|rank| !arrived.contains_key(rank)).take(8).collect();
        arrived.remove(&rank);
        self.groups.extend((!arrived.is_empty()).then_some((group, arrived)));
        absent
    }
}

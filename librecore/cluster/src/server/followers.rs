//! A shard's side of its followers. They ask which keys have changed, and then read those rows as any client does.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

use recore_common::Result;
use recore_engine::{Backend, PartitionSet};
use serde_json::{Value, json};

use super::shard::Shard;
use crate::wire::{MAX_POLLED_KEYS, Poll, PollReply, PolledTable};

/// Those that are connected, by their clients' ids.
#[derive(Default)]
pub struct Followers(Mutex<BTreeMap<u64, Follower>>);

struct Follower {
    /// The one that it last polled on.
    session: u64,
    address: String,
    lag: Option<f64>,
    polled: Instant,
}

impl Followers {
    pub fn record(&self, client: u64, session: u64, address: &str, lag: Option<f64>) {
        let follower = Follower { session, address: address.into(), lag, polled: Instant::now() };
        self.0.lock().unwrap().insert(client, follower);
    }

    pub fn disconnect(&self, session: u64) {
        self.0.lock().unwrap().retain(|_, it| it.session != session);
    }

    /// One that has fallen silent falls behind.
    pub fn stats(&self) -> Vec<Value> {
        let lag = |it: &Follower| it.lag.map(|lag| lag + it.polled.elapsed().as_secs_f64());
        self.0.lock().unwrap().values().map(|it| json!({"address": it.address, "lag": lag(it)})).collect()
    }
}

pub fn poll(shard: &Shard, follower: u64, poll: &Poll, only: Option<PartitionSet>) -> Result<PollReply> {
    shard.check_consistent()?;
    let mut reply = PollReply::default();
    let is_wanted = |name: &str| poll.only.as_ref().is_none_or(|only| only.contains(name));
    for table in shard.store.tables().all().iter().filter(|table| is_wanted(table.name())) {
        let from = poll.positions.get(table.name()).map_or(&[][..], Vec::as_slice);
        let (description, room) = (shard.store.describe(table)?, MAX_POLLED_KEYS - reply.keys.len());
        // A table that fails here has just been dropped.
        let Ok(mut changed) = shard.store.changed_keys(table, follower, from, room) else { continue };
        changed.keys.iter_mut().zip(only).for_each(|(keys, only)| keys.retain(|&key| only.has_key(key)));
        let count = changed.keys.as_ref().map(Vec::len);
        reply.keys.extend(changed.keys.into_iter().flatten());
        reply.tables.push(PolledTable { description, end: changed.end, count, has_more: changed.has_more });
    }
    Ok(reply)
}

//! Servers as a follower's source.
//!
//! It polls the shards for the keys that have changed, and reads those rows as they are by then. So a row that has
//! changed many times is read once. Where a shard cannot say what has changed, a snapshot reads all its rows.

mod backlog;
mod rows;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::{Result, Status, Workers};
use recore_engine::{
    Backend, ChangePosition, Cursor, Description, JsonObject, LocalCopy, PartitionSet, Source, TableHandle,
    TableMap, shard_of,
};
use recore_replication::Map;

use super::Client;
use super::connection::View;
use crate::wire::{ControlRequest, MutationResult, Poll, PollReply, PolledTable};
use backlog::Backlog;
use rows::TablePair;

/// The most time between two polls while there are rows to read, since a shard keeps only so many keys.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

const ATTACH_INTERVAL: Duration = Duration::from_secs(1);

/// Past this many keys of one table, and its rows in memory, a snapshot takes their place.
const MAX_WAITING_KEYS: usize = 4 << 20;

pub struct ServerSource {
    options: JsonObject,
    client: Client,
    attached: Instant,
    tables: BTreeMap<String, FollowedTable>,
    /// When it sent the last poll whose replies were whole.
    polled: Option<Instant>,
    /// That of the last poll.
    view: Arc<View>,
}

struct FollowedTable {
    pair: TablePair,
    /// By the shard's number, or in a cluster by the server's id.
    positions: BTreeMap<u64, ChangePosition>,
    /// For snapshots, a cluster counts as one.
    shards: usize,
    backlog: Backlog,
    snapshot: Option<Snapshot>,
}

/// It reads the keys that some shards list, and then deletes the local rows that those shards lack.
struct Snapshot {
    shards: Vec<bool>,
    scans: VecDeque<Cursor>,
    /// Those that have yet to be read.
    listed: Vec<u64>,
    sweep: Option<Cursor>,
    since: Option<Instant>,
}

/// Its calls take no thread from the follower's readers.
fn attach(options: &JsonObject) -> Result<Client> {
    Client::attach(options.clone(), Arc::new(Workers::new(1)?))
}

impl ServerSource {
    /// The options are a client's.
    pub fn attach(options: JsonObject) -> Result<Self> {
        let client = attach(&options)?;
        Ok(Self {
            options,
            view: client.cluster.view(),
            client,
            attached: Instant::now(),
            tables: BTreeMap::new(),
            polled: None,
        })
    }

    /// Says whether the replies were whole.
    fn poll(&mut self, copy: &LocalCopy) -> Result<bool> {
        let known =
            |(name, it): (&String, &FollowedTable)| (name.clone(), it.positions.values().copied().collect());
        let (positions, sent) = (self.tables.iter().map(known).collect(), Instant::now());
        let request = ControlRequest::Poll(Poll { only: copy.only().cloned(), positions, lag: copy.lag() });
        let (view, replies) = self.client.call(|| self.client.cluster.request_bytes(&request))?;
        let replies = replies.iter().map(|body| PollReply::parse(body)).collect::<Result<Vec<_>>>()?;

        // Shard 0 says which tables there are.
        let described = Vec::from_iter(replies[0].tables.iter().map(|it| it.description.clone()));
        let locals = copy.adopt(&described)?;
        self.tables.retain(|_, table| locals.iter().any(|local| Arc::ptr_eq(local, &table.pair.local)));
        for (description, local) in described.iter().zip(locals) {
            self.track(description, local, if view.map().is_some() { 1 } else { replies.len() })?;
        }
        let (mut is_whole, mut by_table) = (true, BTreeMap::<&str, Vec<_>>::new());
        for (shard, PollReply { tables, keys }) in replies.iter().enumerate() {
            let mut keys = &keys[..];
            for PolledTable { description, end, count, has_more } in tables {
                let changed = count.and_then(|count| keys.split_off(..count));
                by_table.entry(&description.name).or_default().push((shard, changed, *end));
                is_whole &= !has_more;
            }
        }
        let before = std::mem::replace(&mut self.view, view);
        for (name, shards) in by_table {
            let Some(table) = self.tables.get_mut(name) else { continue };
            match self.view.map() {
                Some(map) => {
                    table.add_replicas(copy, [before.map().unwrap_or(map), map], &shards, self.polled)
                }
                None => shards.into_iter().for_each(|(shard, changed, end)| {
                    table.add(copy, shard, changed, self.polled);
                    table.positions.insert(shard as u64, end);
                }),
            }
        }
        self.polled = if is_whole { Some(sent) } else { self.polled };
        Ok(is_whole)
    }

    fn track(&mut self, description: &Description, local: Arc<TableHandle>, shards: usize) -> Result<()> {
        let remote = || TableMap::default().create(description, false);
        match self.tables.get_mut(&description.name) {
            Some(table) if table.pair.remote.identity() == description.schema.identity() => {}
            Some(table) => table.pair.remote = remote()?,
            None => {
                let (positions, backlog) = Default::default();
                let table = FollowedTable {
                    pair: TablePair { remote: remote()?, local },
                    positions,
                    shards,
                    backlog,
                    snapshot: None,
                };
                self.tables.insert(description.name.clone(), table);
            }
        }
        Ok(())
    }

    /// One round of the table whose keys have waited longest, and one of a snapshot. Says whether there were any.
    fn read_some(&mut self, copy: &LocalCopy) -> Result<bool> {
        let oldest = self
            .tables
            .values_mut()
            .filter(|it| it.backlog.since().is_some())
            .min_by_key(|it| it.backlog.since());
        let has_read = oldest.map(|table| table.read_changed(&self.client, copy)).transpose()?.is_some();
        let scanned = self.tables.values_mut().find(|it| it.snapshot.is_some());
        Ok(scanned.map(|table| table.read_snapshot(&self.client, copy)).transpose()?.is_some() || has_read)
    }
}

impl Source for ServerSource {
    fn pull(&mut self, copy: &LocalCopy) -> Result<bool> {
        let polled = self.poll(copy);
        // A client gives up on servers that were repaired or replaced, but a follower takes them as they are.
        if polled.status() == Status::LostUpdates && self.attached.elapsed() > ATTACH_INTERVAL {
            self.attached = Instant::now();
            self.client = attach(&self.options)?;
        }
        let (mut is_busy, began) = (!polled?, Instant::now());
        while self.read_some(copy)? {
            if began.elapsed() > POLL_INTERVAL {
                is_busy = true;
                break;
            }
        }
        let is_loaded = |it: &&FollowedTable| it.snapshot.is_none() && it.positions.len() >= it.shards;
        self.tables.values().filter(is_loaded).for_each(|table| copy.publish(&table.pair.local));
        let behind =
            self.tables.values().flat_map(|it| [it.backlog.since(), it.snapshot.as_ref().map(|it| it.since)]);
        behind.flatten().fold(self.polled, Ord::min).inspect(|&time| copy.set_current_as_of(time));
        Ok(is_busy)
    }

    fn timeout(&self) -> Duration {
        self.client.cluster.timeout()
    }
}

impl FollowedTable {
    /// `changed` is `None` if any of the shard's rows may have, `since` that time.
    fn add(&mut self, copy: &LocalCopy, shard: usize, changed: Option<&[u64]>, since: Option<Instant>) {
        let Some(keys) = changed else { return self.begin_snapshot(copy, shard, since) };
        let waiting = self.backlog.add(keys, since);
        if waiting > MAX_WAITING_KEYS && waiting as u64 > copy.rows_in_memory(&self.pair.local) {
            let since = std::mem::take(&mut self.backlog).since().flatten();
            (0..self.shards).for_each(|shard| self.begin_snapshot(copy, shard, since));
        }
    }

    /// Rows are read from primaries, which may apply a change after a backup has listed it. So only their lists count.
    fn add_replicas(
        &mut self,
        copy: &LocalCopy,
        [before, now]: [&Map; 2],
        shards: &[(usize, Option<&[u64]>, ChangePosition)],
        since: Option<Instant>,
    ) {
        let listed = || shards.iter().filter_map(|&(shard, keys, _)| Some((now.members[shard].id, keys?)));
        let is_covered = |map: &Map| {
            let held = listed().filter_map(|(id, _)| map.position(id)).map(|it| map.primaries_of(it));
            held.fold(PartitionSet::default(), PartitionSet::union) == PartitionSet::ALL
        };
        let is_usual = before.epoch == now.epoch && listed().count() == now.members.len();
        let mut keys = Vec::from_iter(listed().flat_map(|it| it.1).copied());
        keys.sort_unstable();
        keys.dedup();
        self.add(copy, 0, (is_usual || is_covered(before) && is_covered(now)).then_some(&keys), since);
        self.positions = shards.iter().map(|&(shard, _, end)| (now.members[shard].id, end)).collect();
    }

    fn begin_snapshot(&mut self, copy: &LocalCopy, shard: usize, since: Option<Instant>) {
        let snapshot = self.snapshot.get_or_insert_with(|| {
            copy.count_snapshot();
            Snapshot {
                shards: vec![false; self.shards],
                scans: VecDeque::new(),
                listed: Vec::new(),
                sweep: None,
                since,
            }
        });
        snapshot.since = snapshot.since.min(since);
        snapshot.scans.retain(|scan| self.shards > 1 && scan.shard != shard);
        snapshot.scans.push_back(Cursor::of_shard(shard));
        // A shard that had never been read has left no row.
        if self.positions.contains_key(&(shard as u64)) || self.shards == 1 && !self.positions.is_empty() {
            (snapshot.shards[shard], snapshot.sweep) = (true, Some(Cursor::default()));
        }
    }

    fn read_changed(&mut self, client: &Client, copy: &LocalCopy) -> Result<()> {
        let keys = self.backlog.next(self.pair.round_keys());
        let count = self.pair.copy_rows(client, copy, keys).map(|()| keys.len())?;
        self.backlog.done(count);
        Ok(())
    }

    /// A step that fails is made again.
    fn read_snapshot(&mut self, client: &Client, copy: &LocalCopy) -> Result<()> {
        let (Some(snapshot), mut keys) = (&mut self.snapshot, Vec::new()) else { return Ok(()) };
        if let Some(&from) = snapshot.scans.front().filter(|_| snapshot.listed.is_empty()) {
            let next = client.list_keys(&self.pair.remote, from, &mut snapshot.listed)?;
            snapshot.scans.pop_front();
            snapshot.scans.extend(next.filter(|next| self.shards == 1 || next.shard == from.shard));
        }
        if !snapshot.listed.is_empty() {
            let rest = snapshot.listed.len().saturating_sub(self.pair.round_keys());
            self.pair.copy_rows(client, copy, &snapshot.listed[rest..])?;
            snapshot.listed.truncate(rest);
        } else if let Some(from) = snapshot.sweep.filter(|_| snapshot.scans.is_empty()) {
            let next = copy.list_keys(&self.pair.local, from, &mut keys)?;
            keys.retain(|&key| snapshot.shards[shard_of(key, snapshot.shards.len())]);
            let mut found = vec![0; keys.len()];
            client.contains(&self.pair.remote, &keys, &mut found)?;
            let gone = keys.iter().zip(found).filter(|it| it.1 == 0).map(|(&key, _)| key);
            copy.delete(&self.pair.local, &Vec::from_iter(gone))?;
            snapshot.sweep = next;
        }
        self.snapshot.take_if(|it| it.scans.is_empty() && it.listed.is_empty() && it.sweep.is_none());
        Ok(())
    }
}

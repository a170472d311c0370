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
    Backend, ChangePosition, Cursor, Description, JsonObject, LocalCopy, Source, TableHandle, TableMap,
    shard_of,
};

use super::Client;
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
}

struct FollowedTable {
    pair: TablePair,
    /// By shard.
    positions: Vec<Option<ChangePosition>>,
    backlog: Backlog,
    snapshot: Option<Snapshot>,
}

/// It reads the keys that some shards list, and then deletes the local rows that those shards lack.
struct Snapshot {
    shards: Vec<bool>,
    scans: VecDeque<Cursor>,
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
        Ok(Self { options, client, attached: Instant::now(), tables: BTreeMap::new(), polled: None })
    }

    /// Says whether the replies were whole.
    fn poll(&mut self, copy: &LocalCopy) -> Result<bool> {
        let known = |(name, it): (&String, &FollowedTable)| {
            (name.clone(), it.positions.iter().flatten().copied().collect())
        };
        let (positions, sent) = (self.tables.iter().map(known).collect(), Instant::now());
        let request = ControlRequest::Poll(Poll { only: copy.only().cloned(), positions, lag: copy.lag() });
        let replies = self.client.call(|| self.client.cluster.request_bytes(&request))?;
        let replies = replies.iter().map(|body| PollReply::parse(body)).collect::<Result<Vec<_>>>()?;

        // Shard 0 says which tables there are.
        let described = Vec::from_iter(replies[0].tables.iter().map(|it| it.description.clone()));
        let locals = copy.adopt(&described)?;
        self.tables.retain(|_, table| locals.iter().any(|local| Arc::ptr_eq(local, &table.pair.local)));
        for (description, local) in described.iter().zip(locals) {
            self.track(description, local, replies.len())?;
        }
        let mut is_whole = true;
        for (shard, PollReply { tables, keys }) in replies.iter().enumerate() {
            let mut keys = &keys[..];
            for PolledTable { description, end, count, has_more } in tables {
                let changed = count.and_then(|count| keys.split_off(..count));
                let Some(table) = self.tables.get_mut(&description.name) else { continue };
                table.add(copy, shard, changed, self.polled);
                (table.positions[shard], is_whole) = (Some(*end), is_whole && !has_more);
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
                let (positions, backlog) = (vec![None; shards], Backlog::default());
                let table = FollowedTable {
                    pair: TablePair { remote: remote()?, local },
                    positions,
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
        let is_loaded =
            |it: &&FollowedTable| it.snapshot.is_none() && it.positions.iter().all(Option::is_some);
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
            (0..self.positions.len()).for_each(|shard| self.begin_snapshot(copy, shard, since));
        }
    }

    fn begin_snapshot(&mut self, copy: &LocalCopy, shard: usize, since: Option<Instant>) {
        let snapshot = self.snapshot.get_or_insert_with(|| {
            copy.count_snapshot();
            Snapshot { shards: vec![false; self.positions.len()], scans: VecDeque::new(), sweep: None, since }
        });
        snapshot.since = snapshot.since.min(since);
        snapshot.scans.retain(|scan| scan.shard != shard);
        snapshot.scans.push_back(Cursor::of_shard(shard));
        // A shard that had never been read has left no row.
        if self.positions[shard].is_some() {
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
        let (Some(snapshot), mut keys) = (&self.snapshot, Vec::new()) else { return Ok(()) };
        let (mut scans, mut sweep) = (snapshot.scans.clone(), snapshot.sweep);
        if let Some(from) = scans.pop_front() {
            let next = client.list_keys(&self.pair.remote, from, &mut keys)?;
            self.pair.copy_rows(client, copy, &keys)?;
            scans.extend(next.filter(|next| next.shard == from.shard));
        } else if let Some(from) = sweep {
            sweep = copy.list_keys(&self.pair.local, from, &mut keys)?;
            keys.retain(|&key| snapshot.shards[shard_of(key, snapshot.shards.len())]);
            let mut found = vec![0; keys.len()];
            client.contains(&self.pair.remote, &keys, &mut found)?;
            let gone = keys.iter().zip(found).filter(|it| it.1 == 0).map(|(&key, _)| key);
            copy.delete(&self.pair.local, &Vec::from_iter(gone))?;
        }
        let is_done = scans.is_empty() && sweep.is_none();
        self.snapshot = self.snapshot.take().filter(|_| !is_done).map(|it| Snapshot { scans, sweep, ..it });
        Ok(())
    }
}

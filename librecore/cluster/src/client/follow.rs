//! Servers as a follower's source.
//!
//! It polls the shards for the keys that have changed, and reads those rows as they are by then. So a row that has
//! changed many times is read once. Where a shard cannot say what has changed, a snapshot reads all its rows.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::{Result, Status, Workers};
use recore_engine::{
    Backend, ChangePosition, Cursor, Description, JsonObject, Keys, LocalCopy, Lookup, MatrixMut, Missing,
    Source, TableHandle, TableMap, shard_of,
};

use super::Client;
use crate::wire::{ControlRequest, MutationResult, Poll, PollReply, PolledTable};

/// The most time between two polls while there are rows to read, since a shard keeps only so many keys.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

const ATTACH_INTERVAL: Duration = Duration::from_secs(1);

/// The rows that are read at a time.
const BATCH_BYTES: usize = 1 << 20;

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
    remote: Arc<TableHandle>,
    local: Arc<TableHandle>,
    /// By shard.
    positions: Vec<Option<ChangePosition>>,
    /// The keys that are being read, and those that have come since.
    reading: Backlog,
    waiting: Backlog,
    snapshot: Option<Snapshot>,
}

#[derive(Default)]
struct Backlog {
    keys: Vec<u64>,
    /// How many were left when repeats were last taken out.
    distinct: usize,
    /// They all changed after this.
    since: Option<Instant>,
}

impl Backlog {
    fn dedup(&mut self) {
        self.keys.sort_unstable();
        self.keys.dedup();
        self.distinct = self.keys.len();
    }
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
        self.tables.retain(|_, table| locals.iter().any(|local| Arc::ptr_eq(local, &table.local)));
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
            Some(table) if table.remote.identity() == description.schema.identity() => {}
            Some(table) => table.remote = remote()?,
            None => {
                let (positions, (reading, waiting)) = (vec![None; shards], Default::default());
                let table =
                    FollowedTable { remote: remote()?, local, positions, reading, waiting, snapshot: None };
                self.tables.insert(description.name.clone(), table);
            }
        }
        Ok(())
    }

    /// One batch of the table whose keys have waited longest, and one of a snapshot. Says whether there were any.
    fn read_some(&mut self, copy: &LocalCopy) -> Result<bool> {
        let oldest =
            self.tables.values_mut().filter(|it| it.backlog().is_some()).min_by_key(|it| it.backlog());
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
        self.tables.values().filter(is_loaded).for_each(|table| copy.publish(&table.local));
        let behind =
            self.tables.values().flat_map(|it| [it.backlog(), it.snapshot.as_ref().map(|it| it.since)]);
        behind.flatten().fold(self.polled, Ord::min).inspect(|&time| copy.set_current_as_of(time));
        Ok(is_busy)
    }
}

impl FollowedTable {
    /// If keys are yet to be read: the time before which none of them changed.
    fn backlog(&self) -> Option<Option<Instant>> {
        [&self.reading, &self.waiting].into_iter().find(|it| !it.keys.is_empty()).map(|it| it.since)
    }

    /// `changed` is `None` if any of the shard's rows may have, `since` that time.
    fn add(&mut self, copy: &LocalCopy, shard: usize, changed: Option<&[u64]>, since: Option<Instant>) {
        let Some(keys) = changed else { return self.begin_snapshot(copy, shard, since) };
        if self.waiting.keys.is_empty() {
            self.waiting.since = since;
        }
        self.waiting.keys.extend(keys);
        if self.waiting.keys.len() > 2 * self.waiting.distinct + (1 << 20) {
            self.waiting.dedup();
        }
        if self.waiting.distinct > MAX_WAITING_KEYS
            && self.waiting.distinct as u64 > copy.rows_in_memory(&self.local)
        {
            let since = std::mem::take(&mut self.waiting).since;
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

    fn batch_rows(&self) -> usize {
        BATCH_BYTES.div_ceil(8 + 4 * self.remote.width())
    }

    /// Makes the local rows of these keys what the servers' are.
    fn read(&self, client: &Client, copy: &LocalCopy, keys: &[u64]) -> Result<()> {
        let (shape, mut found) = ((keys.len(), self.remote.width()), vec![0; keys.len()]);
        let mut rows = vec![0.0; shape.0 * shape.1];
        let out = MatrixMut::new("rows", &mut rows, shape)?;
        let mut lookup = Lookup::new(self.remote.clone(), Keys::new(keys, None, None)?, Missing::Zeros, out)?;
        lookup.is_scan = true;
        client.lookup(vec![lookup.with_found(&mut found)?])?;
        let (mut present, mut gone) = (Vec::with_capacity(keys.len()), Vec::new());
        for (at, &key) in keys.iter().enumerate() {
            if found[at] == 0 {
                gone.push(key);
                continue;
            }
            if !gone.is_empty() {
                rows.copy_within(at * shape.1..(at + 1) * shape.1, present.len() * shape.1);
            }
            present.push(key);
        }
        copy.write(&self.local, &present, &rows[..present.len() * shape.1])?;
        copy.delete(&self.local, &gone)
    }

    fn read_changed(&mut self, client: &Client, copy: &LocalCopy) -> Result<()> {
        if self.reading.keys.is_empty() {
            self.reading = std::mem::take(&mut self.waiting);
            self.reading.dedup();
        }
        let rest = self.reading.keys.len().saturating_sub(self.batch_rows());
        self.read(client, copy, &self.reading.keys[rest..])?;
        self.reading.keys.truncate(rest);
        self.reading.keys.shrink_to(if rest == 0 { 0 } else { usize::MAX });
        Ok(())
    }

    /// A step that fails is made again.
    fn read_snapshot(&mut self, client: &Client, copy: &LocalCopy) -> Result<()> {
        let (Some(snapshot), mut keys) = (&self.snapshot, Vec::new()) else { return Ok(()) };
        let (mut scans, mut sweep) = (snapshot.scans.clone(), snapshot.sweep);
        if let Some(from) = scans.pop_front() {
            let next = client.list_keys(&self.remote, from, &mut keys)?;
            keys.chunks(self.batch_rows()).try_for_each(|keys| self.read(client, copy, keys))?;
            scans.extend(next.filter(|next| next.shard == from.shard));
        } else if let Some(from) = sweep {
            sweep = copy.list_keys(&self.local, from, &mut keys)?;
            keys.retain(|&key| snapshot.shards[shard_of(key, snapshot.shards.len())]);
            let mut found = vec![0; keys.len()];
            client.contains(&self.remote, &keys, &mut found)?;
            let gone = keys.iter().zip(found).filter(|it| it.1 == 0).map(|(&key, _)| key);
            copy.delete(&self.local, &Vec::from_iter(gone))?;
        }
        let is_done = scans.is_empty() && sweep.is_none();
        self.snapshot = self.snapshot.take().filter(|_| !is_done).map(|it| Snapshot { scans, sweep, ..it });
        Ok(())
    }
}

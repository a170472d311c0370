//! Which keys get a row, and when a row is dropped.
//!
//! What a call admits or drops depends only on the calls before it: not on threads, on the index's salt, on
//! which rows are cold, or on when the store was last opened. Calls that change such a table are serialized.

use foldhash::HashMap;
use recore_common::Result;

use super::{Admission, EvictionQueue};
use crate::batch::RadixPartitions;
use crate::index::BLOCK;
use crate::resources::Resources;
use crate::schema::{
    Description, DropCounts, Evict, PARTITIONS, PartitionSet, Settings, ShardId, Stamps, partition_of,
};
use crate::table::{ColdRows, SharedData, TableData};

/// A rank's low bits are the number of the last call that changed the row. With LFU, the rest count its uses.
const CALL_BITS: u32 = 40;
const CALL: u64 = (1 << CALL_BITS) - 1;

/// A row's stamps under new settings. Where it had none, it counts as changed by the last step or call.
pub fn carry_stamps(stamps: Stamps, old: &Settings, new: &Settings, steps: u64, calls: u64) -> Stamps {
    let step = old.ttl_steps.map_or(steps, |_| stamps[0]);
    let rank = old.max_rows.map_or(calls & CALL, |_| stamps[usize::from(old.ttl_steps.is_some())]);
    let rank = if new.evict == Evict::Lfu { rank } else { rank & CALL };
    if new.ttl_steps.is_some() { [step, rank] } else { [rank, 0] }
}

pub struct Retention {
    pub(in crate::table) admission: Option<Admission>,
    /// Ordered by the step of the last change.
    expiry: Option<(u64, EvictionQueue)>,
    /// Ordered by rank.
    capacity: Option<(u64, EvictionQueue)>,
    evict: Evict,
    /// In a cluster: the partitions that may be over their shares of `max_rows`. One that is only being imported is not.
    untrimmed: Option<PartitionSet>,
    /// The writes and steps so far, if `max_rows` is set.
    pub(in crate::table) calls: u64,
    pub(in crate::table) dropped: DropCounts,
}

impl Retention {
    pub fn new(&Description { schema, calls, dropped, .. }: &Description, resources: &Resources) -> Self {
        let evict = schema.settings.evict;
        let (admission, untrimmed) = (None, resources.in_cluster().then(PartitionSet::default));
        let mut new = Self { admission, expiry: None, capacity: None, evict, untrimmed, calls, dropped };
        new.configure(&schema.settings, resources);
        Self { untrimmed, ..new }
    }

    pub fn admission(&mut self) -> Option<&mut Admission> {
        self.admission.as_mut()
    }

    /// The counts stay, and so do the orders of rows whose stamps have stayed.
    pub fn configure(&mut self, settings: &Settings, resources: &Resources) {
        let admission = self.admission.take();
        self.admission = (settings.admit_after > 1)
            .then(|| admission.unwrap_or_else(|| Admission::new(resources)).with_limits(settings));
        let has_same_stamps = (self.expiry.is_some(), self.capacity.is_some(), self.evict)
            == (settings.ttl_steps.is_some(), settings.max_rows.is_some(), settings.evict);
        let queue = |old: Option<(u64, EvictionQueue)>, word, groups| {
            old.filter(|_| has_same_stamps).map_or_else(|| EvictionQueue::new(word, groups), |(_, it)| it)
        };
        let (expiry, capacity) = (self.expiry.take(), self.capacity.take());
        if capacity.as_ref().map(|it| it.0) != settings.max_rows {
            self.untrimmed = self.untrimmed.map(|_| PartitionSet::ALL);
        }
        self.expiry = settings.ttl_steps.map(|steps| (steps, queue(expiry, 0, 1)));
        let (word, groups) = (self.expiry.is_some().into(), self.untrimmed.map_or(1, |_| PARTITIONS));
        self.capacity = settings.max_rows.map(|rows| (rows, queue(capacity, word, groups)));
        self.evict = settings.evict;
    }

    /// For when all the table's rows go.
    pub fn clear(&mut self) {
        self.admission.iter_mut().for_each(Admission::clear);
        self.expiry.iter_mut().chain(&mut self.capacity).for_each(|(_, queue)| queue.reset());
    }

    /// Counts the occurrences of a step's keys that have no row, without yet recording them, and takes out
    /// of `partitions` those that stay without one.
    pub fn filter_admitted(
        &self,
        partitions: &mut RadixPartitions,
        rows: &TableData,
        cold: &ColdRows,
    ) -> HashMap<u64, u32> {
        let Some(admission) = &self.admission else { return HashMap::default() };
        let mut counts = HashMap::<u64, u32>::default();
        for keys in partitions.keys().chunks(BLOCK) {
            let mut has_row = [false; BLOCK];
            rows.mem.find(keys, |at, _| has_row[at] = true);
            for (&key, _) in keys.iter().zip(has_row).filter(|&(&key, has)| !has && cold.entry(key).is_none())
            {
                *counts.entry(key).or_default() += 1;
            }
        }
        let waiting: foldhash::HashSet<u64> = counts
            .iter()
            .filter(|&(&key, &count)| !admission.admits(key, count))
            .map(|(&key, _)| key)
            .collect();
        partitions.retain(|key| !waiting.contains(&key));
        counts
    }

    /// Records a call that has changed the rows of `partitions`. `unadmitted` is from `filter_admitted`, if it was a step.
    pub fn record(
        &mut self,
        partitions: &RadixPartitions,
        rows: &TableData,
        steps: u64,
        unadmitted: Option<HashMap<u64, u32>>,
    ) {
        if let Some(admission) = &mut self.admission {
            match unadmitted {
                Some(counts) => self.dropped.unadmitted_keys += admission.count(counts),
                None => admission.forget(&partitions.keys()),
            }
        }
        if rows.layout().stamps == 0 {
            return;
        }
        self.calls += u64::from(self.capacity.is_some());
        for partition in partitions.numbers() {
            let mut keys: Vec<u64> = partitions.keys_of(partition).collect();
            keys.sort_unstable();
            let (keys, counts): (Vec<u64>, Vec<u64>) =
                keys.chunk_by(u64::eq).map(|equal| (equal[0], equal.len() as u64)).unzip();
            rows.mem.find(&keys, |at, slot| {
                rows.set_stamps(slot, self.touch(keys[at], rows.mem.stamps(slot), steps, counts[at]));
            });
        }
    }

    fn touch(&mut self, key: u64, mut stamps: [u64; 2], steps: u64, occurrences: u64) -> [u64; 2] {
        if let Some((_, queue)) = &mut self.expiry {
            stamps[queue.word()] = steps;
            queue.push(steps, key);
        }
        if let Some((_, queue)) = &mut self.capacity {
            let uses = ((stamps[queue.word()] >> CALL_BITS) + occurrences).min(u64::MAX >> CALL_BITS);
            stamps[queue.word()] =
                if self.evict == Evict::Lfu { uses << CALL_BITS } else { 0 } | self.calls & CALL;
            queue.push(stamps[queue.word()], key);
            self.untrimmed.iter_mut().for_each(|it| it.insert(partition_of(key)));
        }
        stamps
    }

    /// For a row that has come with its stamps.
    pub fn enqueue(&mut self, key: u64, stamps: Stamps) {
        let queues = self.expiry.iter_mut().chain(&mut self.capacity);
        queues.for_each(|(_, queue)| queue.push(stamps[queue.word()], key));
    }

    /// Deletes the rows that have expired, and then those beyond `max_rows`. If the disk fails, the next call
    /// takes up where this one stopped.
    pub fn enforce(&mut self, data: &SharedData, steps: u64) -> Result<()> {
        if let Some((ttl_steps, queue)) = &mut self.expiry
            && let Some(deadline) = steps.checked_sub(*ttl_steps)
        {
            queue
                .delete_through(data, deadline, &mut self.dropped.expired_rows)
                .inspect_err(|_| queue.reset())?;
        }
        if let Some((max_rows, queue)) = &mut self.capacity {
            let is_spared = |rank| rank & CALL == self.calls & CALL;
            let (untrimmed, max_rows) = (self.untrimmed, *max_rows);
            let excess = |rows: &TableData, index| {
                let (count, part) = match untrimmed {
                    Some(_) => (rows.partition_rows().of(index), ShardId { index, count: PARTITIONS }),
                    None => (rows.len(), *rows.resources.shard()),
                };
                count.saturating_sub(part.part_of(max_rows))
            };
            let groups = untrimmed.map_or_else(|| vec![0], |it| it.iter().collect());
            queue
                .trim(data, groups.iter().copied(), excess, is_spared, &mut self.dropped.evicted_rows)
                .inspect_err(|_| queue.reset())?;
            self.untrimmed = untrimmed.map(|_| PartitionSet::default());
        }
        Ok(())
    }
}

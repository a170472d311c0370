//! What a table lacks of a checkpoint, and making it equal to that.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use recore_common::{Error, Result};

use super::TableData;
use crate::cold::ColdEntry;
use crate::memtable::{Frequency, SlotState};
use crate::schema::Address;
use crate::storage::{SegmentMeta, SegmentSet, Selection, key_of};

/// Entries go into the cold index this many at a time, so that on SSD each page takes several.
pub const COLD_BATCH: usize = 128 * 1024;

#[derive(Default)]
pub struct RowDiff {
    /// The keys whose rows go.
    pub gone: Vec<u64>,
    /// The records to come, if they are to be in memory; or else their entries.
    pub records: Vec<(Vec<Address>, Vec<u8>)>,
    pub entries: Vec<ColdEntry>,
}

impl TableData {
    /// If not, filling new data takes little more memory than holding the change, and stops no call.
    pub fn has_most_of(&self, target: &SegmentSet) -> bool {
        let now = self.log.sets().now.clone();
        let shared = |meta: &SegmentMeta| {
            let same =
                now.segment(meta.segment.number()).filter(|it| it.segment.id() == meta.segment.id())?;
            Some(same.live().records.intersection_len(&meta.live().records))
        };
        2 * target.segments().filter_map(shared).sum::<u64>() > target.live_count()
    }

    /// Takes out of `wanted` the records that are these rows already, and returns the keys of the other rows.
    pub fn subtract_from(
        &self,
        target: &SegmentSet,
        wanted: &mut BTreeMap<u32, Selection>,
    ) -> Result<Vec<u64>> {
        let now = self.log.sets().now.clone();
        let is_shared = |segment: u32| {
            now.segment(segment).map(|it| it.segment.id())
                == target.segment(segment).map(|it| it.segment.id())
        };
        let shared: SegmentSet =
            target.segments().filter(|meta| is_shared(meta.segment.number())).cloned().collect();
        for meta in now.segments().filter(|meta| is_shared(meta.segment.number())) {
            wanted.entry(meta.segment.number()).and_modify(|it| it.records -= meta.live().records);
        }
        let mut gone = Vec::new();
        self.for_each(
            |row| row.state != SlotState::Clean || !shared.is_live(row.address),
            |row| {
                gone.push(row.key);
                if shared.is_live(row.address) {
                    wanted
                        .entry(row.address.segment())
                        .and_modify(|it| _ = it.records.insert(row.address.record()));
                }
            },
        )?;
        Ok(gone)
    }

    /// Gives new entries their keys' frequency, so that rows which a switch replaces soon come back into memory.
    fn inherit_frequencies(&self, entries: &mut [ColdEntry]) -> Result<()> {
        let keys: Vec<u64> = entries.iter().map(|entry| entry.key).collect();
        self.cold().find(&keys, |at, old| entries[at].frequency = old.frequency)?;
        for entry in entries {
            self.mem
                .slot_of(entry.key)
                .inspect(|&slot| entry.frequency = Frequency::load(self.mem.frequency(slot)));
        }
        Ok(())
    }

    fn repeated(&self, key: u64, address: Address) -> Error {
        let segment = self.log.sets().now.segment(address.segment()).map(|meta| meta.segment.clone());
        segment.expect("its record is live").damaged(format!("is malformed: key {key} has two live records"))
    }

    /// Brings records of keys that have no row into memory.
    ///
    /// # Safety
    /// As for `MemTable::load`.
    pub unsafe fn load(&self, records: &[(Address, &[u8])]) -> Result<()> {
        self.partition_rows.add(records.iter().map(|(_, content)| key_of(content)));
        // SAFETY: as the caller promised.
        match unsafe { self.mem.load(records, !self.resources.is_tiered()) }?.map(|at| records[at]) {
            Some((address, content)) => Err(self.repeated(self.layout().parse(content).key, address)),
            None => Ok(_ = self.count.fetch_add(records.len() as u64, Relaxed)),
        }
    }

    /// Notes the records of keys that have no row.
    pub fn load_cold(&mut self, entries: &[ColdEntry]) -> Result<()> {
        let (keys, mut repeated): (Vec<u64>, _) = (entries.iter().map(|entry| entry.key).collect(), None);
        self.cold.get_mut().unwrap().change(&keys, |at, old| {
            repeated = repeated.or(old.map(|_| entries[at]));
            Some(entries[at])
        })?;
        *self.count.get_mut() += entries.len() as u64;
        self.partition_rows.add(keys);
        self.cold.get_mut().unwrap().check_written()?;
        repeated.map_or(Ok(()), |entry| Err(self.repeated(entry.key, entry.address)))
    }

    /// It can fail only if memory runs out, or if the index is on a disk that fails.
    pub fn apply(&mut self, diff: RowDiff, target: SegmentSet) -> Result<()> {
        let RowDiff { gone, records, mut entries } = diff;
        self.recent_changes().restart();
        entries.chunks_mut(COLD_BATCH).try_for_each(|entries| self.inherit_frequencies(entries))?;
        gone.chunks(COLD_BATCH).try_for_each(|keys| self.delete(keys, |_, _| true, &mut 0))?;
        self.log.end_segments();
        self.log.sets().now = target;
        for (addresses, bytes) in records {
            let records =
                Vec::from_iter(addresses.into_iter().zip(bytes.chunks(self.layout().content_bytes())));
            // SAFETY: this has the only reference.
            unsafe { self.load(&records) }?;
        }
        entries.chunks(COLD_BATCH).try_for_each(|entries| self.load_cold(entries))
    }
}

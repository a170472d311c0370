//! Finding and reading the cold rows that a call names.

use std::sync::Arc;

use foldhash::HashMap;
use recore_common::Result;
use recore_common::trace::{Layer, Span};

use super::TableData;
use crate::cold::ColdEntry;
use crate::index::{AHEAD, BLOCK};
use crate::memtable::Frequency;
use crate::storage::{ReadRequest, Segment};
use crate::util::{prefetch, try_with_capacity};

/// One call brings at most this share of the budget into memory just by reading.
const PROMOTED_SHARE: u64 = 8;

/// What a call does with the rows, which decides how it counts towards keeping them in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Prefetch,
    /// A scan, or a test for presence: it leaves no trace.
    Scan,
}

/// Distinct cold keys of one table. They stay true while the caller holds the table's read lock.
#[derive(Default)]
pub struct ColdRows {
    places: HashMap<u64, u32>,
    entries: Vec<ColdEntry>,
    /// Once they are read: each entry's record, without its checksum.
    contents: Vec<u8>,
}

impl ColdRows {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn entry(&self, key: u64) -> Option<&ColdEntry> {
        self.places.get(&key).map(|&at| &self.entries[at as usize])
    }

    #[inline]
    pub fn content(&self, key: u64) -> Option<&[u8]> {
        let at = *self.places.get(&key).filter(|_| !self.contents.is_empty())? as usize;
        let size = self.contents.len() / self.entries.len();
        Some(&self.contents[at * size..][..size])
    }
}

impl TableData {
    /// Adds those of the keys that are cold to `cold`, and counts a use of those that are in memory.
    pub fn locate(&self, keys: &[u64], access: Access, cold: &mut ColdRows) -> Result<()> {
        if !self.resources.is_tiered() {
            return Ok(());
        }
        let _span = Span::child(Layer::Index, "locate");
        let (mut absent, mut slots) = (Vec::new(), Vec::with_capacity(BLOCK));
        for keys in keys.chunks(BLOCK) {
            let mut is_resident = [false; BLOCK];
            self.mem.find(keys, |at, slot| {
                is_resident[at] = true;
                prefetch(self.mem.frequency(slot));
                slots.push(slot);
            });
            for cell in slots.drain(..).map(|slot| self.mem.frequency(slot)) {
                let old = Frequency::load(cell);
                let new = self.frequency_after(old, access, false);
                // The hottest rows' counts are full, so threads seldom write to the lines that they share.
                if new != old {
                    new.store(cell);
                }
            }
            absent.try_reserve(keys.len())?;
            absent.extend(keys.iter().zip(is_resident).filter(|(_, is)| !is).map(|(&key, _)| key));
        }
        cold.places.try_reserve(absent.len())?;
        cold.entries.try_reserve(absent.len())?;
        let mut misses = 0;
        let found = |_, entry: ColdEntry| {
            misses += 1;
            cold.places.entry(entry.key).or_insert_with(|| {
                cold.entries.push(entry);
                cold.entries.len() as u32 - 1
            });
        };
        if !absent.is_empty() {
            self.cold().find(&absent, found)?;
        }
        if matches!(access, Access::Read | Access::Write) {
            self.resources.cache_stats().count((keys.len() - absent.len()) as u64, misses);
        }
        Ok(())
    }

    #[inline(always)]
    fn frequency_after(&self, frequency: Frequency, access: Access, was_cold: bool) -> Frequency {
        match access {
            Access::Read if self.resources.is_read_only() => frequency.used().pinned(false),
            Access::Read => frequency.used().pinned(was_cold || frequency.is_pinned()),
            Access::Write => frequency.used().pinned(false),
            Access::Prefetch => frequency.pinned(true),
            Access::Scan => frequency,
        }
    }

    /// Keeps rows that were read in memory. It is no error if there is no room.
    pub fn promote(&self, cold: &ColdRows, access: Access) {
        let most =
            self.resources.budget().limit().unwrap_or(0).div_ceil(PROMOTED_SHARE * self.mem.row_bytes());
        let is_stuck = self.resources.is_stuck() && self.resources.budget().excess() > 0;
        let count =
            if access == Access::Scan || is_stuck { 0 } else { cold.entries.len().min(most as usize) };
        let Some(write) = (count > 0).then(|| self.prepare_write(count, count, cold).ok()).flatten() else {
            return;
        };
        let records =
            cold.contents.chunks(self.layout().content_bytes()).map(|content| self.layout().parse(content));
        let (mut writer, entries) = (write.writer(), &cold.entries[..count]);
        for (at, (entry, record)) in entries.iter().zip(records).enumerate() {
            entries.get(at + AHEAD).inspect(|later| self.mem.prefetch_bucket(later.key));
            _ = writer.load(&record, entry.address, self.frequency_after(entry.frequency, access, true));
        }
    }
}

/// Reads the located rows of all these tables of one store, together, and runs `meanwhile` as the disk works.
pub fn read_cold(tables: &mut [(&TableData, ColdRows)], meanwhile: impl FnOnce()) -> Result<()> {
    let Some(&(first, _)) = tables.iter().find(|(_, cold)| !cold.is_empty()) else {
        meanwhile();
        return Ok(());
    };
    let mut reads: Vec<(Arc<Segment>, &ColdEntry)> =
        try_with_capacity(tables.iter().map(|it| it.1.entries.len()).sum())?;
    let mut targets = try_with_capacity(reads.capacity())?;
    for (rows, ColdRows { entries, contents, .. }) in tables.iter_mut() {
        *contents = try_with_capacity(entries.len() * rows.layout().content_bytes())?;
        contents.resize(entries.len() * rows.layout().content_bytes(), 0);
        targets.extend(contents.chunks_mut(rows.layout().content_bytes()));
        let set = &rows.log.sets().now;
        let segment = |entry: &ColdEntry| {
            set.segment(entry.address.segment()).expect("its record is live").segment.clone()
        };
        reads.extend(entries.iter().map(|entry| (segment(entry), entry)));
    }
    let longest = reads.iter().map(|(segment, _)| segment.record_bytes()).max().unwrap_or(0);
    let _span = Span::child(Layer::Ssd, "read").with(|it| {
        (it.keys, it.bytes) =
            (Some(reads.len()), Some(reads.iter().map(|(segment, _)| segment.record_bytes()).sum()));
    });
    let request = |at: usize| -> Result<ReadRequest> { reads[at].0.request(reads[at].1.address.record()) };
    first.resources.files().reads().run(reads.len(), longest, request, meanwhile, |at, bytes| {
        let (segment, entry) = &reads[at];
        let bytes = bytes.map_err(|cause| segment.read_failed(cause));
        let content = bytes
            .and_then(|bytes| segment.content(entry.address.record(), bytes))
            .inspect_err(|_| segment.poison())?;
        if !content.starts_with(&entry.key.to_le_bytes()) {
            return Err(segment.damaged("has changed since it was opened"));
        }
        targets[at].copy_from_slice(content);
        Ok(())
    })
}

//! Finding and reading the cold rows that a call names.

use std::sync::Arc;

use foldhash::HashMap;
use recore_common::Result;
use recore_common::trace::{self, Layer, Span};

use super::TableData;
use super::hit_curve::{Place, Uses};
use crate::cold::ColdEntry;
use crate::index::{AHEAD, BLOCK};
use crate::memtable::Frequency;
use crate::resources::Resources;
use crate::storage::{PointRead, Segment, read_points};
use crate::util::{prefetch, try_filled};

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
    /// Until they are read: each entry's segment.
    segments: Vec<Arc<Segment>>,
    /// Once they are read: each entry's record, without its checksum.
    contents: Vec<u8>,
}

impl ColdRows {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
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
        let (hits, is_use) =
            ((keys.len() - absent.len()) as u64, matches!(access, Access::Read | Access::Write));
        if is_use {
            self.resources.cache_stats().count(hits, misses);
        }
        if trace::is_on() && access != Access::Scan {
            self.simulate(keys, access, is_use.then_some(hits + misses), cold);
        }
        Ok(())
    }

    #[cold]
    fn simulate(&self, keys: &[u64], access: Access, stored: Option<u64>, cold: &ColdRows) {
        let uses = Uses {
            keys,
            stored,
            makes_rows: access == Access::Write,
            budget: self.resources.budget().limit().unwrap_or(0),
            counter_bytes: self.resources.counter_bytes(),
            rows: self.len(),
            rows_in_memory: self.mem.len(),
            row_bytes: self.mem.row_bytes(),
            index_bytes: self.cold().charge_if_grown_to(self.len()),
        };
        let place_of = |key| match cold.entry(key) {
            Some(_) => Place::Disk,
            None => self.mem.slot_of(key).map_or(Place::Nowhere, |_| Place::Memory),
        };
        let after = |frequency, was_cold| self.frequency_after(frequency, access, was_cold);
        self.hit_curve.lock().unwrap().observe(uses, place_of, after);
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

    /// After this, the located rows can be read without the table's lock.
    pub fn hold_segments(&self, cold: &mut ColdRows) -> Result<()> {
        cold.contents = try_filled(0, cold.len() * self.layout().content_bytes())?;
        cold.segments.try_reserve_exact(cold.len())?;
        let set = &self.log.sets().now;
        let meta = |entry: &ColdEntry| set.segment(entry.address.segment()).expect("its record is live");
        cold.segments.extend(cold.entries.iter().map(|entry| meta(entry).segment.clone()));
        Ok(())
    }

    /// The most rows that one `promote` keeps.
    pub fn most_promoted(&self) -> usize {
        self.resources.budget().limit().unwrap_or(0).div_ceil(PROMOTED_SHARE * self.mem.row_bytes()) as usize
    }

    /// Keeps rows that were read in memory, except those that have since been saved anew, moved or deleted. It is no
    /// error if there is no room.
    pub fn promote(&self, cold: &ColdRows, access: Access) {
        let is_stuck = self.resources.is_stuck() && self.resources.budget().excess() > 0;
        let count =
            if access == Access::Scan || is_stuck { 0 } else { cold.entries.len().min(self.most_promoted()) };
        let Some(write) = (count > 0).then(|| self.prepare_write(count, count, cold).ok()).flatten() else {
            return;
        };
        let records =
            cold.contents.chunks(self.layout().content_bytes()).map(|content| self.layout().parse(content));
        let (mut writer, entries) = (write.writer(), &cold.entries[..count]);
        let sets = self.log.sets();
        let is_live: Vec<_> = entries.iter().map(|entry| sets.now.is_live(entry.address)).collect();
        drop(sets);
        for (at, (entry, record)) in entries.iter().zip(records).enumerate().filter(|it| is_live[it.0]) {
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
    tables.iter_mut().try_for_each(|(rows, cold)| rows.hold_segments(cold))?;
    read_held(&first.resources, tables.iter_mut().map(|it| &mut it.1), meanwhile)
}

/// As `read_cold`, for rows whose segments are held.
pub fn read_held<'a>(
    resources: &Resources,
    tables: impl IntoIterator<Item = &'a mut ColdRows>,
    meanwhile: impl FnOnce(),
) -> Result<()> {
    let (mut reads, mut targets) = (Vec::new(), Vec::new());
    for ColdRows { entries, segments, contents, .. } in tables.into_iter().filter(|it| !it.is_empty()) {
        reads.try_reserve(entries.len()).and(targets.try_reserve(entries.len()))?;
        let point =
            |(segment, it): (_, &ColdEntry)| PointRead { segment, record: it.address.record(), key: it.key };
        reads.extend(segments.drain(..).zip(&*entries).map(point));
        let size = contents.len() / entries.len();
        targets.extend(contents.chunks_mut(size));
    }
    let _span = Span::child(Layer::Ssd, "read").with(|it| {
        (it.keys, it.bytes) =
            (Some(reads.len()), Some(reads.iter().map(|it| it.segment.record_bytes()).sum()));
    });
    read_points(resources.files(), &reads, &mut targets, meanwhile)
}

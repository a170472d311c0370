//! Finding and reading the cold rows that a call names.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use recore_common::Result;
use recore_common::trace::{Layer, Span};

use super::{Entry, Heat};
use crate::block::{AHEAD, BLOCK, find_block};
use crate::kernels::prefetch::prefetch;
use crate::memory::with_room;
use crate::rows::Rows;
use crate::storage::{Request, Segment};

/// One call brings at most this share of the budget into memory just by reading.
const PROMOTED_SHARE: u64 = 8;

/// What a call does with the rows, which decides how it counts towards keeping them in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Read,
    Change,
    Prefetch,
    /// A scan, or a test for presence: it leaves no trace.
    Look,
}

/// Distinct cold keys of one table. They stay true while the caller keeps its share of the rows.
#[derive(Default)]
pub struct Fetched {
    places: HashMap<u64, u32>,
    entries: Vec<Entry>,
    /// Once they are read: each entry's record, without its checksum.
    contents: Vec<u8>,
}

impl Fetched {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn entry(&self, key: u64) -> Option<&Entry> {
        self.places.get(&key).map(|&at| &self.entries[at as usize])
    }

    #[inline]
    pub fn content(&self, key: u64) -> Option<&[u8]> {
        let at = *self.places.get(&key).filter(|_| !self.contents.is_empty())? as usize;
        let size = self.contents.len() / self.entries.len();
        Some(&self.contents[at * size..][..size])
    }
}

impl Rows {
    /// Adds those of the keys that are cold to `cold`, and counts a use of those that are in memory.
    pub fn locate(&self, keys: &[u64], purpose: Purpose, cold: &mut Fetched) -> Result<()> {
        if !self.home.is_tiered() {
            return Ok(());
        }
        let _span = Span::part(Layer::Index, "locate");
        let (mut absent, mut slots) = (Vec::new(), Vec::with_capacity(BLOCK));
        for keys in keys.chunks(BLOCK) {
            let mut is_resident = [false; BLOCK];
            find_block(&self.index, keys, |at, sighting| {
                is_resident[at] = true;
                prefetch(self.heat(sighting.slot));
                slots.push(sighting.slot);
            });
            for cell in slots.drain(..).map(|slot| self.heat(slot)) {
                let old = Heat::load(cell);
                let new = self.heat_after(old, purpose, false);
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
        self.cold.find(&absent, |_, entry| {
            misses += 1;
            cold.places.entry(entry.key).or_insert_with(|| {
                cold.entries.push(entry);
                cold.entries.len() as u32 - 1
            });
        })?;
        if matches!(purpose, Purpose::Read | Purpose::Change) {
            self.home.traffic.hits.fetch_add((keys.len() - absent.len()) as u64, Relaxed);
            self.home.traffic.misses.fetch_add(misses, Relaxed);
        }
        Ok(())
    }

    #[inline(always)]
    fn heat_after(&self, heat: Heat, purpose: Purpose, was_cold: bool) -> Heat {
        match purpose {
            Purpose::Read if self.home.is_read_only => heat.used().awaited(false),
            Purpose::Read => heat.used().awaited(was_cold || heat.is_awaited()),
            Purpose::Change => heat.used().awaited(false),
            Purpose::Prefetch => heat.awaited(true),
            Purpose::Look => heat,
        }
    }

    /// Keeps rows that were read in memory. It is no error if there is no room.
    pub fn promote(&self, cold: &Fetched, purpose: Purpose) {
        let most = self.home.budget.limit().unwrap_or(0).div_ceil(PROMOTED_SHARE * self.row_bytes());
        let is_stuck = self.home.is_stuck.load(Relaxed) && self.home.budget.excess() > 0;
        let count =
            if purpose == Purpose::Look || is_stuck { 0 } else { cold.entries.len().min(most as usize) };
        let Some(room) = (count > 0).then(|| self.reserve(count, count, cold).ok()).flatten() else { return };
        let records =
            cold.contents.chunks(self.shape.content_bytes()).map(|content| self.shape.parse(content));
        let (mut writer, entries) = (room.writer(), &cold.entries[..count]);
        for (at, (entry, record)) in entries.iter().zip(records).enumerate() {
            entries.get(at + AHEAD).inspect(|later| prefetch(self.index.home(later.key)));
            _ = writer.load(&record, entry.address, self.heat_after(entry.heat, purpose, true));
        }
    }
}

/// Reads the located rows of all these tables of one store, together, and runs `meanwhile` as the disk works.
pub fn read_all(tables: &mut [(&Rows, Fetched)], meanwhile: impl FnOnce()) -> Result<()> {
    let Some(&(first, _)) = tables.iter().find(|(_, cold)| !cold.is_empty()) else {
        meanwhile();
        return Ok(());
    };
    let mut reads: Vec<(Arc<Segment>, &Entry)> = with_room(tables.iter().map(|it| it.1.entries.len()).sum())?;
    let mut targets = with_room(reads.capacity())?;
    for (rows, Fetched { entries, contents, .. }) in tables.iter_mut() {
        *contents = with_room(entries.len() * rows.shape.content_bytes())?;
        contents.resize(entries.len() * rows.shape.content_bytes(), 0);
        targets.extend(contents.chunks_mut(rows.shape.content_bytes()));
        let layout = &rows.log.layouts().now;
        let segment =
            |entry: &Entry| layout.part(entry.address.segment()).expect("its record is live").segment.clone();
        reads.extend(entries.iter().map(|entry| (segment(entry), entry)));
    }
    let longest = reads.iter().map(|(segment, _)| segment.record_bytes).max().unwrap_or(0);
    let _span = Span::part(Layer::Ssd, "read").with(|it| {
        (it.keys, it.bytes) =
            (Some(reads.len()), Some(reads.iter().map(|(segment, _)| segment.record_bytes).sum()));
    });
    let request = |at: usize| -> Result<Request> { reads[at].0.request(reads[at].1.address.record()) };
    first.home.files().reads.run(reads.len(), longest, request, meanwhile, |at, bytes| {
        let (segment, entry) = &reads[at];
        let bytes = bytes.map_err(|cause| segment.read_failed(cause));
        let content = bytes
            .and_then(|bytes| segment.content(entry.address.record(), bytes))
            .inspect_err(|_| segment.doubt())?;
        if !content.starts_with(&entry.key.to_le_bytes()) {
            return Err(segment.damaged("has changed since it was opened"));
        }
        targets[at].copy_from_slice(content);
        Ok(())
    })
}

//! Choosing the least used rows, and moving them out of memory.

use std::ops::Range;

use recore_common::Result;

use super::{SharedData, TableData};
use crate::cold::ColdEntry;
use crate::memtable::{Frequency, RowState, SlotState};

/// Victims are chosen from this many times as many rows.
const CHOICE: f64 = 64.0;

/// The slots of one table that a round looks at: `len` from `start`, going round at `end`.
struct Window {
    start: u32,
    len: u32,
    end: u32,
}

impl Window {
    fn ranges(&self) -> [Range<u32>; 2] {
        let before_end = self.len.min(self.end - self.start);
        [self.start..self.start + before_end, 0..self.len - before_end]
    }
}

/// Rows below `frequency` go, and this share of those at it.
struct Threshold {
    frequency: Frequency,
    share: f64,
    unpins: bool,
}

impl Threshold {
    /// From the bytes of the rows at each frequency.
    fn new(mut bytes: [u64; 256], wanted: u64) -> Self {
        let (plain, pinned) = bytes.split_at_mut(128);
        plain[0] = 0;
        let (plain_bytes, pinned_bytes) = (plain.iter().sum::<u64>(), pinned.iter().sum::<u64>());
        let unpins = pinned_bytes * Frequency::PINNED_SHARE > plain_bytes + pinned_bytes;
        if unpins {
            plain.iter_mut().zip(pinned).for_each(|(plain, pinned)| *plain += std::mem::take(pinned));
        }
        let mut left = wanted;
        for (frequency, at_frequency) in (0..=u8::MAX).zip(bytes) {
            if at_frequency >= left {
                return Self {
                    frequency: Frequency::from_byte(frequency),
                    share: left as f64 / at_frequency as f64,
                    unpins,
                };
            }
            left -= at_frequency;
        }
        Self { frequency: Frequency::from_byte(u8::MAX), share: 1.0, unpins }
    }
}

/// Takes about `wanted` of the `resident` bytes of rows out of memory, and returns all vacant slots.
pub fn evict_rows(all: &[SharedData], wanted: u64, resident: u64) -> Result<()> {
    let share = (CHOICE * wanted as f64 / resident.max(1) as f64).min(1.0);
    let mut bytes = [0; 256];
    let survey = |rows: &SharedData| {
        let rows = rows.read().unwrap();
        let (end, row_bytes) = (rows.mem.slot_count(), rows.mem.row_bytes());
        let window =
            Window { start: rows.clock_hand.min(end), len: (f64::from(end) * share).ceil() as u32, end };
        for slots in window.ranges() {
            rows.mem.for_each_frequency(slots, |_, cell| {
                bytes[usize::from(Frequency::load(cell).byte())] += row_bytes
            });
        }
        window
    };
    let windows: Vec<_> = all.iter().map(survey).collect();
    let threshold = Threshold::new(bytes, wanted.max(1));
    for (rows, window) in all.iter().zip(windows) {
        // The disk is used only under the read lock, which calls share.
        let victims = rows.write().unwrap().victims(&window, &threshold);
        let saved = rows.read().unwrap().write_back(victims)?;
        rows.write().unwrap().evict(&saved)?;
        rows.read().unwrap().cold.write().unwrap().shrink_if_sparse()?;
    }
    Ok(())
}

impl TableData {
    pub(super) fn decay_frequencies(&self) {
        self.mem.for_each_frequency(0..self.mem.slot_count(), |_, cell| {
            // A vacant slot may be getting a row, whose frequency a store would erase.
            Some(Frequency::load(cell))
                .filter(|frequency| frequency.count() > 0)
                .inspect(|frequency| frequency.after_epochs(1).store(cell));
        });
    }

    /// Their slots and keys.
    fn victims(&mut self, window: &Window, threshold: &Threshold) -> Vec<(u32, u64)> {
        let (mut victims, mut at_threshold, mut hand) = (Vec::new(), Vec::new(), 0);
        for slots in window.ranges().into_iter().filter(|slots| !slots.is_empty()) {
            hand = slots.end;
            self.mem.for_each_frequency(slots, |slot, cell| {
                let frequency = Frequency::load(cell);
                let frequency = frequency.pinned(frequency.is_pinned() && !threshold.unpins);
                frequency.store(cell);
                if (Frequency::UNUSED..=threshold.frequency).contains(&frequency) {
                    if frequency == threshold.frequency { &mut at_threshold } else { &mut victims }
                        .push(slot);
                }
            });
        }
        // Of equals, those go that the hand comes to first. The newest rows move into the gaps behind it.
        at_threshold.truncate((at_threshold.len() as f64 * threshold.share).ceil() as usize);
        let whole = at_threshold.last().filter(|_| window.len == window.end);
        self.clock_hand = whole.map_or(hand, |last| last + 1);
        victims.into_iter().chain(at_threshold).map(|slot| (slot, self.mem.meta(slot).key())).collect()
    }

    /// Gives the victims records and cold entries, and returns those that were then clean. If the disk fails, the
    /// rows stay.
    fn write_back(&self, victims: Vec<(u32, u64)>) -> Result<Vec<(u32, ColdEntry)>> {
        // A deleted victim's slot may have gone to a row that a call has just located on disk.
        let slots: Vec<_> =
            victims.into_iter().filter(|&(slot, key)| self.holds(slot, key)).map(|it| it.0).collect();
        self.spill(&slots, |state| state != SlotState::Clean)?;
        // A checkpoint goes through the slots once, and would miss a row that moved behind it.
        let kept = self.mem.len().saturating_sub(slots.len() as u64) as u32;
        self.spill(&Vec::from_iter(kept..self.mem.slot_count()), |state| state == self.dirty.other())?;
        let if_clean = |slot: u32| {
            let (meta, frequency) = (self.mem.meta(slot), Frequency::load(self.mem.frequency(slot)));
            let state = Some(meta.state()).filter(|state| state.slot_state() == SlotState::Clean)?;
            Some((
                slot,
                ColdEntry { key: meta.key(), address: state.address(), frequency, stamps: meta.stamps() },
            ))
        };
        let saved: Vec<_> = slots.into_iter().filter_map(if_clean).collect();
        self.cold.write().unwrap().insert(&Vec::from_iter(saved.iter().map(|it| it.1)))?;
        Ok(saved)
    }

    fn holds(&self, slot: u32, key: u64) -> bool {
        let meta = self.mem.meta(slot);
        meta.state() != RowState::VACANT && meta.key() == key
    }

    /// Removes the rows that are still as they were saved, and frees the memory of the vacant slots.
    fn evict(&mut self, saved: &[(u32, ColdEntry)]) -> Result<()> {
        let is_unchanged = |(slot, entry): &&(u32, ColdEntry)| {
            self.holds(*slot, entry.key)
                && self.mem.meta(*slot).state() == RowState::new(SlotState::Clean, entry.address)
        };
        let keys: Vec<_> = saved.iter().filter(is_unchanged).map(|it| it.1.key).collect();
        self.mem.remove(&keys);
        // If a checkpoint has begun meanwhile, the next round saves these first.
        let movers = self.mem.slots_to_move();
        let is_unflushed = |&slot: &u32| self.mem.meta(slot).state().slot_state() == self.dirty.other();
        if movers.iter().any(is_unflushed) { Ok(()) } else { self.mem.shrink(&movers) }
    }
}

//! Keeping a tiered store within its budget, by taking its least used rows out of memory.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use recore_common::trace::{Layer, Span};
use recore_common::{Result, error};

use super::{Entry, Heat};
use crate::Engine;
use crate::home::{Contents, Home};
use crate::rows::{Rows, State};

/// A round frees this share of the rows' memory beyond what it must, up to a limit that bounds its pause.
const SLACK_SHARE: u64 = 64;
const MAX_SLACK_BYTES: u64 = 16 << 20;
/// Each table writes its own victims, so with many tables a round takes more.
const SLACK_BYTES_A_TABLE: u64 = 4 << 10;

/// Victims are chosen from this many times as many rows.
const CHOICE: f64 = 64.0;

/// Awaited rows lose their place once they are this share of memory: their calls are not coming.
const AWAITED_SHARE: u64 = 16;

/// Other calls may fill memory as fast as it is freed. Each of them makes room in its turn.
const ROUNDS: usize = 4;

/// Admission counters up to this size are no error, so that a very small budget still works.
const FREE_COUNTER_BYTES: u64 = 256 << 10;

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

/// Rows below `heat` go, and this share of those at it.
struct Bar {
    heat: Heat,
    share: f64,
    ends_waits: bool,
}

impl Bar {
    /// From the bytes of the rows at each heat.
    fn new(mut bytes: [u64; 256], wanted: u64) -> Self {
        let (plain, awaited) = bytes.split_at_mut(128);
        plain[0] = 0;
        let (plain_bytes, awaited_bytes) = (plain.iter().sum::<u64>(), awaited.iter().sum::<u64>());
        let ends_waits = awaited_bytes * AWAITED_SHARE > plain_bytes + awaited_bytes;
        if ends_waits {
            plain.iter_mut().zip(awaited).for_each(|(plain, awaited)| *plain += std::mem::take(awaited));
        }
        let mut left = wanted;
        for (heat, at_heat) in (0..=u8::MAX).zip(bytes) {
            if at_heat >= left {
                return Self { heat: Heat(heat), share: left as f64 / at_heat as f64, ends_waits };
            }
            left -= at_heat;
        }
        Self { heat: Heat(u8::MAX), share: 1.0, ends_waits }
    }
}

impl Engine {
    /// The caller has no share of any table's rows. It does nothing, quickly, within the budget.
    pub(crate) fn make_room(&self) -> Result<()> {
        if !self.home.is_tiered() || self.home.budget.excess() == 0 {
            return Ok(());
        }
        let _span = Span::part(Layer::Ssd, "evict");
        let _alone = self.evicting.lock().unwrap();
        let result = self.home.fit_budget();
        self.home.is_stuck.store(result.is_err(), Relaxed);
        result
    }
}

impl Home {
    fn fit_budget(&self) -> Result<()> {
        let all = self.all_contents();
        for _ in (0..ROUNDS).take_while(|_| self.budget.excess() > 0) {
            let (mut rows_in_memory, mut resident, mut vacant) = (0, 0, 0);
            for rows in all.iter().map(|rows| rows.read().unwrap()) {
                let count = rows.index.len();
                rows_in_memory += count;
                resident += count * rows.row_bytes();
                vacant += (u64::from(rows.slot_count()) - count) * rows.row_bytes();
            }
            if self.traffic.end_era(rows_in_memory) {
                all.iter().for_each(|rows| rows.read().unwrap().halve_heat());
            }
            let for_tables = (all.len() as u64 * SLACK_BYTES_A_TABLE).min(resident / 4);
            let slack = (resident / SLACK_SHARE).max(for_tables).min(MAX_SLACK_BYTES);
            evict(&all, (self.budget.excess() + slack).saturating_sub(vacant), resident)?;
        }
        self.check_index_fits(&all)
    }

    /// Fails if what cannot leave memory is more than the budget.
    pub fn check_index_fits(&self, all: &[Contents]) -> Result<()> {
        self.check_index_bytes(all.iter().map(|rows| rows.read().unwrap().cold.charged_bytes()).sum())
    }

    pub fn check_index_bytes(&self, index: u64) -> Result<()> {
        let (limit, counters) = (
            self.budget.limit().unwrap_or(u64::MAX),
            self.counters.used().saturating_sub(FREE_COUNTER_BYTES),
        );
        if index + counters <= limit {
            return Ok(());
        }
        let (what, advice) = match (counters > index, self.index_on_ssd) {
            (true, _) => ("the admission counters have", ", or make its tables with a smaller `admit_keys`"),
            (false, false) => {
                ("the index of the keys has", ", or with index=\"ssd\" to keep the index on disk")
            }
            (false, true) => ("the directory of the index has", ""),
        };
        Err(error!(
            OutOfMemory,
            "{what} outgrown the store's budget of {limit} bytes; open it with more `memory`{advice}"
        ))
    }
}

/// Takes about `wanted` of the `resident` bytes of rows out of memory, and returns all vacant slots.
fn evict(all: &[Contents], wanted: u64, resident: u64) -> Result<()> {
    let share = (CHOICE * wanted as f64 / resident.max(1) as f64).min(1.0);
    let mut bytes = [0; 256];
    let survey = |rows: &Contents| {
        let rows = rows.read().unwrap();
        let (end, row_bytes) = (rows.slot_count(), rows.row_bytes());
        let window = Window {
            start: rows.hand.load(Relaxed).min(end),
            len: (f64::from(end) * share).ceil() as u32,
            end,
        };
        for slots in window.ranges() {
            rows.for_each_heat(slots, |_, cell| bytes[usize::from(Heat::load(cell).0)] += row_bytes);
        }
        window
    };
    let windows: Vec<_> = all.iter().map(survey).collect();
    let bar = Bar::new(bytes, wanted.max(1));
    for (rows, window) in all.iter().zip(windows) {
        let mut rows = rows.write().unwrap();
        let victims = rows.victims(&window, &bar);
        rows.evict(&victims)?;
        rows.pack()?;
        rows.cold.shrink_if_sparse()?;
    }
    Ok(())
}

impl Rows {
    fn halve_heat(&self) {
        self.for_each_heat(0..self.slot_count(), |_, cell| {
            // A vacant slot may be getting a row, whose heat a store would erase.
            Some(Heat::load(cell))
                .filter(|heat| heat.count() > 0)
                .inspect(|heat| heat.after_eras(1).store(cell));
        });
    }

    fn victims(&mut self, window: &Window, bar: &Bar) -> Vec<u32> {
        let (mut victims, mut at_bar, mut hand) = (Vec::new(), Vec::new(), 0);
        for slots in window.ranges().into_iter().filter(|slots| !slots.is_empty()) {
            hand = slots.end;
            self.for_each_heat(slots, |slot, cell| {
                let heat = Heat::load(cell);
                let heat = heat.awaited(heat.is_awaited() && !bar.ends_waits);
                heat.store(cell);
                if (Heat::UNUSED..=bar.heat).contains(&heat) {
                    if heat == bar.heat { &mut at_bar } else { &mut victims }.push(slot);
                }
            });
        }
        // Of equals, those go that the hand comes to first. The newest rows move into the gaps behind it.
        at_bar.truncate((at_bar.len() as f64 * bar.share).ceil() as usize);
        let whole = at_bar.last().filter(|_| window.len == window.end);
        *self.hand.get_mut() = whole.map_or(hand, |last| last + 1);
        victims.append(&mut at_bar);
        victims
    }

    /// If the disk fails, the rows stay.
    fn evict(&mut self, slots: &[u32]) -> Result<()> {
        self.spill(slots, |state| state != State::Clean)?;
        let entry = |&slot: &u32| {
            let (note, heat) = (self.note(slot), Heat::load(self.heat(slot)));
            Entry { key: note.key(), address: note.mark().address(), heat, ages: note.ages() }
        };
        let entries: Vec<Entry> = slots.iter().map(entry).collect();
        self.cold.insert(&entries)?;
        self.remove(&Vec::from_iter(entries.iter().map(|entry| entry.key)));
        Ok(())
    }
}

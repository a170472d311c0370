//! Adding and changing rows.
#![deny(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use recore_common::Result;

use super::{Ages, Mark, Record, Row, Rows, State};
use crate::block::{BURST, sight_block};
use crate::index::{Sighting, Writing};
use crate::kernels::convert::Format;
use crate::kernels::prefetch::{prefetch, prefetch_floats, prefetch_values};
use crate::storage::Address;
use crate::tier::{Copies, Fetched, Heat};

impl Rows {
    /// Secures memory for a call that names at most `keys` distinct keys, `new` of them not in memory.
    /// Address space is mapped for all, since another call may delete them meanwhile. A tiered store is
    /// never refused by its budget: it makes room afterwards.
    pub fn reserve<'a>(&'a self, keys: usize, new: usize, cold: &'a Fetched) -> Result<Room<'a>> {
        let (count, expected) = (keys as u64, if self.home.is_tiered() { 0 } else { new as u64 });
        self.slots.lock().unwrap().promise(count, expected)?;
        let room = Room { rows: self, cold, count, expected: AtomicU64::new(expected) };
        self.map().map(|()| room)
    }

    /// Notes whose a slot now is.
    #[inline(always)]
    pub(super) fn settle(&self, slot: u32, key: u64, mark: Mark, ages: Ages, heat: Heat) {
        if self.heat.is_kept() {
            heat.store(self.heat(slot));
        }
        if self.notes.is_kept() {
            self.note(slot).set(key, mark, ages);
        }
    }

    /// Marks a row that is about to change or go, first copying it if a checkpoint has yet to save it.
    /// The caller has it locked.
    #[inline(always)]
    pub(super) fn make_dirty(&self, slot: u32, copies: &mut Copies) {
        let note = self.note(slot);
        let mark = note.mark();
        match mark.state() {
            state if state == self.dirty => {}
            State::Clean => note.set_mark(Mark::new(self.dirty, mark.address())),
            _ if note.replace_mark(mark, Mark::new(self.dirty, mark.address())) => {
                copies.push(self, slot, mark.address())
            }
            // The checkpoint has just saved it.
            _ => note.set_mark(Mark::new(self.dirty, note.mark().address())),
        }
    }
}

/// Memory set aside for one call's new rows.
pub struct Room<'a> {
    pub rows: &'a Rows,
    /// Those of the call's keys that were cold.
    cold: &'a Fetched,
    count: u64,
    /// The slots that are charged for but not yet taken. It changes under the slots' mutex.
    expected: AtomicU64,
}

impl Room<'_> {
    /// For one thread's share of the call.
    pub fn writer(&self) -> Writer<'_> {
        Writer {
            rows: self.rows,
            room: self,
            is_saved: self.rows.home.files.is_some(),
            _writing: self.rows.activity.begin(),
            sightings: Vec::new(),
            copies: Copies::default(),
            added: 0,
        }
    }

    pub(super) fn deal(&self, hand: &mut Vec<u32>) {
        let mut slots = self.rows.slots.lock().unwrap();
        slots.deal(hand);
        let taken = self.expected.load(Relaxed).min(hand.len() as u64);
        self.expected.fetch_sub(taken, Relaxed);
        slots.settle(0, taken);
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.rows.slots.lock().unwrap().settle(self.count, *self.expected.get_mut());
    }
}

/// Locks rows for changing, and makes those that are missing.
pub struct Writer<'a> {
    rows: &'a Rows,
    room: &'a Room<'a>,
    is_saved: bool,
    _writing: Writing<'a>,
    sightings: Vec<Option<Sighting<'a>>>,
    copies: Copies,
    added: u64,
}

impl<'a> Writer<'a> {
    /// Finds the next block of keys, which are then locked in order.
    #[inline(always)]
    pub fn find(&mut self, keys: &[u64], format: Format) {
        sight_block(format.kernels, &self.rows.index, keys, &mut self.sightings);
    }

    #[inline(always)]
    fn fetch_from(&self, at: usize, format: Format) {
        if at.is_multiple_of(BURST) {
            let (start, end) =
                (if at == 0 { 0 } else { at + BURST }, self.sightings.len().min(at + 2 * BURST));
            for sighting in self.sightings[start.min(end)..end].iter().flatten() {
                prefetch_values(self.rows.values_at(sighting.slot), format);
                prefetch_floats(self.rows.state_at(sighting.slot), self.rows.shape.state_width);
                if self.is_saved {
                    prefetch(self.rows.note(sighting.slot).address_in_memory());
                }
            }
        }
    }

    /// Locks `key`, which is number `at` of the block. `format` is the table's own, which a kernel may know.
    #[inline(always)]
    pub fn lock(&mut self, at: usize, key: u64, format: Format) -> Result<Row<'_>> {
        self.fetch_from(at, format);
        let row = match self.sightings[at]
            .and_then(|sighting| sighting.try_lock().or_else(|| self.rows.index.lock(key)))
        {
            Some(held) => self.rows.row(held, false),
            None => self.insert(key)?,
        };
        if self.is_saved {
            self.rows.make_dirty(row.held.slot(), &mut self.copies);
        }
        Ok(row)
    }

    /// A cold row that was located but not read counts as new: the caller overwrites it.
    fn insert(&mut self, key: u64) -> Result<Row<'a>> {
        let mut row = self.lock_or_insert(key).map_err(recore_common::Error::part_way)?;
        if row.is_new {
            let (dirty, cold) = (self.rows.dirty, self.room.cold);
            match cold.entry(key) {
                Some(entry) => self.rows.settle(
                    row.held.slot(),
                    key,
                    Mark::new(dirty, entry.address),
                    entry.ages,
                    entry.heat.used(),
                ),
                None => {
                    self.rows.settle(
                        row.held.slot(),
                        key,
                        Mark::new(dirty, Address::NONE),
                        [0; 2],
                        Heat::UNUSED.used(),
                    );
                    self.added += 1;
                }
            }
            if let Some(content) = cold.content(key) {
                row.fill(&self.rows.shape.parse(content));
                row.is_new = false;
            }
        }
        Ok(row)
    }

    #[inline(always)]
    fn lock_or_insert(&self, key: u64) -> Result<Row<'a>> {
        let (held, is_new) = self.rows.index.lock_or_insert(key, |hand| self.room.deal(hand))?;
        Ok(self.rows.row(held, is_new))
    }

    /// Brings a record into memory, unless its key is there already.
    #[inline]
    pub fn load(&mut self, record: &Record, address: Address, heat: Heat) -> Result<()> {
        let mut row = self.lock_or_insert(record.key)?;
        if row.is_new {
            row.fill(record);
            self.rows.settle(
                row.held.slot(),
                record.key,
                Mark::new(State::Clean, address),
                record.ages,
                heat,
            );
        }
        Ok(())
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        if self.added > 0 {
            self.rows.count.fetch_add(self.added, Relaxed);
        }
        self.rows.keep_copies(std::mem::take(&mut self.copies));
    }
}

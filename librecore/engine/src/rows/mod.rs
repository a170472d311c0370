//! A table's contents: the index of its rows in memory, the columns that its slots number, and its cold rows.
//!
//! Calls share a `Rows`. Whatever takes a row out of memory, or changes where a cold one lies, has it alone.
//! So a call finds each row that it saw in memory still there, and each cold one still at its address.
//!
//! Every slot in the index was mapped before it was inserted, and stays mapped as long as the rows.
#![allow(unsafe_code)]

mod census;
mod load;
mod notes;
mod removal;
mod shape;
mod slots;
mod writer;

use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::{ptr, slice};

use recore_common::Result;

use crate::home::Home;
use crate::index::{Activity, Held, Index};
use crate::memory::{Cells, Charge, Column};
use crate::tier::{Cold, Log};
use slots::Slots;

pub use census::Sighted;
pub use notes::{Mark, Note, State};
pub use removal::delete;
pub use shape::{Ages, Record, Shape};
pub use writer::Room;

pub struct Rows {
    pub index: Index,
    pub activity: Activity,
    pub shape: Shape,
    values: Column,
    /// Apart from the values, so that reads never fetch it.
    state: Column,
    notes: Cells<AtomicU64>,
    heat: Cells<AtomicU8>,
    slots: Mutex<Slots>,
    pub home: Arc<Home>,
    /// The state that a row gets when it changes.
    pub dirty: State,
    pub log: Log,
    /// Where the rows that are not in memory are. Its entry for a key in memory is stale, and never used.
    pub cold: Cold,
    /// The rows in memory or cold, which no move between the two disturbs.
    count: AtomicU64,
    /// The slot at which the search for rows to take out of memory goes on.
    pub hand: AtomicU32,
    _overhead: Charge,
}

impl Rows {
    pub fn new(shape: Shape, salt: u64, home: &Arc<Home>) -> Result<Self> {
        let note_words = if home.files.is_some() || shape.ages > 0 { Note::words(shape.ages) } else { 0 };
        let heat_bytes = usize::from(home.is_tiered());
        let slot_bytes =
            shape.format.bytes() + shape.state_bytes() + note_words * size_of::<u64>() + heat_bytes;
        Ok(Self {
            index: Index::new(salt)?,
            activity: Activity::default(),
            shape,
            values: Column::new(shape.format.bytes()),
            state: Column::new(shape.state_bytes()),
            notes: Cells::new(note_words),
            heat: Cells::new(heat_bytes),
            slots: Mutex::new(Slots::new(slot_bytes as u64, Charge::new(home.budget.clone()))),
            home: home.clone(),
            dirty: State::DirtyEven,
            log: Log::default(),
            cold: Cold::new(salt, shape.ages, home),
            count: AtomicU64::new(0),
            hand: AtomicU32::new(0),
            _overhead: home.charge_table(),
        })
    }

    pub fn len(&self) -> u64 {
        if self.home.is_tiered() { self.count.load(Relaxed) } else { self.index.len() }
    }

    /// For rows that have come straight into the cold index.
    pub fn count_cold(&mut self, rows: u64) {
        *self.count.get_mut() += rows;
    }

    /// The slots that have been handed out. Some may be vacant.
    pub fn slot_count(&self) -> u32 {
        self.slots.lock().unwrap().touched() as u32
    }

    /// What the budget is charged for a row in memory.
    pub fn row_bytes(&self) -> u64 {
        self.slots.lock().unwrap().row_bytes()
    }

    pub fn bytes(&self) -> u64 {
        self.slots.lock().unwrap().bytes() + self.index.bytes() + self.cold.bytes()
    }

    #[inline(always)]
    pub fn values_at(&self, slot: u32) -> *mut u8 {
        self.values.cell(slot)
    }

    #[inline(always)]
    pub fn state_at(&self, slot: u32) -> *mut f32 {
        if self.shape.state_width == 0 { ptr::dangling_mut() } else { self.state.cell(slot).cast() }
    }

    /// Only in a store with a directory, or a table with ages.
    #[inline(always)]
    pub fn note(&self, slot: u32) -> Note<'_> {
        Note(self.notes.of(slot))
    }

    /// Only in a tiered store.
    #[inline(always)]
    pub fn heat(&self, slot: u32) -> &AtomicU8 {
        &self.heat.of(slot)[0]
    }

    /// Calls `visit` with each of the slots and its heat, faster than `heat` would give them.
    #[inline(always)]
    pub fn for_each_heat(&self, slots: Range<u32>, mut visit: impl FnMut(u32, &AtomicU8)) {
        let mut first = slots.start;
        for run in self.heat.runs(slots) {
            run.iter().zip(first..).for_each(|(cell, slot)| visit(slot, cell));
            first += run.len() as u32;
        }
    }

    #[inline(always)]
    fn row<'a>(&'a self, held: Held<'a>, is_new: bool) -> Row<'a> {
        Row { rows: self, held, is_new }
    }

    /// For reading: only a `Writer` may change the row.
    pub fn lock(&self, key: u64) -> Option<Row<'_>> {
        self.index.lock(key).map(|held| self.row(held, false))
    }

    /// Copies the slot as a record's content. Unless the caller keeps writers out, the copy may be torn, and
    /// is only checksummed and stored, as `Note::replace_mark` says.
    #[inline]
    pub fn copy_record(&self, slot: u32, content: &mut [u8]) {
        let (head, rest) = content.split_at_mut(self.shape.head_bytes());
        let (values, state) = rest.split_at_mut(self.shape.format.bytes());
        let note = self.note(slot);
        for (target, word) in
            head.as_chunks_mut().0.iter_mut().zip([note.key()].into_iter().chain(note.ages()))
        {
            *target = word.to_le_bytes();
        }
        assert!(self.values.is_mapped(slot) && (state.is_empty() || self.state.is_mapped(slot)));
        assert!(state.len() == self.shape.state_bytes());
        // SAFETY: both cells are mapped and that long. The race with writers is a reader's: see `reader`.
        unsafe {
            ptr::copy_nonoverlapping(self.values_at(slot), values.as_mut_ptr(), values.len());
            ptr::copy_nonoverlapping(self.state_at(slot).cast(), state.as_mut_ptr(), state.len());
        }
    }

    /// Maps every column and the index for all the slots that are promised.
    fn map(&self) -> Result<()> {
        let capacity = self.slots.lock().unwrap().capacity()?;
        self.values.grow_to(capacity)?;
        self.state.grow_to(capacity)?;
        self.notes.grow_to(capacity)?;
        self.heat.grow_to(capacity)?;
        self.index.reserve(capacity)
    }

    /// Copies one slot's cells to another. The caller tells the index.
    fn copy_slot(&mut self, from: u32, to: u32) {
        let is_mapped = |column: &Column| column.is_mapped(from.max(to));
        assert!(
            from != to && is_mapped(&self.values) && (self.shape.state_width == 0 || is_mapped(&self.state))
        );
        // SAFETY: the cells are mapped and apart, and no one else has the rows.
        unsafe {
            ptr::copy_nonoverlapping(self.values_at(from), self.values_at(to), self.shape.format.bytes());
            ptr::copy_nonoverlapping(self.state_at(from), self.state_at(to), self.shape.state_width);
        }
        let note = self.note(from);
        self.note(to).set(note.key(), note.mark(), note.ages());
        self.heat(to).store(self.heat(from).load(Relaxed), Relaxed);
    }
}

/// Sole access to a row and its state. A new row holds garbage until its holder fills both.
pub struct Row<'a> {
    rows: &'a Rows,
    held: Held<'a>,
    pub is_new: bool,
}

impl Row<'_> {
    /// The values, as they are held, and the optimizer state.
    #[inline(always)]
    pub fn parts(&mut self) -> (&mut [u8], &mut [f32]) {
        let (rows, slot) = (self.rows, self.held.slot());
        // SAFETY: both cells are mapped and that long, and the bucket's lock keeps other writers out.
        // Readers may load them meanwhile, and then discard what they loaded: see `reader`.
        unsafe {
            (
                slice::from_raw_parts_mut(rows.values_at(slot), rows.shape.format.bytes()),
                slice::from_raw_parts_mut(rows.state_at(slot), rows.shape.state_width),
            )
        }
    }

    /// As it would be saved. `key` is its own.
    pub fn record(&mut self, key: u64) -> Record<'_> {
        let ages = if self.rows.shape.ages > 0 { self.rows.note(self.held.slot()).ages() } else { [0; 2] };
        let (values, state) = self.parts();
        Record { key, ages, values, state: bytemuck::cast_slice(state) }
    }

    pub fn set_ages(&mut self, ages: Ages) {
        if self.rows.shape.ages > 0 {
            self.rows.note(self.held.slot()).set_ages(ages);
        }
    }

    #[inline(always)]
    fn fill(&mut self, record: &Record) {
        let (values, state) = self.parts();
        values.copy_from_slice(record.values);
        bytemuck::cast_slice_mut(state).copy_from_slice(record.state);
    }
}

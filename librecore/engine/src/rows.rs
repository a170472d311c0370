//! A table's contents: the index, and the columns of values and optimizer state that its slots number.
//!
//! Every slot in the index was mapped before it was inserted, and stays mapped as long as the rows.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::{ptr, slice};

use crate::Result;
use crate::block::{BURST, sight_block};
use crate::index::{Activity, Held, Index, Sighting, Writing};
use crate::kernels::prefetch::Hint;
use crate::memory::{Budget, Charge, Column};
use crate::slots::Slots;

/// What the budget is charged for a row's share of the index, which averages 25 bytes.
const INDEX_BYTES_A_ROW: u64 = 28;

pub struct Rows {
    pub index: Index,
    pub activity: Activity,
    width: usize,
    state_width: usize,
    values: Column,
    /// Apart from the values, so that reads never fetch it.
    state: Column,
    slots: Mutex<Slots>,
}

impl Rows {
    pub fn new(width: usize, state_width: usize, salt: u64, budget: Arc<Budget>) -> Result<Self> {
        let row_bytes = ((width + state_width) * size_of::<f32>()) as u64 + INDEX_BYTES_A_ROW;
        Ok(Self {
            index: Index::new(salt)?,
            activity: Activity::default(),
            width,
            state_width,
            values: Column::new(width * size_of::<f32>()),
            state: Column::new(state_width * size_of::<f32>()),
            slots: Mutex::new(Slots::new(row_bytes, Charge::new(budget))),
        })
    }

    pub fn state_width(&self) -> usize {
        self.state_width
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// How to prefetch the rows of `keys` keys.
    pub fn hint(&self, keys: usize) -> Hint {
        Hint::for_rows(keys, || self.slots.lock().unwrap().touched() * (self.width * size_of::<f32>()) as u64)
    }

    pub fn bytes(&self) -> u64 {
        let touched = self.slots.lock().unwrap().touched();
        touched * ((self.width + self.state_width) * size_of::<f32>()) as u64 + self.index.bytes()
    }

    #[inline(always)]
    pub fn values_at(&self, slot: u32) -> *mut f32 {
        self.values.cell(slot).cast()
    }

    #[inline(always)]
    pub fn state_at(&self, slot: u32) -> *mut f32 {
        if self.state_width == 0 { ptr::dangling_mut() } else { self.state.cell(slot).cast() }
    }

    #[inline(always)]
    fn row<'a>(&'a self, held: Held<'a>, is_new: bool) -> Row<'a> {
        Row { rows: self, held, is_new }
    }

    pub fn lock(&self, key: u64) -> Option<Row<'_>> {
        self.index.lock(key).map(|held| self.row(held, false))
    }

    /// Removes those of the keys that are present, and says how many that was.
    pub fn remove(&self, keys: &[u64]) -> usize {
        let _writing = self.activity.begin();
        let freed: Vec<u32> = keys.iter().filter_map(|&key| self.index.remove(key)).collect();
        self.slots.lock().unwrap().free(&freed);
        freed.len()
    }

    /// Secures memory for a call that names at most `keys` distinct keys, `new` of them without a row.
    /// Address space is mapped for all, since another call may delete them meanwhile.
    pub fn reserve(&self, keys: usize, new: usize) -> Result<Room<'_>> {
        let (count, expected) = (keys as u64, new as u64);
        self.slots.lock().unwrap().promise(count, expected)?;
        let room = Room { rows: self, hint: self.hint(keys), count, expected: AtomicU64::new(expected) };
        let capacity = self.slots.lock().unwrap().capacity()?;
        self.values.grow_to(capacity)?;
        self.state.grow_to(capacity)?;
        self.index.reserve(capacity)?;
        Ok(room)
    }
}

/// Sole access to a row and its state. A new row holds garbage until its holder fills both.
pub struct Row<'a> {
    rows: &'a Rows,
    held: Held<'a>,
    pub is_new: bool,
}

impl Row<'_> {
    /// The values and the optimizer state.
    #[inline(always)]
    pub fn parts(&mut self) -> (&mut [f32], &mut [f32]) {
        let (rows, slot) = (self.rows, self.held.slot());
        // SAFETY: both cells are mapped and that long, and the bucket's lock keeps other writers out.
        unsafe {
            (
                slice::from_raw_parts_mut(rows.values_at(slot), rows.width),
                slice::from_raw_parts_mut(rows.state_at(slot), rows.state_width),
            )
        }
    }
}

/// Memory set aside for one call's new rows.
pub struct Room<'a> {
    rows: &'a Rows,
    hint: Hint,
    count: u64,
    /// The slots that are charged for but not yet taken. It changes under the slots' mutex.
    expected: AtomicU64,
}

impl Room<'_> {
    /// For one thread's share of the call.
    pub fn writer(&self) -> Writer<'_> {
        Writer { rows: self.rows, room: self, _writing: self.rows.activity.begin(), sightings: Vec::new() }
    }

    fn deal(&self, hand: &mut Vec<u32>) {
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
    _writing: Writing<'a>,
    sightings: Vec<Option<Sighting<'a>>>,
}

impl<'a> Writer<'a> {
    /// Finds the next block of keys, which are then locked in order.
    #[inline(always)]
    pub fn find(&mut self, keys: &[u64]) {
        sight_block(&self.rows.index, keys, &mut self.sightings);
    }

    #[inline(always)]
    fn fetch_from(&self, at: usize, width: usize) {
        if at.is_multiple_of(BURST) {
            let (start, end) =
                (if at == 0 { 0 } else { at + BURST }, self.sightings.len().min(at + 2 * BURST));
            for sighting in self.sightings[start.min(end)..end].iter().flatten() {
                self.room.hint.prefetch_floats(self.rows.values_at(sighting.slot), width);
                self.room.hint.prefetch_floats(self.rows.state_at(sighting.slot), self.rows.state_width);
            }
        }
    }

    /// Locks `key`, which is number `at` of the block.
    #[inline(always)]
    pub fn lock(&mut self, at: usize, key: u64, width: usize) -> Result<Row<'_>> {
        self.fetch_from(at, width);
        match self.sightings[at]
            .and_then(|sighting| sighting.try_lock().or_else(|| self.rows.index.lock(key)))
        {
            Some(held) => Ok(self.rows.row(held, false)),
            None => self.insert(key),
        }
    }

    fn insert(&self, key: u64) -> Result<Row<'a>> {
        match self.rows.index.lock_or_insert(key, |hand| self.room.deal(hand)) {
            Ok((held, is_new)) => Ok(self.rows.row(held, is_new)),
            Err(cause) => Err(cause.part_way()),
        }
    }
}

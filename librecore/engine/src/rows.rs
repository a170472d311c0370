//! A table's contents: the index, and the columns of values and optimizer state that its slots number.
//!
//! Every slot in the index was mapped before it was inserted, and stays mapped as long as the rows.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::{ptr, slice};

use crate::block::{BURST, sight_block};
use crate::index::{Activity, Held, Index, Sighting, Writing};
use crate::kernels::prefetch::Hint;
use crate::memory::{Budget, Charge, Column};
use crate::slots::Slots;
use crate::{Error, Result};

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
        Hint::for_rows(self.values.mapped_bytes(), keys)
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

    /// Secures memory for a call that names `keys` keys. Only if the budget lacks room for all of them
    /// to be new is `count_new` asked how many are.
    pub fn reserve(self: Arc<Self>, keys: usize, count_new: impl FnOnce(&Self) -> usize) -> Result<Room> {
        let count = keys as u64;
        let promise = |expected: u64| {
            let mut slots = self.slots.lock().unwrap();
            let capacity = slots.capacity_for(count)?;
            self.values.grow_to(capacity)?;
            self.state.grow_to(capacity)?;
            self.index.reserve(capacity)?;
            slots.promise(count, expected).map(|()| expected)
        };
        let expected = promise(count).or_else(|_| promise(count_new(&self) as u64))?;
        Ok(Room { rows: self, count, expected })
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
        let (rows, slot) = (self.rows, self.held.slot);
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
pub struct Room {
    rows: Arc<Rows>,
    count: u64,
    expected: u64,
}

impl Room {
    pub fn rows(&self) -> &Rows {
        &self.rows
    }

    /// For one thread's share of the call.
    pub fn writer(&self) -> Writer<'_> {
        let rows = &*self.rows;
        Writer {
            rows,
            _writing: rows.activity.begin(),
            hint: rows.hint(self.count as usize),
            sightings: Vec::new(),
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.rows.slots.lock().unwrap().settle(self.count, self.expected);
    }
}

/// Locks rows for changing, and makes those that are missing.
pub struct Writer<'a> {
    rows: &'a Rows,
    _writing: Writing<'a>,
    hint: Hint,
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
                self.hint.prefetch_floats(self.rows.values_at(sighting.slot), width);
                self.hint.prefetch_floats(self.rows.state_at(sighting.slot), self.rows.state_width);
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
        match self.rows.index.lock_or_insert(key, |hand| self.rows.slots.lock().unwrap().deal(hand)) {
            Ok((held, is_new)) => Ok(self.rows.row(held, is_new)),
            Err(cause) => Err(Error::Incomplete(format!("only some rows were changed: {cause}"))),
        }
    }
}

//! A table's contents: the index, and the columns of values and optimizer state that its slots number.
//!
//! Every slot in the index was mapped before it was inserted, and stays mapped as long as the rows.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::{ptr, slice};

use crate::index::{Held, Index, Sighting};
use crate::memory::{Budget, Charge, Column};
use crate::slots::Slots;
use crate::{Error, Result};

/// What the budget is charged for a row's share of the index, which averages 25 bytes.
const INDEX_BYTES_A_ROW: u64 = 28;

pub struct Rows {
    pub index: Index,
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

    pub fn bytes(&self) -> u64 {
        let touched = self.slots.lock().unwrap().touched();
        touched * ((self.width + self.state_width) * size_of::<f32>()) as u64 + self.index.bytes()
    }

    #[inline(always)]
    pub fn seen<'a>(&'a self, sighting: Sighting<'a>) -> Seen<'a> {
        Seen { sighting, values: self.values.cell(sighting.slot).cast() }
    }

    #[inline(always)]
    pub fn state_address(&self, seen: Seen) -> *const f32 {
        self.state.cell(seen.sighting.slot).cast()
    }

    /// Copies the row, as the sighting's version has it if `seen.is_current()` afterwards.
    #[inline(always)]
    pub fn copy(&self, seen: Seen, out: &mut [f32]) {
        assert_eq!(out.len(), self.width);
        // SAFETY: the cell is mapped and `width` long. See `Seen` for the race with writers.
        unsafe { ptr::copy_nonoverlapping(seen.values, out.as_mut_ptr(), out.len()) }
    }

    /// As `copy`, for the optimizer state.
    pub fn copy_state(&self, seen: Seen, out: &mut [f32]) {
        assert_eq!(out.len(), self.state_width);
        if !out.is_empty() {
            // SAFETY: as in `copy`.
            unsafe { ptr::copy_nonoverlapping(self.state_address(seen), out.as_mut_ptr(), out.len()) }
        }
    }

    /// As `copy`, but adds `weight` times the row to `sum`.
    #[inline(always)]
    pub fn add(&self, seen: Seen, weight: f32, sum: &mut [f32]) {
        assert_eq!(sum.len(), self.width);
        let (blocks, rest) = sum.as_chunks_mut::<16>();
        for (at, block) in blocks.iter_mut().enumerate() {
            // SAFETY: as in `copy`; the block lies within the row.
            let values = unsafe { seen.values.cast::<[f32; 16]>().add(at).read() };
            *block = std::array::from_fn(|lane| block[lane] + weight * values[lane]);
        }
        for (at, sum) in (blocks.len() * 16..).zip(rest) {
            // SAFETY: likewise.
            *sum += weight * unsafe { seen.values.add(at).read() };
        }
    }

    #[inline(always)]
    fn row<'a>(&'a self, held: Held<'a>, is_new: bool) -> Row<'a> {
        Row { rows: self, held, is_new }
    }

    pub fn lock(&self, key: u64) -> Option<Row<'_>> {
        self.index.lock(key).map(|held| self.row(held, false))
    }

    /// Removes those of the keys that are present, and says how many that was.
    pub fn remove(&self, keys: impl Iterator<Item = u64>) -> usize {
        let freed: Vec<u32> = keys.filter_map(|key| self.index.remove(key)).collect();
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

/// A row found without a lock.
///
/// Reading it is the read side of a sequence lock, and may overlap a writer. Rust has no atomic copy
/// to express that, so the loads go through raw pointers, never references. What they load is only
/// copied or summed, never branched on, and is overwritten unless `is_current` holds afterwards.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    sighting: Sighting<'a>,
    values: *const f32,
}

impl Seen<'_> {
    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.sighting.is_current()
    }

    #[inline(always)]
    pub fn address(self) -> *const f32 {
        self.values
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
        let Rows { values, state, width, state_width, .. } = self.rows;
        let state = if *state_width == 0 { ptr::dangling_mut() } else { state.cell(self.held.slot).cast() };
        // SAFETY: both cells are mapped and that long, and the bucket's lock keeps other writers out.
        unsafe {
            (
                slice::from_raw_parts_mut(values.cell(self.held.slot).cast(), *width),
                slice::from_raw_parts_mut(state, *state_width),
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

    /// For one thread's share of the call. The shares' `keys` must not add up to more than was reserved.
    pub fn writer(&self, keys: usize) -> Writer<'_> {
        Writer { rows: &self.rows, hand: Vec::new(), allowance: keys }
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
    /// Slots are taken a handful at a time, to spare the table's mutex.
    hand: Vec<u32>,
    allowance: usize,
}

impl<'a> Writer<'a> {
    #[inline(always)]
    pub fn lock<'b>(&'b mut self, key: u64, seen: Option<Seen<'b>>) -> Result<Row<'b>> {
        match seen.and_then(|seen| seen.sighting.try_lock().or_else(|| self.rows.index.lock(key))) {
            Some(held) => Ok(self.rows.row(held, false)),
            None => self.insert(key),
        }
    }

    fn insert(&mut self, key: u64) -> Result<Row<'a>> {
        if self.hand.is_empty() {
            let count = self.allowance.min(64);
            assert!(count > 0, "more rows than were reserved");
            self.allowance -= count;
            self.rows.slots.lock().unwrap().take(count, &mut self.hand);
        }
        match self.rows.index.lock_or_insert(key, || self.hand.pop().expect("the hand was just filled")) {
            Ok((held, is_new)) => Ok(self.rows.row(held, is_new)),
            Err(cause) => Err(Error::Incomplete(format!("only some rows were changed: {cause}"))),
        }
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        if !self.hand.is_empty() {
            self.rows.slots.lock().unwrap().give_back(&self.hand);
        }
    }
}

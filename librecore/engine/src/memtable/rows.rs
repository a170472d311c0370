//! The rows of a table that are in memory: an index from keys to slots, and the columns that the slots number.
//!
//! Every slot in the index was mapped before it was inserted, and stays mapped as long as the table.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::{ptr, slice};

use recore_common::Result;

use super::{Frequency, RowMeta, RowState, Slots};
use crate::index::{BLOCK, Index, OptimisticRead, SeqLock, SlotGuard, find_block};
use crate::schema::{Record, RowLayout, Stamps};
use crate::util::{
    Cells, Charge, Column, DType, Format, Kernels, RacyFloats, prefetch, prefetch_values, racy_load,
    racy_store,
};

/// Any number of threads may read, write and remove its rows at once.
pub struct MemTable {
    pub(super) index: Index,
    pub(super) seqlock: SeqLock,
    pub(super) layout: RowLayout,
    values: Column,
    /// Apart from the values, so that reads never fetch it.
    state: Column,
    meta: Cells<AtomicU64>,
    frequencies: Cells<AtomicU8>,
    pub(super) slots: Mutex<Slots>,
}

impl MemTable {
    /// It keeps `RowMeta` if it `is_saved` or its rows have stamps, and frequencies if it `is_tiered`.
    pub fn new(
        layout: RowLayout,
        salt: u64,
        charge: Charge,
        is_saved: bool,
        is_tiered: bool,
    ) -> Result<Self> {
        let meta_words = if is_saved || layout.stamps > 0 { RowMeta::words(layout.stamps) } else { 0 };
        let slot_bytes = layout.format.bytes()
            + layout.state_bytes()
            + meta_words * size_of::<u64>()
            + usize::from(is_tiered);
        Ok(Self {
            index: Index::new(salt)?,
            seqlock: SeqLock::default(),
            layout,
            values: Column::new(layout.format.bytes()),
            state: Column::new(layout.state_bytes()),
            meta: Cells::new(meta_words),
            frequencies: Cells::new(is_tiered.into()),
            slots: Mutex::new(Slots::new(slot_bytes as u64, charge)),
        })
    }

    #[inline(always)]
    pub fn layout(&self) -> &RowLayout {
        &self.layout
    }

    pub fn len(&self) -> u64 {
        self.index.len()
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
        self.slots.lock().unwrap().bytes() + self.index.bytes()
    }

    pub fn slot_of(&self, key: u64) -> Option<u32> {
        self.index.find(key).map(OptimisticRead::slot)
    }

    /// Calls `found` with the position and hit of each key that has a row, a block at a time.
    #[inline(always)]
    pub fn find(&self, keys: &[u64], mut found: impl FnMut(usize, OptimisticRead)) {
        for (first, keys) in (0..).step_by(BLOCK).zip(keys.chunks(BLOCK)) {
            find_block(Kernels::BASELINE, &self.index, keys, |at, hit| found(first + at, hit));
        }
    }

    /// The slot of a hit for that key, even if its segment has split since.
    pub fn confirm(&self, key: u64, hit: OptimisticRead) -> Option<u32> {
        if hit.is_valid() { Some(hit.slot()) } else { self.index.lock(key).map(|guard| guard.slot()) }
    }

    /// As `Index::keys_from`.
    pub fn keys_from(&self, position: u32, keys: &mut Vec<u64>) -> Option<u32> {
        self.index.keys_from(position, keys)
    }

    #[inline(always)]
    pub fn prefetch_bucket(&self, key: u64) {
        prefetch(self.index.home(key));
    }

    pub fn prefetch_rows(&self, keys: &[u64]) {
        self.find(keys, |_, hit| prefetch_values(self.values_at(hit.slot()), self.layout.format));
    }

    #[inline(always)]
    pub(super) fn values_at(&self, slot: u32) -> *mut u8 {
        self.values.cell(slot)
    }

    #[inline(always)]
    pub(super) fn state_at(&self, slot: u32) -> *mut f32 {
        if self.layout.state_width == 0 { ptr::dangling_mut() } else { self.state.cell(slot).cast() }
    }

    #[inline(always)]
    pub fn meta(&self, slot: u32) -> RowMeta<'_> {
        RowMeta(self.meta.of(slot))
    }

    pub fn stamps(&self, slot: u32) -> Stamps {
        if self.layout.stamps > 0 { self.meta(slot).stamps() } else { [0; 2] }
    }

    #[inline(always)]
    pub fn frequency(&self, slot: u32) -> &AtomicU8 {
        &self.frequencies.of(slot)[0]
    }

    /// Calls `visit` with each of the slots and its frequency, faster than `frequency` would give them.
    #[inline(always)]
    pub fn for_each_frequency(&self, slots: Range<u32>, mut visit: impl FnMut(u32, &AtomicU8)) {
        let mut first = slots.start;
        for run in self.frequencies.runs(slots) {
            run.iter().zip(first..).for_each(|(cell, slot)| visit(slot, cell));
            first += run.len() as u32;
        }
    }

    /// Sets as much as it keeps of that.
    #[inline(always)]
    pub fn set_meta(&self, slot: u32, key: u64, state: RowState, stamps: Stamps, frequency: Frequency) {
        if self.frequencies.is_kept() {
            frequency.store(self.frequency(slot));
        }
        if self.meta.is_kept() {
            self.meta(slot).set(key, state, stamps);
        }
    }

    /// For reading: only a `MemWriter` may change the row.
    pub fn lock(&self, key: u64) -> Option<RowGuard<'_>> {
        self.index.lock(key).map(|slot| RowGuard { table: self, slot })
    }

    /// Copies the slot as a record's content. Unless the caller keeps writers out, the copy may be torn, and
    /// is only checksummed and stored, as `RowMeta::replace_state` says.
    #[inline]
    pub fn copy_record(&self, slot: u32, content: &mut [u8]) {
        let (head, rest) = content.split_at_mut(self.layout.head_bytes());
        let (values, state) = rest.split_at_mut(self.layout.format.bytes());
        let meta = self.meta(slot);
        for (target, word) in
            head.as_chunks_mut().0.iter_mut().zip([meta.key()].into_iter().chain(meta.stamps()))
        {
            *target = word.to_le_bytes();
        }
        assert!(self.is_mapped(slot) && state.len() == self.layout.state_bytes());
        // SAFETY: both cells are mapped and that long, and writers use `racy_store`.
        unsafe {
            racy_load(Kernels::BASELINE, self.values_at(slot), values);
            racy_load(Kernels::BASELINE, self.state_at(slot).cast(), state);
        }
    }

    pub(super) fn is_mapped(&self, slot: u32) -> bool {
        self.values.is_mapped(slot) && (self.layout.state_width == 0 || self.state.is_mapped(slot))
    }

    /// Maps every column and the index for all the slots that are reserved.
    pub(super) fn map(&self) -> Result<()> {
        let capacity = self.slots.lock().unwrap().capacity()?;
        self.values.grow_to(capacity)?;
        self.state.grow_to(capacity)?;
        self.meta.grow_to(capacity)?;
        self.frequencies.grow_to(capacity)?;
        self.index.reserve(capacity)
    }

    /// Says how many of the keys had a row.
    pub fn remove(&self, keys: &[u64]) -> u64 {
        let mut removed = 0;
        for keys in keys.chunks(BLOCK) {
            let _writing = self.seqlock.write_begin();
            keys.iter().for_each(|&key| self.prefetch_bucket(key));
            let freed: Vec<u32> = keys.iter().filter_map(|&key| self.index.remove(key)).collect();
            freed.iter().for_each(|&slot| self.vacate(slot));
            self.slots.lock().unwrap().free(&freed);
            removed += freed.len() as u64;
        }
        removed
    }

    fn vacate(&self, slot: u32) {
        if self.meta.is_kept() {
            self.meta(slot).set_state(RowState::VACANT);
        }
        if self.frequencies.is_kept() {
            self.frequency(slot).store(0, Relaxed);
        }
    }

    /// The slots whose rows `shrink` would move.
    pub fn slots_to_move(&self) -> Vec<u32> {
        (self.len() as u32..self.slot_count())
            .filter(|&slot| self.meta(slot).state() != RowState::VACANT)
            .collect()
    }

    /// Moves the last rows into the vacant slots, and frees the memory beyond them. Only if it is tiered.
    pub fn shrink(&mut self, movers: &[u32]) -> Result<()> {
        let (end, kept) = (self.slot_count(), self.len() as u32);
        let mut holes = self.slots.get_mut().unwrap().shorten(kept.into());
        holes.extend(self.index.take_cached_slots());
        holes.retain(|&slot| slot < kept);
        assert_eq!(holes.len(), movers.len());
        for (movers, holes) in movers.chunks(BLOCK).zip(holes.chunks(BLOCK)) {
            movers.iter().for_each(|&slot| self.prefetch_bucket(self.meta(slot).key()));
            for (&from, &to) in movers.iter().zip(holes) {
                self.copy_slot(from, to);
                self.index.repoint(self.meta(to).key(), to);
                self.vacate(from);
            }
        }
        if kept < end {
            self.values.release_from(kept.into());
            self.state.release_from(kept.into());
            self.meta.release_from(kept.into());
            self.frequencies.release_from(kept.into());
        }
        if self.slots.get_mut().unwrap().is_index_oversized() {
            self.rebuild_index(kept)?;
        }
        Ok(())
    }

    /// The index never shrinks, so one that a large call has stretched is replaced.
    fn rebuild_index(&mut self, rows: u32) -> Result<()> {
        let index = Index::new(self.index.salt())?;
        index.reserve(rows.into())?;
        // The old one goes first, since the budget has no room for both.
        self.index = index;
        for slot in 0..rows {
            let inserted = self.index.lock_or_insert(self.meta(slot).key(), |cache| cache.push(slot));
            inserted.expect("its room is reserved");
        }
        self.slots.get_mut().unwrap().note_new_index();
        Ok(())
    }

    /// The caller tells the index.
    fn copy_slot(&mut self, from: u32, to: u32) {
        assert!(from != to && self.is_mapped(from.max(to)));
        // SAFETY: the cells are mapped and apart, and no one else has the table.
        unsafe {
            ptr::copy_nonoverlapping(self.values_at(from), self.values_at(to), self.layout.format.bytes());
            ptr::copy_nonoverlapping(self.state_at(from), self.state_at(to), self.layout.state_width);
        }
        let meta = self.meta(from);
        self.set_meta(to, meta.key(), meta.state(), meta.stamps(), Frequency::load(self.frequency(from)));
    }
}

/// A locked row: no one else writes to it, though optimistic readers may be loading it.
pub struct RowGuard<'a> {
    pub(super) table: &'a MemTable,
    pub(super) slot: SlotGuard<'a>,
}

impl RowGuard<'_> {
    #[inline(always)]
    pub fn slot(&self) -> u32 {
        self.slot.slot()
    }

    /// The values, as they are held, and the optimizer state. A new row's are garbage.
    #[inline(always)]
    pub fn get(&self) -> (&[u8], &[f32]) {
        let (table, slot) = (self.table, self.slot());
        // SAFETY: both cells are mapped and that long, and only this guard writes to them, through `&mut self`.
        unsafe {
            (
                slice::from_raw_parts(table.values_at(slot), table.layout.format.bytes()),
                slice::from_raw_parts(table.state_at(slot), table.layout.state_width),
            )
        }
    }

    /// Replaces both, within those kernels.
    #[inline(always)]
    pub fn set(&mut self, kernels: Kernels, values: &[u8], state: &[u8]) {
        assert!(state.len() == self.table.layout.state_bytes());
        self.set_values(kernels, values);
        // SAFETY: as in `set_values`.
        unsafe { racy_store(kernels, self.table.state_at(self.slot()).cast(), state) }
    }

    #[inline(always)]
    pub fn set_values(&mut self, kernels: Kernels, values: &[u8]) {
        assert!(values.len() == self.table.layout.format.bytes());
        // SAFETY: the cell is mapped and that long. The lock keeps out all but racy loads.
        unsafe { racy_store(kernels, self.table.values_at(self.slot()), values) }
    }

    /// Both, to be changed in place. `format` is the table's own, and unless it is float32 there are no values.
    #[inline(always)]
    pub fn floats(&mut self, format: Format) -> [RacyFloats<'_>; 2] {
        let (table, slot, width) =
            (self.table, self.slot(), if format.dtype == DType::F32 { format.width } else { 0 });
        assert!(
            width == 0
                || format.bytes() == table.layout.format.bytes() && table.layout.format.dtype == DType::F32
        );
        let values = if width == 0 { ptr::dangling_mut() } else { table.values_at(slot).cast() };
        // SAFETY: both cells are mapped, aligned and that long. The lock keeps out all but racy loads.
        unsafe {
            [
                RacyFloats::from_raw(format.kernels, values, width),
                RacyFloats::from_raw(format.kernels, table.state_at(slot), table.layout.state_width),
            ]
        }
    }

    /// As it would be saved. `key` is its own.
    pub fn record(&self, key: u64) -> Record<'_> {
        let (values, state) = self.get();
        Record { key, stamps: self.table.stamps(self.slot()), values, state: bytemuck::cast_slice(state) }
    }
}

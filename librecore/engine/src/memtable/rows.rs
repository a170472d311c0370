//! The rows of a table that are in memory: the columns that slots number, and the way from a key to its slot.
//!
//! A key below `dense` is its own slot. The others have slots from `dense` on, which the index gives. Only `&mut`
//! takes a slot from its key. Every slot was mapped before its key got it, and stays mapped as long as the table.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU8, AtomicU64};

use recore_common::Result;

use super::{
    Frequency, KeyCounts, ResolvedReads, RowGuard, RowLocks, RowMeta, RowPlace, RowState, SeqLock, Slots,
};
use crate::index::{Index, find_all};
use crate::schema::{RowLayout, Stamps};
use crate::util::{Cells, Charge, Column, Kernels, prefetch, prefetch_values, racy_load};

/// Any number of threads may read, add and change its rows at once.
pub struct MemTable {
    pub(super) index: Index,
    pub(super) dense: u32,
    /// The dense keys that have a row. A writer adds its own as it ends.
    pub(super) dense_rows: AtomicU64,
    pub(super) counts: Mutex<KeyCounts>,
    pub(super) locks: RowLocks,
    pub(super) seqlock: SeqLock,
    pub(super) resolved: ResolvedReads,
    pub(super) layout: RowLayout,
    pub(super) values: Column,
    /// Apart from the values, so that reads never fetch it.
    pub(super) state: Column,
    pub(super) meta: Cells<AtomicU64>,
    pub(super) frequencies: Cells<AtomicU8>,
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
            dense: 0,
            dense_rows: 0.into(),
            counts: Mutex::new(KeyCounts::new()),
            locks: RowLocks::new(),
            seqlock: SeqLock::default(),
            resolved: ResolvedReads::default(),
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
        self.index.len() + self.dense_rows.load(Acquire)
    }

    /// The keys below this are their own slots.
    pub fn dense(&self) -> u32 {
        self.dense
    }

    pub fn resolved(&self) -> &ResolvedReads {
        &self.resolved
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
        let untouched = self.dense.saturating_sub(self.counts.lock().unwrap().touched);
        self.slots.lock().unwrap().bytes(untouched.into()) + self.index.bytes()
    }

    /// The slot that the key has or would have, if it is dense.
    #[inline(always)]
    pub(super) fn dense_slot(&self, key: u64) -> Option<u32> {
        (key < self.dense.into()).then_some(key as u32)
    }

    pub fn slot_of(&self, key: u64) -> Option<u32> {
        match self.dense_slot(key) {
            Some(slot) => self.locks.is_present(slot).then_some(slot),
            None => self.index.find(key),
        }
    }

    /// Calls `found` with the position and slot of each key that has a row, in no useful order.
    #[inline(always)]
    pub fn find(&self, keys: &[u64], found: impl FnMut(usize, u32)) {
        self.find_with(Kernels::BASELINE, keys, found);
    }

    /// Likewise, within those kernels.
    #[inline(always)]
    pub(super) fn find_with(&self, kernels: Kernels, keys: &[u64], mut found: impl FnMut(usize, u32)) {
        let dense = u64::from(self.dense);
        if dense == 0 {
            return find_all(kernels, &self.index, keys, found);
        }
        let (is_full, mut others) = (self.dense_rows.load(Acquire) == dense, (Vec::new(), Vec::new()));
        for (at, &key) in keys.iter().enumerate() {
            if key >= dense {
                others.extend([(at, key)]);
            } else if is_full || self.locks.is_present(key as u32) {
                found(at, key as u32);
            }
        }
        inlined!(find_all(kernels, &self.index, &others.1), |at, slot| found(others.0[at], slot));
    }

    #[inline(always)]
    pub fn prefetch_bucket(&self, key: u64) {
        prefetch(self.index.home(key));
    }

    pub fn prefetch_rows(&self, keys: &[u64]) {
        self.find(keys, |_, slot| prefetch_values(self.values_at(slot), self.layout.format));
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
        self.frequencies.first_of(slot)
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
        self.slot_of(key).map(|slot| self.lock_slot(slot))
    }

    /// Likewise.
    #[inline(always)]
    pub fn lock_slot(&self, slot: u32) -> RowGuard<'_> {
        self.place(slot).lock(&self.layout)
    }

    #[inline(always)]
    pub(super) fn place(&self, slot: u32) -> RowPlace<'_> {
        assert!(self.is_mapped(slot));
        RowPlace { values: self.values_at(slot), state: self.state_at(slot), lock: self.locks.of(slot), slot }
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

    #[inline(always)]
    pub(super) fn is_mapped(&self, slot: u32) -> bool {
        self.values.is_mapped(slot) && (self.layout.state_width == 0 || self.state.is_mapped(slot))
    }

    /// Maps every column and the index for all the slots that are reserved.
    pub(super) fn map(&self) -> Result<()> {
        let capacity = self.slots.lock().unwrap().capacity()?;
        self.map_columns(capacity)?;
        self.index.reserve(capacity - u64::from(self.dense))
    }

    pub(super) fn map_columns(&self, capacity: u64) -> Result<()> {
        self.locks.grow_to(capacity)?;
        self.values.grow_to(capacity)?;
        self.state.grow_to(capacity)?;
        self.meta.grow_to(capacity)?;
        self.frequencies.grow_to(capacity)
    }
}

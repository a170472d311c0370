//! Reserving slots for new rows, and locking rows to change them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use recore_common::Result;

use super::{Frequency, MemTable, RowGuard, RowState, SlotState};
use crate::index::{AHEAD, BURST, OptimisticRead, STRIPES, SeqWriteGuard, resolve_block};
use crate::schema::Address;
use crate::util::{Format, prefetch, prefetch_floats, prefetch_values};

impl MemTable {
    /// Secures memory for a call that adds at most `count` rows, and charges the budget for `expected` of them.
    pub fn reserve(&self, count: usize, expected: usize) -> Result<Reservation<'_>> {
        let (count, expected) = (count as u64, expected as u64);
        self.slots.lock().unwrap().reserve(count, expected)?;
        let reservation = Reservation { table: self, count, expected: AtomicU64::new(expected) };
        self.map().map(|()| reservation)
    }

    /// Brings records into memory, unless one has a key that has a row already: then it stops, and returns
    /// that record's position.
    ///
    /// All the keys go into the index before any row is filled, since each lock would wait for the stores
    /// of the row before. They go stripe by stripe, so that threads seldom share a stripe's lines.
    ///
    /// # Safety
    /// No call can reach the table until this has returned. Other threads may be loading too.
    #[allow(unsafe_code)]
    pub unsafe fn load(&self, records: &[(Address, &[u8])], is_budgeted: bool) -> Result<Option<usize>> {
        let mut stripes = [(); STRIPES].map(|()| Vec::with_capacity(records.len() / STRIPES * 2));
        for (at, (_, content)) in records.iter().enumerate() {
            let key = self.layout.parse(content).key;
            stripes[self.index.hash(key).prefix(STRIPES.ilog2())].push((key, at));
        }
        let order = stripes.concat();
        let reservation = self.reserve(order.len(), if is_budgeted { order.len() } else { 0 })?;
        let mut slots = Vec::with_capacity(order.len());
        for (next, &(key, at)) in order.iter().enumerate() {
            order.get(next + AHEAD).inspect(|later| self.prefetch_bucket(later.0));
            match self.index.lock_or_insert(key, |cache| reservation.refill(cache))? {
                (held, true) => slots.push(held.slot()),
                (_, false) => return Ok(Some(at)),
            }
        }
        for ((key, at), slot) in order.into_iter().zip(slots) {
            let (address, record) = (records[at].0, self.layout.parse(records[at].1));
            assert!(
                record.values.len() == self.layout.format.bytes()
                    && record.state.len() == self.layout.state_bytes()
            );
            // SAFETY: the cells are mapped and that long. The slot is this thread's, and no call can reach it.
            unsafe {
                self.values_at(slot).copy_from_nonoverlapping(record.values.as_ptr(), record.values.len());
                self.state_at(slot)
                    .cast::<u8>()
                    .copy_from_nonoverlapping(record.state.as_ptr(), record.state.len());
            }
            let state = RowState::new(SlotState::Clean, address);
            self.set_meta(slot, key, state, record.stamps, Frequency::UNUSED);
        }
        Ok(None)
    }
}

/// Slots that are reserved for one call's new rows.
pub struct Reservation<'a> {
    table: &'a MemTable,
    count: u64,
    /// The slots that are charged for but not yet taken. It changes under the slots' mutex.
    expected: AtomicU64,
}

impl Reservation<'_> {
    /// For one thread's share of the call.
    pub fn writer(&self) -> MemWriter<'_> {
        MemWriter {
            table: self.table,
            reservation: self,
            _writing: self.table.seqlock.write_begin(),
            hits: Vec::new(),
        }
    }

    fn refill(&self, cache: &mut Vec<u32>) {
        let mut slots = self.table.slots.lock().unwrap();
        slots.refill(cache);
        assert!(
            cache.iter().max().is_some_and(|&last| self.table.is_mapped(last)),
            "the slots were reserved"
        );
        let taken = self.expected.load(Relaxed).min(cache.len() as u64);
        self.expected.fetch_sub(taken, Relaxed);
        slots.release(0, taken);
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.table.slots.lock().unwrap().release(self.count, *self.expected.get_mut());
    }
}

/// Locks rows for changing. Until it is dropped, readers of the table validate each row.
pub struct MemWriter<'a> {
    table: &'a MemTable,
    reservation: &'a Reservation<'a>,
    _writing: SeqWriteGuard<'a>,
    hits: Vec<Option<OptimisticRead<'a>>>,
}

impl<'a> MemWriter<'a> {
    /// Finds the next block of keys, which are then locked in order.
    #[inline(always)]
    pub fn find(&mut self, keys: &[u64], format: Format) {
        resolve_block(format.kernels, &self.table.index, keys, &mut self.hits);
    }

    /// Locks `key`, which is number `at` of the block, if it has a row. `format` is the table's own, which a
    /// kernel may know.
    #[inline(always)]
    pub fn lock(&self, at: usize, key: u64, format: Format, needs_meta: bool) -> Option<RowGuard<'a>> {
        let table = self.table;
        if at.is_multiple_of(BURST) {
            let (start, end) = (if at == 0 { 0 } else { at + BURST }, self.hits.len().min(at + 2 * BURST));
            for hit in self.hits[start.min(end)..end].iter().flatten() {
                prefetch_values(table.values_at(hit.slot()), format);
                prefetch_floats(table.state_at(hit.slot()), table.layout.state_width);
                if needs_meta {
                    prefetch(table.meta(hit.slot()).address_in_memory());
                }
            }
        }
        Some(RowGuard { table, slot: self.hits[at]?.try_lock().or_else(|| table.index.lock(key))? })
    }

    /// Also says whether the row is new. The caller then sets all of it.
    #[inline(always)]
    pub fn lock_or_insert(&self, key: u64) -> Result<(RowGuard<'a>, bool)> {
        let (slot, is_new) = self.table.index.lock_or_insert(key, |cache| self.reservation.refill(cache))?;
        Ok((RowGuard { table: self.table, slot }, is_new))
    }
}

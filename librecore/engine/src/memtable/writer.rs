//! Reserving slots for new rows, and locking rows to change them.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use recore_common::Result;

use super::dense::MAX_DENSE;
use super::{Frequency, MemTable, RowGuard, RowPlace, RowState, SeqWriteGuard, SlotState};
use crate::batch::NO_SLOT;
use crate::index::{AHEAD, STRIPES};
use crate::schema::Address;
use crate::util::{Format, Kernels, prefetch_floats, prefetch_near};

/// How many keys ahead a row is fetched to be changed, which takes longer than reading it.
pub const WRITES_AHEAD: usize = 16;

/// A row's first line is fetched earlier, with those of this many others. A prefetch that misses the TLB holds up
/// the instructions behind it, so page walks overlap only if they start close together.
const BURST: usize = 16;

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
            let stripe =
                self.dense_slot(key).map_or_else(|| self.index.hash(key).prefix(STRIPES.ilog2()), |_| 0);
            stripes[stripe].push((key, at));
        }
        let order = stripes.concat();
        let reservation = self.reserve(order.len(), if is_budgeted { order.len() } else { 0 })?;
        let (mut writer, mut slots) = (reservation.writer(), Vec::with_capacity(order.len()));
        for (next, &(key, at)) in order.iter().enumerate() {
            order.get(next + AHEAD).inspect(|later| self.prefetch_bucket(later.0));
            match writer.lock_or_insert(key)? {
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
            places: Vec::new(),
            added: Vec::new(),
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
    places: Vec<Option<RowPlace<'a>>>,
    /// The new keys that could be dense.
    added: Vec<u32>,
}

impl<'a> MemWriter<'a> {
    /// Finds the next keys, which are then locked in order. `known` may give the first ones' slots, as a read of
    /// this table found them.
    pub fn find(
        &mut self,
        kernels: Kernels,
        keys: &[u64],
        known: impl Iterator<Item = u32>,
        needs_meta: bool,
    ) {
        let (table, places) = (self.table, &mut self.places);
        places.clear();
        inlined!(kernels.run_knowing(), |kernels| {
            places.extend(known.map(|slot| (slot != NO_SLOT).then(|| table.place(slot))));
            let mut unknown = (Vec::new(), Vec::new());
            let knows_some = places.iter().any(Option::is_some);
            places.resize(keys.len(), None);
            if knows_some {
                unknown.extend(keys.iter().copied().enumerate().filter(|&(at, _)| places[at].is_none()));
            }
            inlined!(table.find_with(kernels, if knows_some { &unknown.1 } else { keys }), |at, slot| {
                places[unknown.0.get(at).map_or(at, |&at| at)] = Some(table.place(slot))
            });
        });
        self.fetch_first_lines(0..WRITES_AHEAD + BURST, needs_meta);
        (0..WRITES_AHEAD).for_each(|at| self.fetch(at, table.layout.format));
    }

    #[inline(always)]
    fn fetch_first_lines(&self, keys: Range<usize>, needs_meta: bool) {
        let places = &self.places[keys.start.min(self.places.len())..keys.end.min(self.places.len())];
        for place in places.iter().flatten() {
            prefetch_near(place.values);
            place.lock.prefetch();
        }
        if self.table.layout.state_width > 0 {
            places.iter().flatten().for_each(|place| prefetch_near(place.state));
        }
        if needs_meta {
            places.iter().flatten().for_each(|place| prefetch_near(self.table.meta.address_of(place.slot)));
        }
    }

    #[inline(always)]
    fn fetch(&self, at: usize, format: Format) {
        if let Some(Some(place)) = self.places.get(at) {
            prefetch_floats(place.values.cast(), format.bytes().div_ceil(size_of::<f32>()));
            if self.table.layout.state_width > 1 {
                prefetch_floats(place.state, self.table.layout.state_width);
            }
        }
    }

    /// Locks key number `at`, if it had a row. `format` is the table's own, which a kernel may know.
    #[inline(always)]
    pub fn lock(&self, at: usize, format: Format, needs_meta: bool) -> Option<RowGuard<'a>> {
        if at.is_multiple_of(BURST) {
            let first = at + WRITES_AHEAD + BURST;
            self.fetch_first_lines(first..first + BURST, needs_meta);
        }
        self.fetch(at + WRITES_AHEAD, format);
        Some(self.places[at]?.lock(&self.table.layout))
    }

    /// Also says whether the row is new. The caller then sets all of it.
    #[inline(always)]
    pub fn lock_or_insert(&mut self, key: u64) -> Result<(RowGuard<'a>, bool)> {
        let table = self.table;
        let lock = |slot| table.locks.of(slot).lock();
        let (slot, lock, is_new) = match table.dense_slot(key) {
            Some(slot) => {
                let mut lock = lock(slot);
                let is_new = lock.make_present(slot);
                (slot, lock, is_new)
            }
            // A new row is locked before it can be found.
            None => match table.index.find_or_insert(key, |cache| self.reservation.refill(cache), lock)? {
                (slot, Some(lock)) => (slot, lock, true),
                (slot, None) => (slot, lock(slot), false),
            },
        };
        self.added.extend((is_new && key < MAX_DENSE.into()).then_some(key as u32));
        Ok((table.place(slot).with_lock(&table.layout, lock), is_new))
    }
}

impl Drop for MemWriter<'_> {
    fn drop(&mut self) {
        if self.added.is_empty() {
            return;
        }
        let (mut counts, mut dense_rows) = (self.table.counts.lock().unwrap(), 0);
        for &key in &self.added {
            counts.count(key.into(), 1);
            if key < self.table.dense {
                (counts.touched, dense_rows) = (counts.touched.max(key + 1), dense_rows + 1);
            }
        }
        self.table.dense_rows.fetch_add(dense_rows, Release);
    }
}

//! Adding and changing rows, in whichever tier they are.

use std::sync::atomic::Ordering::Relaxed;

use recore_common::{Error, Result};

use super::{ColdRows, PreImages, TableData};
use crate::cold::ColdEntry;
use crate::memtable::{Frequency, MemWriter, Reservation, RowGuard, RowState, SlotState};
use crate::schema::{Address, Record, RowLayout};
use crate::util::{Format, Kernels};

impl TableData {
    /// Secures memory for a call that names at most `keys` distinct keys, `new` of them not in memory.
    /// A tiered store is never refused by its budget: it evicts afterwards.
    pub fn prepare_write<'a>(
        &'a self,
        keys: usize,
        new: usize,
        cold: &'a ColdRows,
    ) -> Result<PreparedWrite<'a>> {
        let reservation = self.mem.reserve(keys, if self.resources.is_tiered() { 0 } else { new })?;
        Ok(PreparedWrite { data: self, cold, reservation })
    }
}

/// All that one call needs in order to change a table's rows without being refused.
pub struct PreparedWrite<'a> {
    data: &'a TableData,
    /// Those of the call's keys that were cold.
    cold: &'a ColdRows,
    reservation: Reservation<'a>,
}

impl PreparedWrite<'_> {
    pub fn layout(&self) -> &RowLayout {
        self.data.layout()
    }

    /// For one thread's share of the call.
    pub fn writer(&self) -> RowWriter<'_> {
        let (data, cold, mem) = (self.data, self.cold, self.reservation.writer());
        RowWriter {
            data,
            cold,
            mem,
            is_saved: data.resources.has_directory(),
            pre_images: PreImages::default(),
            added: 0,
        }
    }
}

/// Locks rows for changing, marks them dirty, and makes those that are missing.
pub struct RowWriter<'a> {
    data: &'a TableData,
    cold: &'a ColdRows,
    mem: MemWriter<'a>,
    is_saved: bool,
    pre_images: PreImages,
    added: u64,
}

impl<'a> RowWriter<'a> {
    /// As `MemWriter::find`.
    #[inline(always)]
    pub fn find(&mut self, kernels: Kernels, keys: &[u64], known: impl Iterator<Item = u32>) {
        self.mem.find(kernels, keys, known, self.is_saved);
    }

    /// As `MemWriter::lock`, and says whether the row is new. The caller then sets it.
    #[inline(always)]
    pub fn lock(&mut self, at: usize, key: u64, format: Format) -> Result<(RowGuard<'_>, bool)> {
        let (row, is_new) = match self.mem.lock(at, format, self.is_saved) {
            Some(row) => (row, false),
            None => self.insert(key)?,
        };
        if self.is_saved {
            self.data.make_dirty(row.slot(), &mut self.pre_images);
        }
        Ok((row, is_new))
    }

    /// A cold row that was located but not read counts as new: the caller overwrites it.
    fn insert(&mut self, key: u64) -> Result<(RowGuard<'a>, bool)> {
        let (data, cold) = (self.data, self.cold);
        let (mut row, is_new) = self.mem.lock_or_insert(key).map_err(Error::part_way)?;
        if !is_new {
            return Ok((row, false));
        }
        let entry = cold.entry(key).copied().unwrap_or_else(|| {
            self.added += 1;
            data.partition_rows.add([key]);
            ColdEntry { key, address: Address::NONE, frequency: Frequency::UNUSED, stamps: [0; 2] }
        });
        let state = RowState::new(data.dirty, entry.address);
        data.mem.set_meta(row.slot(), key, state, entry.stamps, entry.frequency.used());
        let record = cold.content(key).map(|content| data.layout().parse(content));
        record.inspect(|record| row.set(Kernels::BASELINE, record.values, record.state));
        Ok((row, record.is_none()))
    }

    /// Brings a record into memory, unless its key is there already.
    #[inline]
    pub fn load(&mut self, record: &Record, address: Address, frequency: Frequency) -> Result<()> {
        if let (mut row, true) = self.mem.lock_or_insert(record.key)? {
            row.set(Kernels::BASELINE, record.values, record.state);
            let state = RowState::new(SlotState::Clean, address);
            self.data.mem.set_meta(row.slot(), record.key, state, record.stamps, frequency);
        }
        Ok(())
    }
}

impl Drop for RowWriter<'_> {
    fn drop(&mut self) {
        if self.added > 0 {
            self.data.count.fetch_add(self.added, Relaxed);
        }
        self.data.keep_pre_images(std::mem::take(&mut self.pre_images));
    }
}

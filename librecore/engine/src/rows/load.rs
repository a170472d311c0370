//! Filling a table from a checkpoint, at the speed of the disk.

use std::sync::atomic::Ordering::Relaxed;

use recore_common::Result;

use super::{Mark, Rows, State};
use crate::block::AHEAD;
use crate::index::STRIPES;
use crate::kernels::prefetch::prefetch;
use crate::storage::Address;
use crate::tier::{Fetched, Heat};

impl Rows {
    /// Brings records into memory, unless one has a key that has a row already: then it stops, and returns
    /// that record's position.
    ///
    /// All the keys go into the index before any row is filled, since each lock would wait for the stores
    /// of the row before. They go stripe by stripe, so that threads seldom share a stripe's lines.
    ///
    /// # Safety
    /// No call can reach these rows until this has returned. Other threads may be loading too.
    pub unsafe fn load_unseen(&self, records: &[(Address, &[u8])]) -> Result<Option<usize>> {
        let mut stripes = [(); STRIPES].map(|()| Vec::with_capacity(records.len() / STRIPES * 2));
        for (at, (_, content)) in records.iter().enumerate() {
            let key = self.shape.parse(content).key;
            stripes[self.index.hash(key).prefix(STRIPES.ilog2())].push((key, at));
        }
        let (order, none) = (stripes.concat(), Fetched::default());
        let (room, mut slots) =
            (self.reserve(order.len(), order.len(), &none)?, Vec::with_capacity(order.len()));
        for (next, &(key, at)) in order.iter().enumerate() {
            order.get(next + AHEAD).inspect(|later| prefetch(self.index.home(later.0)));
            match self.index.lock_or_insert(key, |hand| room.deal(hand))? {
                (held, true) => slots.push(held.slot()),
                (_, false) => return Ok(Some(at)),
            }
        }
        for ((key, at), slot) in order.into_iter().zip(slots) {
            let (address, record) = (records[at].0, self.shape.parse(records[at].1));
            assert!(
                record.values.len() == self.shape.format.bytes()
                    && record.state.len() == self.shape.state_bytes()
            );
            // SAFETY: the cells are mapped and that long. The slot is this thread's, and no call can reach it.
            unsafe {
                self.values_at(slot).copy_from_nonoverlapping(record.values.as_ptr(), record.values.len());
                self.state_at(slot)
                    .cast::<u8>()
                    .copy_from_nonoverlapping(record.state.as_ptr(), record.state.len());
            }
            self.settle(slot, key, Mark::new(State::Clean, address), record.ages, Heat::UNUSED);
        }
        self.count.fetch_add(records.len() as u64, Relaxed);
        Ok(None)
    }
}

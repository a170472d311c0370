//! Deleting rows.

use std::sync::RwLock;

use recore_common::Result;

use super::{PreImages, TableData};
use crate::schema::Stamps;

/// Deletes the keys' rows, if they have any and it `is_due` for the key's position and the row's stamps.
/// Adds how many to `deleted`, even if the disk then fails.
pub fn delete_rows(
    rows: &RwLock<TableData>,
    keys: &[u64],
    is_due: impl Fn(usize, Stamps) -> bool,
    deleted: &mut u64,
) -> Result<()> {
    let shared = rows.read().unwrap();
    if !shared.resources.has_directory() {
        *deleted += shared.mem.remove(&shared.resident(keys, &is_due).0);
        return Ok(());
    }
    drop(shared);
    rows.write().unwrap().delete(keys, is_due, deleted)
}

impl TableData {
    /// As `delete_rows`, for a store with a directory.
    pub fn delete(
        &mut self,
        keys: &[u64],
        is_due: impl Fn(usize, Stamps) -> bool,
        deleted: &mut u64,
    ) -> Result<()> {
        // Cold entries go first. Were that to fail after a row had left memory, its stale entry would count.
        let (mut dead, mut is_resident) = (Vec::new(), vec![false; keys.len()]);
        self.mem.find(keys, |at, _| is_resident[at] = true);
        let result = self.cold.remove(keys, |at, entry| {
            let dies = !is_resident[at] && is_due(at, entry.stamps);
            dead.extend(dies.then_some(entry.address));
            dies || is_resident[at]
        });
        let mut removed = dead.len() as u64;
        if result.is_ok() {
            let ((resident, mut slots), mut pre_images) =
                (self.resident(keys, &is_due), PreImages::default());
            slots.sort_unstable();
            slots.dedup();
            for slot in slots {
                self.make_dirty(slot, &mut pre_images);
                dead.push(self.mem.meta(slot).state().address());
            }
            self.keep_pre_images(pre_images);
            removed += self.mem.remove(&resident);
        }
        self.log.kill(&dead);
        let count = self.count.get_mut();
        (*count, *deleted) = (count.wrapping_sub(removed), *deleted + removed);
        result
    }

    /// The keys in memory that are due, and their slots.
    fn resident(&self, keys: &[u64], is_due: &impl Fn(usize, Stamps) -> bool) -> (Vec<u64>, Vec<u32>) {
        let mut found = (Vec::new(), Vec::new());
        self.mem.find(keys, |at, hit| {
            found.extend(is_due(at, self.mem.stamps(hit.slot())).then(|| (keys[at], hit.slot())))
        });
        found
    }
}

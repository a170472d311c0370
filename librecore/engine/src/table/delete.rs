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
    let mut rows = rows.write().unwrap();
    // Nobody can ask for these before the lock is released.
    rows.recent_changes().record(|| keys.to_vec());
    if rows.resources.has_directory() {
        return rows.delete(keys, is_due, deleted);
    }
    let mut due = Vec::new();
    rows.mem.find(keys, |at, slot| due.extend(is_due(at, rows.mem.stamps(slot)).then_some(keys[at])));
    *deleted += rows.mem.remove(&due);
    Ok(())
}

impl TableData {
    /// As `delete_rows`, for a store with a directory.
    pub fn delete(
        &mut self,
        keys: &[u64],
        is_due: impl Fn(usize, Stamps) -> bool,
        deleted: &mut u64,
    ) -> Result<()> {
        // For each key in memory, whether it is due.
        let (mut verdicts, mut slots, mut pre_images) =
            (vec![None; keys.len()], Vec::new(), PreImages::default());
        self.mem.find(keys, |at, slot| {
            verdicts[at] = Some(is_due(at, self.mem.stamps(slot)));
            slots.extend(verdicts[at].and_then(|is_due| is_due.then_some(slot)));
        });
        // An eviction under way counts on the entry of a clean row, so only a dirty row's may go.
        slots.sort_unstable();
        slots.dedup();
        slots.iter().for_each(|&slot| self.make_dirty(slot, &mut pre_images));
        self.keep_pre_images(pre_images);
        // Cold entries go first. Were that to fail after a row had left memory, its stale entry would count.
        let (mut dead, hit_curve) = (Vec::new(), self.hit_curve.get_mut().unwrap());
        let result = self.cold.get_mut().unwrap().remove(keys, |at, entry| {
            let dies = verdicts[at].is_none() && is_due(at, entry.stamps);
            dead.extend(dies.then_some(entry.address));
            self.partition_rows.remove(dies.then_some(entry.key));
            hit_curve.forget(dies.then_some(entry.key));
            dies || verdicts[at] == Some(true)
        });
        let mut removed = dead.len() as u64;
        if result.is_ok() {
            self.partition_rows.remove(slots.iter().map(|&slot| self.mem.meta(slot).key()));
            dead.extend(slots.into_iter().map(|slot| self.mem.meta(slot).state().address()));
            let due = keys.iter().zip(verdicts).filter(|(_, verdict)| *verdict == Some(true));
            let due = Vec::from_iter(due.map(|(&key, _)| key));
            removed += self.mem.remove(&due);
            hit_curve.forget(due);
        }
        self.log.kill(&dead);
        let count = self.count.get_mut();
        (*count, *deleted) = (count.wrapping_sub(removed), *deleted + removed);
        result
    }
}

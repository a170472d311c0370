//! A table whose rows are in this process.

use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use arc_swap::ArcSwapOption;
use recore_common::{Error, Result, error};

use super::{Admission, Evictor, Retention, SharedData, TableData, adapt_dense};
use crate::batch::{PendingGradients, TableHandle};
use crate::resources::Resources;
use crate::schema::{Description, Schema, TableStats};

/// What an engine attaches to a handle.
struct Attachment {
    /// A call works on the data that it found here, so clearing or dropping waits for no one.
    data: ArcSwapOption<RwLock<TableData>>,
    retention: Mutex<Retention>,
}

/// A handle, with its rows. Its locks are taken in the order: pending gradients, retention, data.
#[derive(Clone, Copy, derive_more::Deref)]
pub struct Table<'a> {
    #[deref(forward)]
    handle: &'a TableHandle,
    attachment: &'a Attachment,
}

impl<'a> Table<'a> {
    pub fn create(description: &Description, evictor: &Evictor) -> Result<Arc<TableHandle>> {
        TableHandle::new(description, |salt| {
            let data = Some(evictor.new_data(description.layout(), salt)?).into();
            Ok(Attachment { data, retention: Retention::new(description, evictor.resources()).into() })
        })
    }

    pub fn of(handle: &'a TableHandle) -> Self {
        Self { handle, attachment: handle.attachment().expect("an engine is given only its own tables") }
    }

    pub fn data(self) -> Result<SharedData> {
        let dropped = || error!(NotFound, "table {:?} was dropped", self.name());
        self.attachment.data.load_full().ok_or_else(|| self.check_alive().err().unwrap_or_else(dropped))
    }

    /// The old data goes once the calls under way have ended.
    pub fn set_data(self, data: SharedData) {
        self.attachment.data.store(Some(data));
    }

    /// `None` for a table that keeps every row, whose mutations need not be serialized.
    pub fn retention(self) -> Option<MutexGuard<'a, Retention>> {
        (!self.settings().keeps_every_row()).then(|| self.lock_retention())
    }

    fn lock_retention(self) -> MutexGuard<'a, Retention> {
        self.attachment.retention.lock().unwrap()
    }

    pub fn stats(self) -> Result<TableStats> {
        let (own, data, retention) = (self.handle.stats_without_rows(), self.data()?, self.lock_retention());
        let rows = data.read().unwrap();
        Ok(TableStats {
            rows: rows.len(),
            rows_in_memory: rows.mem.len(),
            bytes: rows.mem.bytes()
                + rows.cold().bytes()
                + retention.admission.as_ref().map_or(0, Admission::bytes),
            cold_bytes: rows.len().saturating_sub(rows.mem.len()) * rows.layout().record_bytes() as u64,
            dropped: retention.dropped,
            ..own
        })
    }

    /// Its settings and counts as they are now.
    pub fn describe(self) -> Description {
        let Retention { calls, dropped, .. } = *self.lock_retention();
        Description { calls, dropped, ..self.handle.describe_without_rows() }
    }

    /// Those of another replica.
    pub fn take_counts(self, counts: &Description) {
        self.set_counts(counts);
        self.lock_retention().calls = counts.calls;
    }

    /// Takes new settings, and rows that match them.
    pub fn configure(
        self,
        old: Schema,
        new: &Description,
        data: SharedData,
        resources: &Resources,
    ) -> Result<()> {
        self.set_data(data.clone());
        self.replace_schema(old, new.schema)?;
        self.set_counts(new);
        if !old.has_same_rows(&new.schema) {
            data.read().unwrap().recent_changes().restart();
        }
        adapt_dense(&data, new.schema.dense_keys);
        let mut retention = self.lock_retention();
        retention.configure(&new.schema.settings, resources);
        retention.enforce(&data, new.steps).map_err(Error::part_way)
    }

    /// Becomes the table of a checkpoint, even if it had been dropped.
    pub fn restore(self, description: &Description, retention: Retention, data: SharedData) -> Result<()> {
        self.clear_pending();
        *self.lock_retention() = retention;
        self.set_schema(description.schema)?;
        self.set_counts(description);
        self.forget_optimizers();
        self.set_data(data);
        self.set_failure(None);
        Ok(())
    }

    pub fn clear(self, evictor: &Evictor) -> Result<()> {
        let empty = evictor.new_data(self.layout(), self.salt())?;
        // Held throughout, so that no step applies older gradients to the new rows.
        let (mut pending, mut retention) = (self.lock_pending(), self.retention());
        self.check_alive()?;
        self.set_data(empty);
        *pending = PendingGradients::default();
        retention.iter_mut().for_each(|retention| retention.clear());
        Ok(())
    }

    /// Frees its memory, once the calls under way have ended. The handle has been invalidated.
    pub fn free(self) {
        self.attachment.data.store(None);
        self.retention().iter_mut().for_each(|retention| retention.clear());
    }
}

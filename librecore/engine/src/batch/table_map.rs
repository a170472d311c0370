//! A store's tables, by name.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

use recore_common::{Result, bail};

use super::TableHandle;
use crate::schema::{Description, Settings};

/// The handles of a store's tables. On a client they are a cache of the servers' own.
#[derive(Default)]
pub struct TableMap {
    tables: RwLock<BTreeMap<String, Arc<TableHandle>>>,
    is_closed: AtomicBool,
}

impl TableMap {
    pub fn get(&self, name: &str) -> Option<Arc<TableHandle>> {
        self.tables.read().unwrap().get(name).cloned()
    }

    /// All the tables, by name.
    pub fn all(&self) -> Vec<Arc<TableHandle>> {
        self.tables.read().unwrap().values().cloned().collect()
    }

    /// As `Mutation::CreateTable`, for a table whose rows are elsewhere.
    pub fn create(&self, new: &Description, exist_ok: bool) -> Result<Arc<TableHandle>> {
        new.check()?;
        self.create_with(new, exist_ok, || self.check_open().and_then(|()| TableHandle::new(new, |_| Ok(()))))
    }

    pub(crate) fn create_with(
        &self,
        new: &Description,
        exist_ok: bool,
        make: impl FnOnce() -> Result<Arc<TableHandle>>,
    ) -> Result<Arc<TableHandle>> {
        let mut tables = self.tables.write().unwrap();
        match tables.get(&new.name) {
            Some(table) => check_matches(table, new, exist_ok).map(|()| table.clone()),
            None => make().inspect(|table| _ = tables.insert(new.name.clone(), table.clone())),
        }
    }

    /// Later calls on the table fail.
    pub fn remove(&self, name: &str) -> Option<Arc<TableHandle>> {
        self.remove_with(name, || {})
    }

    /// `removed` runs before the name can be used again.
    pub(crate) fn remove_with(&self, name: &str, removed: impl FnOnce()) -> Option<Arc<TableHandle>> {
        let table = self.tables.write().unwrap().remove(name).inspect(|_| removed());
        table.inspect(|table| table.invalidate("dropped"))
    }

    /// Returns the tables that it had.
    pub(crate) fn replace(&self, tables: impl Iterator<Item = Arc<TableHandle>>) -> Vec<Arc<TableHandle>> {
        let tables = tables.map(|table| (table.name().into(), table)).collect();
        std::mem::replace(&mut *self.tables.write().unwrap(), tables).into_values().collect()
    }

    /// Removes all the tables, for good.
    pub fn close(&self) {
        self.set_closed(true);
        self.replace(std::iter::empty()).iter().for_each(|table| table.invalidate("dropped"));
    }

    pub(crate) fn set_closed(&self, is_closed: bool) {
        self.is_closed.store(is_closed, Relaxed);
    }

    /// Fails once the store is closing.
    pub fn check_open(&self) -> Result<()> {
        if self.is_closed.load(Relaxed) {
            bail!(Closed, "the store is closed");
        }
        Ok(())
    }
}

/// Fails unless a table that exists will do for one that was to be made.
pub fn check_matches(table: &TableHandle, new: &Description, exist_ok: bool) -> Result<()> {
    let Description { name, width, schema: mut asked, .. } = new.clone();
    if !exist_ok {
        bail!(AlreadyExists, "table {name:?} already exists; pass exist_ok to use it");
    }
    let has = table.schema();
    if table.width() == width && has.answers(&asked) {
        return Ok(());
    }
    if has.inherits.optimizer && asked.inherits.optimizer {
        asked.settings.optimizer = has.settings.optimizer;
    }
    if has.inherits.init && asked.inherits.init {
        asked.settings.init = has.settings.init;
    }
    let fields = |width: usize, settings: &Settings| {
        let mut fields = serde_json::json!(settings);
        fields["width"] = width.into();
        fields
    };
    let (has, asked) = (fields(table.width(), &has.settings), fields(width, &asked.settings));
    let different = has.as_object().into_iter().flatten().filter(|&(field, value)| *value != asked[field]);
    let different: Vec<_> =
        different.map(|(field, value)| format!("{field} {value}, not {}", asked[field])).collect();
    if !different.is_empty() {
        bail!(AlreadyExists, "table {name:?} already exists with {}", different.join("; "));
    }
    Ok(())
}

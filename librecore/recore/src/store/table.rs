//! A table with its store.

use std::sync::Arc;

use recore_common::trace::{Layer, Span};
use recore_common::{Result, require};
use recore_engine::{Backend, Description, Mutation, Offer, Schema, TableHandle};

use super::{Store, offer};

/// It keeps its store open.
#[derive(Clone)]
pub struct OpenTable {
    store: Arc<Store>,
    handle: Arc<TableHandle>,
}

impl OpenTable {
    pub fn create(
        store: &Arc<Store>,
        name: &str,
        width: usize,
        schema: Schema,
        exist_ok: bool,
    ) -> Result<Self> {
        store.check_open()?;
        Ok(Self { store: store.clone(), handle: store.backend.create_table(name, width, schema, exist_ok)? })
    }

    pub fn find(store: &Arc<Store>, name: &str) -> Result<Self> {
        store.check_open()?;
        let handle = store.backend.open_table(name)?.ok_or_else(|| store.no_table(name))?;
        Ok(Self { store: store.clone(), handle })
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    /// Even if the table was dropped.
    pub fn handle(&self) -> &Arc<TableHandle> {
        &self.handle
    }

    /// The handle, for calls that need not wait for the asynchronous ones.
    pub fn check_alive(&self) -> Result<&Arc<TableHandle>> {
        self.store.check_open()?;
        self.handle.check_alive().map(|()| &self.handle)
    }

    /// Runs `body` once the asynchronous calls before this one have run.
    pub fn enter<R>(&self, body: impl FnOnce(&dyn Backend, &TableHandle) -> Result<R>) -> Result<R> {
        body(self.store.enter()?, self.check_alive()?)
    }

    /// As `enter`, for a mutation. Returns its count.
    pub fn apply<'a>(&'a self, mutation: impl FnOnce(&'a TableHandle) -> Mutation<'a>) -> Result<u64> {
        Ok(self.store.enter()?.apply(mutation(self.check_alive()?))?.count)
    }

    /// As it is now, or as it last was if it has gone.
    pub fn describe(&self) -> Result<Description> {
        match self.check_alive() {
            Ok(table) => self.store.backend.describe(table),
            Err(_) => Ok(self.handle.describe_without_rows()),
        }
    }

    pub fn offer(&self, offer: Offer) -> Result<bool> {
        self.enter(|store, table| offer::take(store, table, offer))
    }

    /// Runs a call that has only keys, in a span.
    pub fn traced<T>(&self, name: &'static str, keys: &[u64], work: impl FnOnce() -> Result<T>) -> Result<T> {
        Span::call(Layer::Binding, name)
            .around_described(|it| it.tables = vec![self.handle.access(keys.len(), keys.len())], work)
    }

    pub fn check_same_store(&self, other: &Self) -> Result<()> {
        let (is_same, names) =
            (Arc::ptr_eq(&self.store, &other.store), (self.handle.name(), other.handle.name()));
        require!(is_same, "one call serves one store, but tables {names:?} are in two");
        Ok(())
    }
}

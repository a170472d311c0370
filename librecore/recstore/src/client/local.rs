//! A key space in a store of this process.

use std::sync::Arc;

use recore_common::Result;
use recore_engine::{Backend, Cursor, Optimizer};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::row_store::{LocalTable, RowStore, refused_update};
use crate::keyspace::{KeySpace, table_name, tables};
use crate::protocol::extension::{ExtRequest, KeyPage, ShardInfo};
use crate::protocol::payload::Item;

/// Gives the store that has the rows when there are no servers.
pub type GetStore = fn() -> Result<Arc<dyn Backend>>;

pub struct Local {
    get_store: GetStore,
    space: KeySpace,
}

impl Local {
    pub fn new(get_store: GetStore) -> Self {
        Self { get_store, space: KeySpace::shared() }
    }

    /// A store on servers knows only the tables that it has asked for.
    fn store_with(&self, width: usize) -> Result<Arc<dyn Backend>> {
        let store = (self.get_store)()?;
        store.open_table(&table_name(width)).map(|_| store)
    }

    fn store_with_all(&self) -> Result<Arc<dyn Backend>> {
        let store = (self.get_store)()?;
        for name in store.stats()?["tables"].as_object().into_iter().flat_map(|tables| tables.keys()) {
            store.open_table(name)?;
        }
        Ok(store)
    }

    fn ask<T: DeserializeOwned>(&self, store: &dyn Backend, ask: ExtRequest) -> Result<T> {
        let answer = self.space.answer(store, ask)?;
        Ok(serde_json::from_value(answer).expect("a request has one kind of answer"))
    }
}

impl RowStore for Local {
    fn describe(&self) -> Value {
        json!({})
    }

    fn has_servers(&self) -> bool {
        false
    }

    fn pads_rows(&self) -> bool {
        false
    }

    fn optimizer(&self) -> Result<Optimizer> {
        Ok(self.space.optimizer)
    }

    fn only_table(&self, width: usize) -> Result<Option<LocalTable>> {
        let store = self.store_with(width)?;
        let only = <[_; 1]>::try_from(tables(&*store)).ok().filter(|[only]| only.width() == width);
        Ok(only.map(|[only]| (store, only)))
    }

    fn get(&self, keys: &[u64], width: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        let take_all = |items: &[Item]| {
            items.iter().enumerate().for_each(|(at, item)| take(at, item.row));
            Ok(())
        };
        self.space.get(&*self.store_with(width)?, keys, |_| Ok(()), take_all)
    }

    fn put(&self, items: &[Item]) -> Result<()> {
        self.space.put(&*(self.get_store)()?, items)
    }

    fn update(&self, name: &str, items: &[Item], lr: f64) -> Result<()> {
        let store = (self.get_store)()?;
        if !self.space.is_registered(&*store, name)? {
            return Err(refused_update(name));
        }
        self.space.update(&*store, items, Some(lr))
    }

    fn register(&self, name: &str, _: usize) -> Result<()> {
        let store = (self.get_store)()?;
        if self.space.is_registered(&*store, name)? { Ok(()) } else { self.space.register(&*store, name) }
    }

    fn clear(&self) -> Result<()> {
        self.space.clear(&*self.store_with_all()?)
    }

    fn metadata(&self, ask: ExtRequest) -> Result<u64> {
        self.ask(&*(self.get_store)()?, ask)
    }

    fn info(&self) -> Result<Vec<ShardInfo>> {
        Ok(vec![self.ask(&*self.store_with_all()?, ExtRequest::Info)?])
    }

    fn list(&self, width: Option<usize>, from: Cursor) -> Result<KeyPage> {
        self.ask(&*(self.get_store)()?, ExtRequest::ListKeys { width, from })
    }
}

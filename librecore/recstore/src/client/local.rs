//! A key space in a store of this process.

use std::sync::Arc;

use recore_common::Result;
use recore_engine::{Backend, Kernels, Lookup, Optimizer, ScanCursor};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{HomeStore, Place, refused_update, rows};
use crate::extension::{Ask, Listing, Survey};
use crate::payload::Item;
use crate::space::{Space, table_name, tables};

pub struct Local {
    home: HomeStore,
    space: Space,
}

impl Local {
    pub fn new(home: HomeStore) -> Self {
        Self { home, space: Space::shared() }
    }

    /// A store on servers knows only the tables that it has asked for.
    fn store_with(&self, width: usize) -> Result<Arc<dyn Backend>> {
        let store = (self.home)()?;
        store.open_table(&table_name(width)).map(|_| store)
    }

    fn whole_store(&self) -> Result<Arc<dyn Backend>> {
        let store = (self.home)()?;
        for name in store.stats()?["tables"].as_object().into_iter().flat_map(|tables| tables.keys()) {
            store.open_table(name)?;
        }
        Ok(store)
    }

    fn ask<T: DeserializeOwned>(&self, store: &dyn Backend, ask: Ask) -> Result<T> {
        self.space
            .answer(store, ask)
            .map(|it| serde_json::from_value(it).expect("an ask has one kind of answer"))
    }
}

impl Place for Local {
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

    /// While all rows have the part's width, it is an ordinary read.
    fn lookup(&self, mut part: Lookup, kernels: Kernels) -> Result<()> {
        let store = self.store_with(part.table.width())?;
        match &tables(&*store)[..] {
            [only] if only.width() == part.table.width() => {
                part.table = only.clone();
                store.lookup(vec![part])
            }
            _ => rows::read(self, part, kernels),
        }
    }

    fn get(&self, keys: &[u64], width: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        self.space.get(
            &*self.store_with(width)?,
            keys,
            |_| Ok(()),
            |items| {
                items.iter().enumerate().for_each(|(at, item)| take(at, item.row));
                Ok(())
            },
        )
    }

    fn put(&self, items: &[Item]) -> Result<()> {
        self.space.put(&*(self.home)()?, items)
    }

    fn update(&self, name: &str, items: &[Item], lr: f64) -> Result<()> {
        let store = (self.home)()?;
        if !self.space.is_registered(&*store, name)? {
            return Err(refused_update(name));
        }
        self.space.update(&*store, items, Some(lr))
    }

    fn register(&self, name: &str, _: usize) -> Result<()> {
        let store = (self.home)()?;
        if self.space.is_registered(&*store, name)? { Ok(()) } else { self.space.register(&*store, name) }
    }

    fn clear(&self) -> Result<()> {
        self.space.clear(&*self.whole_store()?)
    }

    fn note(&self, ask: Ask) -> Result<u64> {
        self.ask(&*(self.home)()?, ask)
    }

    fn survey(&self) -> Result<Vec<Survey>> {
        Ok(vec![self.ask(&*self.whole_store()?, Ask::Survey)?])
    }

    fn list(&self, width: Option<usize>, from: ScanCursor) -> Result<Listing> {
        self.ask(&*(self.home)()?, Ask::List { width, from })
    }
}

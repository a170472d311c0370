//! Which clients have changed each table, so that one can see what a load would erase.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use recore_engine::TableWriter;

use crate::notes::LastChanges;

/// For each table, only this many of the latest are remembered.
const MAX_WRITERS: usize = 16;

pub struct Writers {
    changes: Mutex<LastChanges>,
    connections: Mutex<HashMap<u64, usize>>,
}

impl Writers {
    pub fn new(saved: LastChanges) -> Self {
        Self { changes: saved.into(), connections: Mutex::default() }
    }

    pub fn saved(&self) -> LastChanges {
        self.changes.lock().unwrap().clone()
    }

    pub fn arrive(&self, client: u64) {
        *self.connections.lock().unwrap().entry(client).or_default() += 1;
    }

    pub fn leave(&self, client: u64) {
        let mut connections = self.connections.lock().unwrap();
        if let Some(count @ 2..) = connections.remove(&client) {
            connections.insert(client, count - 1);
        }
    }

    /// A table's times always rise, even if the clock is set back.
    pub fn record<'a>(&self, client: u64, tables: impl IntoIterator<Item = &'a str>) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as u64);
        let mut changes = self.changes.lock().unwrap();
        for table in tables {
            let writers = changes.entry(table.into()).or_default();
            let time = writers.last().map_or(now, |last| now.max(last.1.saturating_add(1)));
            writers.retain(|writer| writer.0 != client);
            writers.drain(..writers.len().saturating_sub(MAX_WRITERS - 1));
            writers.push((client, time));
        }
    }

    pub fn forget(&self, table: &str) {
        self.changes.lock().unwrap().remove(table);
    }

    pub fn of(&self, table: &str, shard: usize) -> Vec<TableWriter> {
        let writers = self.changes.lock().unwrap().get(table).cloned().unwrap_or_default();
        let connections = self.connections.lock().unwrap();
        let writer = |(client, time)| TableWriter {
            client,
            shard,
            time,
            is_connected: connections.contains_key(&client),
        };
        writers.into_iter().map(writer).collect()
    }
}

//! Which clients have changed each table, so that one can see what a load would erase.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use recore_engine::TableWriter;

use crate::metadata::LastWrites;

/// For each table, only this many of the latest are remembered.
const MAX_WRITERS: usize = 16;

pub struct Writers {
    writes: Mutex<LastWrites>,
    connections: Mutex<HashMap<u64, usize>>,
}

impl Writers {
    pub fn new(saved: LastWrites) -> Self {
        Self { writes: saved.into(), connections: Mutex::default() }
    }

    pub fn saved(&self) -> LastWrites {
        self.writes.lock().unwrap().clone()
    }

    pub fn connect(&self, client: u64) {
        *self.connections.lock().unwrap().entry(client).or_default() += 1;
    }

    pub fn disconnect(&self, client: u64) {
        let mut connections = self.connections.lock().unwrap();
        if let Some(count @ 2..) = connections.remove(&client) {
            connections.insert(client, count - 1);
        }
    }

    /// A table's times always rise, even if the clock is set back.
    pub fn record<'a>(&self, client: u64, tables: impl IntoIterator<Item = &'a str>) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as u64);
        let mut writes = self.writes.lock().unwrap();
        for table in tables {
            let writers = writes.entry(table.into()).or_default();
            let time = writers.last().map_or(now, |last| now.max(last.1.saturating_add(1)));
            writers.retain(|writer| writer.0 != client);
            writers.drain(..writers.len().saturating_sub(MAX_WRITERS - 1));
            writers.push((client, time));
        }
    }

    pub fn forget(&self, table: &str) {
        self.writes.lock().unwrap().remove(table);
    }

    pub fn of(&self, table: &str, shard: usize) -> Vec<TableWriter> {
        let writers = self.writes.lock().unwrap().get(table).cloned().unwrap_or_default();
        let connections = self.connections.lock().unwrap();
        let is_connected = |client| connections.contains_key(&client);
        let writer = |(client, time)| TableWriter { client, shard, time, is_connected: is_connected(client) };
        writers.into_iter().map(writer).collect()
    }
}

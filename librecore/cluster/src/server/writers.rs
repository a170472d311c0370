//! Which clients have changed each table, so that one can see what a load would erase.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use recore_engine::TableWriter;

use crate::wire::LastWrites;

/// For each table, only this many of the latest are remembered.
const MAX_WRITERS: usize = 16;

/// A table, with its latest client and that one's time, or with none if it was dropped.
pub type WriterChange = (String, Option<(u64, u64)>);

pub struct Writers {
    writes: Mutex<LastWrites>,
    /// Those that the log has yet to be told of, if there is one.
    unlogged: Mutex<Option<Vec<WriterChange>>>,
    connections: Mutex<HashMap<u64, usize>>,
}

impl Writers {
    pub fn new(saved: LastWrites, is_logged: bool) -> Self {
        Self {
            writes: saved.into(),
            unlogged: is_logged.then(Vec::new).into(),
            connections: Mutex::default(),
        }
    }

    pub fn restore(&self, saved: LastWrites) {
        *self.writes.lock().unwrap() = saved;
    }

    pub fn take_unlogged(&self) -> Vec<WriterChange> {
        self.unlogged.lock().unwrap().as_mut().map(std::mem::take).unwrap_or_default()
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
            let last = writes.get(table).and_then(|writers| writers.last());
            let time = last.map_or(now, |last| now.max(last.1.saturating_add(1)));
            self.change(&mut writes, (table.into(), Some((client, time))));
        }
    }

    pub fn forget(&self, table: &str) {
        self.change(&mut self.writes.lock().unwrap(), (table.into(), None));
    }

    fn change(&self, writes: &mut LastWrites, change: WriterChange) {
        self.unlogged.lock().unwrap().iter_mut().for_each(|unlogged| unlogged.push(change.clone()));
        apply(writes, change);
    }

    pub fn replay(&self, change: WriterChange) {
        apply(&mut self.writes.lock().unwrap(), change);
    }

    pub fn of(&self, table: &str, shard: usize) -> Vec<TableWriter> {
        let writers = self.writes.lock().unwrap().get(table).cloned().unwrap_or_default();
        let connections = self.connections.lock().unwrap();
        let is_connected = |client| connections.contains_key(&client);
        let writer = |(client, time)| TableWriter { client, shard, time, is_connected: is_connected(client) };
        writers.into_iter().map(writer).collect()
    }
}

fn apply(writes: &mut LastWrites, (table, latest): WriterChange) {
    let Some((client, time)) = latest else { return drop(writes.remove(&table)) };
    let writers = writes.entry(table).or_default();
    writers.retain(|writer| writer.0 != client);
    writers.drain(..writers.len().saturating_sub(MAX_WRITERS - 1));
    writers.push((client, time));
}

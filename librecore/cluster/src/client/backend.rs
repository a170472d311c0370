//! A store's calls, as the client makes them.

use std::sync::Arc;

use recore_common::{Result, bail, error};
use recore_engine::{
    Backend, Checkpoint, Description, Disk, Engine, Gradients, Label, Lookup, Position, Scanned, Schema,
    Table, TableStats, Write, Writer,
};
use serde_json::{Map, Value};

use super::Client;
use crate::wire::{Alter, Ask, Kind, Listing};

impl Scanned for Client {
    fn list_keys(&self, table: &Table, from: Position, keys: &mut Vec<u64>) -> Result<Option<Position>> {
        self.call(|| {
            table.check_alive()?;
            let listing: Listing =
                self.ask_one(&mut self.lane(), from.shard, &Ask::List { table: table.name().into(), from })?;
            keys.extend(listing.keys);
            let next_shard =
                || Some(from.shard + 1).filter(|shard| self.shards().contains(shard)).map(Position::of_shard);
            Ok(listing.next.filter(|next| next.shard == from.shard).or_else(next_shard))
        })
    }

    fn look(&self, parts: Vec<Lookup>) -> Result<()> {
        self.call(|| self.read(parts, true))
    }
}

impl Backend for Client {
    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn stats(&self) -> Result<Map<String, Value>> {
        self.store_stats()
    }

    fn memory(&self) -> Result<Vec<Map<String, Value>>> {
        Ok(self.poll_shards())
    }

    fn check_writable(&self) -> Result<()> {
        if self.is_read_only() {
            bail!(ReadOnly, "the token allows only reading, so the store cannot be changed");
        }
        Ok(())
    }

    fn check_finished(&self) -> Result<()> {
        self.check_unfinished(|_| false)
    }

    fn flush(&self) -> Result<()> {
        self.call(|| {
            self.finish_all()?;
            if self.loss().is_none() {
                self.check_not_undone()?;
            }
            self.send_rates()
        })
    }

    fn close(&self, saves: bool) -> Result<()> {
        if saves {
            self.finish_all()?;
            // Servers that have gone must not keep a client from closing.
            _ = self.send_rates();
        }
        self.engine.close(false).map(|()| self.disconnect())
    }

    fn create_table(&self, name: &str, width: usize, schema: Schema, exist_ok: bool) -> Result<Arc<Table>> {
        self.call(|| self.create(name, width, schema, exist_ok))
    }

    fn table(&self, name: &str) -> Result<Option<Arc<Table>>> {
        self.find(name)
    }

    fn drop_table(&self, name: &str) -> Result<bool> {
        self.call(|| self.remove(name))
    }

    fn configure(&self, table: &Table, edit: &dyn Fn(Schema) -> Result<Schema>) -> Result<()> {
        self.call(|| self.reconfigure(table, edit))
    }

    fn describe(&self, table: &Table) -> Result<Description> {
        self.refresh_table(table)
    }

    fn table_stats(&self, table: &Table) -> Result<TableStats> {
        self.call(|| {
            table.check_alive()?;
            let shards = self.ask_all(&mut self.lane(), &Ask::TableStats { table: table.name().into() })?;
            Ok(self.total(table.name(), shards).expect("there is a shard"))
        })
    }

    fn client(&self) -> Option<u64> {
        Some(self.id)
    }

    fn writers(&self, table: &Table) -> Result<Vec<Writer>> {
        let shards: Vec<Vec<Writer>> =
            self.ask_all(&mut self.lane(), &Ask::Writers { table: table.name().into() })?;
        Ok(shards.concat())
    }

    fn row_count(&self, table: &Table) -> Result<u64> {
        self.table_stats(table).map(|stats| stats.rows)
    }

    fn steps(&self, table: &Table) -> Result<u64> {
        self.table_stats(table).map(|stats| stats.steps)
    }

    fn set_steps(&self, table: &Table, steps: u64) -> Result<()> {
        self.engine.set_steps(table, steps)?;
        self.call(|| self.alter(&Alter::SetSteps { name: table.name().into(), steps })).map(drop)
    }

    fn lookup(&self, parts: Vec<Lookup>) -> Result<()> {
        self.call(|| self.read(parts, false))
    }

    fn contains(&self, table: &Table, keys: &[u64], found: &mut [u8]) -> Result<()> {
        self.call(|| self.read_keys(Kind::Contains, table, keys, found))
    }

    fn prefetch(&self, table: &Arc<Table>, keys: &[u64]) -> Result<()> {
        let is_of_use = self.greetings().iter().any(|it| it.is_tiered);
        self.call(|| self.read_keys(Kind::Prefetch, table, if is_of_use { keys } else { &[] }, &mut []))
    }

    fn write(&self, parts: Vec<Write>) -> Result<()> {
        self.call(|| self.write_rows(&parts))
    }

    fn update(&self, parts: Vec<Gradients>) -> Result<()> {
        self.call(|| self.take_steps(&parts))
    }

    fn accumulate(&self, parts: Vec<Gradients>) -> Result<()> {
        self.check_writable()?;
        match self.options.ranks {
            // The other ranks must hear of a gradient that is not finite, so it is kept for the step.
            Some(_) => self.engine.gather(parts, |_, _| Ok(())),
            None => self.engine.accumulate(parts),
        }
    }

    fn step(&self, tables: &[Arc<Table>], keeps: bool) -> Result<()> {
        self.call(|| self.step_gathered(tables, keeps))
    }

    fn gradient_norm(&self, tables: &[Arc<Table>], order: f64) -> Result<f64> {
        let scale = self.options.gradient_scale.unwrap_or(1.0).abs();
        match self.options.ranks {
            Some(_) => self.call(|| self.joint_norm(tables, order)),
            None => self.engine.gradient_norm(tables, order).map(|norm| f64::from(norm as f32 * scale)),
        }
    }

    fn delete(&self, table: &Table, keys: &[u64]) -> Result<u64> {
        self.call(|| self.delete_rows(table, keys))
    }

    fn clear(&self, table: &Table) -> Result<()> {
        table.check_alive()?;
        self.call(|| self.alter(&Alter::Clear { name: table.name().into() }))?;
        self.engine.clear(table)
    }

    fn check_can_checkpoint(&self) -> Result<()> {
        self.check_directories().and(self.check_writable())
    }

    fn checkpoint(&self, label: Label, begun: &mut dyn FnMut(Checkpoint)) -> Result<()> {
        self.call(|| self.take_checkpoint(label, begun))
    }

    fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        Ok(self.catalog()?.checkpoints)
    }

    fn current_checkpoint(&self) -> Result<Option<Checkpoint>> {
        self.check_directories().map_or(Ok(None), |()| Ok(self.catalog()?.head().cloned()))
    }

    fn roll_back(&self, which: &str) -> Result<()> {
        self.roll_back_to(which)
    }

    fn refresh(&self) -> Result<bool> {
        Err(error!(InvalidArgument, "a store on servers is always up to date, so it has nothing to refresh"))
    }

    fn drop_checkpoint(&self, which: &str) -> Result<()> {
        self.drop_listed(which)
    }

    fn copy_checkpoint(&self, which: Option<&str>, disk: Arc<dyn Disk>) -> Result<()> {
        self.download(which, disk)
    }

    fn compact(&self) -> Result<()> {
        self.call(|| self.compact_shards())
    }
}

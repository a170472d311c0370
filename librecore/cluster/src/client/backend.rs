//! A store's calls, as the client makes them.

use std::sync::Arc;

use recore_common::{Result, bail, error};
use recore_engine::{
    Applied, Backend, Catalog, Checkpoint, Checkpoints, Description, Disk, Exec, Label, Lookup, Mutation,
    ScanCursor, Shards, TableHandle, TableMap, TableStats, TableWriter, pending_norm,
};
use serde_json::{Map, Value};

use super::Client;
use crate::wire::{Alter, Ask, Kind, Listing};

impl Backend for Client {
    fn tables(&self) -> &TableMap {
        &self.tables
    }

    fn exec(&self) -> &Exec {
        &self.exec
    }

    fn open_table(&self, name: &str) -> Result<Option<Arc<TableHandle>>> {
        self.find(name)
    }

    fn describe(&self, table: &TableHandle) -> Result<Description> {
        self.refresh_table(table)
    }

    fn table_stats(&self, table: &TableHandle) -> Result<TableStats> {
        self.call(|| {
            table.check_alive()?;
            let shards = self.ask_all(&mut self.lane(), &Ask::TableStats { table: table.name().into() })?;
            Ok(self.total(table.name(), shards).expect("there is a shard"))
        })
    }

    fn stats(&self) -> Result<Map<String, Value>> {
        self.store_stats()
    }

    fn lookup(&self, parts: Vec<Lookup>) -> Result<()> {
        self.call(|| self.read(parts))
    }

    fn contains(&self, table: &TableHandle, keys: &[u64], found: &mut [u8]) -> Result<()> {
        self.call(|| self.read_keys(Kind::Contains, table, keys, found))
    }

    fn prefetch(&self, table: &Arc<TableHandle>, keys: &[u64]) -> Result<()> {
        let is_of_use = self.greetings().iter().any(|it| it.is_tiered);
        self.call(|| self.read_keys(Kind::Prefetch, table, if is_of_use { keys } else { &[] }, &mut []))
    }

    fn list_keys(
        &self,
        table: &TableHandle,
        from: ScanCursor,
        keys: &mut Vec<u64>,
    ) -> Result<Option<ScanCursor>> {
        self.call(|| {
            table.check_alive()?;
            let listing: Listing =
                self.ask_one(&mut self.lane(), from.shard, &Ask::List { table: table.name().into(), from })?;
            keys.extend(listing.keys);
            let next_shard = || {
                Some(from.shard + 1).filter(|shard| self.shards().contains(shard)).map(ScanCursor::of_shard)
            };
            Ok(listing.next.filter(|next| next.shard == from.shard).or_else(next_shard))
        })
    }

    fn check_writable(&self) -> Result<()> {
        if self.is_read_only() {
            bail!(ReadOnly, "the token allows only reading, so the store cannot be changed");
        }
        Ok(())
    }

    fn apply(&self, mutation: Mutation) -> Result<Applied> {
        if let Mutation::SetRate(table, lr) = mutation {
            // The next step or checkpoint brings it to the servers.
            return table.set_lr(lr).map(|_| Applied::default());
        }
        self.call(|| match mutation {
            Mutation::Write(parts) => self.write_rows(&parts).map(Into::into),
            Mutation::Update(parts) => self.take_steps(&parts).map(Into::into),
            Mutation::Step { tables, keeps } => self.step_gathered(tables, keeps).map(Into::into),
            Mutation::Delete(table, keys) => self.delete_rows(table, keys).map(Into::into),
            Mutation::Clear(table) => {
                table.check_alive()?;
                self.alter(&Alter::Clear { name: table.name().into() }).map(|_| table.clear_pending().into())
            }
            Mutation::SetSteps(table, steps) => {
                table.set_steps(steps)?;
                self.alter(&Alter::SetSteps { name: table.name().into(), steps }).map(|_| Applied::default())
            }
            Mutation::CreateTable { name, width, schema, exist_ok } => {
                self.create(name, width, schema, exist_ok).map(Into::into)
            }
            Mutation::Configure(table, edit) => self.reconfigure(table, Some(&edit)).map(Into::into),
            Mutation::DropTable(name) => self.remove(name).map(Into::into),
            Mutation::SkipStep(_) | Mutation::SetRate(..) => {
                bail!(InvalidArgument, "only a shard skips a step")
            }
        })
    }

    fn close(&self, saves: bool) -> Result<()> {
        if saves {
            self.finish_all()?;
            // Servers that have gone must not keep a client from closing.
            _ = self.send_rates();
        }
        self.tables.close();
        self.disconnect();
        Ok(())
    }

    fn checkpoints(&self) -> Result<&dyn Checkpoints> {
        Ok(self)
    }

    fn shards(&self) -> Option<&dyn Shards> {
        Some(self)
    }
}

impl Shards for Client {
    fn client_id(&self) -> u64 {
        self.id
    }

    fn writers(&self, table: &TableHandle) -> Result<Vec<TableWriter>> {
        let shards: Vec<Vec<TableWriter>> =
            self.ask_all(&mut self.lane(), &Ask::Writers { table: table.name().into() })?;
        Ok(shards.concat())
    }

    fn poll_stats(&self) -> Vec<Map<String, Value>> {
        self.poll_shards()
    }

    fn is_rank(&self) -> bool {
        self.options.ranks.is_some()
    }

    fn gradient_norm(&self, tables: &[Arc<TableHandle>], order: f64) -> Result<f64> {
        let scale = self.options.gradient_scale.unwrap_or(1.0).abs();
        match self.options.ranks {
            Some(_) => self.call(|| self.joint_norm(tables, order)),
            None => pending_norm(&self.exec, tables, order).map(|norm| f64::from(norm as f32 * scale)),
        }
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
}

impl Checkpoints for Client {
    fn check_can_take(&self) -> Result<()> {
        self.check_directories().and(self.check_writable())
    }

    fn take(&self, label: Label, begun: &mut dyn FnMut(Checkpoint)) -> Result<()> {
        self.call(|| self.take_checkpoint(label, begun))
    }

    fn catalog(&self) -> Result<Catalog> {
        self.catalog()
    }

    fn current(&self) -> Result<Option<Checkpoint>> {
        self.check_directories().map_or(Ok(None), |()| Ok(self.catalog()?.head().cloned()))
    }

    fn roll_back(&self, which: &str) -> Result<()> {
        self.roll_back_to(which)
    }

    fn refresh(&self) -> Result<bool> {
        Err(error!(InvalidArgument, "a store on servers is always up to date, so it has nothing to refresh"))
    }

    fn remove(&self, which: &str) -> Result<()> {
        self.drop_listed(which)
    }

    fn copy(&self, which: Option<&str>, disk: Arc<dyn Disk>) -> Result<()> {
        self.download(which, disk)
    }

    fn compact(&self) -> Result<()> {
        self.call(|| self.compact_shards())
    }
}

//! A store's calls, as the client makes them.

use std::sync::Arc;

use recore_common::{Result, bail};
use recore_engine::{
    Applied, Backend, Catalog, ChangePosition, Changes, Checkpoint, CheckpointReader, Checkpoints, Cursor,
    Description, Disk, Exec, JsonObject, Label, Lookup, Mutation, Shards, TableHandle, TableMap, TableStats,
    TableWriter, check_mask,
};

use super::Client;
use super::control::{ClusterLock, checkpoints, listing, stats};
use crate::wire::{ControlRequest, Ddl, Kind, ShardStatus, malformed};

impl Backend for Client {
    fn tables(&self) -> &TableMap {
        self.schemas.tables()
    }

    fn exec(&self) -> &Exec {
        self.data.exec()
    }

    fn open_table(&self, name: &str) -> Result<Option<Arc<TableHandle>>> {
        self.schemas.open(name)
    }

    fn describe(&self, table: &TableHandle) -> Result<Description> {
        self.schemas.describe(table)
    }

    fn table_stats(&self, table: &TableHandle) -> Result<TableStats> {
        let request = ControlRequest::TableStats { table: table.name().into() };
        let shards = self.call(|| table.check_alive().and_then(|()| self.cluster.request_all(&request)))?;
        Ok(stats::of_table(self.tables(), table.name(), shards))
    }

    fn stats(&self) -> Result<JsonObject> {
        stats::of_store(&self.cluster, self.tables())
    }

    fn lookup(&self, parts: Vec<Lookup>) -> Result<()> {
        self.call(|| self.data.read(parts))
    }

    fn contains(&self, table: &TableHandle, keys: &[u64], found: &mut [u8]) -> Result<()> {
        check_mask(found, keys.len())?;
        self.call(|| self.data.probe(Kind::Contains, table, keys, found))
    }

    fn prefetch(&self, table: &Arc<TableHandle>, keys: &[u64]) -> Result<()> {
        let is_useful = self.cluster.membership().servers().iter().any(|it| it.is_tiered);
        self.call(|| self.data.probe(Kind::Prefetch, table, if is_useful { keys } else { &[] }, &mut []))
    }

    fn list_keys(&self, table: &TableHandle, from: Cursor, keys: &mut Vec<u64>) -> Result<Option<Cursor>> {
        self.call(|| {
            table.check_alive().and_then(|()| listing::list_keys(&self.cluster, table.name(), from, keys))
        })
    }

    fn changes(&self, asked: &[(&TableHandle, &[ChangePosition])], lists_keys: bool) -> Result<Vec<Changes>> {
        asked.iter().try_for_each(|(table, _)| table.check_alive())?;
        let tables = asked.iter().map(|(table, from)| (table.name().into(), from.to_vec())).collect();
        let request = ControlRequest::Changes { tables, lists_keys };
        let mut session = self.cluster.session();
        let shards: Vec<Vec<Changes>> = self.call(|| self.cluster.request_all_on(&mut session, &request))?;
        let merge = |all: Vec<Changes>, more| all.into_iter().zip(more).map(|(a, b)| a.merge(b)).collect();
        let all = shards.into_iter().reduce(merge).filter(|all| all.len() == asked.len());
        let mut all = all.ok_or_else(|| malformed("length"))?;
        // Each server counts the partitions that it is the primary of, which a new map changes.
        if let Some(marker) = session.view.map().map(|map| ChangePosition::marker(map.epoch)) {
            for (changes, (_, from)) in all.iter_mut().zip(asked) {
                changes.end.push(marker);
                if !from.contains(&marker) {
                    (changes.count, changes.keys) = (None, None);
                }
            }
        }
        Ok(all)
    }

    fn check_writable(&self) -> Result<()> {
        self.cluster.membership().check_writable()
    }

    fn apply(&self, mutation: Mutation) -> Result<Applied> {
        if let Mutation::SetRate(table, lr) = mutation {
            // The next step or checkpoint takes it to the servers.
            return table.set_lr(lr).map(|_| Applied::default());
        }
        self.call(|| match mutation {
            Mutation::Write(parts) => self.data.write(&parts).map(Into::into),
            Mutation::Update(parts) => self.data.update(&parts).map(Into::into),
            Mutation::Step { tables, keeps } => self.data.step(tables, keeps).map(Into::into),
            Mutation::Delete(table, keys) => self.data.delete(table, keys).map(Into::into),
            Mutation::Clear(table) => {
                table.check_alive()?;
                self.retry_log.submit_ddl(&Ddl::Clear { name: table.name().into() })?;
                table.clear_pending();
                Ok(Applied::default())
            }
            Mutation::SetSteps(table, steps) => {
                let ddl = Ddl::SetSteps { name: table.name().into(), steps };
                table.set_steps(steps).and_then(|()| self.retry_log.submit_ddl(&ddl)).map(|_| ().into())
            }
            Mutation::CreateTable { name, width, schema, exist_ok } => {
                self.schemas.create(Description::new(name, width, schema), exist_ok).map(Into::into)
            }
            Mutation::Configure(table, edit) => self.schemas.configure(table, Some(&edit)).map(Into::into),
            Mutation::DropTable(name) => self.schemas.drop_table(name).map(Into::into),
            Mutation::SkipStep(_) | Mutation::SetRate(..) | Mutation::Import(..) => {
                bail!(InvalidArgument, "only a shard skips a step, or imports records")
            }
        })
    }

    fn close(&self, saves: bool) -> Result<()> {
        if saves {
            self.retry_log.finish_all()?;
            // Servers that have gone must not keep a client from closing.
            _ = self.schemas.sync_rates();
        }
        self.tables().close();
        self.retry_log.clear();
        self.cluster.close();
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
        self.cluster.client_id()
    }

    fn writers(&self, table: &TableHandle) -> Result<Vec<TableWriter>> {
        let request = ControlRequest::Writers { table: table.name().into() };
        Ok(self.cluster.request_all::<Vec<TableWriter>>(&request)?.concat())
    }

    fn poll_stats(&self) -> Vec<JsonObject> {
        self.cluster.poll_stats()
    }

    fn is_rank(&self) -> bool {
        self.cluster.rank().is_some()
    }

    fn epoch(&self) -> u64 {
        self.cluster.consistency().epoch()
    }

    fn gradient_scale(&self) -> f32 {
        self.data.gradient_scale()
    }

    fn gradient_norm(&self, tables: &[Arc<TableHandle>], order: f64) -> Result<f64> {
        match self.is_rank() {
            true => self.call(|| self.data.group_norm(tables, order)),
            false => self.data.local_norm(tables, order),
        }
    }

    fn check_finished(&self) -> Result<()> {
        self.retry_log.check_empty()
    }

    fn flush(&self) -> Result<()> {
        self.call(|| {
            self.retry_log.finish_all()?;
            if self.cluster.consistency().loss().is_none() {
                self.cluster.consistency().check_not_undone()?;
            }
            self.schemas.sync_rates()
        })
    }
}

impl Checkpoints for Client {
    fn check_can_take(&self) -> Result<()> {
        self.cluster.check_can_checkpoint()
    }

    fn take(&self, label: Label, begun: &mut dyn FnMut(Checkpoint)) -> Result<()> {
        self.call(|| self.take_checkpoint(label, begun))
    }

    fn catalog(&self) -> Result<Catalog> {
        checkpoints::catalog(&self.cluster)
    }

    fn current(&self) -> Result<Option<Checkpoint>> {
        let has_checkpoints = self.cluster.check_directories();
        has_checkpoints.map_or(Ok(None), |()| Ok(self.catalog()?.head().cloned()))
    }

    fn roll_back(&self, which: &str) -> Result<()> {
        self.check_can_take()?;
        checkpoints::roll_back(&self.cluster, &self.retry_log, which)?;
        self.schemas.reload()
    }

    fn refresh(&self) -> Result<bool> {
        bail!(InvalidArgument, "a store on servers is always up to date, so it has nothing to refresh")
    }

    fn remove(&self, which: &str) -> Result<()> {
        self.check_can_take()?;
        let request = ControlRequest::DropCheckpoint { uid: self.catalog()?.find(which)?.uid.clone() };
        ClusterLock::run(&self.cluster, |lock| lock.commit(&request))
    }

    fn open(&self, which: Option<&str>) -> Result<CheckpointReader> {
        checkpoints::open(&self.cluster, which)
    }

    fn copy(&self, which: Option<&str>, disk: Arc<dyn Disk>) -> Result<()> {
        checkpoints::download(&self.cluster, which, disk)
    }

    fn compact(&self) -> Result<()> {
        self.call(|| {
            self.check_can_take()?;
            let shards: Vec<ShardStatus> = self.cluster.request_all(&ControlRequest::Status)?;
            if shards.iter().any(|it| it.is_changed) {
                self.take_checkpoint(Label::default(), &mut drop)?;
            }
            ClusterLock::run(&self.cluster, |lock| lock.all(&ControlRequest::Compact))
        })
    }
}

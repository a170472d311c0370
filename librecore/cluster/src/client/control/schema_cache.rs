//! The client's table handles, kept up to date with the servers' tables.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use recore_common::{Error, Result, Status};
use recore_engine::{Description, Schema, SchemaEdit, TableHandle, TableMap, discard_pending};

use super::lock::ClusterLock;
use crate::client::connection::{Cluster, RetryLog};
use crate::wire::{ControlRequest, Ddl};

pub struct SchemaCache {
    cluster: Arc<Cluster>,
    retry_log: Arc<RetryLog>,
    tables: TableMap,
    /// Held from asking about a table to adopting the reply, so that no older reply comes after a newer.
    updating: Mutex<()>,
    /// Each table's base learning rate, as the servers last gave or got it outside a step.
    synced_rates: Mutex<BTreeMap<String, f64>>,
}

impl SchemaCache {
    pub fn new(cluster: Arc<Cluster>, retry_log: Arc<RetryLog>) -> Self {
        let (tables, updating, synced_rates) = Default::default();
        Self { cluster, retry_log, tables, updating, synced_rates }
    }

    pub fn tables(&self) -> &TableMap {
        &self.tables
    }

    /// Ops look their table up at every call, so a confirmed one takes no request.
    pub fn open(&self, name: &str) -> Result<Option<Arc<TableHandle>>> {
        let pool = self.cluster.pool();
        if let Some(table) = self.tables.get(name).filter(|_| pool.is_confirmed(name)) {
            return Ok(Some(table));
        }
        let (_updating, mut session) = (self.updating.lock().unwrap(), self.cluster.session());
        let request = ControlRequest::Describe { table: name.into(), watches: true };
        let described: Option<Description> = self.cluster.request_leader(&mut session, &request)?;
        pool.begin_watch(&mut session);
        Ok(self.adopt(name, described.as_ref())?.inspect(|_| pool.confirm(name)))
    }

    pub fn create(&self, new: Description, exist_ok: bool) -> Result<Arc<TableHandle>> {
        new.check()?;
        let name = &new.name;
        let _updating = self.updating.lock().unwrap();
        // Another client may be half way through creating it.
        let found: Vec<Option<Description>> = self.cluster.request_all(&ControlRequest::describe(name))?;
        if found.iter().all(Option::is_some) && self.retry_log.check_empty().is_ok() {
            self.adopt(name, found[0].as_ref())?;
            return self.tables.create(&new, exist_ok);
        }
        if found[0].is_none() {
            self.adopt(name, None)?;
            if found.iter().any(Option::is_some) && self.cluster.registry().is_none() {
                self.drop_leftover(name)?;
            }
        }
        let Description { width, schema: Schema { settings, inherits, dense_keys, .. }, .. } = new;
        let create = Ddl::CreateTable { name: name.into(), width, settings, inherits, dense_keys, exist_ok };
        self.retry_log.submit_ddl(&create)?;
        // Another client may have created it first, and configured it since.
        let created = if exist_ok { self.fetch(name)? } else { None };
        self.adopt(name, created.as_ref().or(Some(&new))).map(|table| table.expect("it was described"))
    }

    /// Finishes the dropping of a table that a client left half done, so that its rows cannot come back.
    fn drop_leftover(&self, name: &str) -> Result<()> {
        ClusterLock::run(&self.cluster, |lock| {
            self.cluster.check_consistent().and_then(|()| lock.pause())?;
            match lock.one::<Option<Description>>(0, &ControlRequest::describe(name))? {
                None => lock.all(&ControlRequest::DropLeftover { table: name.into() }),
                Some(_) => Ok(()),
            }
        })
    }

    /// Returns 1 if it existed.
    pub fn drop_table(&self, name: &str) -> Result<u64> {
        let _updating = self.updating.lock().unwrap();
        let existed = self.retry_log.submit_ddl(&Ddl::DropTable { name: name.into() })?;
        self.adopt(name, None).map(|_| existed)
    }

    /// With or without an edit, it finishes any that reached only some shards.
    pub fn configure(&self, table: &TableHandle, edit: Option<&SchemaEdit>) -> Result<()> {
        let (_updating, deadline, name) =
            (self.updating.lock().unwrap(), self.cluster.deadline(), table.name());
        loop {
            let shards: Vec<Option<Description>> =
                self.cluster.request_all(&ControlRequest::describe(name))?;
            self.adopt(name, shards[0].as_ref()).and_then(|_| table.check_alive())?;
            // Another client may have set the base rate, which raises no revision. An edit must not undo that.
            let lr = table.schema().lr;
            let newer =
                shards[0].as_ref().filter(|it| self.synced_rate(name) == Some(lr) && it.schema.lr != lr);
            newer.map_or(Ok(()), |it| self.set_schema(table, it.schema))?;
            let old = table.schema();
            let schema = edit.map_or(Ok(old), |edit| old.edited(name, edit))?;
            if schema == old && shards.iter().flatten().all(|it| it.schema.revision >= old.revision) {
                return Ok(());
            }
            Description::new(name, table.width(), schema).check()?;
            match self.retry_log.submit_ddl(&Ddl::Configure { name: name.into(), schema }) {
                Err(Error { status: Status::AlreadyExists, .. }) if Instant::now() < deadline => {}
                Ok(_) if schema != old => return self.set_schema(table, schema),
                result => return result.map(drop),
            }
        }
    }

    /// As shard 0 has it, which `table` then does too.
    pub fn describe(&self, table: &TableHandle) -> Result<Description> {
        let _updating = self.updating.lock().unwrap();
        let described = self.fetch(table.name())?;
        self.adopt(table.name(), described.as_ref())?;
        let own = table.describe_without_rows();
        Ok(match described.filter(|_| table.check_alive().is_ok()) {
            Some(described) => Description { schema: own.schema, ..described },
            None => own,
        })
    }

    /// After a rollback.
    pub fn reload(&self) -> Result<()> {
        let _updating = self.updating.lock().unwrap();
        for name in self.tables.all().iter().map(|table| table.name()) {
            let described = self.fetch(name)?;
            if let Some((table, described)) = self.adopt(name, described.as_ref())?.zip(described) {
                self.set_schema(&table, described.schema)?;
                table.forget_optimizers();
                discard_pending(&[table])?;
            }
        }
        Ok(())
    }

    fn fetch(&self, name: &str) -> Result<Option<Description>> {
        self.cluster.request_leader(&mut self.cluster.session(), &ControlRequest::describe(name))
    }

    /// Returns the handle for the servers' table of that name, and invalidates any that stood for another.
    fn adopt(&self, name: &str, described: Option<&Description>) -> Result<Option<Arc<TableHandle>>> {
        described.map_or(Ok(()), Description::check)?;
        if let Some((table, described)) = self.tables.get(name).zip(described)
            && table.width() == described.width
            && table.schema().is_of_same_table(&described.schema)
        {
            return self.catch_up(&table, described.schema).map(|()| Some(table));
        }
        self.tables.remove(name);
        self.synced_rates.lock().unwrap().remove(name);
        let Some(&Description { width, schema, .. }) = described else { return Ok(None) };
        let table = self.tables.create(&Description::new(name, width, schema), false)?;
        self.set_schema(&table, schema).map(|()| Some(table))
    }

    /// A base rate that was set here, and has yet to reach the servers, stays.
    fn catch_up(&self, table: &TableHandle, schema: Schema) -> Result<()> {
        let own = table.schema();
        if (own.revision, own.settings) == (schema.revision, schema.settings) {
            return Ok(());
        }
        let is_unsynced = self.synced_rate(table.name()) != Some(own.lr);
        self.set_schema(table, schema)?;
        let is_own_newer = is_unsynced && own.settings.optimizer.lr() == schema.settings.optimizer.lr();
        if is_own_newer || !own.inherits.lr && schema.inherits.lr && own.inherits.optimizer {
            table.set_lr(own.lr)?;
        }
        Ok(())
    }

    /// It is what the servers have.
    fn set_schema(&self, table: &TableHandle, schema: Schema) -> Result<()> {
        self.synced_rates.lock().unwrap().insert(table.name().into(), schema.lr);
        table.set_schema(schema)
    }

    fn synced_rate(&self, name: &str) -> Option<f64> {
        self.synced_rates.lock().unwrap().get(name).copied()
    }

    /// A step is about to give the servers this base rate, but may fail.
    pub fn record_step_rate(&self, table: &TableHandle, lr: f64) {
        let mut synced = self.synced_rates.lock().unwrap();
        synced.get(table.name()).is_some_and(|&it| it != lr).then(|| synced.remove(table.name()));
    }

    /// A step carries its base rate. This sends those that have been set since, so that checkpoints have them.
    pub fn sync_rates(&self) -> Result<()> {
        let (tables, synced) = (self.tables.all(), self.synced_rates.lock().unwrap().clone());
        let rates = tables.iter().map(|table| (table.name().to_owned(), table.schema().lr));
        let rates = BTreeMap::from_iter(rates.filter(|(name, lr)| synced.get(name) != Some(lr)));
        if !rates.is_empty() && self.cluster.membership().check_writable().is_ok() {
            match self.cluster.registry() {
                Some(_) => _ = self.retry_log.submit_ddl(&Ddl::SetRates { rates: rates.clone() })?,
                None => {
                    _ = self.cluster.request_all::<()>(&ControlRequest::SetRates { rates: rates.clone() })?
                }
            }
            self.synced_rates.lock().unwrap().extend(rates);
        }
        Ok(())
    }
}

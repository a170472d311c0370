//! The client's table handles, kept in step with the servers' own.

use std::collections::BTreeMap;
use std::sync::Arc;

use recore_common::Result;
use recore_engine::{Description, Schema, TableHandle, TableStats, discard_pending};
use serde_json::{Map, Value, json};

use super::Client;
use super::lane::Lane;
use crate::wire::{self, Alter, Ask};

impl Client {
    /// Gives the client's table for the servers' one of that name, and ends any that stood for another.
    pub(super) fn adopt(
        &self,
        name: &str,
        described: Option<&Description>,
    ) -> Result<Option<Arc<TableHandle>>> {
        described.map_or(Ok(()), Description::check)?;
        if let Some((table, described)) = self.tables.get(name).zip(described)
            && table.width() == described.width
            && table.schema().is_of_same_table(&described.schema)
        {
            return self.catch_up(&table, described.schema).map(|()| Some(table));
        }
        self.tables.remove(name);
        self.agreed_rates.lock().unwrap().remove(name);
        let Some(&Description { width, schema, .. }) = described else { return Ok(None) };
        let table = self.tables.create(&Description::new(name, width, schema), false)?;
        self.take_schema(&table, schema).map(|()| Some(table))
    }

    /// A base rate that was set here, and that the servers have yet to hear of, stays.
    fn catch_up(&self, table: &TableHandle, schema: Schema) -> Result<()> {
        let own = table.schema();
        if (own.revision, own.settings) == (schema.revision, schema.settings) {
            return Ok(());
        }
        let agreed = self.agreed_rates.lock().unwrap().get(table.name()).copied();
        self.take_schema(table, schema)?;
        let is_own_newer =
            agreed != Some(own.lr) && own.settings.optimizer.lr() == schema.settings.optimizer.lr();
        if is_own_newer || !own.inherits.lr && schema.inherits.lr && own.inherits.optimizer {
            table.set_lr(own.lr)?;
        }
        Ok(())
    }

    /// Another client may have set the base rate, which raises no revision. A change must not undo that.
    pub(super) fn take_rate_unless_own(&self, table: &TableHandle, schema: Schema) -> Result<()> {
        let (own, agreed) = (table.schema(), self.agreed_rates.lock().unwrap().get(table.name()).copied());
        if agreed == Some(own.lr) && own.lr != schema.lr { self.take_schema(table, schema) } else { Ok(()) }
    }

    /// It is what the servers have.
    pub(super) fn take_schema(&self, table: &TableHandle, schema: Schema) -> Result<()> {
        self.agreed_rates.lock().unwrap().insert(table.name().into(), schema.lr);
        table.set_schema(schema)
    }

    pub(super) fn find(&self, name: &str) -> Result<Option<Arc<TableHandle>>> {
        if let Some(table) = self.tables.get(name).filter(|_| self.is_confirmed(name)) {
            return Ok(Some(table));
        }
        let (_alone, mut lane) = (self.naming.lock().unwrap(), self.lane());
        let ask = Ask::Describe { table: name.into(), watches: true };
        let described: Option<Description> = self.ask_one(&mut lane, 0, &ask)?;
        if !std::mem::replace(&mut lane.is_watching, true) {
            self.confirmed.lock().unwrap().clear();
        }
        let table = self.adopt(name, described.as_ref())?;
        self.confirmed.lock().unwrap().extend(table.as_ref().map(|_| name.into()));
        Ok(table)
    }

    fn is_confirmed(&self, name: &str) -> bool {
        self.idle.lock().unwrap().iter_mut().rev().any(Lane::has_seen_no_drop)
            && self.confirmed.lock().unwrap().contains(name)
    }

    pub(super) fn describe_remote(&self, name: &str) -> Result<Option<Description>> {
        self.ask_one(&mut self.lane(), 0, &Ask::describe(name))
    }

    pub(super) fn create(
        &self,
        name: &str,
        width: usize,
        schema: Schema,
        exist_ok: bool,
    ) -> Result<Arc<TableHandle>> {
        let new = Description::new(name, width, schema);
        new.check()?;
        let _alone = self.naming.lock().unwrap();
        // Another client may be half way through making it.
        let found: Vec<Option<Description>> = self.ask_all(&mut self.lane(), &Ask::describe(name))?;
        let Schema { settings, inherits, .. } = schema;
        let create = Alter::CreateTable { name: name.into(), width, settings, inherits, exist_ok };
        if found.iter().all(Option::is_some) && self.unfinished().is_empty() {
            self.adopt(name, found[0].as_ref())?;
            return self.tables.create(&new, exist_ok);
        }
        if found[0].is_none() {
            self.adopt(name, None)?;
            if found.iter().any(Option::is_some) {
                self.drop_leftover(name)?;
            }
        }
        self.alter(&create)?;
        // Another client may have made it first, and configured it since.
        let made = if exist_ok { self.describe_remote(name)? } else { None };
        self.adopt(name, Some(&made.unwrap_or(new))).map(|table| table.expect("it was described"))
    }

    pub(super) fn remove(&self, name: &str) -> Result<u64> {
        let _alone = self.naming.lock().unwrap();
        let existed = self.alter(&Alter::DropTable { name: name.into() })?;
        self.adopt(name, None).map(|_| existed)
    }

    /// After a rollback.
    pub(super) fn reload_tables(&self) -> Result<()> {
        let _alone = self.naming.lock().unwrap();
        for name in self.tables.all().iter().map(|table| table.name()) {
            let described = self.describe_remote(name)?;
            if let Some((table, described)) = self.adopt(name, described.as_ref())?.zip(described) {
                self.take_schema(&table, described.schema)?;
                table.forget_optimizers();
                discard_pending(&[table])?;
            }
        }
        Ok(())
    }

    /// A step is about to give the servers this rate.
    pub(super) fn note_rate(&self, table: &TableHandle, lr: f64) {
        let mut agreed = self.agreed_rates.lock().unwrap();
        agreed.get(table.name()).is_some_and(|&it| it != lr).then(|| agreed.remove(table.name()));
    }

    /// A step brings a base rate with it. This sends those that have been set since, for checkpoints.
    pub(super) fn send_rates(&self) -> Result<()> {
        let (tables, agreed) = (self.tables.all(), self.agreed_rates.lock().unwrap().clone());
        let rates = tables.iter().map(|table| (table.name().to_owned(), table.schema().lr));
        let changed: BTreeMap<String, f64> =
            rates.filter(|(name, lr)| agreed.get(name) != Some(lr)).collect();
        if !changed.is_empty() && !self.is_read_only() {
            self.ask_all::<()>(&mut self.lane(), &Ask::SetRates { rates: changed.clone() })?;
            self.agreed_rates.lock().unwrap().extend(changed);
        }
        Ok(())
    }

    /// The whole table's, from its shards'.
    pub(super) fn total(
        &self,
        name: &str,
        shards: impl IntoIterator<Item = TableStats>,
    ) -> Option<TableStats> {
        let mut total = shards.into_iter().reduce(|mut total, shard| {
            total.merge(&shard);
            total
        })?;
        total.pending_keys = self.tables.get(name).map_or(0, |table| table.pending_keys() as u64);
        Some(total)
    }

    /// Shard 0's, with all the shards' counts added up, and each one's own under "shards".
    pub(super) fn store_stats(&self) -> Result<Map<String, Value>> {
        self.confirmed.lock().unwrap().clear();
        let mut lane = self.lane();
        let mut shards: Vec<Map<String, Value>> = self.ask_all(&mut lane, &Ask::Stats)?;
        let mut tables: Vec<BTreeMap<String, TableStats>> = Vec::new();
        for stats in &mut shards {
            tables.push(wire::from_json(&wire::to_json(&stats.remove("tables")))?);
        }
        let of_table = |name: &String| {
            (name.clone(), json!(self.total(name, tables.iter().filter_map(|it| it.get(name).cloned()))))
        };
        let mut total = shards[0].clone();
        total.retain(|field, _| field != "store" && field != "shard");
        total.insert("tables".into(), tables[0].keys().map(of_table).collect::<Map<_, _>>().into());
        let each =
            |field: &'static str| shards.iter().map(move |stats| stats.get(field).unwrap_or(&Value::Null));
        for field in ["memory", "rows", "bytes", "disk_bytes", "written_bytes", "hits", "misses"] {
            let sum = each(field).try_fold(0, |sum: u64, value| sum.checked_add(value.as_u64()?));
            total.entry(field).and_modify(|value| *value = sum.into());
        }
        total.entry("changed").and_modify(|value| *value = each("changed").any(|it| it == true).into());
        total.insert(
            "background_error".into(),
            each("background_error").find(|it| !it.is_null()).cloned().into(),
        );
        total.insert("read_only".into(), self.is_read_only().into());
        if !self.greetings().iter().all(|it| it.has_directory) {
            total.remove("path");
        }
        for ((stats, address), channel) in shards.iter_mut().zip(&self.options.servers).zip(&lane.channels) {
            stats.insert("address".into(), address.as_str().into());
            stats.insert("transport".into(), json!(channel.as_ref().map(|channel| channel.transport())));
        }
        total.extend([("shards".into(), json!(shards)), ("ranks".into(), json!(self.options.ranks))]);
        Ok(total)
    }
}

//! Changing a table's settings on all shards, and catching up with another client's change.
//!
//! Shard 0 takes only the revision after its own, which settles any race. The others then take the latest.

use std::time::Instant;

use recore_common::{Error, Result, Status};
use recore_engine::{Description, SchemaEdit, TableHandle};

use super::Client;
use crate::wire::{Alter, Ask};

impl Client {
    /// It also finishes a change that reached only some shards.
    pub(super) fn reconfigure(&self, table: &TableHandle, edit: Option<&SchemaEdit>) -> Result<()> {
        let (_alone, deadline, name) = (self.naming.lock().unwrap(), self.deadline(), table.name());
        loop {
            let shards: Vec<Option<Description>> = self.ask_all(&mut self.lane(), &Ask::describe(name))?;
            self.adopt(name, shards[0].as_ref()).and_then(|_| table.check_alive())?;
            shards[0].as_ref().map_or(Ok(()), |it| self.take_rate_unless_own(table, it.schema))?;
            let old = table.schema();
            let schema = edit.map_or(Ok(old), |edit| old.edited(name, edit))?;
            if schema == old && shards.iter().flatten().all(|it| it.schema.revision >= old.revision) {
                return Ok(());
            }
            Description::new(name, table.width(), schema).check()?;
            match self.alter(&Alter::Configure { name: name.into(), schema }) {
                Err(Error { status: Status::AlreadyExists, .. }) if Instant::now() < deadline => {}
                Ok(_) if schema != old => return self.take_schema(table, schema),
                result => return result.map(drop),
            }
        }
    }

    /// As shard 0 has it, which `table` then does too.
    pub(super) fn refresh_table(&self, table: &TableHandle) -> Result<Description> {
        let _alone = self.naming.lock().unwrap();
        let described = self.describe_remote(table.name())?;
        self.adopt(table.name(), described.as_ref())?;
        let own = table.describe_without_rows();
        Ok(match described.filter(|_| table.check_alive().is_ok()) {
            Some(described) => Description { schema: own.schema, ..described },
            None => own,
        })
    }

    /// A shard refuses gradients that were packed for other settings. This then has `send` make them again, for
    /// the shards that have given no result yet.
    pub(super) fn with_current_settings(
        &self,
        tables: &[&TableHandle],
        mut send: impl FnMut(&mut [Option<u64>]) -> Result<()>,
    ) -> Result<Vec<u64>> {
        let (mut results, deadline) = (vec![None; self.shards().len()], self.deadline());
        let revisions = || tables.iter().map(|table| table.schema().revision).collect::<Vec<_>>();
        // Settings may be stale on another rank or on a shard, so one try may show no change here.
        let mut was_in_vain = false;
        loop {
            let before = revisions();
            match send(&mut results) {
                Err(Error { status: Status::NotFound, .. }) if !was_in_vain && Instant::now() < deadline => {}
                Err(cause @ Error { status: Status::NotFound, .. })
                    if results.iter().any(Option::is_some) =>
                {
                    return Err(cause.part_way());
                }
                result => return result.map(|()| results.into_iter().flatten().collect()),
            }
            tables.iter().try_for_each(|table| self.reconfigure(table, None)).map_err(
                |cause| match cause {
                    Error { status: Status::NotFound, .. } => cause,
                    _ if results.iter().any(Option::is_some) => cause.part_way(),
                    _ => cause,
                },
            )?;
            was_in_vain = revisions() == before && self.options.ranks.is_none();
        }
    }
}

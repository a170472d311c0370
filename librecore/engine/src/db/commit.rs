//! The commit point, which every mutation of an engine passes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, RwLockReadGuard};

use recore_common::{Result, Status};

use super::{Compactor, Db};
use crate::batch::{Applied, Mutation, Step, TableHandle, check_matches, use_pending};
use crate::ops::{delete_keys, set_steps, take_steps, write_rows};
use crate::schema::{Description, SchemaEdit};
use crate::table::{Conversion, Table};

/// Applies mutations, and numbers those that change the store.
///
/// The numbers count from 1, with no gaps. One is taken before its call returns, so a mutation that has returned has
/// a lower number than any that begins later. Mutations that overlap lock each row on its own, so they may reach a
/// row in either order. Creating or dropping a table takes its number under the table map's lock, so nothing that
/// finds the change there gets a lower one.
pub struct Committer {
    db: Arc<Db>,
    compactor: Option<Arc<Compactor>>,
    last_sequence: AtomicU64,
}

impl Committer {
    pub fn new(db: Arc<Db>, compactor: Option<Arc<Compactor>>) -> Self {
        Self { db, compactor, last_sequence: 0.into() }
    }

    pub fn apply(&self, mutation: Mutation) -> Result<Applied> {
        let (db, exec, evictor) = (&*self.db, self.db.exec(), self.db.evictor());
        match mutation {
            Mutation::Write(parts) => self.change(|| write_rows(exec, evictor, &parts)),
            Mutation::Update(parts) => {
                self.change(|| take_steps(exec, evictor, Step::of_parts(exec, &parts)))
            }
            Mutation::Step { tables, keeps } => {
                self.change(|| use_pending(tables, keeps, |steps| take_steps(exec, evictor, steps)))
            }
            Mutation::SkipStep(table) => self.change(|| table.check_alive().map(|()| table.skip_step())),
            Mutation::Clear(table) => self.change(|| Table::of(table).clear(evictor)),
            Mutation::SetSteps(table, steps) => {
                TableHandle::check_steps(steps)?;
                self.change(|| set_steps(Table::of(table), steps))
            }
            Mutation::Delete(table, keys) => {
                let (_call, count) = (self.begin()?, delete_keys(Table::of(table), keys));
                self.commit(count != Ok(0), count)
            }
            Mutation::DropTable(name) => self.drop_table(name),
            Mutation::SetRate(table, lr) => {
                self.commit(table.set_lr(lr)? && !db.resources().is_read_only(), Ok(()))
            }
            Mutation::Configure(table, edit) => self.configure(Table::of(table), &edit),
            Mutation::CreateTable { name, width, schema, exist_ok } => {
                self.create_table(&Description::new(name, width, schema), exist_ok)
            }
        }
    }

    /// The commit point.
    fn next_sequence(&self) -> u64 {
        self.db.set_changed(true);
        self.last_sequence.fetch_add(1, Relaxed) + 1
    }

    /// A mutation that failed part way has changed the store too.
    fn commit(&self, is_effective: bool, result: Result<impl Into<Applied>>) -> Result<Applied> {
        let has_changed =
            result.as_ref().map_or_else(|cause| cause.status == Status::Incomplete, |_| is_effective);
        let sequence = has_changed.then(|| self.next_sequence());
        result.map(|it| Applied { sequence, ..it.into() })
    }

    /// Once the store is closing it fails, so the last checkpoint misses no mutation that succeeded.
    fn begin(&self) -> Result<RwLockReadGuard<'_, ()>> {
        self.db.check_writable()?;
        self.compactor.iter().for_each(|compactor| compactor.stall_writes());
        let call = self.db.begin_call();
        self.db.tables().check_open().map(|()| call)
    }

    fn change<R: Into<Applied>>(&self, run: impl FnOnce() -> Result<R>) -> Result<Applied> {
        let _call = self.begin()?;
        // Even one that is refused may first expire the rows that an earlier failure left.
        self.db.set_changed(true);
        self.commit(true, run())
    }

    fn create_table(&self, new: &Description, exist_ok: bool) -> Result<Applied> {
        // First, since a reader may open a table this way.
        if let Some(table) = new.check().map(|()| self.db.tables().get(&new.name))? {
            return check_matches(&table, new, exist_ok).map(|()| table.into());
        }
        let (_call, mut sequence) = (self.begin()?, None);
        let make =
            || Table::create(new, self.db.evictor()).inspect(|_| sequence = Some(self.next_sequence()));
        let table = self.db.tables().create_with(new, exist_ok, make)?;
        Ok(Applied { sequence, ..table.into() })
    }

    fn drop_table(&self, name: &str) -> Result<Applied> {
        let (_call, mut sequence) = (self.begin()?, None);
        let table = self.db.tables().remove_with(name, || sequence = Some(self.next_sequence()));
        table.iter().for_each(|table| Table::of(table).free());
        Ok(Applied { sequence, ..u64::from(table.is_some()).into() })
    }

    /// If rows are then held otherwise, they are all copied, and the copy replaces them. So a failure changes nothing.
    fn configure(&self, table: Table, edit: &SchemaEdit) -> Result<Applied> {
        // Only a copy waits for a checkpoint: a schedule may change a momentum at every step.
        let (db, mut maintenance) = (&*self.db, None);
        loop {
            let paused = db.pause_calls();
            db.tables().check_open()?;
            let (data, old) = (table.data()?, table.describe());
            let mut new = Description { schema: old.schema.edited(table.name(), edit)?, ..old.clone() };
            if new == old {
                return Ok(Applied::default());
            }
            db.check_writable().and_then(|()| new.check())?;
            if new.schema.restarts != old.schema.restarts {
                new.restarted_at = new.steps;
            }
            let conversion = Conversion { old: &old, new: &new };
            if maintenance.is_some() || !conversion.needs_copy(db.resources()) {
                let data = conversion.run(db.evictor(), data)?;
                return self.commit(true, table.configure(old.schema, &new, data, db.resources()));
            }
            drop(paused);
            maintenance = Some(db.maintenance().lock().unwrap());
        }
    }
}

//! The commit point, which every mutation of an engine passes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, RwLockReadGuard};

use recore_common::{Result, Status};

use super::{Compactor, Db, Entry, Log, Operation, Recorder};
use crate::batch::{Applied, Mutation, Step, TableHandle, check_matches, use_pending};
use crate::ops::{delete_keys, import, set_steps, take_steps, write_rows};
use crate::schema::{Description, SchemaEdit, check_rate};
use crate::table::{Conversion, Table};

/// Applies mutations, and numbers and logs those that change the store.
///
/// The numbers count from 1, with no gaps. One is taken before its call returns, so a mutation that has returned has
/// a lower number than any that begins later. Mutations that overlap lock each row on its own, so they may reach a
/// row in either order. Creating or dropping a table takes its number under the table map's lock, so nothing that
/// finds the change there gets a lower one. With a log, no two overlap.
pub struct Committer {
    db: Arc<Db>,
    compactor: Option<Arc<Compactor>>,
    log: Option<Arc<Log>>,
    last_sequence: AtomicU64,
}

/// A mutation's hold on the store.
struct Turn<'a> {
    recorder: Option<Recorder<'a>>,
    _call: Option<RwLockReadGuard<'a, ()>>,
}

/// A mutation that failed part way has changed the store too.
fn has_changed<R>(result: &Result<R>, is_effective: impl FnOnce(&R) -> bool) -> bool {
    result.as_ref().map_or_else(|cause| cause.status == Status::Incomplete, is_effective)
}

impl Turn<'_> {
    fn run<'a, R>(
        &self,
        entry: impl FnOnce() -> Entry<'a>,
        run: impl FnOnce() -> Result<R>,
        is_effective: impl FnOnce(&R) -> bool,
    ) -> Result<R> {
        match &self.recorder {
            Some(recorder) => recorder.record(entry(), run, |result| has_changed(result, is_effective)),
            None => run(),
        }
    }
}

impl Committer {
    pub fn new(db: Arc<Db>, compactor: Option<Arc<Compactor>>, log: Option<Arc<Log>>) -> Self {
        Self { db, compactor, log: log.filter(|log| log.is_on()), last_sequence: 0.into() }
    }

    pub fn apply(&self, mutation: Mutation) -> Result<Applied> {
        let applied = self.dispatch(mutation)?;
        // A server waits once for its whole transaction.
        let log = self.log.as_ref().filter(|log| log.owner().is_none() && applied.sequence.is_some());
        log.map_or(Ok(()), |log| log.wait_for_disk()).map(|()| applied)
    }

    fn dispatch(&self, mutation: Mutation) -> Result<Applied> {
        let (exec, evictor) = (self.db.exec(), self.db.evictor());
        let step = |turn: &Turn, steps: Vec<Step>| {
            let entry = turn.recorder.as_ref().map(|_| Entry::steps(&steps));
            turn.run(|| entry.expect("it has a recorder"), || take_steps(exec, evictor, steps), |()| true)
        };
        let plain = |operation: &dyn Fn() -> Operation, run: &dyn Fn() -> Result<()>| {
            self.change(|turn| turn.run(|| operation().into(), run, |()| true))
        };
        match mutation {
            Mutation::Write(parts) => self.change(|turn| {
                turn.run(|| Entry::write(&parts), || write_rows(exec, evictor, &parts), |()| true)
            }),
            Mutation::Update(parts) => self.change(|turn| step(turn, Step::of_parts(exec, &parts))),
            Mutation::Step { tables, keeps } => {
                self.change(|turn| use_pending(tables, keeps, |steps| step(turn, steps)))
            }
            Mutation::SkipStep(table) => {
                plain(&|| Operation::SkipStep { table: table.name().into() }, &|| {
                    table.check_alive().map(|()| table.skip_step())
                })
            }
            Mutation::Clear(table) => plain(&|| Operation::Clear { table: table.name().into() }, &|| {
                Table::of(table).clear(evictor)
            }),
            Mutation::SetSteps(table, steps) => {
                TableHandle::check_steps(steps)?;
                let operation = || Operation::SetSteps { table: table.name().into(), steps };
                plain(&operation, &|| set_steps(Table::of(table), steps))
            }
            Mutation::Delete(table, keys) => {
                let (turn, entry) = (self.begin()?, || Entry::delete(table.name(), keys));
                let count = turn.run(entry, || delete_keys(Table::of(table), keys), |&count| count > 0);
                self.commit(count != Ok(0), count)
            }
            Mutation::Import(table, part) => self.change(|turn| {
                let entry = || Entry::import(table.name(), part);
                turn.run(entry, || import(evictor, Table::of(table), part), |()| true)
            }),
            Mutation::DropTable(name) => self.drop_table(name),
            Mutation::SetRate(table, lr) => self.set_rate(table, lr),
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

    fn commit(&self, is_effective: bool, result: Result<impl Into<Applied>>) -> Result<Applied> {
        let sequence = has_changed(&result, |_| is_effective).then(|| self.next_sequence());
        result.map(|it| Applied { sequence, ..it.into() })
    }

    fn turn<'a>(&'a self, call: Option<RwLockReadGuard<'a, ()>>) -> Turn<'a> {
        Turn { recorder: self.log.as_ref().and_then(|log| log.recorder()), _call: call }
    }

    /// Once the store is closing it fails, so the last checkpoint misses no mutation that succeeded.
    fn begin(&self) -> Result<Turn<'_>> {
        self.db.check_writable()?;
        self.compactor.iter().for_each(|compactor| compactor.stall_writes());
        let turn = self.turn(Some(self.db.begin_call()));
        self.db.tables().check_open().map(|()| turn)
    }

    fn change(&self, run: impl FnOnce(&Turn) -> Result<()>) -> Result<Applied> {
        let turn = self.begin()?;
        // Even one that is refused may first expire the rows that an earlier failure left.
        self.db.set_changed(true);
        self.commit(true, run(&turn))
    }

    /// Without a log it waits for nothing.
    fn set_rate(&self, table: &TableHandle, lr: f64) -> Result<Applied> {
        check_rate("lr", lr)?;
        let turn = if self.log.is_some() { self.begin()? } else { self.turn(None) };
        let entry = || Operation::SetRate { table: table.name().into(), lr }.into();
        let is_new = turn.run(entry, || table.set_lr(lr), |&is_new| is_new && table.check_alive().is_ok());
        self.commit(is_new != Ok(false) && !self.db.resources().is_read_only(), is_new.map(drop))
    }

    fn create_table(&self, new: &Description, exist_ok: bool) -> Result<Applied> {
        // First, since a reader may open a table this way.
        if let Some(table) = new.check().map(|()| self.db.tables().get(&new.name))? {
            return check_matches(&table, new, exist_ok).map(|()| table.into());
        }
        let (turn, mut sequence) = (self.begin()?, None);
        let make =
            || Table::create(new, self.db.evictor()).inspect(|_| sequence = Some(self.next_sequence()));
        let create = || self.db.tables().create_with(new, exist_ok, make);
        let is_new = self.db.tables().get(&new.name).is_none();
        let table = turn.run(|| Operation::CreateTable(new.clone()).into(), create, |_| is_new)?;
        Ok(Applied { sequence, ..table.into() })
    }

    fn drop_table(&self, name: &str) -> Result<Applied> {
        let (turn, mut sequence) = (self.begin()?, None);
        let remove = || {
            let table = self.db.tables().remove_with(name, || sequence = Some(self.next_sequence()));
            Ok(table.inspect(|table| Table::of(table).free()).is_some())
        };
        let existed = turn.run(|| Operation::DropTable { table: name.into() }.into(), remove, |&it| it)?;
        Ok(Applied { sequence, ..u64::from(existed).into() })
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
                let entry = || Operation::Configure { table: table.name().into(), schema: new.schema }.into();
                let run =
                    || table.configure(old.schema, &new, conversion.run(db.evictor(), data)?, db.resources());
                return self.commit(true, self.turn(None).run(entry, run, |()| true));
            }
            drop(paused);
            maintenance = Some(db.maintenance().lock().unwrap());
        }
    }
}

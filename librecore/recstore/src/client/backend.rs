//! A store's calls, as far as RecStore's protocol can make them.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use recore_common::{Error, Result, Status, error, require};
use recore_engine::{
    Backend, Checkpoint, Description, Disk, Engine, Gradients, Label, Lookup, Optimizer, Position, Scanned,
    Schema, Settings, Step, Table, TableStats, Write, admit,
};
use serde_json::{Map, Value, json};

use super::{Client, cannot, rows};
use crate::extension::{Ask, NOTE_WIDTH};
use crate::reports::{Operation, timed};

/// The operators' view of the notes. A write leaves a note that is already there.
const NOTES: &str = "notes";

/// What RecStore's reports call a client.
const SIDE: &str = "op";

fn no_checkpoints<T>() -> Result<T> {
    Err(cannot("take or use checkpoints"))
}

fn without_rate(optimizer: Optimizer) -> Value {
    let mut fields = json!(optimizer);
    fields["lr"].take();
    fields
}

impl Client {
    /// The name that the view's updates go under.
    fn name_of<'a>(&self, view: &'a str) -> &'a str {
        view.split_once('/').filter(|_| self.is_for_operators).map_or(view, |(_, name)| name)
    }

    fn is_notes(&self, view: &Table) -> bool {
        self.is_for_operators && view.name() == NOTES
    }

    fn rows_by_width(&self) -> Result<BTreeMap<usize, u64>> {
        let mut total = BTreeMap::<usize, u64>::new();
        for (width, count) in self.place().survey()?.into_iter().flat_map(|survey| survey.rows) {
            let sum = total.entry(width).or_default();
            *sum = sum.saturating_add(count);
        }
        Ok(total)
    }

    fn read_notes(&self, Lookup { keys, mut out, .. }: Lookup) -> Result<()> {
        require!(keys.bags.is_none(), "notes cannot be pooled");
        keys.ids.iter().enumerate().try_for_each(|(at, &key)| {
            let value = self.place().note(Ask::Note { key })?;
            cast_slice_mut(out.rows.row(at, NOTE_WIDTH)).copy_from_slice(&value.to_le_bytes());
            out.found.iter_mut().for_each(|found| found[at] = (value != 0).into());
            Ok(())
        })
    }

    fn write_notes(&self, Write { keys, rows, .. }: &Write) -> Result<()> {
        keys.ids.iter().enumerate().try_for_each(|(at, &key)| {
            let value = pod_read_unaligned(bytemuck::cast_slice(rows.row(at, NOTE_WIDTH)));
            self.place().note(Ask::Claim { key, value }).map(drop)
        })
    }

    fn take_steps(&self, steps: Vec<Step>) -> Result<()> {
        let mut taken = Vec::new();
        for step in steps {
            step.table.check_alive()?;
            match admit(step.table, self.engine.is_finite(&step)?)? {
                true => taken.push(step),
                false => self.engine.skip_step(step.table)?,
            }
        }
        taken.iter().enumerate().try_for_each(|(at, step)| {
            let result = timed(SIDE, Operation::Update, |_| {
                rows::step(&*self.place(), self.name_of(step.table.name()), step)
            });
            result.map_err(|cause| if at > 0 { cause.part_way() } else { cause })?;
            self.engine.set_steps(step.table, step.table.steps() + 1)
        })
    }
}

impl Scanned for Client {
    fn list_keys(&self, table: &Table, from: Position, keys: &mut Vec<u64>) -> Result<Option<Position>> {
        table.check_alive()?;
        let listing = self.place().list((!self.is_notes(table)).then_some(table.width()), from)?;
        keys.extend(listing.keys);
        Ok(listing.next)
    }

    fn look(&self, parts: Vec<Lookup>) -> Result<()> {
        self.lookup(parts)
    }
}

impl Backend for Client {
    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn stats(&self) -> Result<Map<String, Value>> {
        let widths = match self.rows_by_width() {
            Err(Error { status: Status::Unavailable, .. }) => None,
            counted => Some(counted?),
        };
        let of_view = |view: &Arc<Table>| {
            let mut stats = json!(view.stats().ok());
            stats["rows"] = json!(widths.as_ref().map(|it| it.get(&view.width()).unwrap_or(&0)));
            (view.name().into(), stats)
        };
        let own = json!({
            "threads": self.engine.threads(),
            "kernels": self.engine.kernels().name(),
            "rows": widths.as_ref().map(|it| it.values().fold(0, |sum, &rows| rows.saturating_add(sum))),
            "widths": widths,
            "tables": self.engine.tables().iter().map(of_view).collect::<Map<_, _>>(),
        });
        Ok([own, self.place().describe()].iter().filter_map(Value::as_object).flat_map(Map::clone).collect())
    }

    fn memory(&self) -> Result<Vec<Map<String, Value>>> {
        Ok(Vec::new())
    }

    fn check_writable(&self) -> Result<()> {
        Ok(())
    }

    fn check_finished(&self) -> Result<()> {
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn close(&self, _: bool) -> Result<()> {
        require!(!self.is_for_operators, "RecStore's operators share this store, so it stays open");
        self.engine.close(false)
    }

    fn create_table(
        &self,
        name: &str,
        width: usize,
        Schema { settings, .. }: Schema,
        exist_ok: bool,
    ) -> Result<Arc<Table>> {
        let view = match self.is_for_operators {
            true => self.table(name)?.filter(|view| view.width() == width).ok_or_else(|| {
                error!(InvalidArgument, "a table of this store is named \"{width}/NAME\", not {name:?}")
            })?,
            false => {
                if self.engine.tables().iter().any(|other| other.name() != name) {
                    return Err(cannot("keep two tables' keys apart"));
                }
                let Settings { optimizer, nonfinite, .. } = settings;
                if settings != (Settings { optimizer, nonfinite, ..Settings::default() }) {
                    return Err(cannot("give a table an initializer, a dtype, or limits on its rows"));
                }
                let servers = self.place().optimizer()?;
                if without_rate(optimizer) != without_rate(servers) {
                    return Err(cannot(&format!(
                        "change the servers' optimizer, {}, except for its rate",
                        json!(servers)
                    )));
                }
                self.engine.create_table(name, width, settings, exist_ok)?
            }
        };
        match timed(SIDE, Operation::Init, |_| self.place().register(self.name_of(name), width)) {
            // A reader needs no name.
            Ok(()) | Err(Error { status: Status::ReadOnly, .. }) => Ok(view),
            Err(cause) => self.engine.drop_table(name).and(Err(cause)),
        }
    }

    fn table(&self, name: &str) -> Result<Option<Arc<Table>>> {
        let width = match (self.engine.table(name), name.split_once('/')) {
            (None, _) if self.is_for_operators && name == NOTES => Some(NOTE_WIDTH),
            (None, Some((width, _))) if self.is_for_operators => width.parse().ok(),
            (view, _) => return Ok(view),
        };
        let make = |width| {
            let settings = Settings { optimizer: self.place().optimizer()?, ..Settings::default() };
            self.engine.create_table(name, width, settings, true)
        };
        width.map(make).transpose()
    }

    fn drop_table(&self, _: &str) -> Result<bool> {
        Err(cannot("drop a table"))
    }

    fn configure(&self, _: &Table, _: &dyn Fn(Schema) -> Result<Schema>) -> Result<()> {
        Err(cannot("change a table's settings"))
    }

    fn describe(&self, table: &Table) -> Result<Description> {
        Ok(table.describe())
    }

    fn table_stats(&self, table: &Table) -> Result<TableStats> {
        Ok(TableStats { rows: self.row_count(table)?, ..table.stats()? })
    }

    fn row_count(&self, table: &Table) -> Result<u64> {
        Ok(self.rows_by_width()?.get(&table.width()).copied().unwrap_or(0))
    }

    fn steps(&self, table: &Table) -> Result<u64> {
        Ok(table.steps())
    }

    fn set_steps(&self, _: &Table, _: u64) -> Result<()> {
        Err(cannot("set the count of steps"))
    }

    fn lookup(&self, parts: Vec<Lookup>) -> Result<()> {
        parts.into_iter().try_for_each(|part| {
            part.table.check_alive()?;
            if self.is_notes(&part.table) {
                return self.read_notes(part);
            }
            timed(SIDE, Operation::Read, |keys| {
                *keys = part.keys.ids.len();
                let place = self.place();
                if self.is_for_operators { place.lookup(part) } else { rows::read_exactly(&*place, part) }
            })
        })
    }

    fn contains(&self, table: &Table, keys: &[u64], found: &mut [u8]) -> Result<()> {
        rows::contains(&*self.place(), table.width(), keys, found)
    }

    fn prefetch(&self, _: &Arc<Table>, _: &[u64]) -> Result<()> {
        Ok(())
    }

    fn write(&self, parts: Vec<Write>) -> Result<()> {
        parts.iter().try_for_each(|part| part.table.check_alive())?;
        let (notes, parts): (Vec<_>, Vec<_>) = parts.into_iter().partition(|part| self.is_notes(&part.table));
        notes.iter().try_for_each(|part| self.write_notes(part))?;
        if parts.is_empty() {
            Ok(())
        } else {
            timed(SIDE, Operation::Write, |_| rows::write(&*self.place(), &parts))
        }
    }

    fn update(&self, parts: Vec<Gradients>) -> Result<()> {
        self.take_steps(self.engine.steps_of(&parts))
    }

    fn accumulate(&self, parts: Vec<Gradients>) -> Result<()> {
        self.engine.accumulate(parts)
    }

    fn step(&self, tables: &[Arc<Table>], keeps: bool) -> Result<()> {
        self.engine.use_gathered(tables, keeps, |steps| self.take_steps(steps))
    }

    fn gradient_norm(&self, tables: &[Arc<Table>], order: f64) -> Result<f64> {
        self.engine.gradient_norm(tables, order)
    }

    fn delete(&self, table: &Table, keys: &[u64]) -> Result<u64> {
        if self.is_notes(table) {
            return keys
                .iter()
                .try_for_each(|&key| self.place().note(Ask::Forget { key }).map(drop))
                .map(|()| 0);
        }
        rows::delete(&*self.place(), table.width(), keys)
    }

    fn clear(&self, table: &Table) -> Result<()> {
        self.place().clear().and_then(|()| self.engine.clear(table))
    }

    fn check_can_checkpoint(&self) -> Result<()> {
        no_checkpoints()
    }

    fn checkpoint(&self, _: Label, _: &mut dyn FnMut(Checkpoint)) -> Result<()> {
        no_checkpoints()
    }

    fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        no_checkpoints()
    }

    fn current_checkpoint(&self) -> Result<Option<Checkpoint>> {
        Ok(None)
    }

    fn roll_back(&self, _: &str) -> Result<()> {
        no_checkpoints()
    }

    fn refresh(&self) -> Result<bool> {
        no_checkpoints()
    }

    fn drop_checkpoint(&self, _: &str) -> Result<()> {
        no_checkpoints()
    }

    fn copy_checkpoint(&self, _: Option<&str>, _: Arc<dyn Disk>) -> Result<()> {
        no_checkpoints()
    }

    fn compact(&self) -> Result<()> {
        Err(cannot("compact a store"))
    }
}

//! A store's calls, as far as RecStore's protocol can make them.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use recore_common::{Error, Result, Status, error, require};
use recore_engine::{
    Applied, Backend, Checkpoints, Description, Exec, Lookup, Mutation, Optimizer, ScanCursor, Schema,
    Settings, Step, TableHandle, TableMap, TableStats, Write, use_pending,
};
use serde_json::{Map, Value, json};

use super::{Client, cannot, rows};
use crate::extension::{Ask, NOTE_WIDTH};
use crate::reports::{Operation, timed};

/// The operators' view of the notes. A write leaves a note that is already there.
const NOTES: &str = "notes";

/// What RecStore's reports call a client.
const SIDE: &str = "op";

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

    fn is_notes(&self, view: &TableHandle) -> bool {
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
            match step.table.accepts_step(step.is_finite(&self.exec)?)? {
                true => taken.push(step),
                false => step.table.skip_step(),
            }
        }
        taken.iter().enumerate().try_for_each(|(at, step)| {
            let result = timed(SIDE, Operation::Update, |_| {
                rows::step(&*self.place(), self.name_of(step.table.name()), step)
            });
            result.map_err(|cause| if at > 0 { cause.part_way() } else { cause })?;
            step.table.set_steps(step.table.steps() + 1)
        })
    }

    fn create_view(
        &self,
        name: &str,
        width: usize,
        Schema { settings, .. }: Schema,
        exist_ok: bool,
    ) -> Result<Arc<TableHandle>> {
        let view = match self.is_for_operators {
            true => self.open_table(name)?.filter(|view| view.width() == width).ok_or_else(|| {
                error!(InvalidArgument, "a table of this store is named \"{width}/NAME\", not {name:?}")
            })?,
            false => {
                if self.views.all().iter().any(|other| other.name() != name) {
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
                self.views.create(&Description::new(name, width, settings), exist_ok)?
            }
        };
        match timed(SIDE, Operation::Init, |_| self.place().register(self.name_of(name), width)) {
            // A reader needs no name.
            Ok(()) | Err(Error { status: Status::ReadOnly, .. }) => Ok(view),
            Err(cause) => {
                self.views.remove(name);
                Err(cause)
            }
        }
    }

    fn write_rows(&self, parts: Vec<Write>) -> Result<()> {
        parts.iter().try_for_each(|part| part.table.check_alive())?;
        let (notes, parts): (Vec<_>, Vec<_>) = parts.into_iter().partition(|part| self.is_notes(&part.table));
        notes.iter().try_for_each(|part| self.write_notes(part))?;
        if parts.is_empty() {
            Ok(())
        } else {
            timed(SIDE, Operation::Write, |_| rows::write(&*self.place(), &parts))
        }
    }

    fn delete(&self, table: &TableHandle, keys: &[u64]) -> Result<u64> {
        if self.is_notes(table) {
            return keys
                .iter()
                .try_for_each(|&key| self.place().note(Ask::Forget { key }).map(drop))
                .map(|()| 0);
        }
        rows::delete(&*self.place(), table.width(), keys)
    }
}

impl Backend for Client {
    fn tables(&self) -> &TableMap {
        &self.views
    }

    fn exec(&self) -> &Exec {
        &self.exec
    }

    fn open_table(&self, name: &str) -> Result<Option<Arc<TableHandle>>> {
        let width = match (self.views.get(name), name.split_once('/')) {
            (None, _) if self.is_for_operators && name == NOTES => Some(NOTE_WIDTH),
            (None, Some((width, _))) if self.is_for_operators => width.parse().ok(),
            (view, _) => return Ok(view),
        };
        let make = |width| {
            let settings = Settings { optimizer: self.place().optimizer()?, ..Settings::default() };
            self.views.create(&Description::new(name, width, settings), true)
        };
        width.map(make).transpose()
    }

    fn describe(&self, table: &TableHandle) -> Result<Description> {
        Ok(table.describe_without_rows())
    }

    fn table_stats(&self, table: &TableHandle) -> Result<TableStats> {
        Ok(TableStats {
            rows: self.rows_by_width()?.get(&table.width()).copied().unwrap_or(0),
            ..table.stats_without_rows()
        })
    }

    fn stats(&self) -> Result<Map<String, Value>> {
        let widths = match self.rows_by_width() {
            Err(Error { status: Status::Unavailable, .. }) => None,
            counted => Some(counted?),
        };
        let of_view = |view: &Arc<TableHandle>| {
            let mut stats = json!(view.stats_without_rows());
            stats["rows"] = json!(widths.as_ref().map(|it| it.get(&view.width()).unwrap_or(&0)));
            (view.name().into(), stats)
        };
        let own = json!({
            "threads": self.exec.workers.threads(),
            "kernels": self.exec.kernels.name(),
            "rows": widths.as_ref().map(|it| it.values().fold(0, |sum, &rows| rows.saturating_add(sum))),
            "widths": widths,
            "tables": self.views.all().iter().map(of_view).collect::<Map<_, _>>(),
        });
        Ok([own, self.place().describe()].iter().filter_map(Value::as_object).flat_map(Map::clone).collect())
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
                if self.is_for_operators {
                    place.lookup(part, self.exec.kernels)
                } else {
                    rows::read_exactly(&*place, part, self.exec.kernels)
                }
            })
        })
    }

    fn contains(&self, table: &TableHandle, keys: &[u64], found: &mut [u8]) -> Result<()> {
        rows::contains(&*self.place(), table.width(), keys, found)
    }

    fn prefetch(&self, _: &Arc<TableHandle>, _: &[u64]) -> Result<()> {
        Ok(())
    }

    fn list_keys(
        &self,
        table: &TableHandle,
        from: ScanCursor,
        keys: &mut Vec<u64>,
    ) -> Result<Option<ScanCursor>> {
        table.check_alive()?;
        let listing = self.place().list((!self.is_notes(table)).then_some(table.width()), from)?;
        keys.extend(listing.keys);
        Ok(listing.next)
    }

    fn check_writable(&self) -> Result<()> {
        Ok(())
    }

    fn apply(&self, mutation: Mutation) -> Result<Applied> {
        match mutation {
            Mutation::Write(parts) => self.write_rows(parts).map(Into::into),
            Mutation::Update(parts) => self.take_steps(Step::of_parts(&self.exec, &parts)).map(Into::into),
            Mutation::Step { tables, keeps } => {
                use_pending(tables, keeps, |steps| self.take_steps(steps)).map(Into::into)
            }
            Mutation::Delete(table, keys) => self.delete(table, keys).map(Into::into),
            Mutation::Clear(table) => {
                self.place().clear().and(table.check_alive()).map(|()| table.clear_pending().into())
            }
            Mutation::SetRate(table, lr) => table.set_lr(lr).map(|_| Applied::default()),
            Mutation::CreateTable { name, width, schema, exist_ok } => {
                self.create_view(name, width, schema, exist_ok).map(Into::into)
            }
            Mutation::SetSteps(..) | Mutation::SkipStep(_) => Err(cannot("set the count of steps")),
            Mutation::Configure(..) => Err(cannot("change a table's settings")),
            Mutation::DropTable(_) => Err(cannot("drop a table")),
        }
    }

    fn close(&self, _: bool) -> Result<()> {
        require!(!self.is_for_operators, "RecStore's operators share this store, so it stays open");
        self.views.close();
        Ok(())
    }

    fn checkpoints(&self) -> Result<&dyn Checkpoints> {
        Err(cannot("take or use checkpoints, or compact a store"))
    }
}

//! Changing the settings of a table in use.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use recore_common::{Error, Result, Status};

use crate::block::BLOCK;
use crate::home::Contents;
use crate::kernels::convert::Rounding;
use crate::lifetime::carry_ages;
use crate::rows::{Ages, Record, Rows};
use crate::storage::batch_records;
use crate::tier::{Fetched, Purpose, read_all};
use crate::write::check_fits;
use crate::{Description, Engine, Optimizer, Schema, Table};

impl Engine {
    /// Gives the table the schema that `edit` makes of its own, between two calls.
    ///
    /// If rows are then held otherwise, they are all copied, and the copy replaces them. So a failure changes nothing.
    pub fn configure(&self, table: &Table, edit: impl Fn(Schema) -> Result<Schema>) -> Result<()> {
        // Only a copy waits for a checkpoint: a schedule may change a momentum at every step.
        let mut upkeep = None;
        loop {
            let between_calls = self.gate.write().unwrap();
            self.check_open()?;
            let (contents, old) = (table.contents()?, table.describe());
            let mut new = Description { schema: edit(old.schema)?, ..old.clone() };
            if new == old {
                return Ok(());
            }
            self.check_writable().and_then(|()| new.check())?;
            if new.schema.restarts != old.schema.restarts {
                new.restarted_at = new.steps;
            }
            let conversion = Conversion { old: &old, new: &new };
            let restarts = !conversion.keeps_state() && new.state_width() > 0;
            if restarts && !conversion.changes_layout() && self.home.files.is_none() {
                restart_in_place(&contents.read().unwrap(), new.schema.settings.optimizer)?;
            } else if restarts || conversion.changes_layout() {
                if upkeep.is_none() {
                    drop(between_calls);
                    upkeep = Some(self.upkeep.lock().unwrap());
                    continue;
                }
                table.set_contents(Ok(self.convert(table, &contents, conversion)?));
            }
            drop(contents);
            self.home.set_changed(true);
            table.replace_schema(old.schema, new.schema)?;
            table.restarted_at.store(new.restarted_at, Relaxed);
            let (mut lifetime, contents) = (table.lock_lifetime(), table.contents()?);
            lifetime.configure(&new.schema.settings, &self.home);
            return lifetime.retire(&contents, new.steps, self.place()).map_err(Error::part_way);
        }
    }

    fn convert(&self, table: &Table, from: &Contents, conversion: Conversion) -> Result<Contents> {
        let to = self.home.new_contents(conversion.new.shape(), table.salt)?;
        let (mut position, batch) = (Some(0), batch_records(table.shape().record_bytes()));
        while let Some(start) = position {
            let mut keys = Vec::new();
            position = from.read().unwrap().keys_from(start, &mut keys)?;
            for keys in keys.chunks(batch) {
                conversion.copy(keys, &from.read().unwrap(), &to.read().unwrap())?;
                // The budget need not hold both indexes, since the old one is about to go.
                self.make_room().or_else(|cause| {
                    if matches!(cause, Error { status: Status::OutOfMemory, .. }) {
                        Ok(())
                    } else {
                        Err(cause)
                    }
                })?;
                self.home.is_stuck.store(false, Relaxed);
            }
        }
        let mut staying = self.home.all_contents();
        staying.retain(|contents| !Arc::ptr_eq(contents, from));
        self.home.check_index_fits(&staying).map(|()| to)
    }
}

/// For rows that are all in memory. It takes no room, so that no budget refuses a new optimizer.
fn restart_in_place(rows: &Rows, optimizer: Optimizer) -> Result<()> {
    let (mut position, none) = (Some(0), Fetched::default());
    let room = rows.reserve(BLOCK, 0, &none)?;
    while let Some(start) = position {
        let mut keys = Vec::new();
        position = rows.keys_from(start, &mut keys)?;
        let mut writer = room.writer();
        for keys in keys.chunks(BLOCK) {
            writer.find(keys, rows.shape.format);
            for (at, &key) in keys.iter().enumerate() {
                optimizer.reset(writer.lock(at, key, rows.shape.format)?.parts().1);
            }
        }
    }
    Ok(())
}

/// What becomes of each row.
#[derive(Clone, Copy)]
struct Conversion<'a> {
    old: &'a Description,
    new: &'a Description,
}

impl Conversion<'_> {
    fn keeps_state(self) -> bool {
        self.old.schema.restarts == self.new.schema.restarts
    }

    fn changes_layout(self) -> bool {
        let layout = |Description { schema: Schema { settings, .. }, .. }: &Description| {
            let ages = (settings.ttl_steps.is_some(), settings.max_rows.map(|_| settings.evict));
            (settings.dtype, settings.optimizer.buffers(), ages)
        };
        layout(self.old) != layout(self.new)
    }

    /// The keys have rows, and nothing else changes either side meanwhile.
    fn copy(self, keys: &[u64], from: &Rows, to: &Rows) -> Result<()> {
        let (mut cold, none) = ([(from, Fetched::default())], Fetched::default());
        from.locate(keys, Purpose::Look, &mut cold[0].1)?;
        read_all(&mut cold, || {})?;
        let room = to.reserve(keys.len(), keys.len(), &none)?;
        let (mut writer, mut widened) = (room.writer(), vec![0.0; self.new.width]);
        let shared = self.shared_buffers();
        for keys in keys.chunks(BLOCK) {
            writer.find(keys, to.shape.format);
            for (at, &key) in keys.iter().enumerate() {
                let mut resident = from.lock(key);
                let record = match &mut resident {
                    Some(row) => row.record(key),
                    None => from.shape.parse(cold[0].1.content(key).expect("a row is in memory, or cold")),
                };
                let mut row = writer.lock(at, key, to.shape.format)?;
                row.set_ages(self.ages(record.ages));
                let (values, state) = row.parts();
                self.copy_values(&record, values, &mut widened)?;
                self.new.schema.settings.optimizer.reset(state);
                for &(source, target, bytes) in &shared {
                    bytemuck::cast_slice_mut(state)[target..][..bytes]
                        .copy_from_slice(&record.state[source..][..bytes]);
                }
            }
        }
        Ok(())
    }

    fn copy_values(self, record: &Record, values: &mut [u8], widened: &mut [f32]) -> Result<()> {
        let (from, to) = (self.old.shape().format, self.new.shape().format);
        if from.dtype == to.dtype {
            values.copy_from_slice(record.values);
            return Ok(());
        }
        from.decode(record.values, widened);
        check_fits(&self.new.name, to.dtype, [&*widened])?;
        to.encode(widened, values, Rounding::Nearest);
        Ok(())
    }

    fn ages(self, ages: Ages) -> Ages {
        carry_ages(ages, &self.old.schema.settings, &self.new.schema.settings, self.new.steps, self.new.calls)
    }

    /// For each buffer of state that both rules have: its old offset, its new one, and its length, in bytes.
    fn shared_buffers(self) -> Vec<(usize, usize, usize)> {
        let [old, new] = [self.old, self.new].map(|it| it.schema.settings.optimizer.buffers());
        let bytes = self.new.shape().state_bytes() / new.len().max(1);
        let shared =
            |(target, name)| Some((old.iter().position(|it| it == name)? * bytes, target * bytes, bytes));
        new.iter().enumerate().filter(|_| self.keeps_state()).filter_map(shared).collect()
    }
}

//! Giving a table's rows another layout, or fresh optimizer state, when its settings change.

use std::sync::Arc;

use recore_common::{Result, Status};

use super::{Access, ColdRows, Evictor, SharedData, TableData, carry_stamps, read_cold};
use crate::batch::check_fits;
use crate::index::BLOCK;
use crate::resources::Resources;
use crate::schema::{Description, Record, Schema, Stamps};
use crate::storage::batch_records;
use crate::util::{Kernels, Rounding};

/// What becomes of each row.
#[derive(Clone, Copy)]
pub struct Conversion<'a> {
    pub old: &'a Description,
    pub new: &'a Description,
}

impl Conversion<'_> {
    /// Whether all rows must be copied. In memory, fresh state needs no copy, so that no budget refuses it.
    pub fn needs_copy(self, resources: &Resources) -> bool {
        self.changes_layout() || self.restarts() && resources.has_directory()
    }

    /// Returns the rows as they are to be. A failure changes nothing. No call is under way.
    pub fn run(self, evictor: &Evictor, from: SharedData) -> Result<SharedData> {
        let rows = || from.read().unwrap();
        if !self.needs_copy(evictor.resources()) {
            if self.restarts() {
                for_each_batch(&from, |keys| self.copy(keys, &rows(), None))?;
            }
            return Ok(from);
        }
        let salt = rows().salt;
        let to = evictor.new_data(self.new.layout(), salt)?;
        to.write().unwrap().mem.set_dense(rows().mem.dense())?;
        for_each_batch(&from, |keys| {
            self.copy(keys, &rows(), Some(&to.read().unwrap()))?;
            // The budget need not hold both indexes, since the old one is about to go.
            evictor
                .evict_to_budget()
                .or_else(|it| if it.status == Status::OutOfMemory { Ok(()) } else { Err(it) })?;
            evictor.resources().set_stuck(false);
            Ok(())
        })?;
        if evictor.resources().in_cluster() {
            return Ok(to);
        }
        let mut staying = evictor.all_allocated();
        staying.retain(|data| !Arc::ptr_eq(data, &from));
        evictor.check_index_fits(&staying).map(|()| to)
    }

    fn restarts(self) -> bool {
        !self.keeps_state() && self.new.state_width() > 0
    }

    fn keeps_state(self) -> bool {
        self.old.schema.restarts == self.new.schema.restarts
    }

    fn changes_layout(self) -> bool {
        let layout = |Description { schema: Schema { settings, .. }, .. }: &Description| {
            let stamps = (settings.ttl_steps.is_some(), settings.max_rows.map(|_| settings.evict));
            (settings.dtype, settings.optimizer.buffers(), stamps)
        };
        layout(self.old) != layout(self.new)
    }

    /// The keys have rows, and nothing else changes either side meanwhile. With no `to`, they change in place.
    fn copy(self, keys: &[u64], from: &TableData, to: Option<&TableData>) -> Result<()> {
        let (mut cold, none, layout) =
            ([(from, ColdRows::default())], ColdRows::default(), self.new.layout());
        from.locate(keys, Access::Scan, &mut cold[0].1)?;
        read_cold(&mut cold, || {})?;
        let write = to.map_or_else(
            || from.prepare_write(keys.len(), 0, &none),
            |to| to.prepare_write(keys.len(), keys.len(), &none),
        )?;
        let (mut writer, shared) = (write.writer(), self.shared_buffers());
        let (mut values, mut widened, mut state) =
            (vec![0; layout.format.bytes()], vec![0.0; self.new.width], vec![0.0; layout.state_width]);
        for keys in keys.chunks(BLOCK) {
            writer.find(Kernels::BASELINE, keys, std::iter::empty());
            for (at, &key) in keys.iter().enumerate() {
                let resident = from.mem.lock(key);
                let record = match &resident {
                    Some(row) => row.record(key, from.mem.stamps(row.slot())),
                    None => from.layout().parse(cold[0].1.content(key).expect("a row is in memory, or cold")),
                };
                self.copy_values(&record, &mut values, &mut widened)?;
                self.new.schema.settings.optimizer.reset(&mut state);
                let (state, stamps) = (bytemuck::cast_slice_mut(&mut state), self.stamps(record.stamps));
                for &(source, target, bytes) in &shared {
                    state[target..][..bytes].copy_from_slice(&record.state[source..][..bytes]);
                }
                drop(resident);
                let (mut row, _) = writer.lock(at, key, layout.format)?;
                row.set(Kernels::BASELINE, &values, state);
                if layout.stamps > 0 {
                    to.unwrap_or(from).mem.meta(row.slot()).set_stamps(stamps);
                }
            }
        }
        Ok(())
    }

    fn copy_values(self, record: &Record, values: &mut [u8], widened: &mut [f32]) -> Result<()> {
        let (from, to) = (self.old.layout().format, self.new.layout().format);
        if from.dtype == to.dtype {
            values.copy_from_slice(record.values);
            return Ok(());
        }
        from.decode(record.values, widened);
        check_fits(&self.new.name, to.dtype, [&*widened])?;
        to.encode(widened, values, Rounding::Nearest);
        Ok(())
    }

    fn stamps(self, stamps: Stamps) -> Stamps {
        let Self { old, new } = self;
        carry_stamps(stamps, &old.schema.settings, &new.schema.settings, new.steps, new.calls)
    }

    /// For each buffer of state that both rules have: its old offset, its new one, and its length, in bytes.
    fn shared_buffers(self) -> Vec<(usize, usize, usize)> {
        let [old, new] = [self.old, self.new].map(|it| it.schema.settings.optimizer.buffers());
        let bytes = self.new.layout().state_bytes() / new.len().max(1);
        let shared =
            |(target, name)| Some((old.iter().position(|it| it == name)? * bytes, target * bytes, bytes));
        new.iter().enumerate().filter(|_| self.keeps_state()).filter_map(shared).collect()
    }
}

fn for_each_batch(data: &SharedData, mut visit: impl FnMut(&[u64]) -> Result<()>) -> Result<()> {
    let (mut position, batch) = (Some(0), batch_records(data.read().unwrap().layout().record_bytes()));
    while let Some(start) = position {
        let mut keys = Vec::new();
        position = data.read().unwrap().keys_from(start, &mut keys)?;
        keys.chunks(batch).try_for_each(&mut visit)?;
    }
    Ok(())
}

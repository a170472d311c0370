//! One checkpoint, read straight from its files in bounded memory, whatever a writer does meanwhile.

use std::sync::Arc;

use recore_common::{Error, Result, error};

use crate::storage::{Address, Files, History, Loaded, Manifest, SavedTable, Selection};
use crate::{Assembly, Catalog, Checkpoint, Description, Disk, Records};

/// A checkpoint that is open to be read. Its files stay for as long as this does.
pub struct Snapshot {
    files: Arc<Files>,
    catalog: Catalog,
    loaded: Loaded,
    /// Whether a record with one flipped bit is corrected.
    salvages: bool,
}

/// One table of a checkpoint.
#[derive(Clone, Copy)]
pub struct Saved<'a>(&'a SavedTable);

/// A run of a table's rows.
pub struct SavedRows<'a> {
    /// Their keys.
    pub keys: &'a [u64],
    /// Their values, widened to float32.
    pub rows: &'a [f32],
    /// Their optimizer state.
    pub state: &'a [f32],
}

impl Snapshot {
    /// The checkpoints of the store in a directory.
    pub fn list(disk: Arc<dyn Disk>) -> Result<Catalog> {
        History::open_to_read(disk).map(|history| history.catalog())
    }

    /// Opens the checkpoint with that id or name, or else the head.
    pub fn open(disk: Arc<dyn Disk>, which: Option<&str>) -> Result<Self> {
        Self::load(&History::open_to_read(disk)?, which)
    }

    pub(super) fn load(history: &History, which: Option<&str>) -> Result<Self> {
        let none = || error!(NotFound, "{} has no checkpoint yet", history.files.disk.path().display());
        Ok(Self::new(history, history.load(which)?.ok_or_else(none)?))
    }

    pub(super) fn new(history: &History, loaded: Loaded) -> Self {
        Self { files: history.files.clone(), catalog: history.catalog(), loaded, salvages: false }
    }

    pub(super) fn salvaging(self) -> Self {
        Self { salvages: true, ..self }
    }

    pub(super) fn manifest(&self) -> &Manifest {
        &self.loaded.manifest
    }

    pub(super) fn manifest_mut(&mut self) -> &mut Manifest {
        &mut self.loaded.manifest
    }

    /// Gives `take` these records of its directory, a batch at a time.
    pub(super) fn read_all(
        &self,
        records: &Selection,
        mut take: impl FnMut(&[(Address, &[u8])]) -> Result<()>,
    ) -> Result<()> {
        if !self.salvages {
            return records.read_all(take);
        }
        records.batches().try_for_each(|batch| {
            records.salvage(batch, |salvaged| {
                let sound = salvaged.iter().map(|(address, record)| Some((*address, record.content()?)));
                let changed = || records.segment.damaged("is being damaged even as it is read");
                take(&sound.collect::<Option<Vec<_>>>().ok_or_else(changed)?)
            })
        })
    }

    /// Those of its tables, by name.
    pub fn descriptions(&self) -> Vec<Description> {
        self.tables().map(|table| table.description().clone()).collect()
    }

    /// Which checkpoint it is.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.loaded.checkpoint
    }

    /// Its tables, by name.
    pub fn tables(&self) -> impl Iterator<Item = Saved<'_>> {
        self.loaded.manifest.tables.iter().map(Saved)
    }

    /// The size of the segments that it needs.
    pub fn segment_bytes(&self) -> u64 {
        self.loaded
            .manifest
            .parts()
            .map(|part| u64::from(part.records) * part.segment.record_bytes as u64)
            .sum()
    }

    /// Checks every record, live or dead, of each segment that `is_new` by its number, and returns one error
    /// for each that is damaged. `progress` gets the bytes of `segment_bytes` as they go by.
    pub fn verify(&self, mut is_new: impl FnMut(u32) -> bool, mut progress: impl FnMut(u64)) -> Vec<Error> {
        let flipped = |name: &String| {
            let path = self.files.disk.path().join(name);
            error!(Damaged, "{} has a flipped bit, which costs nothing; a writer mends it", path.display())
        };
        let mut errors: Vec<_> = self.files.corrected.lock().unwrap().iter().map(flipped).collect();
        if let Checkpoint { id, is_partial: true, .. } = self.checkpoint() {
            errors.push(error!(Damaged, "checkpoint {id} is partial: it lacks the rows that had changed"));
        }
        for part in self.loaded.manifest.parts() {
            let (all, is_new) = (part.all(), is_new(part.segment.number));
            let mut error = is_new.then(|| part.segment.check_size(part.records).err()).flatten();
            for batch in all.batches() {
                progress(batch.len() as u64 * part.segment.record_bytes as u64);
                if is_new && error.is_none() {
                    error = all.read(batch, |_| Ok(())).err();
                }
            }
            errors.extend(error.inspect(|_| self.files.report(&part.segment)));
        }
        errors
    }

    /// Makes a new store that holds only this checkpoint's live records, and needs no other file.
    pub fn copy_to(&self, disk: Arc<dyn Disk>) -> Result<()> {
        let mut copy = [Assembly::with_tables(disk, vec![self.descriptions()])?];
        Assembly::deal(&mut copy, &[self])?;
        let [copy] = copy;
        copy.commit(&self.catalog, self.checkpoint().clone(), None)
    }
}

impl<'a> Saved<'a> {
    /// Its settings and counts.
    pub fn description(self) -> &'a Description {
        &self.0.description
    }

    /// The number of its rows.
    pub fn row_count(self) -> u64 {
        self.0.rows.live_count()
    }

    /// The bytes of its rows' records.
    pub fn live_bytes(self) -> u64 {
        self.row_count() * self.0.description.shape().record_bytes() as u64
    }

    /// Gives `take` all its records of that kind, as they are stored, a few megabytes at a time.
    pub fn records(self, kind: Records, mut take: impl FnMut(&[&[u8]]) -> Result<()>) -> Result<()> {
        self.0.layout(kind).parts().try_for_each(|part| {
            part.live().read_all(|records| take(&records.iter().map(|record| record.1).collect::<Vec<_>>()))
        })
    }

    /// Gives `take` all its rows, a few megabytes at a time, in an order that is the same each time.
    pub fn read<E: From<Error>>(self, mut take: impl FnMut(SavedRows) -> Result<(), E>) -> Result<(), E> {
        let shape = self.0.description.shape();
        let (mut keys, mut rows, mut state) = (Vec::new(), Vec::new(), Vec::<f32>::new());
        for live in self.0.rows.parts().map(|part| part.live()) {
            for batch in live.batches() {
                live.read(batch, |records| {
                    keys.clear();
                    rows.resize(records.len() * shape.format.width, 0.0);
                    state.resize(records.len() * shape.state_width, 0.0);
                    let states: &mut [u8] = bytemuck::cast_slice_mut(&mut state);
                    for (at, record) in records.iter().map(|(_, content)| shape.parse(content)).enumerate() {
                        keys.push(record.key);
                        shape.format.decode(
                            record.values,
                            &mut rows[at * shape.format.width..][..shape.format.width],
                        );
                        states[at * shape.state_bytes()..][..shape.state_bytes()]
                            .copy_from_slice(record.state);
                    }
                    Ok(())
                })?;
                take(SavedRows { keys: &keys, rows: &rows, state: &state })?;
            }
        }
        Ok(())
    }
}

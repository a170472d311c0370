//! One checkpoint, read straight from its files in bounded memory, whatever a writer does meanwhile.

use std::sync::Arc;

use recore_common::{Error, Result, error};

use super::{
    Catalog, Checkpoint, Disk, Files, FrameBody, LOCK_FILE, Lock, LogMeta, LogReader, Manifest,
    OpenCheckpoint, RecordKind, SavedTable, SegmentMeta, Selection, VersionSet,
};
use crate::schema::{Address, Description};

/// A checkpoint that is open to be read. Its files stay for as long as this does.
pub struct CheckpointReader {
    files: Arc<Files>,
    pub(super) catalog: Catalog,
    loaded: OpenCheckpoint,
    /// Whether a record with one flipped bit is corrected.
    salvages: bool,
}

/// One table of a checkpoint.
#[derive(Clone, Copy)]
pub struct SavedTableReader<'a>(&'a SavedTable);

/// A run of a table's rows.
pub struct SavedRows<'a> {
    /// Their keys.
    pub keys: &'a [u64],
    /// Their values, widened to float32.
    pub rows: &'a [f32],
    /// Their optimizer state.
    pub state: &'a [f32],
}

impl CheckpointReader {
    /// The checkpoints of the store in a directory.
    pub fn list(disk: Arc<dyn Disk>) -> Result<Catalog> {
        VersionSet::open_to_read(disk).map(|versions| versions.catalog())
    }

    /// Checks every frame of the directory's log, and says whether it did: a running writer's is left out.
    pub fn verify_log(disk: Arc<dyn Disk>) -> Result<bool> {
        let Some((versions, log)) = stopped_log(disk)? else { return Ok(false) };
        let (mut reader, mut body) = (LogReader::new(versions.files(), &log)?, FrameBody::default());
        while reader.next(&mut body)?.is_some() {}
        Ok(true)
    }

    /// Whether its writer has stopped, and left changes since the head that only opening it would bring back.
    pub fn has_logged_changes(disk: Arc<dyn Disk>) -> bool {
        stopped_log(disk).ok().flatten().is_some_and(|(versions, log)| {
            let is_at_head =
                log.base.as_ref().map(|it| &it.uid) == versions.catalog().head().map(|it| &it.uid);
            !is_at_head
                || LogReader::new(versions.files(), &log).and_then(LogReader::finds_mutation) != Ok(false)
        })
    }

    /// Opens the checkpoint with that id or name, or else the head.
    pub fn open(disk: Arc<dyn Disk>, which: Option<&str>) -> Result<Self> {
        Self::load(&VersionSet::open_to_read(disk)?, which)
    }

    pub(crate) fn load(versions: &VersionSet, which: Option<&str>) -> Result<Self> {
        let none = || error!(NotFound, "{} has no checkpoint yet", versions.files.disk.path().display());
        Ok(Self::new(versions, versions.load(which)?.ok_or_else(none)?))
    }

    pub(super) fn new(versions: &VersionSet, loaded: OpenCheckpoint) -> Self {
        Self::of(versions.files.clone(), versions.catalog(), loaded)
    }

    pub(super) fn of(files: Arc<Files>, catalog: Catalog, loaded: OpenCheckpoint) -> Self {
        Self { files, catalog, loaded, salvages: false }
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

    /// Tells its store from others.
    pub fn store_uid(&self) -> &str {
        &self.catalog.store
    }

    /// Which checkpoint it is.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.loaded.checkpoint
    }

    /// Its tables, by name.
    pub fn tables(&self) -> impl Iterator<Item = SavedTableReader<'_>> {
        self.loaded.manifest.tables.iter().map(SavedTableReader)
    }

    /// The size of the segments that it needs.
    pub fn segment_bytes(&self) -> u64 {
        self.loaded.manifest.segments().map(SegmentMeta::file_bytes).sum()
    }

    /// Checks every record, live or dead, of each segment that `is_new` by its number, and returns one error
    /// for each that is damaged. `progress` gets the bytes of `segment_bytes` as they go by.
    pub fn verify(&self, mut is_new: impl FnMut(u32) -> bool, mut progress: impl FnMut(u64)) -> Vec<Error> {
        let flipped = |name: &String| {
            let path = self.files.disk.path().join(name);
            error!(Damaged, "{} has a flipped bit, which costs nothing; a writer repairs it", path.display())
        };
        let mut errors: Vec<_> = self.files.corrected.lock().unwrap().iter().map(flipped).collect();
        if let Checkpoint { id, is_partial: true, .. } = self.checkpoint() {
            errors.push(error!(Damaged, "checkpoint {id} is partial: it lacks the rows that had changed"));
        }
        for meta in self.loaded.manifest.segments() {
            let (all, is_new) = (meta.all(), is_new(meta.segment.number));
            let mut error = is_new.then(|| meta.segment.check_size(meta.records).err()).flatten();
            for batch in all.batches() {
                progress(batch.len() as u64 * meta.segment.record_bytes as u64);
                if is_new && error.is_none() {
                    error = all.read(batch, |_| Ok(())).err();
                }
            }
            errors.extend(error.inspect(|_| self.files.report(meta.segment.number)));
        }
        errors
    }
}

/// `None` if there is no log, or it has a writer.
fn stopped_log(disk: Arc<dyn Disk>) -> Result<Option<(VersionSet, LogMeta)>> {
    let versions = VersionSet::open_to_read(disk)?;
    let has_writer = || matches!(versions.files().disk().lock(LOCK_FILE, Lock::Shared), Ok(None));
    Ok(versions.catalog().log.filter(|_| !has_writer()).map(|log| (versions, log)))
}

impl<'a> SavedTableReader<'a> {
    pub fn description(self) -> &'a Description {
        &self.0.description
    }

    pub fn row_count(self) -> u64 {
        self.0.rows.live_count()
    }

    /// The bytes of its rows' records.
    pub fn live_bytes(self) -> u64 {
        self.row_count() * self.0.description.layout().record_bytes() as u64
    }

    /// Gives `take` all its records of that kind, as they are stored, a few megabytes at a time.
    pub fn records(self, kind: RecordKind, mut take: impl FnMut(&[&[u8]]) -> Result<()>) -> Result<()> {
        self.0.records(kind).segments().try_for_each(|meta| {
            meta.live().read_all(|records| take(&records.iter().map(|record| record.1).collect::<Vec<_>>()))
        })
    }

    /// Gives `take` all its rows, a few megabytes at a time, in an order that is the same each time.
    pub fn read<E: From<Error>>(self, mut take: impl FnMut(SavedRows) -> Result<(), E>) -> Result<(), E> {
        let layout = self.0.description.layout();
        let (mut keys, mut rows, mut state) = (Vec::new(), Vec::new(), Vec::<f32>::new());
        for live in self.0.rows.segments().map(|meta| meta.live()) {
            for batch in live.batches() {
                live.read(batch, |records| {
                    keys.clear();
                    rows.resize(records.len() * layout.format.width, 0.0);
                    state.resize(records.len() * layout.state_width, 0.0);
                    let states: &mut [u8] = bytemuck::cast_slice_mut(&mut state);
                    for (at, record) in records.iter().map(|(_, content)| layout.parse(content)).enumerate() {
                        keys.push(record.key);
                        layout.format.decode(
                            record.values,
                            &mut rows[at * layout.format.width..][..layout.format.width],
                        );
                        states[at * layout.state_bytes()..][..layout.state_bytes()]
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

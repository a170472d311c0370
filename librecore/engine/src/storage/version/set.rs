//! A directory's checkpoints: reading the catalog, and replacing it under the writer's lock.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use recore_common::{Error, Result, Status, bail, error, require};

use super::{Catalog, Checkpoint, Collector, Manifest, PinnedSegments, envelope};
use crate::storage::{
    Disk, Files, LOCK_FILE, Lease, Lock, Numbered, OpenMode, RESERVE_FILE, SegmentMeta, SpaceUse, is_url,
};

pub const CATALOG: &str = "catalog";
const NEXT_CATALOG: &str = "catalog.new";

/// How often a reader starts again because the writer replaced the checkpoint that it was opening.
const ATTEMPTS: u32 = 20;
const LOCK_TRIES: u32 = 1000;

/// A checkpoint whose files no writer will remove while the lease lasts.
pub struct OpenCheckpoint {
    pub checkpoint: Checkpoint,
    pub manifest: Manifest,
    pub lease: Lease,
}

pub struct VersionSet {
    pub(in crate::storage) files: Arc<Files>,
    catalog: Mutex<Catalog>,
    /// Held while the directory is changed. `None` for a reader, and after `close`.
    writer: Mutex<Option<WriterState>>,
    /// The checkpoint that the store was last equal to, and a reader's lease on its files.
    current: Mutex<(Option<Checkpoint>, Option<Lease>)>,
}

struct WriterState {
    _lock: Lease,
    /// People delete lock files, so the catalog is locked too. There are several while `is_unsure`.
    catalog_locks: Vec<Lease>,
    /// Replacing the catalog failed, so the disk may hold either one.
    is_unsure: bool,
    collector: Collector,
}

impl VersionSet {
    fn new(files: Arc<Files>, catalog: Catalog, writer: Option<WriterState>) -> Self {
        Self { files, catalog: catalog.into(), writer: writer.into(), current: Mutex::default() }
    }

    pub fn open_to_read(disk: Arc<dyn Disk>) -> Result<Self> {
        let files = Files::new(disk);
        let catalog = find_catalog(&files)?.ok_or_else(|| no_store(&files))?;
        Ok(Self::new(files, catalog, None))
    }

    /// To read, with the catalog that the manifests give: the newest is the head. Also names those that are damaged.
    pub fn open_without_catalog(disk: Arc<dyn Disk>) -> Result<(Self, Vec<String>)> {
        let (files, mut catalog) = (Files::new(disk), Catalog::new());
        files.is_salvaging.store(true, Relaxed);
        let (mut found, mut unreadable) = (Vec::new(), Vec::new());
        for file in files.numbered()?.into_iter().filter(|it| matches!(it, Numbered::Manifest(_))) {
            match Manifest::identify(&files, file.number()) {
                Err(Error { status: Status::Damaged, .. }) => unreadable.push(file.name()),
                identified => found.push(identified?),
            }
        }
        found.sort_by_key(|(_, it)| (it.id, it.manifest));
        catalog.store = found.last().map_or(catalog.store, |(store, _)| store.clone());
        found.retain(|(store, _)| *store == catalog.store);
        found.into_iter().for_each(|(_, checkpoint)| catalog.insert(checkpoint));
        catalog.keep = catalog.keep.max(catalog.checkpoints.len() as u32);
        Ok((Self::new(files, catalog, None), unreadable))
    }

    /// A store that is not there has an empty catalog, which is written only by the first `change`.
    /// Also says whether the store was there.
    pub fn open_to_write(disk: Arc<dyn Disk>, create: bool) -> Result<(Self, bool)> {
        require!(
            !is_url(disk.path()),
            "a store is written in a directory, not at a URL; `recore copy` copies one to S3 and back"
        );
        let files = Files::new(disk);
        if find_catalog(&files)?.is_none() {
            if create { check_names_are_free(&files) } else { Err(no_store(&files)) }?;
        }
        files.disk.make().map_err(|cause| files.failed("make", "", cause))?;
        files
            .disk
            .open(LOCK_FILE, OpenMode::Create)
            .map_err(|cause| files.failed("lock", LOCK_FILE, cause))?;
        let _lock = lock(&files, LOCK_FILE)?;
        // A writer that was killed may have replaced the catalog without making that last.
        files.sync()?;
        let catalog_locks = Vec::from_iter(find_catalog(&files)?.map(|_| lock(&files, CATALOG)).transpose()?);
        let existed = !catalog_locks.is_empty();
        let catalog = if existed { read_catalog(&files)? } else { Catalog::new() };
        let logs = catalog.log.iter().flat_map(|log| log.files.iter().copied());
        let listed = catalog.all().map(|checkpoint| checkpoint.manifest).chain(logs);
        let highest = files.numbered()?.into_iter().map(Numbered::number).chain(listed).max();
        files.skip_to(catalog.next_file.max(highest.map_or(0, |number| u64::from(number) + 1)));
        files.is_writer.store(true, Relaxed);
        let writer = WriterState { _lock, catalog_locks, is_unsure: false, collector: Collector::default() };
        Ok((Self::new(files, catalog, Some(writer)), existed))
    }

    pub fn files(&self) -> &Arc<Files> {
        &self.files
    }

    pub fn current(&self) -> Option<Checkpoint> {
        self.current.lock().unwrap().0.clone()
    }

    pub fn set_current(&self, checkpoint: Option<Checkpoint>, lease: Option<Lease>) {
        *self.current.lock().unwrap() = (checkpoint, lease);
    }

    pub fn probe(&self, needs_nvme: bool) -> Result<()> {
        self.files.probe(CATALOG, needs_nvme)
    }

    /// As `probe`, before there is a catalog, so that a refusal leaves no store.
    pub fn probe_nvme_while_empty(&self) -> Result<()> {
        let name = format!(".scratch-{:016x}", recore_common::random());
        let probed =
            self.files.write_synced(&name, name.as_bytes()).and_then(|()| self.files.probe(&name, true));
        _ = self.files.disk().remove(&name);
        probed
    }

    pub fn catalog(&self) -> Catalog {
        self.catalog.lock().unwrap().clone()
    }

    /// For a reader: takes in what the writer has done, which may be to put another store in its place.
    pub fn reread(&self) -> Result<Catalog> {
        if !self.files.is_writer.load(Relaxed) {
            *self.catalog.lock().unwrap() = read_catalog(&self.files)?;
        }
        Ok(self.catalog())
    }

    /// Writes the catalog anew if its file is damaged or has gone.
    pub fn heal_catalog(&self) -> Result<()> {
        match envelope::read::<Catalog>(&self.files, CATALOG) {
            Ok(opened) if opened.correction.is_none() => Ok(()),
            _ => self.change(|_| Ok(())),
        }
    }

    /// The checkpoint `which`, or else the head if there is one. Its segments are not looked at.
    pub fn load(&self, which: Option<&str>) -> Result<Option<OpenCheckpoint>> {
        let mut catalog = self.catalog();
        for attempt in 1.. {
            let find =
                |which| catalog.all().find(|it| it.uid == which).map_or_else(|| catalog.find(which), Ok);
            let checkpoint = which.map_or(Ok(catalog.head()), |which| find(which).map(Some))?;
            let Some(checkpoint) = checkpoint.cloned() else { break };
            if checkpoint.is_partial && which.is_none() {
                bail!(
                    Damaged,
                    "the head of {} was dropped on a full disk, and the next checkpoint was not finished; \
                     checkpoint {} has the rows that had not changed, and opens if you name it",
                    self.files.disk.path().display(),
                    checkpoint.id
                );
            }
            let cause = match self.load_listed(&checkpoint) {
                Err(cause @ (Error { status: Status::Damaged, .. } | Error { status: Status::Disk, .. })) => {
                    cause
                }
                loaded => return loaded.map(Some),
            };
            if attempt == ATTEMPTS || !self.has_moved_on(&checkpoint) {
                return Err(cause);
            }
            catalog = self.catalog();
        }
        Ok(None)
    }

    /// One that the catalog listed, unless a writer has removed it since.
    pub fn load_listed(&self, checkpoint: &Checkpoint) -> Result<OpenCheckpoint> {
        let name = Numbered::Manifest(checkpoint.manifest).name();
        let mut lease = self.files.disk.lock(&name, Lock::Shared);
        // A writer locks it for a moment, to see whether it has readers.
        for _ in 0..LOCK_TRIES {
            let Ok(None) = lease else { break };
            std::thread::sleep(Duration::from_millis(1));
            lease = self.files.disk.lock(&name, Lock::Shared);
        }
        let lease = lease.and_then(|lease| lease.ok_or(ErrorKind::WouldBlock.into()));
        let lease = lease.map_err(|cause| self.files.failed("read", &name, cause))?;
        Ok(OpenCheckpoint {
            manifest: Manifest::read(&self.files, checkpoint)?,
            checkpoint: checkpoint.clone(),
            lease,
        })
    }

    /// Whether the catalog, as it is now, no longer lists that manifest.
    pub fn has_moved_on(&self, checkpoint: &Checkpoint) -> bool {
        let file = |it: &Checkpoint| (it.manifest, it.checksum);
        self.reread().is_ok_and(|catalog| catalog.all().all(|it| file(it) != file(checkpoint)))
    }

    /// Whether it is known, or can be seen without reading a record, that the checkpoint will not open.
    pub fn is_damaged(&self, checkpoint: &Checkpoint) -> bool {
        let is_bad = |it: &SegmentMeta| it.segment.needs_rewriting(it.records);
        Manifest::read(&self.files, checkpoint).map_or(true, |manifest| manifest.segments().any(is_bad))
    }

    /// Whether a reader is at that checkpoint.
    pub fn is_leased(&self, checkpoint: &Checkpoint) -> bool {
        let name = Numbered::Manifest(checkpoint.manifest).name();
        matches!(self.files.disk.lock(&name, Lock::Exclusive), Ok(None))
    }

    /// An id that no other checkpoint will get, even if this one fails.
    pub fn take_id(&self) -> u64 {
        let mut catalog = self.catalog.lock().unwrap();
        catalog.next_id += 1;
        catalog.next_id - 1
    }

    /// Seals the manifest's segments, and has `place` put it in the catalog.
    pub fn commit(
        &self,
        manifest: &Manifest,
        mut checkpoint: Checkpoint,
        place: impl FnOnce(&mut Catalog, Checkpoint),
    ) -> Result<Checkpoint> {
        manifest.segments().try_for_each(|part| part.segment.seal(part.records))?;
        self.change(|catalog| {
            manifest.write(&self.files, &catalog.store, &mut checkpoint)?;
            place(catalog, checkpoint.clone());
            Ok(checkpoint)
        })
    }

    /// Replaces the catalog, atomically.
    pub fn change<R>(&self, edit: impl FnOnce(&mut Catalog) -> Result<R>) -> Result<R> {
        let (files, mut writer) = (&self.files, self.writer.lock().unwrap());
        let writer = writer.as_mut().ok_or_else(|| error!(Closed, "the store is closed"))?;
        let mut catalog = self.catalog();
        let result = edit(&mut catalog)?;
        catalog.next_file = files.next_number();
        require!(catalog.is_consistent(), "that would leave a catalog whose entries disagree");
        // One that a failed attempt left is still locked.
        if writer.is_unsure && files.names()?.iter().any(|name| name == NEXT_CATALOG) {
            files.disk.remove(NEXT_CATALOG).map_err(|cause| files.failed("remove", NEXT_CATALOG, cause))?;
        }
        let (bytes, _) = envelope::encode_envelope(&catalog, &[]);
        envelope::write(files, SpaceUse::Catalog, NEXT_CATALOG, &bytes)?;
        files.reserve.catalog_bytes.store(bytes.len() as u64, Relaxed);
        files.sync()?;
        writer.catalog_locks.push(lock(files, NEXT_CATALOG)?);
        writer.is_unsure = true;
        files.disk.rename(NEXT_CATALOG, CATALOG).map_err(|cause| files.failed("replace", CATALOG, cause))?;
        files.sync()?;
        writer.is_unsure = false;
        writer.catalog_locks.drain(..writer.catalog_locks.len() - 1);
        *self.catalog.lock().unwrap() = catalog;
        Ok(result)
    }

    /// As `change`, and removes the files that the catalog no longer needs.
    pub fn edit(&self, edit: impl FnOnce(&mut Catalog) -> Result<()>) -> Result<()> {
        self.change(edit).map(|()| _ = self.remove_obsolete_files())
    }

    pub fn unlist(&self, uid: &str) -> Result<()> {
        self.edit(|catalog| {
            catalog.checkpoints.retain(|checkpoint| checkpoint.uid != uid);
            Ok(())
        })
    }

    /// The checkpoints whose manifests can be read.
    pub fn read_manifests(&self) -> Vec<(Checkpoint, Manifest)> {
        let read = |it: &Checkpoint| Some((it.clone(), Manifest::read(&self.files, it).ok()?));
        self.catalog().all().filter_map(read).collect()
    }

    pub fn may_have_garbage(&self) -> bool {
        self.files.may_have_garbage.load(Relaxed)
    }

    /// Whether the catalog or a manifest was read with a flipped bit.
    pub fn has_corrected(&self) -> bool {
        !self.files.corrected.lock().unwrap().is_empty()
    }

    /// Removes the files that no checkpoint, reader or table needs, and gives the segments that must stay
    /// whatever becomes of the checkpoints.
    pub fn remove_obsolete_files(&self) -> PinnedSegments {
        if let Some(writer) = self.writer.lock().unwrap().as_mut().filter(|writer| !writer.is_unsure) {
            writer.collector.remove_obsolete_files(&self.files, &self.catalog());
        }
        self.pinned()
    }

    /// As `remove_obsolete_files` last gave them.
    pub fn pinned(&self) -> PinnedSegments {
        self.writer.lock().unwrap().as_ref().map(|writer| writer.collector.pinned.clone()).unwrap_or_default()
    }

    /// Lets the next writer in.
    pub fn close(&self) {
        self.set_current(None, None);
        self.remove_obsolete_files();
        *self.writer.lock().unwrap() = None;
    }
}

fn no_store(files: &Files) -> Error {
    error!(NotFound, "there is no store at {}", files.disk.path().display())
}

fn lock(files: &Files, name: &str) -> Result<Lease> {
    match files.disk.lock(name, Lock::Exclusive) {
        Ok(Some(lease)) => Ok(lease),
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(files.failed("lock", name, cause)),
        // A file that goes as it is being locked was replaced by a writer.
        _ => Err(error!(
            Locked,
            "another writer has {} open; close that store or stop its server, or only read this one",
            files.disk.path().display()
        )),
    }
}

/// Rows without a catalog are a damaged store, never an empty one.
fn find_catalog(files: &Files) -> Result<Option<Catalog>> {
    let names = files.names()?;
    if names.iter().any(|name| name == CATALOG) {
        return read_catalog(files).map(Some);
    }
    // A listing may miss a name that is being replaced, so the file has the last word.
    let missing =
        |_| files.damaged(CATALOG, "is missing: the store is damaged, or is a copy that was not finished");
    let has_files = names.iter().any(|name| Numbered::parse(name).is_some());
    has_files.then(|| read_catalog(files).map_err(missing)).transpose()
}

/// A writer's first file is its empty lock, so without that, a file by one of a store's names is the user's.
fn check_names_are_free(files: &Files) -> Result<()> {
    let (names, path) = (files.names()?, files.disk.path().display());
    let is_taken = |name: &&str| names.iter().any(|it| it == name);
    let Some(name) = [LOCK_FILE, RESERVE_FILE, NEXT_CATALOG].into_iter().find(is_taken) else {
        return Ok(());
    };
    let size = || files.disk.open(name, OpenMode::Read { direct: false })?.size();
    if name != LOCK_FILE || size().map_err(|cause| files.failed("read", name, cause))? > 0 {
        bail!(AlreadyExists, "a store in {path} would overwrite its file {name:?}; use a new directory");
    }
    Ok(())
}

fn read_catalog(files: &Files) -> Result<Catalog> {
    let envelope::Opened::<Catalog> { body: catalog, digest, .. } = envelope::read(files, CATALOG)?;
    files.reserve.catalog_bytes.store(digest.file_bytes, Relaxed);
    if !catalog.is_consistent() {
        return Err(files.damaged(CATALOG, "is malformed: its entries disagree"));
    }
    Ok(catalog)
}

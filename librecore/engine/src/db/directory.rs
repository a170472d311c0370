//! An engine's directory: opening and closing it, and choosing among its checkpoints.

use std::sync::{Arc, Mutex, MutexGuard};

use recore_common::{Error, Result, Status, require};
use serde::Serialize;

use super::{
    Base, Checkpointer, Compactor, Db, DirectoryOptions, Log, LogStats, ReclaimGoal, Restorer, reclaim,
};
use crate::backend::Checkpoints;
use crate::batch::Exec;
use crate::resources::Resources;
use crate::schema::{Description, DropCounts, PartitionSet};
use crate::storage::{
    Catalog, Checkpoint, CheckpointReader, Disk, FOLLOWERS_FILE, IoStats, Label, Lock, LogMeta, Manifest,
    OpenCheckpoint, OpenMode, PartitionFilter, SavedImport, SavedTable, SegmentSet, StoreBuilder, VersionSet,
};

/// The most compaction that closing waits for.
const CLOSING_ROUNDS: usize = 64;

/// The counters of a store with a directory.
#[derive(Clone, Debug, Serialize)]
pub struct DirectoryStats {
    pub path: String,
    /// Whether it was opened to read.
    pub read_only: bool,
    /// The id of the checkpoint that the store was last equal to.
    pub checkpoint: Option<u64>,
    /// Whether a call may have changed it since.
    pub changed: bool,
    pub disk_bytes: u64,
    /// With a budget: keys, repeats included, that calls found in memory.
    pub hits: u64,
    /// And those whose rows were cold.
    pub misses: u64,
    /// `None` unless mutations are logged.
    pub log: Option<LogStats>,
    #[serde(flatten)]
    pub io: IoStats,
}

/// The checkpoints of a store in this process, with what a server needs in order to make it a shard.
pub struct Directory {
    db: Arc<Db>,
    versions: Arc<VersionSet>,
    compactor: Arc<Compactor>,
    checkpointer: Checkpointer,
    restorer: Restorer,
    log: Arc<Log>,
    /// A reader that was moved to one checkpoint stays there.
    is_pinned: Mutex<bool>,
}

impl Directory {
    /// Also gives the log that is yet to be replayed.
    pub(super) fn open(
        exec: Exec,
        memory: Option<u64>,
        options: DirectoryOptions,
    ) -> Result<(Arc<Db>, Self, Option<LogMeta>)> {
        let DirectoryOptions { read_only, checkpoint, keep, index_on_ssd, log, server, .. } = options;
        require!(keep != Some(0), "keep must be at least 1");
        require!(keep.is_none() || !read_only, "keep changes the store, so it needs a writer");
        require!(
            memory.is_some() || !index_on_ssd,
            "index=\"ssd\" needs a `memory` budget: without one, no row is cold"
        );
        require!(
            memory.is_some() || !options.needs_nvme,
            "io=\"nvme\" needs a `memory` budget: without one, no row is cold"
        );
        let (versions, existed) = match read_only {
            true => (VersionSet::open_to_read(options.disk)?, true),
            false => VersionSet::open_to_write(options.disk, options.create && checkpoint.is_none())?,
        };
        if server.is_none() {
            versions.catalog().check_unsharded(versions.files().disk().path().display())?;
        }
        // Before any row is loaded, which may take long.
        if memory.is_some() && existed {
            versions.probe(options.needs_nvme)?;
        } else if options.needs_nvme {
            versions.probe_nvme_while_empty()?;
        }
        let skips_log = read_only || checkpoint.is_some() || options.skips_log || options.loads_nothing;
        let catalog = versions.catalog();
        let logged = catalog.log.clone().filter(|_| !skips_log);
        let loaded = match logged.as_ref().map(|log| &log.base) {
            Some(Some(base)) => versions.load(Some(&base.uid))?,
            None if !options.loads_nothing => versions.load(checkpoint.as_deref())?,
            _ => None,
        };
        let base = loaded.as_ref().map(|it| it.checkpoint.uid.clone());
        let resources = Resources::new(memory, Some(versions.files().clone()), index_on_ssd, read_only);
        let db = Db::new(exec, resources.for_cluster(options.in_cluster));
        catalog.shard.iter().for_each(|shard| *db.resources().shard() = shard.id);
        let versions = Arc::new(versions);
        let restorer = Restorer::new(db.clone(), versions.clone());
        loaded.map_or(Ok(()), |loaded| restorer.switch_to(loaded, || Ok(())))?;
        let prepared = catalog.prepared.iter().filter(|_| server.is_some());
        let is_checkpoint =
            catalog.head().into_iter().chain(prepared).any(|it| Some(&it.uid) == base.as_ref());
        if logged.is_some() && base.is_some() && !is_checkpoint {
            versions.set_current(catalog.head().cloned(), None);
            db.set_changed(true);
        }

        // First, since it may give the room to change the catalog.
        versions.remove_obsolete_files();
        if !read_only && (!existed || keep.is_some_and(|keep| keep != versions.catalog().keep)) {
            versions.edit(|catalog| {
                catalog.keep = keep.unwrap_or(catalog.keep);
                catalog.trim(versions.current().map(|it| it.id));
                Ok(())
            })?;
        }
        if !read_only && versions.has_corrected() {
            // It opens as it is, so a failure can wait for the next change.
            _ = versions.heal_catalog();
        }
        if db.resources().is_tiered() && !existed && !options.needs_nvme {
            versions.probe(false)?;
        }
        let compactor = Arc::new(Compactor::new(db.clone(), versions.clone()));
        if log.is_some() {
            renew_followers_file(versions.files().disk());
        }
        let base = base.map_or(if options.loads_nothing { Base::Unknown } else { Base::Empty }, Base::Save);
        let log = Arc::new(Log::new(versions.clone(), log, server, base, logged.is_some()));
        let checkpointer = Checkpointer::new(db.clone(), versions.clone(), compactor.clone(), log.clone());
        let is_pinned = checkpoint.is_some().into();
        Ok((db.clone(), Self { db, versions, compactor, checkpointer, restorer, log, is_pinned }, logged))
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.log
    }

    /// Whether a call may have changed the store since its last checkpoint.
    pub fn is_changed(&self) -> bool {
        self.db.is_changed()
    }

    /// `None` for a reader.
    pub(super) fn compactor(&self) -> Option<Arc<Compactor>> {
        self.db.check_writable().ok().map(|()| self.compactor.clone())
    }

    fn maintain(&self) -> Result<MutexGuard<'_, ()>> {
        let maintenance = self.db.maintenance().lock().unwrap();
        self.db.tables().check_open().map(|()| maintenance)
    }

    fn maintain_as_writer(&self) -> Result<MutexGuard<'_, ()>> {
        self.db.check_writable().and_then(|()| self.maintain())
    }

    pub fn path(&self) -> String {
        self.versions.files().disk().path().to_string_lossy().into_owned()
    }

    /// What its disk has room for.
    pub fn free_bytes(&self) -> u64 {
        self.versions.files().disk().free_bytes()
    }

    pub fn stats(&self) -> DirectoryStats {
        let (files, resources) = (self.versions.files(), self.db.resources());
        let (hits, misses) = resources.cache_stats().hits_and_misses();
        DirectoryStats {
            path: self.path(),
            read_only: resources.is_read_only(),
            checkpoint: self.versions.current().map(|checkpoint| checkpoint.id),
            changed: self.db.is_changed(),
            disk_bytes: files.disk_bytes(),
            hits,
            misses,
            log: self.log.stats(),
            io: files.stats(),
        }
    }

    /// Opens a checkpoint apart from the tables: that one, or else the current one.
    pub fn reader(&self, which: Option<&str>) -> Result<CheckpointReader> {
        let current = self.versions.current().map(|checkpoint| checkpoint.uid);
        self.catalog().and_then(|_| CheckpointReader::load(&self.versions, which.or(current.as_deref())))
    }

    /// Makes sure that the store would open as it is now. A shard only heals its files.
    pub fn save_changes(&self) -> Result<()> {
        self.maintain_as_writer().and_then(|_maintenance| self.checkpointer.save_changes())
    }

    /// As `take`, for a shard: the caller gives its identity, and has `place` put it in the catalog.
    pub fn take_as(
        &self,
        new: Checkpoint,
        begun: impl FnOnce(),
        place: impl FnOnce(&mut Catalog, Checkpoint),
    ) -> Result<()> {
        self.maintain_as_writer()
            .and_then(|_maintenance| self.checkpointer.save_as(new, begun, place).map(drop))
    }

    /// Writes a checkpoint that shares the records of the one whose uid is `from`, and has `place` put it in the
    /// catalog. Those of `tables` that the other lacks are in it too, with no rows. The rest have at least their steps.
    pub fn derive(
        &self,
        from: Option<&str>,
        new: Checkpoint,
        tables: Vec<Description>,
        place: impl FnOnce(&mut Catalog, Checkpoint),
    ) -> Result<()> {
        let (versions, _maintenance) = (&self.versions, self.db.maintenance().lock().unwrap());
        let loaded = from.map_or(Ok(None), |uid| versions.load(Some(uid)))?;
        let mut manifest = loaded.map_or_else(Manifest::default, |loaded| loaded.manifest);
        for table in tables {
            table.check()?;
            match manifest.tables.binary_search_by(|own| own.description.name.cmp(&table.name)) {
                Ok(at) => {
                    let own = &mut manifest.tables[at].description;
                    (own.steps, own.calls) = (own.steps.max(table.steps), own.calls.max(table.calls));
                }
                Err(at) => {
                    let description = Description { dropped: DropCounts::default(), ..table };
                    let (rows, counters) = (SegmentSet::default(), SegmentSet::default());
                    manifest.tables.insert(at, SavedTable { description, rows, counters });
                }
            }
        }
        versions.commit(&manifest, new, place).map(drop)
    }

    /// For `replace_saved`, with that many checkpoints.
    pub fn begin_import(&self, checkpoints: usize) -> SavedImport {
        SavedImport::new(self.versions.files().clone(), checkpoints)
    }

    /// In those of these checkpoints that are still here: takes out the `unwanted` partitions, and puts in what was
    /// imported. The tables stay as they are.
    pub fn replace_saved(&self, uids: &[String], unwanted: PartitionSet, import: &SavedImport) -> Result<()> {
        let (versions, mut filter) = (&self.versions, PartitionFilter::new(unwanted));
        let mut load = |uid: &String| -> Result<_> {
            let Some(listed) = versions.catalog().all().find(|it| it.uid == *uid).cloned() else {
                return Ok(None);
            };
            let mut loaded = versions.load_listed(&listed)?;
            filter.apply(&mut loaded.manifest).map(|()| Some(loaded))
        };
        // So that little is read under the lock. Any failure comes again there.
        uids.iter().for_each(|uid| _ = load(uid));
        import.seal()?;
        let _maintenance = self.maintain_as_writer()?;
        if versions.current().is_some_and(|it| uids.contains(&it.uid)) {
            self.log.start()?;
        }
        let mut replaced = Vec::new();
        for (n, uid) in uids.iter().enumerate() {
            let Some(mut loaded) = load(uid)? else { continue };
            import.add_to(n, &mut loaded.manifest)?;
            replaced.push(loaded);
        }
        // The log must go on from the rows that it began with, so its base becomes a save of its own.
        let base = versions.catalog().log_base().filter(|it| uids.contains(&it.uid)).cloned();
        let base = base.map(|it| versions.load_listed(&it)).transpose()?;
        if base.is_some() {
            self.db.set_changed(true);
        }
        versions.edit(|catalog| {
            if let Some((base, log)) = base.zip(catalog.log.as_mut()) {
                let mut copy = Checkpoint::new(base.checkpoint.id, Label::default());
                base.manifest.write(versions.files(), &catalog.store, &mut copy)?;
                log.base = Some(copy);
            }
            for OpenCheckpoint { mut checkpoint, manifest, .. } in replaced {
                manifest.write(versions.files(), &catalog.store, &mut checkpoint)?;
                catalog.repoint(&checkpoint);
            }
            Ok(())
        })
    }

    /// Replaces the catalog atomically, and removes the files that it no longer needs.
    pub fn edit_catalog(&self, edit: impl FnOnce(&mut Catalog) -> Result<()>) -> Result<()> {
        self.versions.edit(edit)
    }

    /// Saves the store, apart from its checkpoints, if its log has grown long.
    pub fn save_if_due(&self) -> Result<()> {
        let is_due = || {
            let table_bytes = self.db.all_data().iter().map(|it| it.read().unwrap().table_bytes()).sum();
            let lock = || self.versions.files().disk().lock(FOLLOWERS_FILE, Lock::Exclusive);
            self.log.is_save_due(table_bytes, || matches!(lock(), Ok(None)))
        };
        if !self.log.is_on() || !is_due() {
            return Ok(());
        }
        self.prepare_snapshot()?;
        let mut save = |begun: &dyn Fn()| {
            let _maintenance = self.maintain()?;
            if !is_due() {
                return Ok(());
            }
            renew_followers_file(self.versions.files().disk());
            self.checkpointer.save_log(begun)
        };
        match self.log.owner() {
            Some(owner) => owner.between_transactions(&mut save),
            None => save(&|| {}),
        }
    }

    /// Does now what a snapshot would wait for: the compaction that the last saves have earned, and a new log file.
    pub fn prepare_snapshot(&self) -> Result<()> {
        // The background thread meets any failure too.
        _ = self.compact_after_checkpoint();
        self.maintain().map(|_maintenance| self.log.prepare_cut())
    }

    /// For a store that has no tables and no checkpoint. The next mutation starts a new log.
    pub fn clear_log(&self) -> Result<()> {
        self.discard_log(Base::Empty)
    }

    /// For a shard that is closing, and whose changes are all saved.
    pub fn end_log(&self) -> Result<()> {
        if self.log.is_adopted() { self.discard_log(Base::Unknown) } else { Ok(()) }
    }

    fn discard_log(&self, base: Base) -> Result<()> {
        let _maintenance = self.maintain_as_writer()?;
        self.log.discard(base, |_| {}).map(|()| _ = self.versions.remove_obsolete_files())
    }

    /// One round of compaction, on a writer. Says whether there was anything to do.
    pub fn compact_round(&self) -> Result<bool> {
        self.compactor().map_or(Ok(false), |compactor| compactor.run())
    }

    /// The rounds that the last checkpoints have earned.
    pub fn compact_after_checkpoint(&self) -> Result<()> {
        self.compactor().map_or(Ok(()), |compactor| compactor.run_after_checkpoint())
    }

    /// As `refresh`, unless the reader has been moved to one checkpoint.
    pub(super) fn follow(&self) -> Result<bool> {
        let is_pinned = self.is_pinned.lock().unwrap();
        if *is_pinned { Ok(false) } else { self.switch_to_head() }
    }

    /// If the head cannot be read, the reader stays where it is.
    fn switch_to_head(&self) -> Result<bool> {
        require!(
            self.db.resources().is_read_only(),
            "only a store that was opened read-only has checkpoints to catch up with"
        );
        let (_maintenance, current) = (self.maintain()?, self.versions.current());
        let file = |checkpoint: &Checkpoint| (checkpoint.manifest, checkpoint.checksum);
        if self.catalog()?.head().map(file) == current.as_ref().map(file) {
            return Ok(false);
        }
        let Some(loaded) = self.versions.load(None)? else { return Ok(false) };
        let is_new = current.is_none_or(|it| it.uid != loaded.checkpoint.uid);
        self.restorer.switch_to(loaded, || Ok(())).map(|()| is_new)
    }

    /// The store is closing, and the caller holds the maintenance lock.
    pub(super) fn save_to_close(&self) -> Result<()> {
        // A process that is always brief would otherwise never compact.
        let rounds = if self.db.is_changed() { CLOSING_ROUNDS } else { 0 };
        (0..rounds).take_while(|_| self.compactor.round() == Ok(true)).for_each(drop);
        self.checkpointer.save_changes()?;
        if self.log.is_adopted() && !self.db.is_changed() && !self.checkpointer.is_shard() {
            // A log that is left holds no change.
            _ = self.log.discard(Base::Unknown, |_| {});
        }
        Ok(())
    }

    /// Lets the next writer in.
    pub(super) fn close(&self) {
        self.log.close();
        self.versions.close();
    }
}

/// A follower locks it anew each time it looks for a save. One that has frozen holds only an old file, and so
/// causes no more saves.
fn renew_followers_file(disk: &dyn Disk) {
    let size = || disk.open(FOLLOWERS_FILE, OpenMode::Read { direct: false })?.size();
    // A file of that name with anything in it is the user's.
    if size().unwrap_or(0) == 0 {
        _ = disk.remove(FOLLOWERS_FILE);
        _ = disk.open(FOLLOWERS_FILE, OpenMode::Create);
    }
}

impl Checkpoints for Directory {
    fn check_can_take(&self) -> Result<()> {
        self.db.check_writable()
    }

    fn take(&self, label: Label, begun: &mut dyn FnMut(Checkpoint)) -> Result<()> {
        let (_maintenance, new) = (self.maintain_as_writer()?, self.checkpointer.next(label));
        self.checkpointer.save(new.clone(), || begun(new)).map(drop)
    }

    fn catalog(&self) -> Result<Catalog> {
        self.versions.reread()
    }

    fn current(&self) -> Result<Option<Checkpoint>> {
        Ok(self.versions.current())
    }

    fn roll_back(&self, which: &str) -> Result<()> {
        let (mut is_pinned, _maintenance) = (self.is_pinned.lock().unwrap(), self.maintain()?);
        let Some(loaded) = self.catalog().and_then(|_| self.versions.load(Some(which)))? else {
            return Ok(());
        };
        let Checkpoint { id, uid, .. } = loaded.checkpoint.clone();
        let set_head = |()| self.log.discard(Base::Save(uid), |catalog| catalog.head = Some(id));
        self.restorer.switch_to(loaded, || self.db.check_writable().map_or(Ok(()), set_head))?;
        self.versions.remove_obsolete_files();
        *is_pinned = true;
        Ok(())
    }

    fn refresh(&self) -> Result<bool> {
        let mut is_pinned = self.is_pinned.lock().unwrap();
        self.switch_to_head().inspect(|_| *is_pinned = false)
    }

    fn remove(&self, which: &str) -> Result<()> {
        let (_maintenance, catalog) = (self.maintain_as_writer()?, self.versions.catalog());
        match catalog.find(which)? {
            head if Some(head.id) == catalog.head => self.checkpointer.replace_head(head),
            other => self.versions.unlist(&other.uid),
        }
    }

    fn open(&self, which: Option<&str>) -> Result<CheckpointReader> {
        self.reader(which)
    }

    fn copy(&self, which: Option<&str>, disk: Arc<dyn Disk>) -> Result<()> {
        StoreBuilder::copy(&self.reader(which)?, disk)
    }

    fn compact(&self) -> Result<()> {
        let (_maintenance, checkpointer) = (self.maintain_as_writer()?, &self.checkpointer);
        let reclaim_all = || reclaim(&self.db, &self.versions, ReclaimGoal::All).map(drop);
        // A shard takes no checkpoint by itself.
        let saved = if checkpointer.is_shard() { Ok(()) } else { checkpointer.save_changes() };
        reclaim_all()?;
        match saved {
            Err(Error { status: Status::Disk, .. }) => {
                checkpointer.save_changes().and_then(|()| reclaim_all())
            }
            saved => saved.and_then(|()| checkpointer.heal()),
        }
    }
}

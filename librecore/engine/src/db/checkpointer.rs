//! Taking a checkpoint while calls go on: a snapshot of every table between two calls, and then its rows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use recore_common::trace::{Layer, Span};
use recore_common::{Error, Result, Status, error, require};

use super::{Compactor, Cut, Db, Log, ReclaimGoal, bytes_to_save, candidates, reclaim};
use crate::batch::TableHandle;
use crate::schema::Description;
use crate::storage::{
    Catalog, Checkpoint, Files, Label, Loan, Manifest, OpenCheckpoint, SavedTable, SegmentMeta, SegmentSet,
    SpaceUse, VersionSet,
};
use crate::table::{CounterSnapshot, SharedData, Table, flush_snapshot, rewrite_where};
use crate::util::{PAGE, on_nice_threads, on_threads};

/// One thread fills its buffer while another waits for the disk. Each has a segment to itself.
const THREADS: usize = 3;
const BYTES_A_THREAD: u64 = 32 << 20;

/// One table at the checkpoint's snapshot.
struct TableSnapshot {
    table: Arc<TableHandle>,
    description: Description,
    data: SharedData,
    slots: u32,
    counters: Option<CounterSnapshot>,
}

/// The caller of each of its methods holds the maintenance lock.
pub struct Checkpointer {
    db: Arc<Db>,
    versions: Arc<VersionSet>,
    compactor: Arc<Compactor>,
    log: Arc<Log>,
}

impl Checkpointer {
    pub fn new(db: Arc<Db>, versions: Arc<VersionSet>, compactor: Arc<Compactor>, log: Arc<Log>) -> Self {
        Self { db, versions, compactor, log }
    }

    /// Whether a server has the store, so that it takes no checkpoint by itself.
    pub fn is_shard(&self) -> bool {
        self.log.owner().is_some()
    }

    pub fn next(&self, label: Label) -> Checkpoint {
        Checkpoint::new(self.versions.take_id(), label)
    }

    /// Makes sure that the store would open as it is now. A shard only heals its files.
    pub fn save_changes(&self) -> Result<()> {
        self.heal()?;
        if self.db.is_changed() && !self.is_shard() && !self.is_unchanged_behind_head() {
            self.save(self.next(Label::default()), || {})?;
        }
        Ok(())
    }

    /// Whether it was opened behind its head, and still has just that checkpoint's rows. Then only an explicit
    /// checkpoint may move the head.
    fn is_unchanged_behind_head(&self) -> bool {
        let (versions, Some(current)) = (&self.versions, self.versions.current()) else { return false };
        let has_rows = |(table, saved): (&Arc<TableHandle>, &SavedTable)| {
            let is_same = table.name() == saved.description.name && table.steps() == saved.description.steps;
            is_same && Table::of(table).data().is_ok_and(|it| it.read().unwrap().are_exactly(&saved.rows))
        };
        let (tables, is_behind) = (self.db.tables().all(), versions.catalog().head != Some(current.id));
        is_behind
            && versions.load(Some(&current.uid)).ok().flatten().is_some_and(
                |OpenCheckpoint { manifest, .. }| {
                    tables.len() == manifest.tables.len() && tables.iter().zip(&manifest.tables).all(has_rows)
                },
            )
    }

    /// If the store is equal to a checkpoint that has been damaged, writes that anew, under the same id.
    pub fn heal(&self) -> Result<()> {
        let (versions, current) = (&self.versions, self.versions.current().map(|it| it.uid));
        if self.db.is_changed() {
            return Ok(());
        }
        versions.files().take_reports();
        versions.heal_catalog()?;
        let listed = versions.catalog().all().find(|it| Some(&it.uid) == current.as_ref()).cloned();
        let Some(checkpoint) = listed.filter(|it| versions.is_damaged(it)) else { return Ok(()) };
        self.rewrite_damaged()?;
        let paused = self.db.pause_calls();
        if self.db.is_changed() {
            return Ok(());
        }
        let snapshots = self.snapshot();
        drop(paused);
        let healed =
            self.write_snapshots(snapshots?, checkpoint, None, true, |catalog, new| catalog.repoint(&new))?;
        versions.set_current(Some(healed), None);
        Ok(())
    }

    fn rewrite_damaged(&self) -> Result<()> {
        self.versions.files().take_reports();
        let is_due = |meta: &SegmentMeta| meta.segment.needs_rewriting(meta.records);
        self.db.all_data().iter().try_for_each(|data| rewrite_where(data, is_due))
    }

    pub fn save(&self, checkpoint: Checkpoint, begun: impl FnOnce()) -> Result<Checkpoint> {
        let base = self.versions.current().map(|it| it.id);
        self.save_as(checkpoint, begun, |catalog, new| catalog.branch(new, base))
    }

    /// `place` puts it in the catalog.
    pub fn save_as(
        &self,
        checkpoint: Checkpoint,
        begun: impl FnOnce(),
        place: impl FnOnce(&mut Catalog, Checkpoint),
    ) -> Result<Checkpoint> {
        let _span = Span::always(Layer::Ssd, "checkpoint");
        let saved = self.write(checkpoint, true, begun, place)?;
        self.versions.set_current(Some(saved.clone()), None);
        Ok(saved)
    }

    /// Gives the log a new base, which is no checkpoint: no list has it, and the store still counts as changed.
    pub fn save_log(&self, begun: impl FnOnce()) -> Result<()> {
        let _span = Span::always(Layer::Ssd, "save");
        let new = Checkpoint::new(self.versions.catalog().next_id, Label::default());
        self.write(new, false, begun, |_, _| {}).map(|_| self.log.count_save())
    }

    fn write(
        &self,
        checkpoint: Checkpoint,
        is_checkpoint: bool,
        begun: impl FnOnce(),
        place: impl FnOnce(&mut Catalog, Checkpoint),
    ) -> Result<Checkpoint> {
        self.log.prepare_cut();
        let _loan = self.make_space_to_save();
        let result = self.rewrite_damaged().and_then(|()| {
            let paused = self.db.pause_calls();
            let was_changed = self.db.is_changed();
            let (snapshots, cut) = (self.snapshot()?, self.log.cut(&checkpoint.uid));
            if was_changed && !is_checkpoint {
                self.db.set_changed(true);
            }
            drop(paused);
            begun();
            self.write_snapshots(snapshots, checkpoint, Some(cut), is_checkpoint, place)
        });
        // If the save has ended the log. The next mutation meets any failure too.
        _ = self.log.start();
        result.map_err(|cause| self.explain_shortage(cause))
    }

    fn snapshot(&self) -> Result<Vec<TableSnapshot>> {
        let tables = self.db.tables().all();
        let data = tables.iter().map(|table| Table::of(table).data()).collect::<Result<Vec<_>>>()?;
        self.db.set_changed(false);
        self.compactor.checkpoint_begins();
        let snapshot = |(table, data): (Arc<TableHandle>, SharedData)| {
            let counters = Table::of(&table).retention().and_then(|mut it| Some(it.admission()?.snapshot()));
            let slots = data.write().unwrap().begin_snapshot();
            TableSnapshot { description: Table::of(&table).describe(), table, data, slots, counters }
        };
        Ok(tables.into_iter().zip(data).map(snapshot).collect())
    }

    fn write_snapshots(
        &self,
        snapshots: Vec<TableSnapshot>,
        checkpoint: Checkpoint,
        cut: Option<Cut>,
        gives_way: bool,
        place: impl FnOnce(&mut Catalog, Checkpoint),
    ) -> Result<Checkpoint> {
        let versions = &self.versions;
        let written_before = versions.files().written_bytes();
        let commit = || {
            let tables = snapshots
                .iter()
                .map(|snapshot| snapshot.write(versions.files(), gives_way))
                .collect::<Result<_>>()?;
            let manifest = Manifest { tables };
            cut.iter().try_for_each(Cut::sync)?;
            let checkpoint = versions.commit(&manifest, checkpoint, |catalog, new| {
                cut.iter().for_each(|cut| cut.make_base(catalog, new.clone()));
                place(catalog, new);
            })?;
            cut.into_iter().for_each(|cut| cut.finish(&checkpoint.uid));
            snapshots.iter().zip(manifest.tables).for_each(|(snapshot, saved)| snapshot.mark_saved(saved));
            Ok(checkpoint)
        };
        let result = commit().inspect_err(|_| {
            self.db.set_changed(true);
            snapshots.iter().for_each(|snapshot| snapshot.data.write().unwrap().abandon_snapshot());
        });
        drop(snapshots);
        self.compactor.checkpoint_ends(versions.files().written_bytes() - written_before);
        versions.remove_obsolete_files();
        result
    }

    /// What a checkpoint would take, with the growth of the reserve, if the disk seems to have no room for that
    /// and the margin.
    fn shortage(&self, margin: u64) -> Option<u64> {
        let files = self.versions.files();
        let largest = self.db.all_data().iter().map(|it| it.read().unwrap().table_bytes()).max().unwrap_or(0);
        let with_reserve = |bytes: u64| {
            // Each segment ends with part of a page.
            let segment = files.segment_bytes(largest);
            bytes + bytes / segment * PAGE as u64 + files.reserve().shortfall(bytes, segment + segment / 2)
        };
        let exceeds = |&bytes: &u64| files.is_disk_full() || bytes + margin > files.disk().free_bytes();
        let dirty = |_| bytes_to_save(&self.db, |rows| rows.dirty_slots().count() as u64);
        let all = bytes_to_save(&self.db, |rows| rows.mem().len());
        Some(with_reserve(all)).filter(exceeds).map(dirty).map(with_reserve).filter(exceeds)
    }

    /// If space is short, frees what it can, and borrows from the reserve. A store that has grown gets no
    /// loan, since it would never pay it back.
    fn make_space_to_save(&self) -> Option<Loan<'_>> {
        // What seems free may be the loans of other shards on the same disk.
        let margin = 4 * self.versions.files().reserve().wanted();
        let needed = self.shortage(margin)?;
        if needed > self.versions.files().disk().free_bytes() || self.versions.files().is_disk_full() {
            self.db.all_data().iter().for_each(|it| it.write().unwrap().kill_outdated());
            // The save meets any failure itself.
            _ = reclaim(&self.db, &self.versions, ReclaimGoal::Free(needed));
            self.shortage(margin)?;
        }
        let head = self.versions.load(None).ok()??.manifest;
        let saved: u64 = head.tables.iter().map(|table| table.rows.live_bytes()).sum();
        let now: u64 = self.db.all_data().iter().map(|it| it.read().unwrap().table_bytes()).sum();
        // Its whole share, since shards on the same disk may take some to fill their own reserves.
        (now <= saved).then(|| self.versions.files().reserve().lend(SpaceUse::Rows, u64::MAX))
    }

    /// Says what holds the space, if a checkpoint has failed for lack of it.
    fn explain_shortage(&self, cause: Error) -> Error {
        let catalog = self.versions.catalog();
        let advice = match (catalog.checkpoints.len(), self.is_shard() || self.log.is_on()) {
            _ if catalog.head().is_some_and(|head| head.is_partial) => {
                return cause.within(
                    "the head is dropped, so the changed rows are only in memory until a checkpoint succeeds",
                );
            }
            (0, _) => return cause,
            (1, true) => "a server, or a store with a log, needs room for the changed rows beside its head",
            (1, false) => "drop the head, and a new one takes its place, though not atomically",
            (_, true) => "drop the old ones",
            (_, false) => "drop the old ones, and if that is not enough, the head, which is not atomic",
        };
        match cause {
            Error { status: Status::Disk, message: text } if self.versions.files().is_disk_full() => error!(
                Disk,
                "{text}. Checkpoints keep the space of rows that have changed or been deleted since: {advice}"
            ),
            cause => cause,
        }
    }

    /// Drops the head for the sake of a checkpoint that does not fit beside it, and takes that. In between, a
    /// partial one holds the rows that have not changed.
    pub fn replace_head(&self, head: &Checkpoint) -> Result<()> {
        let versions = &self.versions;
        require!(
            !self.is_shard() && !self.log.is_on() && self.db.is_changed() && self.shortage(0).is_some(),
            "checkpoint {} is the one that the store opens at; take another first",
            head.id
        );
        let new = || self.next(Label::default());
        match self.save(new(), || {}) {
            Err(Error { status: Status::Disk, .. }) if versions.files().is_disk_full() => {}
            saved => return saved.and_then(|_| versions.unlist(&head.uid)),
        }
        self.check_fits_without(head)?;

        let paused = self.db.pause_calls();
        let mut tables = Vec::new();
        for table in self.db.tables().all() {
            let rows = Table::of(&table).data()?.write().unwrap().unchanged();
            tables.push(SavedTable {
                description: Table::of(&table).describe(),
                rows,
                counters: SegmentSet::default(),
            });
        }
        drop(paused);
        let partial =
            versions.commit(&Manifest { tables }, Checkpoint { is_partial: true, ..new() }, |all, it| {
                all.checkpoints.retain(|old| old.uid != head.uid);
                all.log = None;
                all.insert(it);
            })?;
        versions.set_current(Some(partial), None);
        versions.remove_obsolete_files();
        versions.files().reserve().clear_disk_full();
        self.save(new(), || {}).map(drop)
    }

    fn check_fits_without(&self, head: &Checkpoint) -> Result<()> {
        let versions = &self.versions;
        let refusal = |why: String| Err(error!(Disk, "checkpoint {} was not dropped: {why}", head.id));
        if versions.remove_obsolete_files().has_readers()
            || versions.catalog().all().any(|it| versions.is_leased(it))
        {
            return refusal("readers would keep its space; close them first".into());
        }
        let mut others = self.versions.read_manifests();
        others.retain(|(it, _)| it.uid != head.uid);
        let kept: u64 = candidates(&self.db, &others, true).iter().map(|it| it.needs()).sum();
        let wanted = kept + self.shortage(0).unwrap_or(0) + 2 * versions.files().reserve().manifest_bytes();
        // Under a quota, only taking the space proves that it is there.
        let more = wanted.saturating_sub(versions.files().disk_bytes());
        if more > 0 && versions.files().disk().scratch().and_then(|file| file.allocate(0..more)).is_err() {
            return refusal(format!(
                "the next would still need {more} more bytes; delete rows or other checkpoints"
            ));
        }
        Ok(())
    }
}

impl TableSnapshot {
    /// A save for the log does not give way to calls: the longer it took, the longer the log would grow.
    fn write(&self, files: &Arc<Files>, gives_way: bool) -> Result<SavedTable> {
        let (bytes, next) =
            (u64::from(self.slots) * self.description.layout().record_bytes() as u64, AtomicU64::new(0));
        let threads = THREADS.min((bytes / BYTES_A_THREAD) as usize);
        let flush = || {
            flush_snapshot(&self.data, self.slots, &next)
                .inspect_err(|_| next.store(self.slots.into(), Relaxed))
        };
        if gives_way { on_nice_threads(threads, flush) } else { on_threads(threads, flush) }?;
        let rows = self.data.write().unwrap().end_snapshot()?;
        let counters = self.counters.as_ref().map(|it| it.write(files)).transpose()?.unwrap_or_default();
        Ok(SavedTable { description: self.description.clone(), rows, counters })
    }

    fn mark_saved(&self, saved: SavedTable) {
        self.data.read().unwrap().log().sets().now.note_checkpoint(&saved.rows);
        if let Some((mut retention, snapshot)) =
            Table::of(&self.table).retention().zip(self.counters.as_ref())
        {
            retention.admission().into_iter().for_each(|it| it.mark_saved(snapshot, saved.counters.clone()));
        }
    }
}

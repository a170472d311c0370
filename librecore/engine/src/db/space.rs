//! Finding the disk space for a checkpoint.

use recore_common::{Error, Result, Status, error, require};

use super::{Checkpointer, ReclaimGoal, bytes_to_save, candidates, reclaim};
use crate::storage::{Checkpoint, Label, Loan, Manifest, SavedTable, SegmentSet, SpaceUse};
use crate::table::Table;
use crate::util::PAGE;

impl Checkpointer {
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
        Some(with_reserve(bytes_to_save(&self.db, |rows| rows.mem().len())))
            .filter(exceeds)
            .map(dirty)
            .map(with_reserve)
            .filter(exceeds)
    }

    /// If space is short, frees what it can, and borrows from the reserve. A store that has grown gets no
    /// loan, since it would never pay it back.
    pub(super) fn make_space_to_save(&self) -> Option<Loan<'_>> {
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
    pub(super) fn explain_shortage(&self, cause: Error) -> Error {
        let catalog = self.versions.catalog();
        let advice = match (catalog.checkpoints.len(), self.is_shard) {
            _ if catalog.head().is_some_and(|head| head.is_partial) => {
                return cause.within(
                    "the head is dropped, so the changed rows are only in memory until a checkpoint succeeds",
                );
            }
            (0, _) => return cause,
            (1, true) => "a server needs room for the changed rows beside its head",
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
    pub(super) fn replace_head(&self, head: &Checkpoint) -> Result<()> {
        let versions = &self.versions;
        require!(
            !self.is_shard && self.db.is_changed() && self.shortage(0).is_some(),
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

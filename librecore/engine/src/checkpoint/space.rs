//! Finding the disk space for a checkpoint.

use std::sync::atomic::Ordering::Relaxed;

use recore_common::{Error, Result, Status, error, require};

use crate::home::Contents;
use crate::memory::PAGE;
use crate::rows::{Mark, Rows, State};
use crate::storage::{Address, Layout, Loan, Manifest, SavedTable, Use};
use crate::tier::{Goal, read_manifests};
use crate::{Checkpoint, Engine, Label};

impl Engine {
    pub(crate) fn table_contents(&self) -> Vec<Contents> {
        self.tables().iter().filter_map(|table| table.contents().ok()).collect()
    }

    fn bytes_to_save(&self, rows: impl Fn(&Rows) -> u64) -> u64 {
        let bytes = |it: &Rows| (rows(it) * it.shape.record_bytes() as u64).next_multiple_of(PAGE as u64);
        self.table_contents().iter().map(|it| bytes(&it.read().unwrap())).sum::<u64>()
            + self.home.counters.used()
    }

    /// The most that a checkpoint could write now.
    pub(crate) fn resident_bytes(&self) -> u64 {
        self.bytes_to_save(|rows| rows.index.len())
    }

    /// What a checkpoint would take, with the growth of the reserve, if the disk seems to have no room for that
    /// and the margin.
    fn shortage(&self, margin: u64) -> Option<u64> {
        let files = self.home.files();
        let largest =
            self.table_contents().iter().map(|it| it.read().unwrap().table_bytes()).max().unwrap_or(0);
        let with_reserve = |bytes: u64| {
            // Each segment ends with a part of a page.
            let segment = files.segment_bytes(largest);
            bytes + bytes / segment * PAGE as u64 + files.reserve.shortfall(bytes, segment + segment / 2)
        };
        let exceeds = |&bytes: &u64| files.is_disk_full() || bytes + margin > files.disk.free_bytes();
        let dirty = |_| self.bytes_to_save(|rows| rows.dirty_slots().count() as u64);
        Some(with_reserve(self.resident_bytes())).filter(exceeds).map(dirty).map(with_reserve).filter(exceeds)
    }

    /// If space is short, frees what it can, and borrows from the reserve. A store that has grown gets no
    /// loan, since it would never pay it back. The caller holds the upkeep.
    pub(super) fn make_space_to_save(&self) -> Option<Loan<'_>> {
        // What seems free may be the loans of other shards on the same disk.
        let margin = 4 * self.home.files().reserve.wanted();
        let needed = self.shortage(margin)?;
        if needed > self.home.files().disk.free_bytes() || self.home.files().is_disk_full() {
            self.table_contents().iter().for_each(|it| it.write().unwrap().kill_outdated());
            // The save meets any failure itself.
            _ = self.reclaim(Goal::Free(needed));
            self.shortage(margin)?;
        }
        let head = self.history().and_then(|history| history.load(None)).ok()??.manifest;
        let saved: u64 = head.tables.iter().map(|table| table.rows.live_bytes()).sum();
        let now: u64 = self.table_contents().iter().map(|it| it.read().unwrap().table_bytes()).sum();
        // Its whole share, since shards on the same disk may take some to fill their own reserves.
        (now <= saved).then(|| self.home.files().reserve.lend(Use::Rows, u64::MAX))
    }

    /// Says what holds the space, if a checkpoint has failed for lack of it.
    pub(super) fn explain_shortage(&self, cause: Error) -> Error {
        let Ok(catalog) = self.catalog() else { return cause };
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
            Error { status: Status::Disk, message: text } if self.home.files().is_disk_full() => error!(
                Disk,
                "{text}. Checkpoints keep the space of rows that have changed or been deleted since: {advice}"
            ),
            cause => cause,
        }
    }

    /// Drops the head for the sake of a checkpoint that does not fit beside it, and takes that. In between, a
    /// partial one holds the rows that have not changed. The caller holds the upkeep.
    pub(super) fn replace_head(&self, head: &Checkpoint) -> Result<()> {
        let history = self.history()?;
        require!(
            !self.is_shard && self.home.is_changed() && self.shortage(0).is_some(),
            "checkpoint {} is the one that the store opens at; take another first",
            head.id
        );
        let new = || Checkpoint::new(history.take_id(), Label::default());
        match self.save(new(), || {}) {
            Err(Error { status: Status::Disk, .. }) if history.files.is_disk_full() => {}
            saved => return saved.and_then(|_| self.unlist(&head.uid)),
        }
        self.check_fits_without(head)?;

        let between_calls = self.gate.write().unwrap();
        let mut tables = Vec::new();
        for table in self.tables() {
            let rows = table.contents()?.write().unwrap().unchanged();
            tables.push(SavedTable { description: table.describe(), rows, counters: Layout::default() });
        }
        drop(between_calls);
        let partial =
            history.commit(&Manifest { tables }, Checkpoint { is_partial: true, ..new() }, |all, it| {
                all.checkpoints.retain(|old| old.uid != head.uid);
                all.insert(it);
            })?;
        self.current.lock().unwrap().checkpoint = Some(partial);
        history.sweep();
        history.files.reserve.is_disk_full.store(false, Relaxed);
        self.save(new(), || {}).map(drop)
    }

    fn check_fits_without(&self, head: &Checkpoint) -> Result<()> {
        let history = self.history()?;
        let refusal = |why: String| Err(error!(Disk, "checkpoint {} was not dropped: {why}", head.id));
        if history.sweep().has_readers() || history.catalog().all().any(|it| history.is_leased(it)) {
            return refusal("readers would keep its space; close them first".into());
        }
        let mut others = read_manifests(history);
        others.retain(|(it, _)| it.uid != head.uid);
        let kept: u64 = self.sources(&others, true).iter().map(|it| it.needs()).sum();
        let wanted =
            kept + self.shortage(0).unwrap_or(0) + 2 * history.files.reserve.manifest_bytes.load(Relaxed);
        // Under a quota, only taking the space proves that it is there.
        let more = wanted.saturating_sub(history.files.disk_bytes());
        if more > 0 && history.files.disk.scratch().and_then(|file| file.allocate(0..more)).is_err() {
            return refusal(format!(
                "the next would still need {more} more bytes; delete rows or other checkpoints"
            ));
        }
        Ok(())
    }
}

impl Rows {
    fn dirty_slots(&self) -> impl Iterator<Item = u32> {
        (0..self.slot_count())
            .filter(|&slot| !matches!(self.note(slot).mark().state(), State::Vacant | State::Clean))
    }

    pub(super) fn are_exactly(&self, saved: &Layout) -> bool {
        let (count, now) = (saved.live_count(), self.log.layouts().now.clone());
        [self.len(), now.live_count(), Layout::union([&now, saved]).live_count()] == [count; 3]
            && self.dirty_slots().next().is_none()
    }

    /// Lets go of the old records of the rows that have changed. No checkpoint is under way.
    fn kill_outdated(&mut self) {
        let now = &mut self.log.layouts().now;
        for note in self.dirty_slots().map(|slot| self.note(slot)) {
            now.kill(note.mark().address());
            note.set_mark(Mark::new(note.mark().state(), Address::NONE));
        }
    }

    /// The records of the rows that are as they were written, ready to be sealed.
    fn unchanged(&mut self) -> Layout {
        self.kill_outdated();
        self.log.end_segments();
        let now = &mut self.log.layouts().now;
        now.prune();
        now.clone()
    }
}

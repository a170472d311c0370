//! Taking a checkpoint while calls go on.
//!
//! Between two calls, each table's dirty rows become awaited, and its layout is copied. Then the awaited rows
//! are saved: by a pass over the slots, or by whoever comes to change, delete or evict one first.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use recore_common::trace::{Layer, Span};
use recore_common::{Error, Result, Status};

use crate::home::Contents;
use crate::lifetime::Counters;
use crate::rows::{Mark, Rows};
use crate::storage::{
    Appender, COUNTER_BYTES, Files, Layout, Loaded, Manifest, Part, SavedTable, batch_records,
};
use crate::threads::on_nice_threads;
use crate::tier::Goal;
use crate::{Catalog, Checkpoint, Description, Engine, Label, Table};

/// The slots that a thread takes at a time.
const STRIDE: u64 = 64 * 1024;

/// One thread fills its buffer while another waits for the disk. Each has a segment to itself.
const THREADS: usize = 3;
const BYTES_A_THREAD: u64 = 32 << 20;

/// One table at the checkpoint's instant.
struct Cut {
    table: Arc<Table>,
    description: Description,
    contents: Contents,
    slots: u32,
    /// The admission counters' version, where they are stored already if anywhere, and the counters.
    counters: Option<(u64, Option<Layout>, Counters)>,
}

impl Engine {
    /// Writes the store as it is between two calls, and returns once that will outlast a crash. It first
    /// waits for any checkpoint or round of compaction under way. `begun` is called as that instant passes.
    pub fn checkpoint(&self, label: Label, begun: impl FnOnce(Checkpoint)) -> Result<Checkpoint> {
        self.check_can_checkpoint()?;
        let _alone = self.upkeep.lock().unwrap();
        self.check_open()?;
        let new = Checkpoint::new(self.history()?.take_id(), label);
        self.save(new.clone(), || begun(new))
    }

    /// As `checkpoint`, for a shard: the caller gives its identity, and has `place` put it in the catalog.
    pub fn checkpoint_as(
        &self,
        new: Checkpoint,
        begun: impl FnOnce(),
        place: impl FnOnce(&mut Catalog, Checkpoint),
    ) -> Result<()> {
        self.check_can_checkpoint()?;
        let _alone = self.upkeep.lock().unwrap();
        self.check_open()?;
        self.save_as(new, begun, place).map(drop)
    }

    /// Checkpoints any changes, then frees all the space that it can without dropping a checkpoint.
    pub fn compact(&self) -> Result<()> {
        self.check_can_checkpoint()?;
        let _alone = self.upkeep.lock().unwrap();
        self.check_open()?;
        let saved = self.save_or_mend();
        self.reclaim(Goal::All)?;
        match saved {
            Err(Error { status: Status::Disk, .. }) => {
                self.save_or_mend().and_then(|()| self.reclaim(Goal::All).map(drop))
            }
            saved => saved.and_then(|()| self.mend()),
        }
    }

    /// As `compact`, for a shard, which takes no checkpoint by itself.
    pub fn compact_head(&self) -> Result<()> {
        self.check_can_checkpoint()?;
        let _alone = self.upkeep.lock().unwrap();
        self.check_open()?;
        self.reclaim(Goal::All).and_then(|_| self.mend())
    }

    /// Makes sure that the store would open as it is now. A shard only mends its files.
    pub fn save_changes(&self) -> Result<()> {
        self.check_can_checkpoint()?;
        let _alone = self.upkeep.lock().unwrap();
        self.check_open().and_then(|()| self.save_or_mend())
    }

    /// The caller holds the upkeep.
    pub(super) fn save_or_mend(&self) -> Result<()> {
        self.mend()?;
        if self.home.is_changed() && !self.is_shard && !self.is_only_looking() {
            self.save(Checkpoint::new(self.history()?.take_id(), Label::default()), || {})?;
        }
        Ok(())
    }

    /// Whether it was opened behind its head, and still has just that checkpoint's rows. Then only an explicit
    /// checkpoint may move the head.
    fn is_only_looking(&self) -> bool {
        let (Ok(history), Some(current)) = (self.history(), self.current_checkpoint()) else { return false };
        let has_rows = |(table, saved): (&Arc<Table>, &SavedTable)| {
            let is_same = table.name() == saved.description.name && table.steps() == saved.description.steps;
            is_same && table.contents().is_ok_and(|it| it.read().unwrap().are_exactly(&saved.rows))
        };
        let (tables, is_behind) = (self.tables(), history.catalog().head != Some(current.id));
        is_behind
            && history.load(Some(&current.uid)).ok().flatten().is_some_and(|Loaded { manifest, .. }| {
                tables.len() == manifest.tables.len() && tables.iter().zip(&manifest.tables).all(has_rows)
            })
    }

    /// If the store is equal to a checkpoint that has been damaged, writes that anew, under the same id.
    fn mend(&self) -> Result<()> {
        let (history, current) = (self.history()?, self.current_checkpoint().map(|it| it.uid));
        if self.home.is_changed() {
            return Ok(());
        }
        history.files.take_reports();
        history.mend_catalog()?;
        let listed = history.catalog().all().find(|it| Some(&it.uid) == current.as_ref()).cloned();
        let Some(checkpoint) = listed.filter(|it| history.is_damaged(it)) else { return Ok(()) };
        self.rewrite_damaged()?;
        let between_calls = self.gate.write().unwrap();
        if self.home.is_changed() {
            return Ok(());
        }
        let cuts = self.cut();
        drop(between_calls);
        self.write_cuts(cuts?, checkpoint, |catalog, new| catalog.repoint(&new)).map(drop)
    }

    fn rewrite_damaged(&self) -> Result<()> {
        self.home.files().take_reports();
        let is_due = |part: &Part| part.segment.needs_rewriting(part.records);
        self.tables().iter().try_for_each(|table| self.rewrite_where(table, is_due))
    }

    /// The caller holds the upkeep.
    pub(super) fn save(&self, checkpoint: Checkpoint, begun: impl FnOnce()) -> Result<Checkpoint> {
        let base = self.current_checkpoint().map(|it| it.id);
        self.save_as(checkpoint, begun, |catalog, new| catalog.branch(new, base))
    }

    fn save_as(
        &self,
        checkpoint: Checkpoint,
        begun: impl FnOnce(),
        place: impl FnOnce(&mut Catalog, Checkpoint),
    ) -> Result<Checkpoint> {
        let _span = Span::always(Layer::Ssd, "checkpoint");
        let _loan = self.make_space_to_save();
        let result = self.rewrite_damaged().and_then(|()| {
            let cuts = self.gate.write().map(|_between_calls| self.cut()).unwrap()?;
            begun();
            self.write_cuts(cuts, checkpoint, place)
        });
        result.map_err(|cause| self.explain_shortage(cause))
    }

    fn cut(&self) -> Result<Vec<Cut>> {
        let tables = self.tables();
        let contents = tables.iter().map(|table| table.contents()).collect::<Result<Vec<_>>>()?;
        self.home.set_changed(false);
        self.is_saving.store(true, Relaxed);
        let cut = |(table, contents): (Arc<Table>, Contents)| {
            let counters = table.lifetime().and_then(|lifetime| {
                let admission = lifetime.admission.as_ref()?;
                Some((admission.version, admission.saved.clone(), admission.counters()))
            });
            let slots = contents.write().unwrap().begin_cut();
            Cut { description: table.describe(), table, contents, slots, counters }
        };
        Ok(tables.into_iter().zip(contents).map(cut).collect())
    }

    fn write_cuts(
        &self,
        cuts: Vec<Cut>,
        checkpoint: Checkpoint,
        place: impl FnOnce(&mut Catalog, Checkpoint),
    ) -> Result<Checkpoint> {
        let history = self.history()?;
        let written_before = history.files.written_bytes.load(Relaxed);
        let commit = || {
            let tables = cuts.iter().map(|cut| cut.write(&history.files)).collect::<Result<_>>()?;
            let manifest = Manifest { tables };
            let checkpoint = history.commit(&manifest, checkpoint, place)?;
            cuts.iter().zip(manifest.tables).for_each(|(cut, saved)| cut.note_saved(saved));
            self.current.lock().unwrap().checkpoint = Some(checkpoint.clone());
            Ok(checkpoint)
        };
        let result = commit().inspect_err(|_| {
            self.home.set_changed(true);
            cuts.iter().for_each(|cut| cut.contents.write().unwrap().abandon_cut());
        });
        drop(cuts);
        self.is_saving.store(false, Relaxed);
        self.checkpoint_bytes.fetch_add(history.files.written_bytes.load(Relaxed) - written_before, Relaxed);
        history.sweep();
        result
    }
}

impl Cut {
    fn write(&self, files: &Arc<Files>) -> Result<SavedTable> {
        let bytes = u64::from(self.slots) * self.description.shape().record_bytes() as u64;
        let next = AtomicU64::new(0);
        on_nice_threads(THREADS.min((bytes / BYTES_A_THREAD) as usize), || {
            self.save_awaited(&next).inspect_err(|_| next.store(self.slots.into(), Relaxed))
        })?;
        let rows = self.contents.write().unwrap().end_cut()?;
        let counters = match &self.counters {
            None => Layout::default(),
            Some((_, Some(saved), _))
                if !saved.parts().any(|part| part.segment.needs_rewriting(part.records)) =>
            {
                saved.clone()
            }
            Some((.., counters)) => write_counters(files, counters)?,
        };
        Ok(SavedTable { description: self.description.clone(), rows, counters })
    }

    fn save_awaited(&self, next: &AtomicU64) -> Result<()> {
        // Going on in the segment of evicted rows spares a small table a second file.
        let mut appender = std::mem::take(&mut *self.contents.read().unwrap().log.spill.lock().unwrap());
        let strides = std::iter::repeat_with(|| next.fetch_add(STRIDE, Relaxed));
        let strides = strides.take_while(|&start| start < self.slots.into());
        let mut slots =
            strides.flat_map(|start| start as u32..(start + STRIDE).min(self.slots.into()) as u32);
        let (mut batch, mut is_done) = (Vec::new(), false);
        while !is_done {
            // Shared for one batch at a time, so that deletions and evictions get their turn.
            let rows = self.contents.read().unwrap();
            if rows.save_some_copies(&mut appender) {
                continue;
            }
            let (awaited, most) = (rows.dirty.other(), rows.batch_records());
            let mut seen = 0;
            batch.clear();
            while batch.len() < most && seen < 16 * STRIDE && !is_done {
                match slots.next().map(|slot| (slot, rows.note(slot).mark())) {
                    Some((slot, mark)) if mark.state() == awaited => batch.push((slot, mark)),
                    other => is_done = other.is_none(),
                }
                seen += 1;
            }
            if !batch.is_empty() {
                rows.save(&batch, &mut appender)?;
            }
        }
        Ok(())
    }

    fn note_saved(&self, saved: SavedTable) {
        self.contents.read().unwrap().log.layouts().now.note_checkpoint(&saved.rows);
        let mut lifetime = self.table.lifetime();
        let admission = lifetime.as_mut().and_then(|lifetime| lifetime.admission.as_mut());
        if let Some(admission) =
            admission.filter(|it| Some(it.version) == self.counters.as_ref().map(|it| it.0))
        {
            admission.saved = Some(saved.counters);
        }
    }
}

fn write_counters(files: &Arc<Files>, counters: &Counters) -> Result<Layout> {
    let (mut layout, mut appender, mut records) =
        (Layout::default(), Appender::default(), counters.records());
    loop {
        let batch: Vec<_> = records.by_ref().take(batch_records(COUNTER_BYTES)).collect();
        if batch.is_empty() {
            return Ok(layout);
        }
        layout.add(&appender.append(files, COUNTER_BYTES, u64::MAX, &batch, |(key, word), content| {
            content[..8].copy_from_slice(&key.to_le_bytes());
            content[8..].copy_from_slice(&word.to_le_bytes());
        })?);
    }
}

impl Rows {
    /// Returns the slots that may hold an awaited row.
    fn begin_cut(&mut self) -> u32 {
        self.dirty = self.dirty.other();
        let mut layouts = self.log.layouts();
        layouts.cut = Some(Ok(layouts.now.clone()));
        self.slot_count()
    }

    /// No row is awaited any more.
    fn end_cut(&mut self) -> Result<Layout> {
        while self.save_some_copies(&mut self.log.spill.lock().unwrap()) {}
        self.log.end_segments();
        let mut layouts = self.log.layouts();
        layouts.now.prune();
        let mut cut = layouts.cut.take().expect("a checkpoint is under way")?;
        cut.prune();
        Ok(cut)
    }

    /// Leaves the awaited rows to the next checkpoint.
    fn abandon_cut(&mut self) {
        for note in (0..self.slot_count()).map(|slot| self.note(slot)) {
            if note.mark().state() == self.dirty.other() {
                note.set_mark(Mark::new(self.dirty, note.mark().address()));
            }
        }
        self.drop_copies();
        let mut layouts = self.log.layouts();
        layouts.cut = None;
        layouts.now.prune();
    }
}

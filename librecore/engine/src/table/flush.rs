//! Writing dirty rows to segments, for a checkpoint or before they are evicted.
//!
//! At a checkpoint's snapshot the dirty rows become *unflushed*, and the table's segment set is copied. The
//! unflushed rows are then saved: by a pass over the slots, or by whoever changes, deletes or evicts one first.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, RwLock};

use recore_common::Result;

use super::{PreImages, TableData};
use crate::memtable::{RowState, SlotState};
use crate::schema::{Address, Stamps};
use crate::storage::{Appended, Appender, SegmentSet};

/// Past this many bytes of pre-images, or this share of the budget, a call that makes more also writes them.
const PRE_IMAGE_BYTES: u64 = 256 << 20;
const PRE_IMAGE_SHARE: u64 = 16;

/// The slots that a thread takes at a time.
const STRIDE: u64 = 64 * 1024;

impl TableData {
    pub fn end_segments(&mut self) {
        self.log.end_segments();
    }

    pub fn batch_records(&self) -> usize {
        self.resources.files().batch_records(self.layout().record_bytes(), self.table_bytes())
    }

    pub fn append<T>(
        &self,
        appender: &mut Appender,
        items: &[T],
        fill: impl FnMut(&T, &mut [u8]),
    ) -> Result<Appended> {
        appender.append(self.resources.files(), self.layout().record_bytes(), self.table_bytes(), items, fill)
    }

    /// Writes one batch of dirty rows, and marks as clean those that have not changed meanwhile.
    ///
    /// A writer changes an unflushed row's state first: see `RowMeta::replace_state`. It leaves that of a row that is
    /// dirty already, so such a row is compared with its copy, under its lock.
    pub fn save(&self, slots: &[(u32, RowState)], appender: &mut Appender) -> Result<()> {
        let (mut copies, size) = (Vec::new(), self.layout().content_bytes());
        let run = self.append(appender, slots, |&(slot, state), content| {
            self.mem.copy_record(slot, content);
            copies.extend_from_slice(if state.slot_state() == self.dirty { content } else { &[] });
        })?;
        let (mut sets, mut copies, mut now) = (self.log.sets(), copies.chunks(size), vec![0; size]);
        sets.add(&run);
        for (&(slot, old), new) in slots.iter().zip(run.addresses()) {
            let was_unflushed = old.slot_state() != self.dirty;
            let locked = (!was_unflushed).then(|| self.mem.lock_slot(slot));
            locked.iter().for_each(|_| self.mem.copy_record(slot, &mut now));
            let is_same = was_unflushed || copies.next() == Some(&now);
            match is_same && self.mem.meta(slot).replace_state(old, RowState::new(SlotState::Clean, new)) {
                true if was_unflushed => sets.kill(old.address(), old.address()),
                true => sets.kill(old.address(), new),
                false => sets.kill(new, new),
            }
        }
        Ok(())
    }

    /// Saves those of the slots whose state `is_due`.
    pub fn spill(&self, slots: &[u32], is_due: impl Fn(SlotState) -> bool) -> Result<()> {
        let marked = slots.iter().map(|&slot| (slot, self.mem.meta(slot).state()));
        let due: Vec<_> = marked.filter(|(_, state)| is_due(state.slot_state())).collect();
        let appender = &mut self.log.spill.lock().unwrap();
        due.chunks(self.batch_records()).try_for_each(|batch| self.save(batch, appender))
    }

    pub fn keep_pre_images(&self, pre_images: PreImages) {
        if !pre_images.replaced.is_empty() {
            let mut charges = self.resources.pre_image_charges();
            charges.iter_mut().for_each(|charge| charge.set(pre_images.contents.len() as u64));
            self.log.pre_images.lock().unwrap().push((pre_images, charges));
        }
    }

    /// Keeps the pre-images' memory bounded, however far behind the checkpoint is.
    pub fn save_pre_images_if_many(&self) {
        let limit = self.resources.budget().limit();
        let most = limit.map_or(PRE_IMAGE_BYTES, |limit| PRE_IMAGE_BYTES.min(limit / PRE_IMAGE_SHARE));
        while self.resources.pre_image_bytes() > most
            && self.save_some_pre_images(&mut self.log.spill.lock().unwrap())
        {}
    }

    /// About one batch, and says whether there were any. A failure is the checkpoint's, not the caller's.
    pub fn save_some_pre_images(&self, appender: &mut Appender) -> bool {
        let (mut taken, mut room) = (Vec::new(), self.batch_records());
        let mut waiting = self.log.pre_images.lock().unwrap();
        while let Some(next) = waiting.pop_if(|(it, _)| taken.is_empty() || it.replaced.len() <= room) {
            room = room.saturating_sub(next.0.replaced.len());
            taken.push(next);
        }
        drop(waiting);
        let size = self.layout().content_bytes();
        let pre_images: Vec<_> =
            taken.iter().flat_map(|(it, _)| it.contents.chunks(size).zip(&it.replaced)).collect();
        for batch in pre_images.chunks(self.batch_records()) {
            let run = self.append(appender, batch, |(copy, _), content| content.copy_from_slice(copy));
            let mut sets = self.log.sets();
            match run {
                Ok(run) => {
                    sets.add(&run);
                    batch.iter().zip(run.addresses()).for_each(|((_, old), new)| sets.kill(new, **old));
                }
                Err(cause) => sets.snapshot = Some(Err(cause)),
            }
        }
        !pre_images.is_empty()
    }

    /// Marks a row that is about to change or go, first copying it if a checkpoint has yet to save it.
    /// The caller has it locked.
    #[inline(always)]
    pub(super) fn make_dirty(&self, slot: u32, pre_images: &mut PreImages) {
        let meta = self.mem.meta(slot);
        let state = meta.state();
        match state.slot_state() {
            state if state == self.dirty => {}
            SlotState::Clean => meta.set_state(RowState::new(self.dirty, state.address())),
            _ if meta.replace_state(state, RowState::new(self.dirty, state.address())) => {
                pre_images.push(&self.mem, slot, state.address())
            }
            // The checkpoint has just saved it.
            _ => meta.set_state(RowState::new(self.dirty, meta.state().address())),
        }
    }

    /// It makes the row dirty again, since eviction may have saved it after the call changed it.
    pub(super) fn set_stamps(&self, slot: u32, stamps: Stamps) {
        let (locked, mut pre_images) = (self.mem.lock_slot(slot), PreImages::default());
        if self.resources.has_directory() {
            self.make_dirty(slot, &mut pre_images);
        }
        self.mem.meta(slot).set_stamps(stamps);
        drop(locked);
        self.keep_pre_images(pre_images);
    }

    /// Returns the slots that may hold an unflushed row.
    pub fn begin_snapshot(&mut self) -> u32 {
        self.dirty = self.dirty.other();
        let mut sets = self.log.sets();
        sets.snapshot = Some(Ok(sets.now.clone()));
        self.mem.slot_count()
    }

    /// No row is unflushed any more.
    pub fn end_snapshot(&mut self) -> Result<SegmentSet> {
        while self.save_some_pre_images(&mut self.log.spill.lock().unwrap()) {}
        self.log.end_segments();
        let mut sets = self.log.sets();
        sets.now.prune();
        let mut set = sets.snapshot.take().expect("a checkpoint is under way")?;
        set.prune();
        Ok(set)
    }

    /// Leaves the unflushed rows to the next checkpoint.
    pub fn abandon_snapshot(&mut self) {
        for meta in (0..self.mem.slot_count()).map(|slot| self.mem.meta(slot)) {
            if meta.state().slot_state() == self.dirty.other() {
                meta.set_state(RowState::new(self.dirty, meta.state().address()));
            }
        }
        self.log.pre_images = Mutex::default();
        let mut sets = self.log.sets();
        sets.snapshot = None;
        sets.now.prune();
    }

    pub fn dirty_slots(&self) -> impl Iterator<Item = u32> {
        (0..self.mem.slot_count()).filter(|&slot| {
            !matches!(self.mem.meta(slot).state().slot_state(), SlotState::Vacant | SlotState::Clean)
        })
    }

    pub fn are_exactly(&self, saved: &SegmentSet) -> bool {
        // First, since eviction may make a row clean meanwhile. It then shows in the set.
        let is_clean = self.dirty_slots().next().is_none();
        let (count, now) = (saved.live_count(), self.log.sets().now.clone());
        [self.len(), now.live_count(), SegmentSet::union([&now, saved]).live_count()] == [count; 3]
            && is_clean
    }

    /// Lets go of the old records of the rows that have changed. No checkpoint is under way.
    pub fn kill_outdated(&mut self) {
        let now = &mut self.log.sets().now;
        for meta in self.dirty_slots().map(|slot| self.mem.meta(slot)) {
            now.kill(meta.state().address());
            meta.set_state(RowState::new(meta.state().slot_state(), Address::NONE));
        }
    }

    /// The records of the rows that are as they were written, ready to be sealed.
    pub fn unchanged(&mut self) -> SegmentSet {
        self.kill_outdated();
        self.log.end_segments();
        let now = &mut self.log.sets().now;
        now.prune();
        now.clone()
    }
}

/// Saves the unflushed rows among the first `slots`. Threads that share `next` share the work.
pub fn flush_snapshot(data: &RwLock<TableData>, slots: u32, next: &AtomicU64) -> Result<()> {
    // Going on in the segment of evicted rows spares a small table a second file.
    let mut appender = std::mem::take(&mut *data.read().unwrap().log.spill.lock().unwrap());
    let strides = std::iter::repeat_with(|| next.fetch_add(STRIDE, Relaxed));
    let strides = strides.take_while(|&start| start < slots.into());
    let mut own = strides.flat_map(|start| start as u32..(start + STRIDE).min(slots.into()) as u32);
    let (mut batch, mut is_done) = (Vec::new(), false);
    while !is_done {
        // Locked for one batch at a time, so that deletions and evictions get their turn.
        let rows = data.read().unwrap();
        if rows.save_some_pre_images(&mut appender) {
            continue;
        }
        let (unflushed, most) = (rows.dirty.other(), rows.batch_records());
        let mut seen = 0;
        batch.clear();
        while batch.len() < most && seen < 16 * STRIDE && !is_done {
            match own.next().map(|slot| (slot, rows.mem.meta(slot).state())) {
                Some((slot, state)) if state.slot_state() == unflushed => batch.push((slot, state)),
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

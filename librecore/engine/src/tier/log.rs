//! A table's records: which are live now, which were at a checkpoint's instant, and appending more.
//!
//! A record is live now exactly if a row's mark, or the cold entry of a row that is not in memory, points to it.

use std::sync::{Mutex, MutexGuard};

use recore_common::Result;

use crate::memory::Charge;
use crate::rows::{Mark, Rows, State};
use crate::storage::{Address, Appender, Layout, Part, Run};

/// Past this many bytes of copies, or this share of the budget, a call that copies rows also writes them.
const COPY_BYTES: u64 = 256 << 20;
const COPY_SHARE: u64 = 16;

#[derive(Default)]
pub struct Log {
    layouts: Mutex<Layouts>,
    /// For rows that leave memory, and for copies.
    pub spill: Mutex<Appender>,
    /// For rows that compaction moves, which tend to live longer.
    pub moved: Mutex<Appender>,
    copies: Mutex<Vec<(Copies, [Charge; 2])>>,
}

#[derive(Default)]
pub struct Layouts {
    pub now: Layout,
    /// While a checkpoint is under way: the table at its instant, once every awaited row has been saved.
    pub cut: Option<Result<Layout>>,
}

impl Layouts {
    fn add(&mut self, run: &Run) {
        self.now.add(run);
        self.cut.iter_mut().flatten().for_each(|cut| cut.add(run));
    }

    fn kill(&mut self, now: Address, in_cut: Address) {
        self.now.kill(now);
        self.cut.iter_mut().flatten().for_each(|cut| cut.kill(in_cut));
    }
}

impl Log {
    pub fn layouts(&self) -> MutexGuard<'_, Layouts> {
        self.layouts.lock().unwrap()
    }

    pub fn kill(&self, addresses: &[Address]) {
        let now = &mut self.layouts().now;
        addresses.iter().for_each(|&address| now.kill(address));
    }

    /// The layout, without the segments that are still growing.
    pub fn ended(&self) -> Layout {
        let appenders = [&self.spill, &self.moved].map(|appender| appender.lock().unwrap());
        let is_ended = |part: &&Part| !appenders.iter().any(|appender| appender.is_writing(&part.segment));
        self.layouts().now.parts().filter(is_ended).cloned().collect()
    }

    /// Leaves every segment ready to be sealed.
    pub fn end_segments(&mut self) {
        (self.spill, self.moved) = Default::default();
    }
}

/// Rows as they were at a checkpoint's instant, which changed before it came to them.
#[derive(Default)]
pub struct Copies {
    contents: Vec<u8>,
    /// The records that they replace in the checkpoint.
    replaced: Vec<Address>,
}

impl Copies {
    pub fn push(&mut self, rows: &Rows, slot: u32, replaced: Address) {
        let start = self.contents.len();
        self.contents.resize(start + rows.shape.content_bytes(), 0);
        rows.copy_record(slot, &mut self.contents[start..]);
        self.replaced.push(replaced);
    }
}

impl Rows {
    pub fn batch_records(&self) -> usize {
        self.home.files().batch_records(self.shape.record_bytes(), self.table_bytes())
    }

    pub fn table_bytes(&self) -> u64 {
        self.len() * self.shape.record_bytes() as u64
    }

    pub fn append<T>(
        &self,
        appender: &mut Appender,
        items: &[T],
        fill: impl FnMut(&T, &mut [u8]),
    ) -> Result<Run> {
        appender.append(self.home.files(), self.shape.record_bytes(), self.table_bytes(), items, fill)
    }

    /// Writes one batch of dirty rows, and marks as clean those whose marks are then still the same.
    /// Only awaited rows may be saved while others can write: see `Note::replace_mark`.
    pub fn save(&self, slots: &[(u32, Mark)], appender: &mut Appender) -> Result<()> {
        let run = self.append(appender, slots, |&(slot, _), content| self.copy_record(slot, content))?;
        let mut layouts = self.log.layouts();
        layouts.add(&run);
        for (&(slot, old), new) in slots.iter().zip(run.addresses()) {
            match self.note(slot).replace_mark(old, Mark::new(State::Clean, new)) {
                true if old.state() == self.dirty => layouts.kill(old.address(), new),
                true => layouts.kill(old.address(), old.address()),
                false => layouts.kill(new, new),
            }
        }
        Ok(())
    }

    /// Saves those of the slots whose state `is_due`.
    pub fn spill(&mut self, slots: &[u32], is_due: impl Fn(State) -> bool) -> Result<()> {
        let marked = slots.iter().map(|&slot| (slot, self.note(slot).mark()));
        let due: Vec<_> = marked.filter(|(_, mark)| is_due(mark.state())).collect();
        let appender = &mut self.log.spill.lock().unwrap();
        due.chunks(self.batch_records()).try_for_each(|batch| self.save(batch, appender))
    }

    pub fn keep_copies(&self, copies: Copies) {
        if !copies.replaced.is_empty() {
            let mut charges =
                [&self.home.budget, &self.home.copies].map(|budget| Charge::new(budget.clone()));
            charges.iter_mut().for_each(|charge| charge.set(copies.contents.len() as u64));
            self.log.copies.lock().unwrap().push((copies, charges));
        }
    }

    /// Keeps the copies' memory bounded, however far behind the checkpoint is.
    pub fn save_copies_if_many(&self) {
        let most = self.home.budget.limit().map_or(COPY_BYTES, |limit| COPY_BYTES.min(limit / COPY_SHARE));
        while self.home.copies.used() > most && self.save_some_copies(&mut self.log.spill.lock().unwrap()) {}
    }

    /// About one batch, and says whether there were any. A failure is the checkpoint's, not the caller's.
    pub fn save_some_copies(&self, appender: &mut Appender) -> bool {
        let (mut taken, mut room) = (Vec::new(), self.batch_records());
        let mut waiting = self.log.copies.lock().unwrap();
        while let Some(next) = waiting.pop_if(|(it, _)| taken.is_empty() || it.replaced.len() <= room) {
            room = room.saturating_sub(next.0.replaced.len());
            taken.push(next);
        }
        drop(waiting);
        let size = self.shape.content_bytes();
        let copies: Vec<_> =
            taken.iter().flat_map(|(it, _)| it.contents.chunks(size).zip(&it.replaced)).collect();
        for batch in copies.chunks(self.batch_records()) {
            let run = self.append(appender, batch, |(copy, _), content| content.copy_from_slice(copy));
            let mut layouts = self.log.layouts();
            match run {
                Ok(run) => {
                    layouts.add(&run);
                    batch.iter().zip(run.addresses()).for_each(|((_, old), new)| layouts.kill(new, **old));
                }
                Err(cause) => layouts.cut = Some(Err(cause)),
            }
        }
        !copies.is_empty()
    }

    pub fn drop_copies(&mut self) {
        self.log.copies = Mutex::default();
    }
}

//! Keeping the slots in step with the backend: planning batches, writing dirty rows back, and following changes.
//!
//! Its lock is taken before the queue's. Planning holds the queue's only briefly, so planned calls go on meanwhile.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::cast_slice_mut;
use recore_common::trace::{Layer, Span};
use recore_common::{Result, Status, error};
use recore_copy::Block;
use recore_copy::gpu::Event;
use recore_engine::{ChangePosition, Changes};

use crate::buffers::BufferPool;
use crate::context::Context;
use crate::directory::{Assignment, Directory, KeyRun, Probed, Row};
use crate::layout::{Layout, Policy};
use crate::plan::{KeptPlans, Part, Plan, PlannedPart, RUN_KEYS};
use crate::queue::Queue;
use crate::transfer::{self, Staged};

/// A flush downloads about this much at a time.
const FLUSH_BYTES: usize = 60 << 20;

#[derive(Clone, Default)]
struct Followed {
    /// The cache has every change up to here.
    positions: Vec<ChangePosition>,
    /// The rows that the cache has written since, which are changes too.
    written: u64,
    /// On servers, when other clients had last changed it as the cache began to train it.
    others_wrote: Option<u64>,
}

impl Followed {
    fn move_to(&mut self, positions: Vec<ChangePosition>) {
        (self.positions, self.written) = (positions, 0);
    }
}

pub struct Planner {
    context: Arc<Context>,
    queue: Arc<Mutex<Queue>>,
    policy: Policy,
    layout: Arc<Layout>,
    directory: Directory,
    /// By number, oldest first.
    plans: VecDeque<(u64, Weak<Plan>)>,
    /// Only rows that this batch, or a later one, has used can be dirty.
    dirty_since: Option<u64>,
    /// Downloads that the backend has yet to get. No row is fetched before it has.
    write_backs: VecDeque<Staged>,
    tables: Vec<Followed>,
    /// On servers, the store's as the cache began to train.
    epoch: Option<u64>,
    /// Only the side stream writes its buffers, after all reads and writes.
    pool: Arc<BufferPool>,
}

impl Planner {
    pub fn new(context: Arc<Context>, queue: Arc<Mutex<Queue>>, policy: Policy) -> Result<Self> {
        let layout = queue.lock().unwrap().layout.clone();
        let (directory, pool) = (Directory::new(0, 0)?, BufferPool::new(context.device));
        let (tables, (plans, write_backs)) =
            (vec![Followed::default(); context.tables.len()], Default::default());
        let mut planner = Self {
            context,
            queue,
            policy,
            layout,
            directory,
            plans,
            dirty_since: None,
            epoch: None,
            write_backs,
            tables,
            pool,
        };
        planner.reset().map(|()| planner)
    }

    pub fn is_dirty(&self) -> bool {
        self.dirty_since.is_some()
    }

    /// The oldest batch whose rows must stay in their slots, which may be the next.
    fn oldest_in_flight(&mut self) -> u64 {
        self.plans.retain(|(_, plan)| plan.strong_count() > 0);
        self.plans.front().map_or(self.directory.last_batch() + 1, |(number, _)| *number)
    }

    /// Has the side stream wait for the kernels of all batches that are no longer in flight.
    fn follow_queue(&self) -> Result<()> {
        self.queue.lock().unwrap().order.precede(self.context.side_stream.get())
    }

    /// Gives nothing if the cache has no room for the batch. A prefetch leaves the earlier ones their room.
    pub fn plan(
        &mut self,
        tables: &[usize],
        parts: &[Part],
        is_prefetched: bool,
    ) -> Result<Option<Arc<Plan>>> {
        let (context, _span) = (self.context.clone(), Span::child(Layer::Index, "plan"));
        let (stream, key_count) =
            (context.side_stream.get(), parts.iter().map(|it| it.keys.ids.len()).sum::<usize>());
        let bytes = 4 * (key_count + parts.iter().filter_map(Part::offsets).map(<[i64]>::len).sum::<usize>());
        let mut pinned = context.device.pinned_buffer(bytes, stream)?;
        let (slots, offsets) =
            cast_slice_mut::<u8, u32>(&mut pinned.bytes()?[..bytes]).split_at_mut(key_count);
        let slots = as_atomic(slots);
        let probe = || self.probe(tables, parts, slots, offsets);
        let (probed, planned) = context.counters.time(|stats| &mut stats.plan_seconds, probe);
        let misses = probed.miss_count();
        if misses > 0 {
            self.finish_write_backs()?;
        }
        self.report_steps(false)?;

        let mut assignment = self.assign(&probed, slots);
        if assignment.is_none() {
            let give_up = if is_prefetched { KeptPlans::clear_read } else { KeptPlans::clear };
            give_up(&mut self.queue.lock().unwrap().plans);
            assignment = self.assign(&probed, slots);
        }
        let Some(assignment) = assignment else { return Ok(None) };
        let prepare = |planner: &mut Self| {
            let (buffer, ready) = (planner.pool.take(bytes)?, Event::new(context.device.driver(), false)?);
            planner.follow_queue()?;
            let oldest = planner.dirty_since.unwrap_or(u64::MAX);
            let evicted = assignment.evicted(probed.number).filter(|(_, age)| probed.number - age >= oldest);
            planner.download(evicted.map(|(row, _)| row)).map(|()| (buffer, ready))
        };
        let (buffer, ready) = prepare(self).inspect_err(|_| self.directory.undo(&assignment))?;
        let filled = transfer::fetch(&context, &self.layout, assignment.added());
        if filled.is_err() {
            assignment.added().for_each(|row| self.directory.remove(row.table as usize, row.key));
        }
        context.counters.update(|stats| stats.rows = self.directory.rows() as u64);
        filled?;
        let block = Block { to: buffer.address(), from: pinned.address(), bytes };
        if bytes > 0 {
            // SAFETY: both are that long. The pinned buffer's event keeps it, and the pool's order keeps the other.
            #[allow(unsafe_code)]
            pinned.queue(stream, || unsafe { context.device.driver().copy(block, 1, 0, stream) })?;
        }
        ready.record(stream)?;

        let (number, layout) = (probed.number, self.layout.clone());
        let distinct = probed.distinct_hits + assignment.added_count();
        let plan =
            Arc::new(Plan { number, layout, parts: planned, distinct, misses, is_prefetched, buffer, ready });
        self.plans.push_back((number, Arc::downgrade(&plan)));
        Ok(Some(plan))
    }

    fn probe(
        &mut self,
        tables: &[usize],
        parts: &[Part],
        slots: &[AtomicU32],
        offsets: &mut [u32],
    ) -> (Probed, Vec<PlannedPart>) {
        let (mut runs, mut planned, mut first_slot, mut used) = (Vec::new(), Vec::new(), 0, 0);
        for (&table, part) in tables.iter().zip(parts) {
            let (padding, first_offset, own) = (part.keys.padding, slots.len() + used, part.offsets());
            let run = |(keys, first)| KeyRun { table, keys, padding, first };
            runs.extend(part.keys.ids.chunks(RUN_KEYS).zip((first_slot..).step_by(RUN_KEYS)).map(run));
            offsets[used..]
                .iter_mut()
                .zip(own.unwrap_or(&[]))
                .for_each(|(word, &offset)| *word = offset as u32);
            let (keys, offsets) = (Vec::new(), own.map(<[i64]>::to_vec));
            planned.push(PlannedPart { table, keys, offsets, padding, first_slot, first_offset });
            (first_slot, used) = (first_slot + part.keys.ids.len(), used + own.map_or(0, <[i64]>::len));
        }
        let (probed, copies) =
            self.directory.probe(self.context.workers(), &runs, slots, |run| run.keys.into());
        let mut copies = copies.into_iter();
        for (own, part) in planned.iter_mut().zip(parts) {
            own.keys.extend(copies.by_ref().take(part.keys.ids.len().div_ceil(RUN_KEYS)));
        }
        (probed, planned)
    }

    fn assign(&mut self, probed: &Probed, slots: &[AtomicU32]) -> Option<Assignment> {
        let (oldest, context) = (self.oldest_in_flight().min(probed.number), &self.context);
        let assign = || self.directory.assign(context.workers(), probed, oldest, slots);
        context.counters.time(|stats| &mut stats.plan_seconds, assign)
    }

    fn download(&mut self, rows: impl Iterator<Item = Row>) -> Result<()> {
        let rows = rows.filter(|row| self.layout.tables[row.table as usize].writes_back);
        transfer::download(&self.context, &self.layout, rows, |staged| self.write_backs.push_back(staged))
    }

    /// One that fails stays, so no row is lost.
    fn finish_write_backs(&mut self) -> Result<()> {
        while let Some(staged) = self.write_backs.front_mut() {
            let written =
                staged.write(&self.context, |table, rows| self.tables[table].written += rows as u64);
            written.map_err(|cause| {
                cause.within("the GPU's cache keeps its newer rows until the store can take them")
            })?;
            self.write_backs.pop_front();
        }
        Ok(())
    }

    /// Has the backend count the steps that the GPU has finished. If it `waits`, that is all of them.
    pub fn report_steps(&mut self, waits: bool) -> Result<()> {
        self.queue.lock().unwrap().steps.poll(waits)?;
        loop {
            let Some(outcome) = self.queue.lock().unwrap().steps.outcomes.pop_front() else { return Ok(()) };
            if let Err(cause) = outcome.report(&self.context) {
                // A flush of the store finishes one that is incomplete, and it must not count twice.
                if cause.status != Status::Incomplete {
                    self.queue.lock().unwrap().steps.outcomes.push_front(outcome);
                }
                return Err(cause);
            }
        }
    }

    /// Lets the write-back tables take steps on the GPU. It comes right after `follow_changes`.
    pub fn begin_training(&mut self) -> Result<()> {
        if self.queue.lock().unwrap().is_training {
            return Ok(());
        }
        self.policy.has_trained = true;
        if self.layout.tables.iter().any(|table| table.writes_back && !table.has_state) {
            self.reset()?;
        }
        let (context, oldest) = (self.context.clone(), self.oldest_in_flight());
        self.epoch = context.backend.shards().map(|shards| shards.epoch());
        for table in Vec::from_iter(self.tables_where(true)) {
            self.tables[table].others_wrote = self.when_others_wrote(table)?;
        }
        let described =
            self.tables_where(true).map(|it| Ok((it, context.backend.describe(&context.tables[it])?)));
        let (described, mut queue) = (described.collect::<Result<Vec<_>>>()?, self.queue.lock().unwrap());
        described.iter().for_each(|(table, description)| queue.steps.count_from(*table, description));
        (queue.is_training, self.dirty_since) = (true, Some(oldest));
        Ok(())
    }

    fn when_others_wrote(&self, table: usize) -> Result<Option<u64>> {
        let Some(shards) = self.context.backend.shards() else { return Ok(None) };
        let others = shards
            .writers(&self.context.tables[table])?
            .into_iter()
            .filter(|it| it.client != shards.client_id());
        Ok(others.map(|it| it.time).max())
    }

    /// Drops the dirty rows if the store has been rolled back, since they are of steps that it has undone.
    pub fn check_not_undone(&mut self) -> Result<()> {
        let context = self.context.clone();
        let Some(shards) = context.backend.shards().filter(|_| self.is_dirty()) else { return Ok(()) };
        // The client hears of a rollback when it next asks for anything.
        let asked = context.backend.changes(&[], false);
        if Some(shards.epoch()) == self.epoch {
            return asked.map(drop);
        }
        self.discard();
        asked.and(Err(error!(
            LostUpdates,
            "the store was rolled back, which undid the steps that its cache had taken"
        )))
    }

    /// Those that are alive, and are, or are not, write-back.
    fn tables_where(&self, writes_back: bool) -> impl Iterator<Item = usize> {
        let is_chosen =
            move |&at: &usize| self.layout.tables[at].writes_back == writes_back && self.context.is_alive(at);
        (0..self.tables.len()).filter(is_chosen)
    }

    /// Gives the backend every dirty row and every step. The rows stay in their slots.
    pub fn flush(&mut self) -> Result<()> {
        let Some(oldest) = self.dirty_since else { return Ok(()) };
        self.queue.lock().unwrap().is_training = false;
        self.check_not_undone()?;
        self.follow_queue()?;
        for rows in self
            .directory
            .used_since(self.context.workers(), oldest)
            .chunks((FLUSH_BYTES / self.layout.cells.cell_bytes).max(1))
        {
            // The earlier rows are written while these are on the bus.
            let earlier = self.write_backs.len();
            self.download(rows.iter().copied())?;
            let later = self.write_backs.split_off(earlier);
            let written = self.finish_write_backs();
            self.write_backs.extend(later);
            written?;
        }
        self.finish_write_backs().and_then(|()| self.report_steps(true))?;
        self.dirty_since = None;
        self.skip_own_changes()
    }

    fn changes(&self, tables: &[usize], lists_keys: bool) -> Result<Vec<Changes>> {
        let asked =
            tables.iter().map(|&table| (&*self.context.tables[table], &self.tables[table].positions[..]));
        if tables.is_empty() {
            Ok(Vec::new())
        } else {
            self.context.backend.changes(&Vec::from_iter(asked), lists_keys)
        }
    }

    /// Moves past the cache's own writes. If there were others too, it stops trusting its rows.
    fn skip_own_changes(&mut self) -> Result<()> {
        let (tables, mut shared, mut is_stale) = (Vec::from_iter(self.tables_where(true)), None, false);
        for (Changes { end, count, .. }, &table) in self.changes(&tables, false)?.into_iter().zip(&tables) {
            // With no count, it is either a server that has restarted, or a client that has cleared the table.
            let own = &self.tables[table];
            let is_shared = count.map_or_else(
                || self.when_others_wrote(table).map(|it| it != own.others_wrote),
                |it| Ok(it > own.written),
            )?;
            shared = shared.or(is_shared.then_some(table));
            is_stale |= count.is_none() || shared.is_some();
            self.tables[table].move_to(end);
        }
        let shared = shared.filter(|_| self.context.backend.shards().is_some());
        self.policy.may_write_back &= shared.is_none();
        if is_stale {
            // Should this fail, the next call finds the positions gone, and tries again.
            self.tables.iter_mut().for_each(|table| table.positions.clear());
            self.reset()?;
        }
        shared.map_or(Ok(()), |table| {
            Err(error!(
                Locked,
                "another client changed table {:?} while an exclusive cache was training it, and a row that both \
                 changed now has the cache's values. The cache is write-through from now on; leave out `exclusive`",
                self.context.tables[table].name()
            ))
        })
    }

    /// For a cache that is training on servers, where nothing else keeps other writers out.
    pub fn check_exclusive(&mut self) -> Result<()> {
        self.check_not_undone()?;
        if self.is_dirty() && self.epoch.is_some() { self.skip_own_changes() } else { Ok(()) }
    }

    /// Makes the slots equal to the backend's rows, except where they are newer.
    pub fn follow_changes(&mut self) -> Result<()> {
        if !self.queue.lock().unwrap().is_training {
            self.flush()?; // It may have failed part way.
        }
        let mut tables = Vec::from_iter(self.tables_where(false));
        tables.extend(self.tables_where(true).filter(|_| !self.is_dirty()));
        let (all, oldest, mut stale) = (self.changes(&tables, true)?, self.oldest_in_flight(), Vec::new());
        if all.iter().any(|changes| changes.keys.is_none()) {
            return self.reset();
        }
        for (changes, &table) in all.iter().zip(&tables) {
            stale.extend(self.directory.remove_unless_used(
                table,
                changes.keys.as_deref().unwrap_or(&[]),
                oldest,
            ));
        }
        if !stale.is_empty() {
            let (context, stream) = (&self.context, self.context.side_stream.get());
            self.follow_queue()?;
            let fetched = transfer::fetch(context, &self.layout, stale.into_iter());
            // The plans of these rows are ready already, so it is the order that makes later calls wait.
            self.queue.lock().unwrap().order.write(stream, || fetched)?;
        }
        for (changes, table) in all.into_iter().zip(tables) {
            self.tables[table].move_to(changes.end);
        }
        Ok(())
    }

    /// Empties the cache, having given the backend all that only it had, and lays it out for the tables as they are.
    pub fn reset(&mut self) -> Result<()> {
        self.flush()?;
        let mut queue = self.queue.lock().unwrap();
        (0..self.tables.len()).try_for_each(|table| queue.move_to_host(&self.context, table))?;
        drop(queue);
        // First, so that any change from here on is heard of. On servers, it is a time to hear of new settings.
        let alive = Vec::from_iter((0..self.tables.len()).filter(|&table| self.context.is_alive(table)));
        let changes = self.changes(&alive, true)?;
        for (&table, _) in alive.iter().zip(&changes).filter(|(_, changes)| changes.count.is_none()) {
            self.context.backend.describe(&self.context.tables[table])?;
        }
        let layout = Arc::new(Layout::new(&self.context, self.policy));
        self.directory = Directory::new(layout.slots, self.directory.last_batch())?;
        for (changes, table) in changes.into_iter().zip(alive) {
            self.tables[table].move_to(changes.end);
        }
        self.context.counters.update(|stats| (stats.slots, stats.rows) = (self.directory.slots() as u64, 0));
        let mut queue = self.queue.lock().unwrap();
        (self.layout, queue.layout) = (layout.clone(), layout);
        self.plans.clear();
        queue.plans.clear();
        Ok(())
    }

    /// Forgets all that only the cache has, since the backend's rows have been replaced.
    pub fn discard(&mut self) {
        let mut queue = self.queue.lock().unwrap();
        queue.steps.discard();
        queue.pending.iter_mut().for_each(Vec::clear);
        (queue.is_training, self.dirty_since) = (false, None);
        self.write_backs.clear();
        self.tables.iter_mut().for_each(|table| table.positions.clear());
    }
}

#[allow(unsafe_code)]
fn as_atomic(words: &mut [u32]) -> &[AtomicU32] {
    // SAFETY: the two have one size and alignment, and the words stay borrowed exclusively.
    unsafe { std::slice::from_raw_parts(words.as_mut_ptr().cast(), words.len()) }
}

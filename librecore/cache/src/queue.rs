//! Queuing a planned call's kernels. Its lock is never held while rows are fetched or written back.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::cast_slice;
use recore_common::{Result, Status, require};
use recore_copy::{Block, Stream};
use recore_engine::{FlatRule, NonFinite};

use crate::buffers::{Buffer, BufferPool};
use crate::context::Context;
use crate::gradients::{Batch, MAX_STEP_KEYS, Merge, TableWork};
use crate::kernels::{self, Parts, TableStep};
use crate::layout::Layout;
use crate::order::Order;
use crate::plan::{KeptPlans, Part, Plan};
use crate::steps::Steps;

pub struct Queue {
    pub layout: Arc<Layout>,
    /// Whether the write-back tables are up to date here, and take their steps here.
    pub is_training: bool,
    pub order: Order,
    pub plans: KeptPlans,
    pub steps: Steps,
    /// For each table. Their plans are of this layout. A table has pending gradients here or on the host, not both.
    pub pending: Vec<Vec<Batch>>,
    /// Only writes use its buffers.
    pool: Arc<BufferPool>,
}

impl Queue {
    pub fn new(context: &Context, layout: Arc<Layout>) -> Result<Self> {
        Ok(Self {
            layout,
            is_training: false,
            order: Order::new(context.device.driver())?,
            plans: KeptPlans::default(),
            steps: Steps::new(context)?,
            pending: vec![Vec::new(); context.tables.len()],
            pool: BufferPool::new(context.device),
        })
    }

    /// Whether those tables can be read and trained now, with no question to the backend.
    pub fn trains(&self, tables: &[usize]) -> bool {
        self.is_training && tables.iter().all(|&table| self.layout.tables[table].writes_back)
    }

    pub fn is_current(&self, plan: &Plan) -> bool {
        Arc::ptr_eq(&plan.layout, &self.layout)
    }

    /// The parts as kernels take them, and the buffers that they then use. Weights on the host are copied to the GPU.
    /// If it `keeps` them, so are all weights and gradients.
    fn place(
        &mut self,
        context: &Context,
        plan: &Plan,
        parts: &[Part],
        keeps: bool,
        stream: Stream,
    ) -> Result<(Vec<kernels::Part>, Vec<Buffer>)> {
        plan.ready.precede(stream)?;
        let mut placed = Vec::from_iter(parts.iter().enumerate().map(|(at, part)| plan.describe(at, part)));
        let on_host = Vec::from_iter(
            parts.iter().map(|part| cast_slice::<f32, u8>(part.host_weights().unwrap_or(&[]))),
        );
        let host_bytes: usize = on_host.iter().map(|weights| weights.len()).sum();
        if !keeps && host_bytes == 0 {
            return Ok((placed, Vec::new()));
        }
        let mut pinned = context.device.pinned_buffer(host_bytes, stream)?;
        let (mut buffers, mut blocks, mut offset) = (Vec::new(), Vec::new(), 0);
        let mut take =
            |bytes: usize| self.pool.take(bytes).map(|buffer| (buffer.address(), buffers.push(buffer)).0);
        for ((own, part), on_host) in placed.iter_mut().zip(parts).zip(on_host) {
            let bytes = 4 * part.keys.ids.len();
            let from = if on_host.is_empty() { own.weights } else { pinned.address() + offset };
            if !on_host.is_empty() {
                pinned.bytes()?[offset..][..bytes].copy_from_slice(on_host);
                offset += bytes;
            }
            if from != 0 && bytes > 0 && (keeps || !on_host.is_empty()) {
                own.weights = take(bytes)?;
                blocks.push(Block { to: own.weights, from, bytes });
            }
            if keeps {
                own.packed = take(4 * part.keys.rows() * part.table.width())?;
            }
        }
        // SAFETY: each buffer is sized for its copy, and the parts' own arrays are as `Part::with_buffers` asks.
        let copy = || unsafe {
            blocks.iter().try_for_each(|&block| context.device.driver().copy(block, 1, 0, stream))?;
            context.kernels.pack.launch_parts(Parts::default(), if keeps { &placed } else { &[] }, stream)
        };
        self.order.write(stream, || pinned.queue(stream, copy))?;
        for own in placed.iter_mut().filter(|_| keeps) {
            (own.rows, own.stride) = (own.packed, own.shape.width as usize);
        }
        Ok((placed, buffers))
    }

    pub fn read(
        &mut self,
        context: &Context,
        plan: &Arc<Plan>,
        parts: &[Part],
        stream: Stream,
    ) -> Result<()> {
        let (placed, _buffers) = self.place(context, plan, parts, false, stream)?;
        let common = Parts { cells: self.layout.cells, ..Parts::default() };
        // SAFETY: the plan is for these parts, and the order keeps its slots and the buffers until the kernel has ended.
        let gather = || unsafe { context.kernels.gather.launch_parts(common, &placed, stream) };
        self.order.read(stream, gather)?;
        self.plans.after_read(plan);
        Ok(())
    }

    fn batches(
        &mut self,
        context: &Context,
        plan: &Arc<Plan>,
        parts: &[Part],
        keeps: bool,
        stream: Stream,
    ) -> Result<Vec<Batch>> {
        let (placed, copies) = self.place(context, plan, parts, keeps, stream)?;
        let copies = Arc::new(copies);
        self.plans.after_gradients(plan);
        let batch = |(at, part)| Batch { plan: plan.clone(), at, part, _copies: copies.clone() };
        Ok(placed.into_iter().enumerate().map(batch).collect())
    }

    pub fn accumulate(
        &mut self,
        context: &Context,
        plan: &Arc<Plan>,
        parts: &[Part],
        stream: Stream,
    ) -> Result<()> {
        let batches = self.batches(context, plan, parts, true, stream)?;
        batches.into_iter().for_each(|batch| self.pending[batch.table()].push(batch));
        Ok(())
    }

    pub fn update(
        &mut self,
        context: &Context,
        plan: &Arc<Plan>,
        parts: &[Part],
        stream: Stream,
    ) -> Result<()> {
        let batches = self.batches(context, plan, parts, false, stream)?;
        let mut tables = Vec::from_iter(batches.iter().map(Batch::table));
        tables.sort_unstable();
        tables.dedup();
        self.take_step(context, tables, &batches, stream)
    }

    /// With the pending gradients of distinct tables.
    pub fn step(&mut self, context: &Context, tables: &[usize], keeps: bool) -> Result<()> {
        let taken =
            self.take_step(context, tables.to_vec(), &self.pending_of(tables), context.step_stream.get());
        // Gradients that are not finite go too. The host would have refused them as they came.
        if !keeps && taken.as_ref().err().is_none_or(|cause| cause.status == Status::NonFinite) {
            tables.iter().for_each(|&table| self.pending[table].clear());
        }
        self.plans.clear_read();
        taken
    }

    fn pending_of(&self, tables: &[usize]) -> Vec<Batch> {
        tables.iter().flat_map(|&table| self.pending[table].iter().cloned()).collect()
    }

    /// The keys, repeats included, whose gradients are pending here.
    pub fn pending_keys(&self, tables: impl Iterator<Item = usize>) -> usize {
        tables.flat_map(|table| &self.pending[table]).map(Batch::key_count).sum()
    }

    fn take_step(
        &mut self,
        context: &Context,
        tables: Vec<usize>,
        batches: &[Batch],
        stream: Stream,
    ) -> Result<()> {
        self.steps.poll(false)?;
        let work = |&table: &usize| {
            let (step, rules) = self.steps.next(context, table, self.layout.tables[table].shape);
            let needs_squares = context.tables[table].settings().optimizer.squares_each_occurrence();
            TableWork {
                step,
                rules,
                needs_squares,
                batches: batches.iter().filter(|it| it.table() == table).collect(),
            }
        };
        let merge = self.merge(context, &Vec::from_iter(tables.iter().map(work)), stream)?;
        // SAFETY: it is a write, and so follows the batches' copies. Those, or the caller, have waited for their plans.
        let verdicts = self.order.write(stream, || unsafe { merge.queue_step(context, stream) })?;
        let refuses =
            tables.iter().any(|&table| context.tables[table].settings().nonfinite == NonFinite::Refuse);
        self.steps.add(tables, verdicts);
        // A caller that does not look ahead gets its error from the step at fault, as it would without a cache.
        if refuses && batches.iter().any(|batch| !batch.plan.is_prefetched) {
            context.counters.time(|stats| &mut stats.wait_seconds, || self.steps.check_last(context))?;
        }
        Ok(())
    }

    fn merge(&self, context: &Context, tables: &[TableWork], stream: Stream) -> Result<Merge> {
        let count: usize =
            tables.iter().flat_map(|table| &table.batches).map(|batch| batch.key_count()).sum();
        require!(count <= MAX_STEP_KEYS, "a step on a GPU takes at most {MAX_STEP_KEYS} keys; got {count}");
        Merge::new(context, &self.pool, &self.layout, tables, stream)
    }

    /// Of the pending gradients of distinct tables. It gives a function that waits for it.
    pub fn norm(
        &mut self,
        context: &Context,
        tables: &[usize],
        order: f64,
    ) -> Result<impl FnOnce() -> Result<f64> + use<>> {
        let work = |&table: &usize| TableWork {
            step: TableStep { shape: self.layout.tables[table].shape, ..TableStep::default() },
            rules: vec![FlatRule::default()],
            needs_squares: false,
            batches: self.pending[table].iter().collect(),
        };
        let stream = context.step_stream.get();
        let merge = self.merge(context, &Vec::from_iter(tables.iter().map(work)), stream)?;
        // SAFETY: as in `take_step`.
        self.order.write(stream, || unsafe { merge.queue_norm(context, order, stream) })
    }

    /// Hands the table's pending gradients to the host, all or none.
    pub fn move_to_host(&mut self, context: &Context, table: usize) -> Result<()> {
        if !self.pending[table].is_empty() && context.is_alive(table) {
            let stream = context.step_stream.get();
            let moved = self.order.write(stream, || {
                self.pending[table].iter().try_for_each(|batch| batch.move_to_host(context, stream))
            });
            moved.inspect_err(|_| context.tables[table].clear_pending())?;
        }
        self.pending[table].clear();
        Ok(())
    }
}

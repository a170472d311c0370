//! Gradients on the GPU: keeping them for a step, summing those of equal keys, and handing them to the host.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use recore_common::Result;
use recore_copy::gpu::{BLOCK_THREADS, PinnedBuffer};
use recore_copy::{Block, Stream};
use recore_engine::{Bags, FlatRule, Gradients, Keys, Matrix, Pooling, accumulate};

use crate::buffers::{Buffer, BufferPool};
use crate::context::Context;
use crate::kernels::{self, DIGITS, LANES, LONG, MEAN, Parts, Pass, SLICE, TILE, TableStep, team_shift};
use crate::layout::Layout;
use crate::plan::Plan;

/// The most keys in a step on the GPU, so that a kernel has fewer than 2^32 threads.
pub const MAX_STEP_KEYS: usize = 1 << 26;

/// One part's gradients.
#[derive(Clone)]
pub struct Batch {
    pub plan: Arc<Plan>,
    /// The part's number in that.
    pub at: usize,
    pub part: kernels::Part,
    /// Where its gradients and weights are, unless they are the caller's.
    pub _copies: Arc<Vec<Buffer>>,
}

impl Batch {
    pub fn table(&self) -> usize {
        self.plan.parts[self.at].table
    }

    pub fn key_count(&self) -> usize {
        self.plan.parts[self.at].key_count()
    }

    /// Adds it to the table's pending gradients on the host. It waits for `stream`, which must follow its copies.
    pub fn move_to_host(&self, context: &Context, stream: Stream) -> Result<()> {
        let (own, part, table) = (&self.plan.parts[self.at], &self.part, &context.tables[self.table()]);
        let download = |from: usize, floats: usize| -> Result<Vec<f32>> {
            let mut buffer = context.device.pinned_buffer(4 * floats, stream)?;
            let block = Block { to: buffer.address(), from, bytes: 4 * floats };
            if floats > 0 {
                // SAFETY: the batch holds that many there, and the buffer's event keeps it.
                buffer.queue(stream, || unsafe { context.device.driver().copy(block, 1, 0, stream) })?;
            }
            Ok(cast_slice(&buffer.bytes()?[..4 * floats]).to_vec())
        };
        let (ids, shape) = (own.keys.concat(), (part.row_count as usize, table.width()));
        let weights = (part.weights != 0).then(|| download(part.weights, ids.len())).transpose()?;
        let pooling = if part.flags & MEAN != 0 { Pooling::Mean } else { Pooling::Sum };
        let bags = own.offsets.as_ref().map(|it| Bags {
            offsets: it.into(),
            weights: weights.map(Into::into),
            pooling,
        });
        let (keys, grads) = (Keys::new(&ids, bags, own.padding)?, download(part.rows, shape.0 * shape.1)?);
        let gradients = Gradients::new(table.clone(), keys, Matrix::new("grads", &grads, None, shape)?)?;
        accumulate(context.backend.exec(), vec![gradients.scaled(part.scale)], true)
    }
}

/// One table's part in a step or a norm.
pub struct TableWork<'a> {
    pub step: TableStep,
    /// As `TableStep` says.
    pub rules: Vec<FlatRule>,
    pub needs_squares: bool,
    pub batches: Vec<&'a Batch>,
}

/// A step's working space. Making it changes nothing, so a GPU with no room for it loses nothing.
pub struct Merge {
    step: kernels::Step,
    parts: Vec<kernels::Part>,
    first_pass: Pass,
    passes: u32,
    /// No fewer than there will be.
    groups: usize,
    long_groups: usize,
    /// The results, which come first, and the tables and their rules.
    pinned: PinnedBuffer,
    _buffers: Vec<Buffer>,
}

/// The threads that each give a part of a norm.
const NORM_THREADS: usize = 32 * BLOCK_THREADS;

/// Each takes as many long groups as it must.
const MAX_LONG_BLOCKS: usize = 8192;

impl Merge {
    pub fn new(
        context: &Context,
        pool: &Arc<BufferPool>,
        layout: &Layout,
        tables: &[TableWork],
        stream: Stream,
    ) -> Result<Self> {
        let (mut parts, mut count, mut plans) = (Vec::new(), 0, Vec::new());
        for (table, batch) in
            (0..).zip(tables).flat_map(|(at, it)| it.batches.iter().map(move |batch| (at, batch)))
        {
            let shift = team_shift(batch.key_count() / batch.part.row_count.max(1) as usize);
            parts.push(kernels::Part { first: count as u32, table, shift, ..batch.part });
            plans.push((batch.plan.number, batch.plan.distinct));
            count += batch.key_count();
        }
        plans.sort_unstable();
        plans.dedup();
        let groups = plans.iter().map(|(_, distinct)| distinct).sum::<usize>().min(count).min(layout.slots);
        let (long_groups, tiles) = (count / (LONG + 1), count.div_ceil(TILE));
        let width = tables.iter().map(|it| it.step.shape.width.next_multiple_of(4)).max().unwrap_or(0);
        let squares = if tables.iter().any(|it| it.needs_squares) { width } else { 0 };

        let (mut steps, mut rules) = (Vec::new(), Vec::<FlatRule>::new());
        for table in tables {
            steps.push(TableStep {
                first_rule: rules.len() as u32,
                rule_count: table.rules.len() as u32,
                ..table.step
            });
            rules.extend(&table.rules);
        }
        let (results, given) =
            (8 * NORM_THREADS.max(tables.len()), [cast_slice(&steps), cast_slice(&rules)].concat::<u8>());
        let mut pinned = context.device.pinned_buffer(results + given.len(), stream)?;
        pinned.bytes()?[results..][..given.len()].copy_from_slice(&given);

        let mut buffers = Vec::new();
        let mut take =
            |bytes: usize| pool.take(bytes).map(|buffer| (buffer.address(), buffers.push(buffer)).0);
        let first_pass = Pass {
            from: take(count * kernels::PAIR_BYTES)?,
            to: take(count * kernels::PAIR_BYTES)?,
            counts: take(4 * tiles * DIGITS)?,
            before: take(4 * (tiles + 1) * DIGITS)?,
            count: count as u32,
            tiles: tiles as u32,
            shift: 0,
        };
        // Padding has all bits set, and so sorts after every slot.
        let passes = (usize::BITS - layout.slots.leading_zeros()).div_ceil(DIGITS.ilog2());
        let step = kernels::Step {
            cells: layout.cells,
            given: pinned.address() + results,
            rules: pinned.address() + results + size_of_val(&steps[..]),
            verdicts: pinned.address(),
            tables: take(tables.len() * kernels::TABLE_BYTES)?,
            counts: take(kernels::COUNTS_BYTES)?,
            pairs: if passes.is_multiple_of(2) { first_pass.from } else { first_pass.to },
            terms: take(count * kernels::TERM_BYTES)?,
            sorted_terms: take(count * kernels::TERM_BYTES)?,
            groups: take(groups * kernels::GROUP_BYTES)?,
            long_groups: take(4 * long_groups)?,
            sums: take(4 * groups * (width + squares) as usize)?,
            table_count: tables.len() as u32,
            pair_count: count as u32,
            stride: width + squares,
            squares,
            shift: team_shift(width as usize / 4),
        };
        Ok(Self { step, parts, first_pass, passes, groups, long_groups, pinned, _buffers: buffers })
    }

    /// Queues the sums, and then what `finish` queues. Gives the buffer of the results.
    ///
    /// # Safety
    /// The stream follows the batches' plans, gradients and weights, and all earlier work on the pool's buffers. All
    /// later work on those follows the stream.
    unsafe fn queue(
        mut self,
        context: &Context,
        stream: Stream,
        finish: impl FnOnce(&kernels::Step, usize) -> Result<()>,
    ) -> Result<PinnedBuffer> {
        let (kernels, step, mut pass) = (&context.kernels, &self.step, self.first_pass);
        // SAFETY: `new` has sized each buffer for these counts.
        let queue = || unsafe {
            kernels.begin_step.launch(step.table_count as usize, 1, step, stream)?;
            let common = Parts { pairs: pass.from, terms: step.terms, ..Parts::default() };
            kernels.list_terms.launch_parts(common, &self.parts, stream)?;
            for _ in 0..self.passes {
                kernels.count_digits.launch(pass.tiles as usize * LANES, 1, &pass, stream)?;
                kernels.sum_counts.launch(DIGITS, 1, &pass, stream)?;
                kernels.place_pairs.launch(pass.tiles as usize * LANES, 1, &pass, stream)?;
                (pass.from, pass.to, pass.shift) = (pass.to, pass.from, pass.shift + DIGITS.ilog2());
            }
            kernels.find_groups.launch(step.pair_count as usize, 1, step, stream)?;
            let blocks = (self.long_groups * (step.stride as usize).div_ceil(SLICE)).min(MAX_LONG_BLOCKS);
            kernels.sum_long_groups.launch(blocks * BLOCK_THREADS, 1, step, stream)?;
            kernels.sum_groups.launch(self.groups << step.shift, 1, step, stream)?;
            finish(step, self.groups)
        };
        self.pinned.queue(stream, queue).map(|()| self.pinned)
    }

    /// The buffer will start with each table's verdict.
    ///
    /// # Safety
    /// As for `queue`, and nothing else uses the slots meanwhile.
    pub unsafe fn queue_step(self, context: &Context, stream: Stream) -> Result<PinnedBuffer> {
        let kernels = &context.kernels;
        // SAFETY: the caller's promise.
        unsafe {
            self.queue(context, stream, |step, groups| {
                kernels.judge_step.launch(1, 1, step, stream)?;
                kernels.prepare_rows.launch(groups, 1, step, stream)?;
                kernels.update_rows.launch(groups << step.shift, 1, step, stream)
            })
        }
    }

    /// Gives a function that waits for the norm.
    ///
    /// # Safety
    /// As for `queue`.
    pub unsafe fn queue_norm(
        self,
        context: &Context,
        order: f64,
        stream: Stream,
    ) -> Result<impl FnOnce() -> Result<f64> + use<>> {
        let threads = (self.groups << self.step.shift).clamp(1, NORM_THREADS).next_multiple_of(BLOCK_THREADS);
        // SAFETY: the caller's promise, and there is room for that many results.
        let mut results = unsafe {
            self.queue(context, stream, |&step, _| {
                let norm = kernels::Norm { step, order, results: step.verdicts };
                context.kernels.measure.launch(threads, 1, &norm, stream)
            })
        }?;
        Ok(move || {
            let results = cast_slice_mut::<u8, f64>(&mut results.bytes()?[..8 * threads]).iter().copied();
            Ok(match order {
                f64::INFINITY => norm_of_norms(results, order),
                _ => results.sum::<f64>().powf(order.recip()),
            })
        })
    }
}

/// It keeps a NaN.
pub fn norm_of_norms(norms: impl Iterator<Item = f64>, order: f64) -> f64 {
    match order {
        f64::INFINITY => {
            norms.fold(0.0, |largest, norm| if largest > norm || largest.is_nan() { largest } else { norm })
        }
        _ => norms.map(|norm| norm.powf(order)).sum::<f64>().powf(order.recip()),
    }
}

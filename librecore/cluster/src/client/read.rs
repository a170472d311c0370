//! Calls that change nothing. Each frame is a request of its own, so that shards gather while rows are placed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytemuck::cast_slice;
use recore_common::Result;
use recore_common::trace::{Layer, Span};
use recore_engine::{
    DType, Format, Kernels, Keys, Lookup, Missing, Outputs, TableHandle, add_scaled, check_mask, try_filled,
};
use recore_transfer::{Channel, WINDOW};

use super::Client;
use super::exchange::Exchange;
use super::pack::{Packed, Share};
use super::routing::{Bagged, Routing};
use crate::wire::{Answer, Flags, Head, Header, Kind, MAX_FRAME_BYTES, malformed};

/// A reply is cut no smaller than this: the cost of a frame would outweigh the overlap.
const LEAST_FRAME_BYTES: usize = 64 << 10;

/// How one part's rows come.
enum Plan {
    /// A row for each distinct key, copied to each of its mentions.
    Copied(Arc<Routing>),
    /// Likewise, but staged, and pooled here.
    Pooled(Arc<Routing>),
    /// Each shard's sum for each bag. They are staged, so that they are added in the order of the shards.
    Summed(Vec<Bagged>),
}

impl Plan {
    /// The staged rows that come before those of `shard`'s share, as that numbers them.
    fn staged_before(&self, shard: usize) -> usize {
        match self {
            Self::Summed(shards) => shards[..shard].iter().map(|bags| bags.rows.len()).sum(),
            _ => 0,
        }
    }

    fn staged_rows(&self) -> usize {
        match self {
            Self::Copied(_) => 0,
            Self::Pooled(routing) => routing.keys.len(),
            Self::Summed(shards) => self.staged_before(shards.len()),
        }
    }
}

/// `take` gets each piece's answer, with its shard, its part and its rows.
struct Reading<'a, F> {
    kind: Kind,
    shards: Vec<Packed<'a>>,
    take: F,
}

impl<F: FnMut(usize, usize, Range<usize>, Format, Answer<&[u8]>)> Exchange for Reading<'_, F> {
    fn requests(&self, shard: usize) -> usize {
        self.shards[shard].frames.len()
    }

    fn keys(&self, shard: usize) -> Option<usize> {
        Some(self.shards[shard].shares.iter().map(|share| share.head(share.rows.clone()).keys as usize).sum())
    }

    fn send(&mut self, shard: usize, request: usize, channel: &mut Channel, deadline: Instant) -> Result<()> {
        let frame = channel.reserve_frame(self.shards[shard].frame_bytes(request), deadline)?;
        Header::of(self.kind).write_to(frame);
        self.shards[shard].write(request, frame, |_, _, _| {});
        channel.send(deadline)
    }

    fn take(&mut self, shard: usize, request: usize, frame: &[u8]) -> Result<()> {
        let (Packed { shares, frames, .. }, mut end) = (&self.shards[shard], Header::BYTES);
        for slice in &frames[request] {
            let (share, rows) = (&shares[slice.share], slice.rows.clone());
            let head = share.head(rows.clone());
            (self.take)(
                shard,
                share.part,
                rows,
                head.format(),
                Answer::parse(self.kind, &head, frame, &mut end)?,
            );
        }
        if end == frame.len() { Ok(()) } else { Err(malformed("length")) }
    }
}

impl Client {
    fn pack<'a>(&self, kind: Kind, mut shares: Vec<Share<'a>>) -> Packed<'a> {
        shares.retain(|share| !share.rows.is_empty());
        let total: usize = shares.iter().map(|share| share.bytes(kind, share.rows.clone())).sum();
        // With more calls than cores, other calls fill the waits.
        let overlap = if self.busy.load(Relaxed) > self.exec.workers.threads() { 1 } else { WINDOW };
        let frames = (total / LEAST_FRAME_BYTES).clamp(1, overlap).max(total.div_ceil(MAX_FRAME_BYTES));
        // A little more than an even share, or the last few rows would take a frame of their own.
        Packed::new(kind, shares, total / frames + total / frames / 16)
    }

    fn plan(&self, Lookup { table, keys, .. }: &Lookup) -> Result<Plan> {
        let routing = Arc::new(Routing::new(&[keys], self.shards().len(), Some(table.salt()))?);
        self.routings.keep(keys, &routing);
        let Some(bags) = keys.bags_to_pool(0..keys.rows()) else { return Ok(Plan::Copied(routing)) };
        if Bagged::rows_of(keys, self.shards().len()) >= routing.keys.len() {
            return Ok(Plan::Pooled(routing));
        }
        let mut shards = Bagged::for_shards(self.shards().len());
        keys.for_each_term(0..keys.rows(), 1.0, |at, bag, _| {
            routing.shard(at).inspect(|&shard| shards[shard].push(keys.ids[at], bag, bags.weight(at)));
        });
        Ok(Plan::Summed(shards))
    }

    pub(super) fn read(&self, parts: Vec<Lookup>) -> Result<()> {
        let head = |Lookup { table, missing, out, is_scan, .. }: &Lookup| {
            let flags =
                Flags::default().with(Flags::LOOK, *is_scan).with(Flags::ZEROS, *missing == Missing::Zeros);
            let flags = flags.with(Flags::FOUND, out.found.is_some());
            let dtype = if *is_scan || out.state.is_some() { DType::F32 } else { self.options.wire };
            let head = Head::new(table, flags, dtype);
            table
                .check_alive()
                .map(|()| out.state.as_ref().map_or(head, |state| head.with_state(state.shape().1)))
        };
        let heads = parts.iter().map(head).collect::<Result<Vec<_>>>()?;
        let plans: Vec<_> = Span::child(Layer::Client, "route")
            .around(|| parts.iter().map(|part| self.plan(part)).collect())?;
        let (inputs, mut outputs): (Vec<_>, Vec<_>) =
            parts.into_iter().map(|it| ((it.table, it.keys), it.out)).unzip();

        let mut lane = self.lane();
        let mut scratch = std::mem::take(&mut lane.scratch);
        let floats = |part: usize| plans[part].staged_rows() * inputs[part].0.width();
        let needed: usize = (0..plans.len()).map(floats).sum();
        if scratch.len() < needed {
            scratch = try_filled(0.0, needed)?;
        }
        let mut rest = &mut scratch[..];
        let mut staged: Vec<_> =
            (0..plans.len()).filter_map(|part| rest.split_off_mut(..floats(part))).collect();

        let shares = |shard: usize| {
            let share = |part: usize| match &plans[part] {
                Plan::Copied(routing) | Plan::Pooled(routing) => {
                    Share::of_slots(part, &inputs[part].0, heads[part], routing, shard)
                }
                Plan::Summed(shards) => Share::of_bags(part, &inputs[part].0, heads[part], &shards[shard]),
            };
            self.pack(Kind::Read, (0..plans.len()).map(share).collect())
        };
        let kernels = self.exec.kernels;
        let take = |shard, part: usize, rows: Range<usize>, format: Format, answer: Answer<&[u8]>| {
            match &plans[part] {
                Plan::Copied(routing) => scatter(kernels, routing, rows, format, answer, &mut outputs[part]),
                plan => {
                    let first = (plan.staged_before(shard) + rows.start) * format.width;
                    let target = &mut staged[part][first..][..rows.len() * format.width];
                    kernels.run_at(
                        Format::new(format.dtype, target.len()),
                        #[inline(always)]
                        |format| format.decode(answer.rows, target),
                    );
                }
            }
        };
        self.exchange(
            &mut lane,
            &mut Reading { kind: Kind::Read, shards: self.shards().map(shares).collect(), take },
        )?;

        let _span = Span::child(Layer::Client, "pool");
        for (((plan, (table, keys)), out), staged) in plans.iter().zip(&inputs).zip(&mut outputs).zip(staged)
        {
            finish(kernels, plan, table, keys, staged, out)?;
        }
        lane.scratch = scratch;
        Ok(())
    }

    /// `found` is for `Kind::Contains`.
    pub(super) fn read_keys(
        &self,
        kind: Kind,
        table: &TableHandle,
        keys: &[u64],
        found: &mut [u8],
    ) -> Result<()> {
        let wants_mask = kind == Kind::Contains;
        if wants_mask {
            check_mask(found, keys.len())?;
        }
        table.check_alive()?;
        let routing =
            Routing::new(&[&Keys::new(keys, None, None)?], self.shards().len(), Some(table.salt()))?;
        let head = Head::new(table, Flags::default().with(Flags::FOUND, wants_mask), DType::F32);
        let shards = self
            .shards()
            .map(|shard| self.pack(kind, vec![Share::of_slots(0, table, head, &routing, shard)]));
        let take = |_, _, slots, _, answer: Answer<&[u8]>| mark(&routing, slots, answer.found, found);
        self.exchange(&mut self.lane(), &mut Reading { kind, shards: shards.collect(), take })
    }
}

fn mark(routing: &Routing, slots: Range<usize>, answers: &[u8], found: &mut [u8]) {
    for (slot, &answer) in slots.zip(answers) {
        routing.mentions(slot).for_each(|at| found[at] = (answer != 0).into());
    }
}

fn scatter(
    kernels: Kernels,
    routing: &Routing,
    slots: Range<usize>,
    format: Format,
    answer: Answer<&[u8]>,
    out: &mut Outputs,
) {
    kernels.run_at(
        format,
        #[inline(always)]
        |format| {
            for (slot, cell) in slots.clone().zip(answer.rows.chunks_exact(format.bytes())) {
                for at in routing.mentions(slot) {
                    format.decode(cell, out.rows.row(at, format.width));
                }
            }
        },
    );
    if let Some(state) = out.state.as_mut().filter(|_| !answer.state.is_empty()) {
        for (slot, row) in slots.clone().zip(answer.state.chunks_exact(answer.state.len() / slots.len())) {
            routing
                .mentions(slot)
                .for_each(|at| state.row(at, row.len() / 4).copy_from_slice(cast_slice(row)));
        }
    }
    out.found.iter_mut().for_each(|found| mark(routing, slots.clone(), answer.found, found));
}

/// Pools what was staged, and fills in for padding.
fn finish(
    kernels: Kernels,
    plan: &Plan,
    table: &TableHandle,
    keys: &Keys,
    staged: &[f32],
    out: &mut Outputs,
) -> Result<()> {
    let (width, format) = (table.width(), Format::new(DType::F32, table.width()));
    let Some(bags) = keys.bags_to_pool(0..keys.rows()) else {
        let padding = keys
            .padding
            .into_iter()
            .flat_map(|key| (0..keys.ids.len()).filter(move |&at| keys.ids[at] == key));
        for at in padding {
            out.rows.row(at, width).fill(0.0);
            if let Some(state) = &mut out.state {
                let (_, state_width) = state.shape();
                table.settings().optimizer.reset(state.row(at, state_width));
            }
            out.found.iter_mut().for_each(|found| found[at] = 0);
        }
        return Ok(());
    };
    match plan {
        Plan::Summed(shards) => kernels.run_at(
            format,
            #[inline(always)]
            |Format { width, .. }| {
                (0..keys.rows()).for_each(|bag| out.rows.row(bag, width).fill(0.0));
                for (&bag, sum) in shards.iter().flat_map(|bags| &bags.rows).zip(staged.chunks_exact(width)) {
                    add_scaled(out.rows.row(bag, width), 1.0, sum);
                }
                (0..keys.rows()).for_each(|bag| keys.average(bags, bag, out.rows.row(bag, width)));
            },
        ),
        Plan::Pooled(routing) | Plan::Copied(routing) => {
            let mut rows = try_filled(None, keys.ids.len())?;
            for (slot, row) in staged.chunks_exact(width).enumerate() {
                routing.mentions(slot).for_each(|at| rows[at] = Some(row));
            }
            keys.pool_rows(kernels, bags, &rows, &mut out.rows);
        }
    }
    Ok(())
}

//! Calls that change nothing. Each frame is a request of its own, so that shards gather while rows are placed.

use std::sync::Arc;
use std::time::Instant;

use bytemuck::cast_slice;
use recore_common::Result;
use recore_common::trace::{Layer, Span};
use recore_engine::{
    DType, Format, Kernels, Keys, Lookup, MatrixMut, Missing, Outputs, PartitionSet, TableHandle, add_scaled,
    inlined, partition_of, try_filled,
};
use recore_transfer::{Channel, WINDOW};

use super::DataPlane;
use super::pack::{Chunk, PackedRequest, Routed, Rows};
use super::routing::{Routing, ShardBags, begins_with_more_than};
use crate::client::connection::{Cluster, Exchange, Session, View};
use crate::wire::{BatchHeader, BatchReply, Flags, Header, Kind, MAX_FRAME_BYTES, decode_into, malformed};

/// A reply is split no smaller than this: the cost of a frame would outweigh the overlap.
const MIN_FRAME_BYTES: usize = 64 << 10;

/// How one part's rows are fetched.
enum Strategy {
    /// A row for each distinct key, copied to each of its occurrences.
    Copied(Arc<Routing>),
    /// Likewise, but staged, and pooled here.
    Pooled(Arc<Routing>),
    /// Each shard's sum for each bag. They are staged, so that they are added in the order of the shards.
    Summed(Vec<ShardBags>),
}

impl Strategy {
    fn rows(&self) -> Rows<'_> {
        match self {
            Self::Copied(routing) | Self::Pooled(routing) => Rows::Keys(&routing.distinct),
            Self::Summed(shards) => Rows::Bags(shards),
        }
    }

    /// The staged rows that come before row 0 of `shard`.
    fn staged_before(&self, shard: usize) -> usize {
        match self {
            Self::Summed(shards) => shards[..shard].iter().map(|bags| bags.rows.len()).sum(),
            _ => 0,
        }
    }

    fn staged_rows(&self) -> usize {
        match self {
            Self::Copied(_) => 0,
            Self::Pooled(routing) => routing.distinct.keys().len(),
            Self::Summed(shards) => self.staged_before(shards.len()),
        }
    }

    fn pool(&self, kernels: Kernels, keys: &Keys, staged: &[f32], out: &mut MatrixMut) -> Result<()> {
        let (bags, width) = (keys.bags_to_pool(0..keys.rows()).expect("only bags are staged"), out.shape().1);
        match self {
            Self::Summed(shards) => {
                inlined!(kernels.run_at(Format::new(DType::F32, width)), |Format { width, .. }| {
                    (0..keys.rows()).for_each(|bag| out.row(bag, width).fill(0.0));
                    for (&bag, sum) in shards.iter().flat_map(|it| &it.rows).zip(staged.chunks_exact(width)) {
                        add_scaled(out.row(bag, width), 1.0, sum);
                    }
                    (0..keys.rows()).for_each(|bag| keys.average(bags, bag, out.row(bag, width)));
                })
            }
            Self::Pooled(routing) | Self::Copied(routing) => {
                let mut rows = try_filled(None, keys.ids.len())?;
                for (index, row) in staged.chunks_exact(width).enumerate() {
                    routing.occurrences(index).for_each(|at| rows[at] = Some(row));
                }
                keys.pool_rows(kernels, bags, &rows, out);
            }
        }
        Ok(())
    }
}

type Reply<'a> = BatchReply<&'a [u8]>;

struct Reading<'a, F> {
    kind: Kind,
    shards: Vec<PackedRequest<'a>>,
    take: F,
}

impl<F: FnMut(&Chunk, Reply)> Exchange for Reading<'_, F> {
    fn requests(&self, shard: usize) -> usize {
        self.shards[shard].frames().len()
    }

    fn keys(&self, shard: usize) -> Option<usize> {
        Some(self.shards[shard].frames().iter().flatten().map(|chunk| chunk.header.keys as usize).sum())
    }

    fn check(&self, cluster: &Cluster, _: usize, _: bool) -> Result<()> {
        cluster.check_consistent()
    }

    fn send(
        &mut self,
        shard: usize,
        request: usize,
        channel: &mut Channel,
        deadline: &dyn Fn() -> Instant,
    ) -> Result<()> {
        let frame = channel.reserve_frame(self.shards[shard].frame_bytes(request), deadline())?;
        Header::of(self.kind).write_to(frame);
        self.shards[shard].write(request, frame, |_, _| {});
        channel.send(deadline())
    }

    fn receive(&mut self, shard: usize, request: usize, frame: &[u8]) -> Result<()> {
        let mut end = Header::BYTES;
        for chunk in &self.shards[shard].frames()[request] {
            (self.take)(chunk, Reply::parse(self.kind, &chunk.header, frame, &mut end)?);
        }
        if end == frame.len() { Ok(()) } else { Err(malformed("length")) }
    }
}

impl DataPlane {
    /// `take` gets each chunk's reply.
    fn fetch(
        &self,
        session: &mut Session,
        kind: Kind,
        parts: &[Routed],
        deadline: Instant,
        take: impl FnMut(&Chunk, Reply),
    ) -> Result<()> {
        // With more calls than cores, other calls fill the waits.
        let overlap = if self.cluster.pool().busy() > self.exec.workers.threads() { 1 } else { WINDOW };
        let frame_bytes = |total: usize| {
            let frames = (total / MIN_FRAME_BYTES).clamp(1, overlap).max(total.div_ceil(MAX_FRAME_BYTES));
            // A little more than an even share, or the last few rows would take a frame of their own.
            total / frames + total / frames / 16
        };
        let shards = session.view.shards().map(|shard| PackedRequest::new(kind, parts, shard, frame_bytes));
        let mut call = Reading { kind, shards: shards.collect(), take };
        self.cluster.exchange(session, &mut call, deadline)
    }

    fn choose_strategy(&self, view: &View, table: &TableHandle, keys: &Keys) -> Result<Strategy> {
        let count = view.shards().len();
        let bagged_rows = keys.bags_to_pool(0..keys.rows()).map(|_| ShardBags::rows_of(keys, count));
        // Sums by shard would be rounded otherwise after each change of a cluster's map.
        let summed_rows = bagged_rows.filter(|_| view.map().is_none());
        if !summed_rows.map_or(Ok(false), |rows| begins_with_more_than(rows, keys, table.salt()))? {
            let routing = Arc::new(Routing::new(&[keys], &view.primaries, table.salt())?);
            self.routings.keep(keys, &routing);
            if summed_rows.is_none_or(|rows| rows >= routing.distinct.keys().len()) {
                return Ok(if bagged_rows.is_some() {
                    Strategy::Pooled(routing)
                } else {
                    Strategy::Copied(routing)
                });
            }
        }
        let mut shards = ShardBags::for_shards(count);
        ShardBags::deal(&mut shards, &view.primaries, keys, None, 0)?;
        Ok(Strategy::Summed(shards))
    }

    pub fn read(&self, parts: Vec<Lookup>) -> Result<()> {
        let header = |Lookup { table, missing, out, is_scan, .. }: &Lookup| {
            table.check_alive()?;
            let dtype = if *is_scan || out.state.is_some() { DType::F32 } else { self.wire };
            let header = BatchHeader::new(table, dtype).with_state(out.state.as_ref().map(|it| it.shape().1));
            let header = header.with(Flags::SCAN, *is_scan).with(Flags::FOUND, out.found.is_some());
            Ok(header.with(Flags::ZEROS, *missing == Missing::Zeros))
        };
        let headers = parts.iter().map(header).collect::<Result<Vec<_>>>()?;
        let (inputs, mut outputs): (Vec<_>, Vec<_>) =
            parts.into_iter().map(|it| ((it.table, it.keys), it.out)).unzip();
        let (needed, deadline) = (|| partitions_of(inputs.iter().map(|it| &it.1)), self.cluster.deadline());
        let read = |session: &mut Session| self.read_on(session, &inputs, &headers, &mut outputs, deadline);
        self.cluster.on_latest_map(&mut self.cluster.session(), needed, deadline, read)
    }

    fn read_on(
        &self,
        session: &mut Session,
        inputs: &[(Arc<TableHandle>, Keys)],
        headers: &[BatchHeader],
        outputs: &mut [Outputs],
        deadline: Instant,
    ) -> Result<()> {
        let strategies: Vec<_> = Span::child(Layer::Client, "route").around(|| {
            inputs.iter().map(|(table, keys)| self.choose_strategy(&session.view, table, keys)).collect()
        })?;
        let mut scratch = std::mem::take(&mut session.scratch);
        let floats = |part: usize| strategies[part].staged_rows() * inputs[part].0.width();
        let needed: usize = (0..strategies.len()).map(floats).sum();
        if scratch.len() < needed {
            scratch = try_filled(0.0, needed)?;
        }
        let mut rest = &mut scratch[..];
        let mut staged: Vec<_> =
            (0..strategies.len()).filter_map(|part| rest.split_off_mut(..floats(part))).collect();

        let route = |part: usize| Routed(&inputs[part].0, headers[part], strategies[part].rows());
        let (routed, kernels) = (Vec::from_iter((0..inputs.len()).map(route)), self.exec.kernels);
        self.fetch(session, Kind::Read, &routed, deadline, |chunk, reply| match &strategies[chunk.part] {
            Strategy::Copied(routing) => scatter(kernels, routing, chunk, reply, &mut outputs[chunk.part]),
            strategy => {
                let Format { dtype, width, .. } = chunk.header.format();
                let first = (strategy.staged_before(chunk.shard) + chunk.rows.start) * width;
                let target = &mut staged[chunk.part][first..][..chunk.rows.len() * width];
                decode_into(kernels, dtype, reply.rows, target);
            }
        })?;

        let _span = Span::child(Layer::Client, "pool");
        for (part, ((table, keys), out)) in inputs.iter().zip(outputs).enumerate() {
            match &strategies[part] {
                Strategy::Copied(_) => fill_padding(table, keys, out),
                strategy => strategy.pool(kernels, keys, staged[part], &mut out.rows)?,
            }
        }
        session.scratch = scratch;
        Ok(())
    }

    /// A `Kind::Prefetch`, or a `Kind::Contains`, which sets `found`.
    pub fn probe(&self, kind: Kind, table: &TableHandle, keys: &[u64], found: &mut [u8]) -> Result<()> {
        table.check_alive()?;
        let keys = Keys::new(keys, None, None)?;
        let header = BatchHeader::new(table, DType::F32).with(Flags::FOUND, kind == Kind::Contains);
        let deadline = self.cluster.deadline();
        self.cluster.on_latest_map(
            &mut self.cluster.session(),
            || partitions_of([&keys]),
            deadline,
            |session| {
                let routing = Routing::new(&[&keys], &session.view.primaries, table.salt())?;
                let take = |chunk: &Chunk, reply: Reply| set_found(&routing, chunk, &reply, found);
                self.fetch(
                    session,
                    kind,
                    &[Routed(table, header, Rows::Keys(&routing.distinct))],
                    deadline,
                    take,
                )
            },
        )
    }
}

fn partitions_of<'a>(parts: impl IntoIterator<Item = &'a Keys<'a>>) -> PartitionSet {
    parts.into_iter().flat_map(Keys::without_padding).flatten().map(partition_of).collect()
}

fn set_found(routing: &Routing, chunk: &Chunk, reply: &Reply, found: &mut [u8]) {
    for (index, &has_row) in chunk.rows.clone().zip(reply.found) {
        routing.occurrences(index).for_each(|at| found[at] = (has_row != 0).into());
    }
}

fn scatter(kernels: Kernels, routing: &Routing, chunk: &Chunk, reply: Reply, out: &mut Outputs) {
    inlined!(kernels.run_at(chunk.header.format()), |format| {
        for (index, cell) in chunk.rows.clone().zip(reply.rows.chunks_exact(format.bytes())) {
            for at in routing.occurrences(index) {
                format.decode(cell, out.rows.row(at, format.width));
            }
        }
    });
    if let Some(state) = out.state.as_mut().filter(|_| !reply.state.is_empty()) {
        for (index, row) in chunk.rows.clone().zip(reply.state.chunks_exact(chunk.header.state_bytes())) {
            let row: &[f32] = cast_slice(row);
            routing.occurrences(index).for_each(|at| state.row(at, row.len()).copy_from_slice(row));
        }
    }
    out.found.iter_mut().for_each(|found| set_found(routing, chunk, &reply, found));
}

fn fill_padding(table: &TableHandle, keys: &Keys, out: &mut Outputs) {
    let Some(padding) = keys.padding else { return };
    for at in (0..keys.ids.len()).filter(|&at| keys.ids[at] == padding) {
        out.rows.row(at, table.width()).fill(0.0);
        if let Some(state) = &mut out.state {
            let (_, state_width) = state.shape();
            table.settings().optimizer.reset(state.row(at, state_width));
        }
        out.found.iter_mut().for_each(|found| found[at] = 0);
    }
}

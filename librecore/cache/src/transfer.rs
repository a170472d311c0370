//! Fetching rows from the backend into slots, and writing them back, through pinned buffers on the side stream.

use bytemuck::{Pod, cast_slice_mut};
use recore_common::Result;
use recore_common::trace::{Layer, Span};
use recore_common::workers::cost;
use recore_copy::gpu::{BLOCK_THREADS, PinnedBuffer};
use recore_engine::{DType, Keys, Lookup, Matrix, MatrixMut, Missing, Mutation, Write};

use crate::context::Context;
use crate::directory::Row;
use crate::int8;
use crate::kernels::{self, DIRTY, Shape, Typed};
use crate::layout::Layout;

/// The host works on one buffer of this size while another is on the bus.
const BUFFER_BYTES: usize = 64 << 20;
const ALIGNMENT: usize = 128;

/// Enough to keep the bus busy.
const MAX_THREADS: usize = 128 * BLOCK_THREADS;

/// Some of one table's rows in a buffer.
struct Segment {
    table: usize,
    shape: Shape,
    count: usize,
}

struct Arrays<'a> {
    rows: &'a mut [f32],
    state: &'a mut [f32],
    keys: &'a mut [u64],
    slots: &'a mut [u32],
    flags: &'a mut [u8],
}

impl Segment {
    /// For each of the `Arrays`, in order.
    fn bytes_per_row(shape: Shape) -> [usize; 5] {
        [4 * shape.width as usize, 4 * shape.state_width as usize, 8, 4, 1]
    }

    fn bytes(&self) -> usize {
        Self::bytes_per_row(self.shape).iter().map(|it| (it * self.count).next_multiple_of(ALIGNMENT)).sum()
    }

    /// Takes them from the start of `rest`.
    fn arrays<'a>(&self, rest: &mut &'a mut [u8]) -> Arrays<'a> {
        fn take<'a, T: Pod>(rest: &mut &'a mut [u8], bytes: usize) -> &'a mut [T] {
            let padded =
                rest.split_off_mut(..bytes.next_multiple_of(ALIGNMENT)).expect("the buffer was sized for it");
            cast_slice_mut(&mut padded[..bytes])
        }
        let [rows, state, keys, slots, flags] = Self::bytes_per_row(self.shape).map(|it| it * self.count);
        Arrays {
            rows: take(rest, rows),
            state: take(rest, state),
            keys: take(rest, keys),
            slots: take(rest, slots),
            flags: take(rest, flags),
        }
    }
}

/// Rows on their way between the backend and their slots.
pub struct Staged {
    buffer: PinnedBuffer,
    segments: Vec<Segment>,
}

impl Staged {
    /// Calls `take` with buffers that hold the keys and slots of all the rows.
    fn for_rows(
        context: &Context,
        layout: &Layout,
        rows: impl Iterator<Item = Row>,
        mut take: impl FnMut(Self) -> Result<()>,
    ) -> Result<()> {
        let mut by_table = vec![Vec::new(); layout.tables.len()];
        rows.for_each(|row| by_table[row.table as usize].push(row));
        let mut rest = by_table.iter().map(Vec::as_slice).filter(|rows| !rows.is_empty()).peekable();
        while rest.peek().is_some() {
            let (mut segments, mut runs, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(rows) = rest.peek_mut() {
                let table = rows[0].table as usize;
                let (shape, room) =
                    (layout.tables[table].shape, BUFFER_BYTES.saturating_sub(bytes + 5 * ALIGNMENT));
                let count = (room / Segment::bytes_per_row(shape).iter().sum::<usize>()).min(rows.len());
                let Some(run) = rows.split_off(..count).filter(|run| !run.is_empty()) else { break };
                segments.push(Segment { table, shape, count });
                runs.push(run);
                bytes += Segment { table, shape, count }.bytes();
                rest.next_if(|rows| rows.is_empty());
            }
            let buffer = context.device.pinned_buffer(bytes, context.side_stream.get())?;
            let mut staged = Self { buffer, segments };
            for ((_, arrays), run) in staged.arrays()?.into_iter().zip(runs) {
                for ((key, slot), row) in arrays.keys.iter_mut().zip(arrays.slots).zip(run) {
                    (*key, *slot) = (row.key, row.slot);
                }
            }
            take(staged)?;
        }
        Ok(())
    }

    /// It waits for the kernels that use them.
    fn arrays(&mut self) -> Result<Vec<(&Segment, Arrays<'_>)>> {
        let mut rest = self.buffer.bytes()?;
        Ok(self.segments.iter().map(|segment| (segment, segment.arrays(&mut rest))).collect())
    }

    /// Gives the bytes of the rows and their state.
    #[allow(unsafe_code)]
    fn queue(
        &mut self,
        context: &Context,
        layout: &Layout,
        kernel: &Typed<kernels::Transfer>,
    ) -> Result<u64> {
        let (mut bytes, stream) = (0, context.side_stream.get());
        let argument = |(segment, arrays): (&Segment, Arrays)| {
            bytes += size_of_val(arrays.rows) + size_of_val(arrays.state);
            kernels::Transfer {
                cells: layout.cells,
                shape: segment.shape,
                rows: arrays.rows.as_mut_ptr() as usize,
                state: arrays.state.as_mut_ptr() as usize,
                keys: arrays.keys.as_mut_ptr() as usize,
                slots: arrays.slots.as_mut_ptr() as usize,
                flags: arrays.flags.as_mut_ptr() as usize,
                count: segment.count as u32,
                shift: segment.shape.team_shift(),
            }
        };
        let arguments = Vec::from_iter(self.arrays()?.into_iter().map(argument));
        let launch = |it: &kernels::Transfer| {
            // SAFETY: the slots are the layout's, and the buffer's event keeps it until the kernel has ended.
            unsafe { kernel.launch(((it.count as usize) << it.shift).min(MAX_THREADS), 1, it, stream) }
        };
        self.buffer.queue(stream, || arguments.iter().try_for_each(launch)).map(|()| bytes as u64)
    }

    fn read(&mut self, context: &Context) -> Result<()> {
        let (mut all, mut lookups) = (self.arrays()?, Vec::new());
        let is_int8 = |segment: &Segment| segment.shape.dtype == DType::Int8 as u32;
        for (segment, Arrays { rows, state, keys, flags, .. }) in &mut all {
            let (table, count) = (context.tables[segment.table].clone(), segment.count);
            let rows = MatrixMut::new("rows", rows, (count, segment.shape.width as usize))?;
            let mut lookup = Lookup::new(table, Keys::new(keys, None, None)?, Missing::Initial, rows)?;
            if !state.is_empty() && !is_int8(segment) {
                lookup = lookup.with_state(MatrixMut::new(
                    "state",
                    state,
                    (count, segment.shape.state_width as usize),
                )?)?;
            }
            (lookup.is_for_another_core, lookup.is_scan) = (true, context.backend.shards().is_some());
            lookups.push(lookup.with_found(flags)?);
        }
        context.backend.lookup(lookups)?;
        for (segment, Arrays { rows, state, .. }) in all.into_iter().filter(|(segment, _)| is_int8(segment)) {
            let (width, run) = (segment.shape.width as usize, 256);
            let runs = rows.chunks_mut(run * width).zip(state.chunks_mut(run * 2)).collect();
            context.workers().map(cost(segment.count, 4 * width), runs, |(rows, state)| {
                rows.chunks_mut(width)
                    .zip(state.as_chunks_mut().0)
                    .for_each(|(row, it)| *it = int8::to_levels(row));
            });
        }
        Ok(())
    }

    /// Waits for a download, and writes its dirty rows. `count` gets each table's number of them first.
    /// After a failure it can be called again.
    pub fn write(&mut self, context: &Context, mut count: impl FnMut(usize, usize)) -> Result<()> {
        let (mut all, mut writes) = (self.arrays()?, Vec::new());
        for (segment, Arrays { rows, state, keys, flags, .. }) in &mut all {
            // A write leaves out its padding, so every clean row takes the key of the first.
            let (mut padding, mut dirty) = (None, keys.len());
            for (key, _) in keys.iter_mut().zip(&**flags).filter(|(_, flags)| **flags & DIRTY == 0) {
                (*key, dirty) = (*padding.get_or_insert(*key), dirty - 1);
            }
            if dirty > 0 && context.is_alive(segment.table) {
                let matrix =
                    |floats, width: u32| Matrix::new("rows", floats, None, (segment.count, width as usize));
                let (rows, state) =
                    (matrix(rows, segment.shape.width)?, matrix(state, segment.shape.state_width)?);
                let table = context.tables[segment.table].clone();
                writes.push(Write::new(table, Keys::new(keys, None, padding)?, rows, Some(state))?);
                count(segment.table, dirty);
            }
        }
        if writes.is_empty() {
            return Ok(());
        }
        let write = || {
            Span::child(Layer::Copy, "write_back").around(|| context.backend.apply(Mutation::Write(writes)))
        };
        context.counters.time(|stats| &mut stats.write_seconds, write).map(drop)
    }
}

/// Reads the rows from the backend, and queues their way into their slots. A failure may come after some are queued.
pub fn fetch(context: &Context, layout: &Layout, rows: impl Iterator<Item = Row>) -> Result<()> {
    let _span = Span::child(Layer::Copy, "fetch");
    let fetch = |mut staged: Staged| {
        staged.read(context)?;
        let bytes = staged.queue(context, layout, &context.kernels.upload)?;
        context.counters.update(|stats| stats.fetched_bytes += bytes);
        Ok(())
    };
    context.counters.time(|stats| &mut stats.fetch_seconds, || Staged::for_rows(context, layout, rows, fetch))
}

/// Queues copies of the rows, which then count as clean in their slots. So `keep` must keep each until it is written.
pub fn download(
    context: &Context,
    layout: &Layout,
    rows: impl Iterator<Item = Row>,
    mut keep: impl FnMut(Staged),
) -> Result<()> {
    let download = |mut staged: Staged| {
        let bytes = staged.queue(context, layout, &context.kernels.download)?;
        context.counters.update(|stats| stats.written_bytes += bytes);
        keep(staged);
        Ok(())
    };
    context
        .counters
        .time(|stats| &mut stats.write_seconds, || Staged::for_rows(context, layout, rows, download))
}

//! Pinned copies of a caller's arrays on a GPU, for work that runs on the host.
//!
//! The mirror keeps each array's layout, so the work only swaps addresses. Arrays that touch or interleave in
//! one allocation cross the bus as one.
#![allow(unsafe_code)]

use std::ops::Range;

use recore_common::streaming::CACHE_LINE;
use recore_common::{Result, require};

use super::device::Device;
use super::driver::Event;
use super::pinned::PinnedBuffer;
use super::vendor::MemoryKind;
use crate::copier::Stream;
use crate::request::{AddressRange, Block};

/// An array in host or device memory.
#[derive(Clone, Copy)]
pub struct Array {
    /// Its name in errors.
    pub what: &'static str,
    /// From its first byte to its last.
    pub range: AddressRange,
    /// If it has gaps: the bytes in a row, and those from the start of one row to that of the next.
    pub rows: Option<(usize, usize)>,
    /// Whether the work writes all of it, rather than reads it.
    pub is_output: bool,
}

/// Evenly spaced rows in one allocation on the GPU, as a 2D copy takes them. A single row has a pitch of 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct StridedRange {
    allocation: usize,
    pitch: usize,
    rows: usize,
    address: usize,
    width: usize,
}

impl StridedRange {
    fn contiguous(allocation: usize, range: AddressRange) -> Self {
        Self { allocation, pitch: 0, rows: 1, address: range.address, width: range.bytes }
    }

    /// A shape that does not fit the range is for the work to refuse. This only keeps within the range.
    fn of(allocation: usize, array: &Array) -> Self {
        let all = Self::contiguous(allocation, array.range);
        match array.rows {
            Some((width, pitch)) if width < pitch && width <= all.width => {
                Self { pitch, rows: (all.width - width) / pitch + 1, width, ..all }.simplified()
            }
            _ => all,
        }
    }

    fn simplified(self) -> Self {
        let has_gaps = self.rows > 1 && self.width < self.pitch;
        let width = (self.rows - 1) * self.pitch + self.width;
        if has_gaps { self } else { Self { pitch: 0, rows: 1, width, ..self } }
    }

    /// Takes in a range of the same shape that begins within or right after its first row.
    fn merge(&mut self, next: &Self) -> bool {
        let joins = (self.allocation, self.pitch, self.rows) == (next.allocation, next.pitch, next.rows)
            && next.address <= self.address + self.width;
        if joins {
            self.width = self.width.max(next.address + next.width - self.address);
        }
        joins
    }
}

/// The fewest ranges that cover the same bytes.
fn merged(mut ranges: Vec<StridedRange>) -> Vec<StridedRange> {
    // Columns first join into whole rows, which may then join their neighbours.
    for _ in 0..2 {
        ranges.sort_unstable();
        ranges.dedup_by(|next, range| range.merge(next));
        ranges.iter_mut().for_each(|range| *range = range.simplified());
    }
    ranges
}

/// Where ranges of the GPU's memory, in order, lie in the buffer.
#[derive(Default)]
struct AddressMap {
    ranges: Vec<(Range<usize>, usize)>,
    bytes: usize,
}

impl AddressMap {
    fn new(ranges: Vec<AddressRange>) -> Self {
        let mut layout = Self::default();
        for StridedRange { address, width, .. } in
            merged(ranges.into_iter().map(|it| StridedRange::contiguous(0, it)).collect())
        {
            // An array keeps its offset in a cache line, and so its alignment.
            let offset = layout.bytes.next_multiple_of(CACHE_LINE) + address % CACHE_LINE;
            layout.ranges.push((address..address + width, offset));
            layout.bytes = offset + width;
        }
        layout
    }

    fn offset(&self, address: usize) -> Option<usize> {
        let (range, offset) = self.ranges.get(self.ranges.partition_point(|(it, _)| it.end <= address))?;
        range.contains(&address).then(|| offset + address - range.start)
    }
}

/// Host memory that stands in for those of some arrays that are on a GPU.
pub struct Mirror {
    device: &'static Device,
    stream: Stream,
    buffer: PinnedBuffer,
    layout: AddressMap,
    outputs: Vec<StridedRange>,
}

impl Mirror {
    /// Fetches the inputs that are on the GPU, if any, and for that waits for the stream's earlier work.
    ///
    /// # Safety
    /// The stream is the device's. The inputs are valid, and only the stream's earlier work writes to them.
    /// The outputs are valid, and nothing but the stream's work touches them, until they have been delivered.
    pub unsafe fn new(device: &'static Device, stream: Stream, arrays: &[Array]) -> Result<Self> {
        device.check_stream(stream)?;
        let (mut ranges, mut inputs, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        for array in arrays.iter().filter(|array| array.range.bytes > 0) {
            if let MemoryKind::Device { ordinal, allocation, .. } = device.locate(array.what, array.range)? {
                let what = array.what;
                require!(
                    ordinal == device.ordinal,
                    "{what} is on GPU {ordinal}, but the call is on {device}"
                );
                ranges.push(array.range);
                if array.is_output { &mut outputs } else { &mut inputs }
                    .push(StridedRange::of(allocation.start, array));
            }
        }
        let layout = AddressMap::new(ranges);
        let buffer = device.pinned_buffer(layout.bytes, stream)?;
        let mut mirror = Self { device, stream, buffer, layout, outputs: merged(outputs) };
        if !inputs.is_empty() {
            let queued = mirror.queue(&merged(inputs), stream, |to, from| (to, from));
            queued.and(mirror.buffer.wait())?;
        }
        Ok(mirror)
    }

    /// The host's address for that of an array. It lasts as long as the mirror.
    pub fn on_host(&self, address: usize) -> usize {
        self.layout.offset(address).map_or(address, |offset| self.buffer.address() + offset)
    }

    /// Queues the outputs' copies on the stream, and does not wait for them.
    pub fn deliver(mut self) -> Result<()> {
        self.queue_outputs(self.stream)
    }

    /// Gives a function for any thread that copies the outputs, after all that the stream holds now, and
    /// returns when they are on the GPU. The stream need not last until then.
    pub fn deliver_later(mut self) -> Result<impl FnOnce() -> Result<()> + Send + use<>> {
        let earlier_work = Event::new(self.device.driver, true)?;
        if !self.outputs.is_empty() {
            earlier_work.record(self.stream)?;
        }
        Ok(move || {
            earlier_work.wait()?;
            self.queue_outputs(self.device.own_stream).and(self.buffer.wait())
        })
    }

    fn queue_outputs(&mut self, stream: Stream) -> Result<()> {
        match std::mem::take(&mut self.outputs).as_slice() {
            [] => Ok(()),
            outputs => self.queue(outputs, stream, |from, to| (to, from)),
        }
    }

    /// `sides` gives a copy's destination and source, from its addresses on the host and on the GPU.
    fn queue(
        &mut self,
        ranges: &[StridedRange],
        stream: Stream,
        sides: fn(usize, usize) -> (usize, usize),
    ) -> Result<()> {
        let (driver, start, layout) = (self.device.driver, self.buffer.address(), &self.layout);
        let copy = |range: &StridedRange| {
            let offset = layout.offset(range.address).expect("a range lies within its arrays");
            let (to, from) = sides(start + offset, range.address);
            let first = Block { to, from, bytes: range.width };
            // SAFETY: one side is as promised to `new`. The other is in the buffer, which its event protects.
            unsafe { driver.copy(first, range.rows, range.pitch, stream) }
        };
        self.buffer.queue(stream, || ranges.iter().try_for_each(copy))
    }
}

//! Table batches, which follow each other to the end of a frame. Their arrays are used in place.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use recore_common::Result;
use recore_engine::{DType, Format, Kernels, MAX_WIDTH, TableHandle, inlined, try_filled};
use recore_transfer::MAX_FRAME_BYTES;

use super::frame::{Header, Kind, malformed};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Flags(u16);

impl Flags {
    /// The keys are in bags, to be summed. Each bag has one row.
    pub const BAGS: Self = Self(1);
    pub const WEIGHTS: Self = Self(2);
    /// Optimizer state goes with the rows.
    pub const STATE: Self = Self(4);
    /// The reply says which keys have a row.
    pub const FOUND: Self = Self(8);
    /// A key without a row reads as zeros.
    pub const ZEROS: Self = Self(16);
    /// The read does not count as a use of its rows.
    pub const SCAN: Self = Self(32);
    /// Some gradient of the step, for any shard, is NaN or infinite.
    pub const NON_FINITE: Self = Self(64);
    /// The step's rate is a schedule's, and so does not become the table's base rate.
    pub const SCHEDULED: Self = Self(128);
    const ALL: u16 = 255;
}

const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct BatchHeader {
    /// An update's learning rate, or a norm's order.
    pub rate: f64,
    pub keys: u32,
    /// The bags, or else the keys again.
    pub rows: u32,
    pub width: u32,
    pub state_width: u32,
    flags: Flags,
    /// How the rows travel: an index into `DTYPES`.
    dtype: u8,
    name_bytes: u8,
    /// Of the table's settings, or zero for any. Except with gradients, the table's identity is accepted too.
    pub tag: u32,
}

/// Lays out sections one after another, each at a multiple of its alignment from the frame's start.
fn lay_out<const N: usize>(end: &mut usize, sections: [(usize, usize); N]) -> [Range<usize>; N] {
    sections.map(|(bytes, alignment)| {
        let start = end.next_multiple_of(if bytes > 0 { alignment } else { 8 });
        *end = start + bytes;
        start..*end
    })
}

/// The sections of a frame, with the gaps between them zeroed.
fn split<const N: usize>(mut frame: &mut [u8], mut done: usize, ranges: [Range<usize>; N]) -> [&mut [u8]; N] {
    frame = &mut frame[done..];
    ranges.map(|range| {
        let mut next = |bytes: usize| frame.split_off_mut(..bytes).expect("the frame was sized for it");
        next(range.start - std::mem::replace(&mut done, range.end)).fill(0);
        next(range.len())
    })
}

impl BatchHeader {
    /// With no keys.
    pub fn new(table: &TableHandle, dtype: DType) -> Self {
        Self {
            width: table.width() as u32,
            state_width: table.state_width() as u32,
            dtype: DTYPES.iter().position(|&it| it == dtype).expect("rows travel as floats") as u8,
            name_bytes: table.name().len() as u8,
            tag: table.identity(),
            ..Self::zeroed()
        }
    }

    pub fn with(self, flag: Flags, is_set: bool) -> Self {
        if is_set { Self { flags: Flags(self.flags.0 | flag.0), ..self } } else { self }
    }

    pub fn has(&self, flag: Flags) -> bool {
        self.flags.0 & flag.0 != 0
    }

    /// With state, if the caller has any, that is as wide as the caller's. The table's may no longer be.
    pub fn with_state(self, width: Option<usize>) -> Self {
        width.map_or(self, |width| Self { state_width: width as u32, ..self.with(Flags::STATE, true) })
    }

    pub fn format(&self) -> Format {
        Format::new(DTYPES[usize::from(self.dtype)], self.width as usize)
    }

    pub fn state_bytes(&self) -> usize {
        if self.has(Flags::STATE) { 4 * self.state_width as usize } else { 0 }
    }

    /// After this, no size overflows.
    fn is_valid(&self) -> bool {
        self.keys.max(self.rows) as usize <= MAX_FRAME_BYTES
            && (1..=MAX_WIDTH).contains(&(self.width as usize))
            && self.state_width as usize <= 2 * MAX_WIDTH
            && usize::from(self.dtype) < DTYPES.len()
            && self.flags.0 <= Flags::ALL
            && (self.has(Flags::BAGS) || self.rows == self.keys && !self.has(Flags::WEIGHTS))
    }

    /// Moves `end` past the batch: its header, table's name, keys, offsets, weights, rows and state.
    pub fn request_sections(&self, kind: Kind, end: &mut usize) -> [Range<usize>; 7] {
        let (keys, rows) = (self.keys as usize, self.rows as usize);
        let when = |is_there: bool, bytes: usize| if is_there { bytes } else { 0 };
        let sections = [
            (size_of::<Self>(), 8),
            (self.name_bytes.into(), 8),
            (8 * keys, 8),
            (when(self.has(Flags::BAGS), 8 * (rows + 1)), 8),
            (when(self.has(Flags::WEIGHTS), 4 * keys), 8),
            (when(kind.has_rows(), rows * self.format().bytes()), 64),
            (when(kind == Kind::Write, rows * self.state_bytes()), 8),
        ];
        lay_out(end, sections)
    }

    /// Moves `end` past the batch's part of the reply: its rows, state and mask of found keys.
    pub fn reply_sections(&self, kind: Kind, end: &mut usize) -> [Range<usize>; 3] {
        let rows = if kind == Kind::Read { self.rows as usize } else { 0 };
        let found = if self.has(Flags::FOUND) { self.rows as usize } else { 0 };
        lay_out(end, [(rows * self.format().bytes(), 64), (rows * self.state_bytes(), 8), (found, 8)])
    }
}

/// One table's keys, checked only for their sizes.
#[derive(Clone, Copy)]
pub struct TableBatch<'a> {
    pub header: BatchHeader,
    pub table: &'a str,
    pub keys: &'a [u64],
    pub offsets: &'a [i64],
    pub weights: &'a [f32],
    pub rows: &'a [u8],
    pub state: &'a [f32],
}

impl<'a> TableBatch<'a> {
    /// Those of a request of that kind, up to the first that is malformed. The frame is aligned.
    pub fn all(kind: Kind, frame: &'a [u8]) -> impl Iterator<Item = Result<Self>> {
        let mut end = Header::BYTES;
        std::iter::from_fn(move || {
            let batch = (end < frame.len()).then(|| Self::parse(kind, frame, &mut end))?;
            Some(batch.ok_or_else(|| malformed("table batch")).inspect_err(|_| end = usize::MAX))
        })
    }

    fn parse(kind: Kind, frame: &'a [u8], end: &mut usize) -> Option<Self> {
        let header = frame.get(end.next_multiple_of(8)..)?.get(..size_of::<BatchHeader>())?;
        let header = Some(bytemuck::pod_read_unaligned(header)).filter(BatchHeader::is_valid)?;
        let sections = header.request_sections(kind, end);
        let frame = frame.get(..*end)?;
        let [_, name, keys, offsets, weights, rows, state] = sections.map(|range| &frame[range]);
        let (table, keys, offsets) = (str::from_utf8(name).ok()?, cast_slice(keys), cast_slice(offsets));
        let (weights, state) = (cast_slice(weights), cast_slice(state));
        Some(Self { header, table, keys, offsets, weights, rows, state })
    }
}

/// A batch whose arrays are yet to be filled.
pub struct TableBatchMut<'a> {
    pub keys: &'a mut [u64],
    pub offsets: &'a mut [i64],
    pub weights: &'a mut [f32],
    pub rows: &'a mut [u8],
    pub state: &'a mut [f32],
}

impl<'a> TableBatchMut<'a> {
    /// At `end` in the frame, which it advances.
    pub fn new(kind: Kind, header: BatchHeader, table: &str, frame: &'a mut [u8], end: &mut usize) -> Self {
        let [own, name, keys, offsets, weights, rows, state] =
            split(frame, *end, header.request_sections(kind, end));
        own.copy_from_slice(bytemuck::bytes_of(&header));
        name.copy_from_slice(table.as_bytes());
        let (keys, offsets) = (cast_slice_mut(keys), cast_slice_mut(offsets));
        Self { keys, offsets, weights: cast_slice_mut(weights), rows, state: cast_slice_mut(state) }
    }
}

/// One batch's part of a reply.
pub struct BatchReply<B> {
    pub rows: B,
    pub state: B,
    pub found: B,
}

impl<'a> BatchReply<&'a mut [u8]> {
    /// One for each header, in a frame of `BatchReply::frame_bytes`.
    pub fn lay_out(kind: Kind, headers: &[BatchHeader], frame: &'a mut [u8]) -> Vec<Self> {
        let (mut rest, mut end) = (&mut frame[Header::BYTES..], Header::BYTES);
        let reply = |header: &BatchHeader| {
            let start = end;
            let ranges =
                header.reply_sections(kind, &mut end).map(|range| range.start - start..range.end - start);
            let own = rest.split_off_mut(..end - start).expect("the frame was sized for it");
            let [rows, state, found] = split(own, 0, ranges);
            Self { rows, state, found }
        };
        headers.iter().map(reply).collect()
    }

    pub fn frame_bytes(kind: Kind, headers: &[BatchHeader]) -> usize {
        let mut end = Header::BYTES;
        headers.iter().for_each(|header| _ = header.reply_sections(kind, &mut end));
        end
    }
}

impl<'a> BatchReply<&'a [u8]> {
    /// At `end` in the frame, which it advances.
    pub fn parse(kind: Kind, header: &BatchHeader, frame: &'a [u8], end: &mut usize) -> Result<Self> {
        let sections = header.reply_sections(kind, end);
        let frame = frame.get(..*end).ok_or_else(|| malformed("length"))?;
        let [rows, state, found] = sections.map(|range| &frame[range]);
        Ok(Self { rows, state, found })
    }
}

/// As float32, which they may be already.
pub fn decode_rows(kernels: Kernels, format: Format, cells: &[u8]) -> Result<Cow<'_, [f32]>> {
    if format.dtype == DType::F32 {
        return Ok(cast_slice(cells).into());
    }
    let mut rows = try_filled(0.0, cells.len() / 2)?;
    decode_into(kernels, format.dtype, cells, &mut rows);
    Ok(rows.into())
}

pub fn decode_into(kernels: Kernels, dtype: DType, cells: &[u8], rows: &mut [f32]) {
    inlined!(kernels.run_at(Format::new(dtype, rows.len())), |format| format.decode(cells, rows));
}

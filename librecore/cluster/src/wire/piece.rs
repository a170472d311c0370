//! Keys and rows in a frame: pieces, one after another to its end. Their arrays are used where they lie.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use recore_common::Result;
use recore_engine::{DType, Format, Kernels, MAX_WIDTH, TableHandle, try_with_capacity};

use super::{Header, Kind, MAX_FRAME_BYTES, malformed};

#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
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
    /// The read counts as no use of its rows.
    pub const LOOK: Self = Self(32);
    /// Some gradient of the step, for any shard, is NaN or infinite.
    pub const NON_FINITE: Self = Self(64);
    /// The step's rate is a schedule's, and so does not become the table's base rate.
    pub const SCHEDULED: Self = Self(128);
    const ALL: u16 = 255;

    pub fn with(self, flag: Self, is_set: bool) -> Self {
        if is_set { Self(self.0 | flag.0) } else { self }
    }

    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }
}

const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];

/// What a piece begins with.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Head {
    /// An update's learning rate, or a norm's order.
    pub rate: f64,
    pub keys: u32,
    /// The bags, or else the keys again.
    pub rows: u32,
    pub width: u32,
    pub state_width: u32,
    pub flags: Flags,
    /// How the rows travel: its place in `DTYPES`.
    dtype: u8,
    name_bytes: u8,
    /// That of the table's settings, or zero for any. Except for gradients, its identity will do.
    pub tag: u32,
}

/// Places sections one after another, each at a multiple of its alignment from the frame's start.
fn place<const N: usize>(end: &mut usize, sections: [(usize, usize); N]) -> [Range<usize>; N] {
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

impl Head {
    /// With no keys.
    pub fn new(table: &TableHandle, flags: Flags, dtype: DType) -> Self {
        Self {
            width: table.width() as u32,
            state_width: table.state_width() as u32,
            flags,
            dtype: DTYPES.iter().position(|&it| it == dtype).expect("rows travel as floats") as u8,
            name_bytes: table.name().len() as u8,
            tag: table.identity(),
            ..Self::zeroed()
        }
    }

    /// With state as wide as the caller's, which the table's may no longer be.
    pub fn with_state(self, width: usize) -> Self {
        Self { flags: self.flags.with(Flags::STATE, true), state_width: width as u32, ..self }
    }

    pub fn format(&self) -> Format {
        Format::new(DTYPES[usize::from(self.dtype)], self.width as usize)
    }

    pub fn state_bytes(&self) -> usize {
        if self.flags.has(Flags::STATE) { 4 * self.state_width as usize } else { 0 }
    }

    /// After this, no size overflows.
    fn is_possible(&self) -> bool {
        self.keys.max(self.rows) as usize <= MAX_FRAME_BYTES
            && (1..=MAX_WIDTH).contains(&(self.width as usize))
            && self.state_width as usize <= 2 * MAX_WIDTH
            && usize::from(self.dtype) < DTYPES.len()
            && self.flags.0 <= Flags::ALL
            && (self.flags.has(Flags::BAGS) || self.rows == self.keys && !self.flags.has(Flags::WEIGHTS))
    }

    /// Moves `end` past the piece: its head, table's name, keys, offsets, weights, rows and state.
    pub fn place_request(&self, kind: Kind, end: &mut usize) -> [Range<usize>; 7] {
        let (keys, rows) = (self.keys as usize, self.rows as usize);
        let when = |is_there: bool, bytes: usize| if is_there { bytes } else { 0 };
        let sections = [
            (size_of::<Self>(), 8),
            (self.name_bytes.into(), 8),
            (8 * keys, 8),
            (when(self.flags.has(Flags::BAGS), 8 * (rows + 1)), 8),
            (when(self.flags.has(Flags::WEIGHTS), 4 * keys), 8),
            (when(kind.has_rows(), rows * self.format().bytes()), 64),
            (when(kind == Kind::Write, rows * self.state_bytes()), 8),
        ];
        place(end, sections)
    }

    /// Moves `end` past the piece's part of the reply: its rows, state and mask of found keys.
    pub fn place_answer(&self, kind: Kind, end: &mut usize) -> [Range<usize>; 3] {
        let rows = if kind == Kind::Read { self.rows as usize } else { 0 };
        let found = if self.flags.has(Flags::FOUND) { self.rows as usize } else { 0 };
        place(end, [(rows * self.format().bytes(), 64), (rows * self.state_bytes(), 8), (found, 8)])
    }
}

/// One table's keys, checked only for their sizes.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub head: Head,
    pub table: &'a str,
    pub keys: &'a [u64],
    pub offsets: &'a [i64],
    pub weights: &'a [f32],
    pub rows: &'a [u8],
    pub state: &'a [f32],
}

pub struct Pieces<'a> {
    kind: Kind,
    frame: &'a [u8],
    end: usize,
}

impl<'a> Pieces<'a> {
    /// Those of a request of that kind. The frame is aligned.
    pub fn of(kind: Kind, frame: &'a [u8]) -> Self {
        Self { kind, frame, end: Header::BYTES }
    }

    fn parse(&mut self) -> Option<Piece<'a>> {
        let head = self.frame.get(self.end.next_multiple_of(8)..)?.get(..size_of::<Head>())?;
        let head = Some(bytemuck::pod_read_unaligned::<Head>(head)).filter(Head::is_possible)?;
        let sections = head.place_request(self.kind, &mut self.end);
        let frame = self.frame.get(..self.end)?;
        let [_, name, keys, offsets, weights, rows, state] = sections.map(|range| &frame[range]);
        Some(Piece {
            head,
            table: str::from_utf8(name).ok()?,
            keys: cast_slice(keys),
            offsets: cast_slice(offsets),
            weights: cast_slice(weights),
            rows,
            state: cast_slice(state),
        })
    }
}

impl<'a> Iterator for Pieces<'a> {
    type Item = Result<Piece<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.end < self.frame.len()).then(|| {
            self.parse().ok_or_else(|| {
                self.end = usize::MAX;
                malformed("piece")
            })
        })
    }
}

/// A piece whose arrays are yet to be filled.
pub struct PieceMut<'a> {
    pub keys: &'a mut [u64],
    pub offsets: &'a mut [i64],
    pub weights: &'a mut [f32],
    pub rows: &'a mut [u8],
    pub state: &'a mut [f32],
}

impl<'a> PieceMut<'a> {
    /// At `end` in the frame, which it moves on.
    pub fn new(kind: Kind, head: Head, table: &str, frame: &'a mut [u8], end: &mut usize) -> Self {
        let [own, name, keys, offsets, weights, rows, state] =
            split(frame, *end, head.place_request(kind, end));
        own.copy_from_slice(bytemuck::bytes_of(&head));
        name.copy_from_slice(table.as_bytes());
        Self {
            keys: cast_slice_mut(keys),
            offsets: cast_slice_mut(offsets),
            weights: cast_slice_mut(weights),
            rows,
            state: cast_slice_mut(state),
        }
    }
}

/// One piece's part of a reply.
pub struct Answer<B> {
    pub rows: B,
    pub state: B,
    pub found: B,
}

impl<'a> Answer<&'a mut [u8]> {
    /// One for each head, in a frame of `Answer::frame_bytes`.
    pub fn lay_out(kind: Kind, heads: &[Head], frame: &'a mut [u8]) -> Vec<Self> {
        let (mut rest, mut end) = (&mut frame[Header::BYTES..], Header::BYTES);
        let answer = |head: &Head| {
            let start = end;
            let ranges =
                head.place_answer(kind, &mut end).map(|range| range.start - start..range.end - start);
            let own = rest.split_off_mut(..end - start).expect("the frame was sized for it");
            let [rows, state, found] = split(own, 0, ranges);
            Self { rows, state, found }
        };
        heads.iter().map(answer).collect()
    }

    pub fn frame_bytes(kind: Kind, heads: impl IntoIterator<Item = Head>) -> usize {
        heads.into_iter().fold(Header::BYTES, |mut end, head| {
            head.place_answer(kind, &mut end);
            end
        })
    }
}

impl<'a> Answer<&'a [u8]> {
    /// At `end` in the frame, which it moves on.
    pub fn parse(kind: Kind, head: &Head, frame: &'a [u8], end: &mut usize) -> Result<Self> {
        let sections = head.place_answer(kind, end);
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
    let mut rows = try_with_capacity(cells.len() / 2)?;
    rows.resize(cells.len() / 2, 0.0);
    kernels.run_at(
        Format::new(format.dtype, rows.len()),
        #[inline(always)]
        |format| format.decode(cells, &mut rows),
    );
    Ok(rows.into())
}

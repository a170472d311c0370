//! A batch, checked before anything moves. Addresses are numbers, since they may be a device's.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::fmt::Display;
use std::mem;
use std::ops::Range;
use std::sync::Mutex;

use recore_common::{Result, bail, require};

/// Past what any machine can address.
const MAX_BYTES: usize = 1 << 56;

/// A range of host or device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Of its first byte. May be zero only if the span is empty.
    pub address: usize,
    /// Its length.
    pub bytes: usize,
}

impl Span {
    fn check(self, what: impl Display) -> Result<()> {
        let Self { address, bytes } = self;
        require!(address != 0 || bytes == 0, "{what} is null");
        let is_possible = bytes < MAX_BYTES && address <= usize::MAX - 2 * MAX_BYTES;
        require!(is_possible, "{what} is impossible: {bytes} bytes at {address:#x}");
        Ok(())
    }

    fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < (self.address + self.bytes).min(other.address + other.bytes)
    }
}

/// One copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// The address to write to.
    pub to: usize,
    /// The address to read from.
    pub from: usize,
    /// How much.
    pub bytes: usize,
}

impl Block {
    /// At most `bytes` of the copy, from `offset` on.
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        Self { to: self.to + offset, from: self.from + offset, bytes: bytes.min(self.bytes - offset) }
    }

    /// Zero only if `check` would pass, and the copy is under 4 GiB. It has no comparison, so it vectorizes.
    fn doubts(self) -> usize {
        let Self { to, from, bytes } = self;
        let overlap = to.wrapping_sub(from).wrapping_sub(bytes) & from.wrapping_sub(to).wrapping_sub(bytes);
        ((to.wrapping_sub(1) | from.wrapping_sub(1)) / MAX_BYTES) | (bytes >> 32) | (overlap >> 63)
    }

    fn check(self, number: usize) -> Result<()> {
        let [to, from] = [self.to, self.from].map(|address| Span { address, bytes: self.bytes });
        to.check(format_args!("the destination of copy {number}"))?;
        from.check(format_args!("the source of copy {number}"))?;
        require!(!to.overlaps(from), "the destination of copy {number} overlaps its source");
        Ok(())
    }
}

/// Three lists of one length. They stay the caller's until the batch has to outlive its call.
#[derive(Debug)]
pub struct Copies<'a> {
    to: Cow<'a, [usize]>,
    from: Cow<'a, [usize]>,
    bytes: Cow<'a, [usize]>,
}

impl Copies<'_> {
    /// In the lists' order.
    pub fn iter(&self) -> impl Iterator<Item = Block> {
        self.run(0..self.bytes.len())
    }

    /// Those with these numbers.
    pub(super) fn run(&self, run: Range<usize>) -> impl Iterator<Item = Block> + Clone {
        let sides = self.to[run.clone()].iter().zip(&self.from[run.clone()]);
        sides.zip(&self.bytes[run]).map(|((&to, &from), &bytes)| Block { to, from, bytes })
    }
}

/// The memory of an ended batch's lists. Faulting new memory in would add a third to small copies' time.
#[derive(Default)]
pub(super) struct Spare(Mutex<[Vec<usize>; 3]>);

impl Spare {
    const MAX_COPIES: usize = 1 << 18;

    fn fill(&self, Copies { to, from, bytes }: Copies) -> Result<Copies<'static>> {
        let mut lists = mem::take(&mut *self.0.lock().unwrap());
        for (list, given) in lists.iter_mut().zip([to, from, bytes]) {
            list.clear();
            list.try_reserve_exact(given.len())?;
            list.extend_from_slice(&given);
        }
        let [to, from, bytes] = lists.map(Cow::Owned);
        Ok(Copies { to, from, bytes })
    }

    pub fn keep(&self, ended: Work) {
        if let Batch::Copies(Copies { to, from, bytes }) = ended.batch
            && bytes.len() <= Self::MAX_COPIES
        {
            *self.0.lock().unwrap() = [to, from, bytes].map(Cow::into_owned);
        }
    }
}

/// The two sides of a gather or a scatter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// The address of the rows that the indices choose among.
    pub table: usize,
    /// How many of those there are.
    pub table_rows: usize,
    /// The address of one row for each index.
    pub packed: usize,
    /// The length of a row on both sides. Never zero.
    pub row_bytes: usize,
}

impl Rows {
    /// The copy of the table's row `index` to the packed row `at`.
    pub fn gathered(self, at: usize, index: usize) -> Block {
        let bytes = self.row_bytes;
        Block { to: self.packed + at * bytes, from: self.table + index * bytes, bytes }
    }

    /// The copy of the packed row `at` to the table's row `index`.
    pub fn scattered(self, at: usize, index: usize) -> Block {
        let Block { to, from, bytes } = self.gathered(at, index);
        Block { to: from, from: to, bytes }
    }
}

/// What a [`Work`] holds. Every range is possible, and every index is one of the table's rows.
#[derive(Debug)]
pub enum Batch<'a> {
    /// In no particular order. Some may be empty, and then their addresses mean nothing.
    Copies(Copies<'a>),
    /// From the table to the packed rows.
    Gather(Rows, Vec<usize>),
    /// From the packed rows to the table. Of equal indices, the last wins.
    Scatter(Rows, Vec<usize>),
}

/// A checked batch, with its maker's promise about the memory.
#[derive(Debug)]
pub struct Work<'a> {
    batch: Batch<'a>,
    bytes: usize,
}

impl<'a> Work<'a> {
    /// Copy `i` is of `bytes[i]` from `from[i]` to `to[i]`. Refuses one whose two sides overlap.
    ///
    /// # Safety
    ///
    /// Until the work's future ends, its memory stays valid for the engine that gets it. Only that
    /// engine's other work may write to a source or touch a destination: no other copy of this batch may.
    /// No destination overlaps the lists.
    pub unsafe fn copies(to: &'a [usize], from: &'a [usize], bytes: &'a [usize]) -> Result<Self> {
        assert!(to.len() == bytes.len() && from.len() == bytes.len());
        let copies = Copies { to: to.into(), from: from.into(), bytes: bytes.into() };
        // One pass with no branch notes whether a closer look is needed: this is much of a small copy's time.
        let (mut bytes, doubts) = copies.iter().fold((0usize, 0), |(bytes, doubts), block| {
            (bytes.wrapping_add(block.bytes), doubts | block.doubts())
        });
        if doubts != 0 {
            copies.iter().enumerate().try_for_each(|(number, block)| block.check(number))?;
            bytes = copies.iter().fold(0, |bytes, block| bytes.saturating_add(block.bytes));
        }
        Ok(Self { batch: Batch::Copies(copies), bytes })
    }

    /// Packed row `i` of `out` gets row `indices[i]` of `table`.
    ///
    /// # Safety
    ///
    /// As for [`Work::copies`].
    pub unsafe fn gather(table: Span, row_bytes: usize, indices: &[i64], out: Span) -> Result<Self> {
        let (rows, indices) = check_rows(table, row_bytes, indices, out, "out")?;
        Ok(Self { batch: Batch::Gather(rows, indices), bytes: out.bytes })
    }

    /// Row `indices[i]` of `table` gets packed row `i` of `rows`.
    ///
    /// # Safety
    ///
    /// As for [`Work::copies`], except that indices may repeat.
    pub unsafe fn scatter(table: Span, row_bytes: usize, indices: &[i64], rows: Span) -> Result<Self> {
        let (sides, indices) = check_rows(table, row_bytes, indices, rows, "rows")?;
        Ok(Self { batch: Batch::Scatter(sides, indices), bytes: rows.bytes })
    }

    /// With lists of its own, for the background.
    pub(super) fn detached(self, spare: &Spare) -> Result<Work<'static>> {
        let batch = match self.batch {
            Batch::Copies(copies) => Batch::Copies(spare.fill(copies)?),
            Batch::Gather(rows, indices) => Batch::Gather(rows, indices),
            Batch::Scatter(rows, indices) => Batch::Scatter(rows, indices),
        };
        Ok(Work { batch, bytes: self.bytes })
    }

    /// What to move.
    pub fn batch(&self) -> &Batch<'a> {
        &self.batch
    }

    /// How many copies or rows.
    pub fn count(&self) -> usize {
        match &self.batch {
            Batch::Copies(copies) => copies.bytes.len(),
            Batch::Gather(_, indices) | Batch::Scatter(_, indices) => indices.len(),
        }
    }

    /// How much moves in all.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    all.try_reserve_exact(items.len())?;
    all.extend(items);
    Ok(all)
}

fn check_rows(
    table: Span,
    row_bytes: usize,
    given: &[i64],
    packed: Span,
    name: &str,
) -> Result<(Rows, Vec<usize>)> {
    table.check("table")?;
    packed.check(name)?;
    require!(row_bytes > 0, "a row must have at least one byte");
    require!(
        table.bytes.is_multiple_of(row_bytes),
        "the table's {} bytes are not whole rows of {row_bytes}",
        table.bytes
    );
    require!(
        given.len().checked_mul(row_bytes) == Some(packed.bytes),
        "{name} must hold {} rows of {row_bytes} bytes; it has {} bytes",
        given.len(),
        packed.bytes
    );
    require!(!table.overlaps(packed), "{name} overlaps the table");
    // The copy is what is checked, so a caller who changes the list meanwhile cannot get past the check.
    let (indices, table_rows) =
        (collect(given.iter().map(|&index| index as usize))?, table.bytes / row_bytes);
    if let Some(at) = indices.iter().position(|&index| index >= table_rows) {
        bail!(
            InvalidArgument,
            "indices[{at}] is {}, but the table has {table_rows} rows",
            indices[at] as i64
        );
    }
    Ok((Rows { table: table.address, table_rows, packed: packed.address, row_bytes }, indices))
}

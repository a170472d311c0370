//! A request, checked before anything moves. Addresses are numbers, since they may be a device's.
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
pub struct AddressRange {
    /// Of its first byte. May be zero only if the range is empty.
    pub address: usize,
    pub bytes: usize,
}

impl AddressRange {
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

/// Laid out as in `kernels.cu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Block {
    pub to: usize,
    pub from: usize,
    pub bytes: usize,
}

impl Block {
    /// At most `bytes` of the copy, from `offset` on.
    pub fn slice(self, offset: usize, bytes: usize) -> Self {
        Self { to: self.to + offset, from: self.from + offset, bytes: bytes.min(self.bytes - offset) }
    }

    /// Zero only if `check` would pass, and the copy is under 4 GiB. It has no comparison, so it vectorizes.
    fn suspicion(self) -> usize {
        let Self { to, from, bytes } = self;
        let overlap = to.wrapping_sub(from).wrapping_sub(bytes) & from.wrapping_sub(to).wrapping_sub(bytes);
        ((to.wrapping_sub(1) | from.wrapping_sub(1)) / MAX_BYTES) | (bytes >> 32) | (overlap >> 63)
    }

    fn check(self, number: usize) -> Result<()> {
        let [to, from] = [self.to, self.from].map(|address| AddressRange { address, bytes: self.bytes });
        to.check(format_args!("the destination of copy {number}"))?;
        from.check(format_args!("the source of copy {number}"))?;
        require!(!to.overlaps(from), "the destination of copy {number} overlaps its source");
        Ok(())
    }
}

/// Three lists of one length. They stay the caller's until the request has to outlive its call.
#[derive(Debug)]
pub struct CopyList<'a> {
    to: Cow<'a, [usize]>,
    from: Cow<'a, [usize]>,
    bytes: Cow<'a, [usize]>,
}

impl CopyList<'_> {
    /// In the lists' order.
    pub fn iter(&self) -> impl Iterator<Item = Block> {
        self.slice(0..self.bytes.len())
    }

    /// Those with these numbers.
    pub(crate) fn slice(&self, numbers: Range<usize>) -> impl Iterator<Item = Block> + Clone {
        let sides = self.to[numbers.clone()].iter().zip(&self.from[numbers.clone()]);
        sides.zip(&self.bytes[numbers]).map(|((&to, &from), &bytes)| Block { to, from, bytes })
    }
}

/// The memory of an ended request's lists. Faulting new memory in would add a third to small copies' time.
#[derive(Default)]
pub(crate) struct SpareLists(Mutex<[Vec<usize>; 3]>);

impl SpareLists {
    const MAX_COPIES: usize = 1 << 18;

    fn fill(&self, CopyList { to, from, bytes }: CopyList) -> Result<CopyList<'static>> {
        let mut lists = mem::take(&mut *self.0.lock().unwrap());
        for (list, given) in lists.iter_mut().zip([to, from, bytes]) {
            list.clear();
            list.try_reserve_exact(given.len())?;
            list.extend_from_slice(&given);
        }
        let [to, from, bytes] = lists.map(Cow::Owned);
        Ok(CopyList { to, from, bytes })
    }

    pub fn keep(&self, ended: CopyRequest) {
        if let CopyKind::CopyList(CopyList { to, from, bytes }) = ended.kind
            && bytes.len() <= Self::MAX_COPIES
        {
            *self.0.lock().unwrap() = [to, from, bytes].map(Cow::into_owned);
        }
    }
}

/// The two sides of a gather or a scatter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexedRows {
    /// The address of the rows that the indices choose among.
    pub table: usize,
    /// How many of those there are.
    pub table_rows: usize,
    /// The address of one row for each index.
    pub packed: usize,
    /// The length of a row on both sides. Never zero.
    pub row_bytes: usize,
}

impl IndexedRows {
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

/// What a [`CopyRequest`] holds. Every range is possible, and every index is one of the table's rows.
#[derive(Debug)]
pub enum CopyKind<'a> {
    /// In no particular order. Some may be empty, and then their addresses mean nothing.
    CopyList(CopyList<'a>),
    /// From the table to the packed rows.
    Gather(IndexedRows, Vec<usize>),
    /// From the packed rows to the table. Of equal indices, the last wins.
    Scatter(IndexedRows, Vec<usize>),
}

/// A checked list of copies, a gather or a scatter. Its caller has vouched for the memory.
#[derive(Debug)]
pub struct CopyRequest<'a> {
    kind: CopyKind<'a>,
    bytes: usize,
}

impl<'a> CopyRequest<'a> {
    /// Copy `i` is of `bytes[i]` from `from[i]` to `to[i]`. Refuses one whose two sides overlap.
    ///
    /// # Safety
    /// Until the request's future ends, its memory stays valid for the copier that gets it. Only that
    /// copier's other requests may write to a source or touch a destination: no other copy of this request
    /// may. No destination overlaps the lists.
    pub unsafe fn copies(to: &'a [usize], from: &'a [usize], bytes: &'a [usize]) -> Result<Self> {
        assert!(to.len() == bytes.len() && from.len() == bytes.len());
        let copies = CopyList { to: to.into(), from: from.into(), bytes: bytes.into() };
        // One pass with no branch notes whether a closer look is needed: this is much of a small copy's time.
        let (mut bytes, suspicion) = copies.iter().fold((0usize, 0), |(bytes, suspicion), block| {
            (bytes.wrapping_add(block.bytes), suspicion | block.suspicion())
        });
        if suspicion != 0 {
            copies.iter().enumerate().try_for_each(|(number, block)| block.check(number))?;
            bytes = copies.iter().fold(0, |bytes, block| bytes.saturating_add(block.bytes));
        }
        Ok(Self { kind: CopyKind::CopyList(copies), bytes })
    }

    /// Packed row `i` of `out` gets row `indices[i]` of `table`.
    ///
    /// # Safety
    /// As for [`CopyRequest::copies`].
    pub unsafe fn gather(
        table: AddressRange,
        row_bytes: usize,
        indices: &[i64],
        out: AddressRange,
    ) -> Result<Self> {
        let (rows, indices) = check_rows(table, row_bytes, indices, out, "out")?;
        Ok(Self { kind: CopyKind::Gather(rows, indices), bytes: out.bytes })
    }

    /// Row `indices[i]` of `table` gets packed row `i` of `rows`.
    ///
    /// # Safety
    /// As for [`CopyRequest::copies`], except that indices may repeat.
    pub unsafe fn scatter(
        table: AddressRange,
        row_bytes: usize,
        indices: &[i64],
        rows: AddressRange,
    ) -> Result<Self> {
        let (sides, indices) = check_rows(table, row_bytes, indices, rows, "rows")?;
        Ok(Self { kind: CopyKind::Scatter(sides, indices), bytes: rows.bytes })
    }

    /// With lists of its own, for the background.
    pub(crate) fn into_owned(self, spare: &SpareLists) -> Result<CopyRequest<'static>> {
        let kind = match self.kind {
            CopyKind::CopyList(copies) => CopyKind::CopyList(spare.fill(copies)?),
            CopyKind::Gather(rows, indices) => CopyKind::Gather(rows, indices),
            CopyKind::Scatter(rows, indices) => CopyKind::Scatter(rows, indices),
        };
        Ok(CopyRequest { kind, bytes: self.bytes })
    }

    /// What to move.
    pub fn kind(&self) -> &CopyKind<'a> {
        &self.kind
    }

    /// How many copies or rows.
    pub fn count(&self) -> usize {
        match &self.kind {
            CopyKind::CopyList(copies) => copies.bytes.len(),
            CopyKind::Gather(_, indices) | CopyKind::Scatter(_, indices) => indices.len(),
        }
    }

    /// How much moves in all.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

fn check_rows(
    table: AddressRange,
    row_bytes: usize,
    given: &[i64],
    packed: AddressRange,
    name: &str,
) -> Result<(IndexedRows, Vec<usize>)> {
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
    let (mut indices, table_rows) = (Vec::new(), table.bytes / row_bytes);
    indices.try_reserve_exact(given.len())?;
    indices.extend(given.iter().map(|&index| index as usize));
    if let Some(at) = indices.iter().position(|&index| index >= table_rows) {
        bail!(
            InvalidArgument,
            "indices[{at}] is {}, but the table has {table_rows} rows",
            indices[at] as i64
        );
    }
    Ok((IndexedRows { table: table.address, table_rows, packed: packed.address, row_bytes }, indices))
}

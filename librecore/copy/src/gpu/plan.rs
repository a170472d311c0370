//! How a request crosses the bus: which copies the GPU makes by itself, and which go through pinned chunks.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;

use recore_common::{Result, error};

use super::device::Device;
use super::vendor::MemoryKind;
use crate::request::{AddressRange, Block, CopyKind, CopyList, IndexedRows};

/// Two are in use at once: one on the bus, and one that the host fills or drains. That takes about eight threads to
/// keep up, and a smaller chunk would get fewer.
const CHUNK: usize = 16 << 20;

/// Smaller blocks of pinned memory are packed like any others, which is faster than a transfer for each.
const DIRECT: usize = 64 << 10;

/// A range of the caller's, and its offset in a chunk.
#[derive(Clone, Copy)]
pub struct Fragment {
    address: usize,
    offset: usize,
    bytes: usize,
}

impl Fragment {
    pub fn to_chunk(self, chunk: usize) -> Block {
        Block { to: chunk + self.offset, from: self.address, bytes: self.bytes }
    }

    pub fn out_of_chunk(self, chunk: usize) -> Block {
        Block { to: self.address, from: chunk + self.offset, bytes: self.bytes }
    }
}

/// What passes through one pinned buffer.
#[derive(Default)]
pub struct Chunk {
    pub bytes: usize,
    pub device: Vec<Fragment>,
    pub host: Vec<Fragment>,
    /// In place of `host`, rows of a table there. The chunk is their packed side.
    pub host_rows: Option<(IndexedRows, Vec<usize>)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Direct,
    Upload,
    Download,
}

#[derive(Default)]
pub struct CopyPlan {
    pub direct: Vec<Block>,
    pub uploads: Vec<Chunk>,
    pub downloads: Vec<Chunk>,
    pub reads_host: bool,
    pub writes_host: bool,
    /// Whether the GPU's kernels can use all the device memory in it.
    pub is_local: bool,
}

/// Remembers the driver's answers, since a request's many copies lie in few allocations.
struct Locator<'a> {
    device: &'a Device,
    /// By the start of the allocation, with its end.
    known: BTreeMap<usize, (usize, MemoryKind)>,
}

impl Locator<'_> {
    fn locate(&mut self, what: impl Display, address: usize, bytes: usize) -> Result<MemoryKind> {
        match self.known.range(..=address).next_back() {
            Some((_, (end, memory))) if address + bytes <= *end => Ok(memory.clone()),
            _ => self.device.locate(what, AddressRange { address, bytes }).inspect(|memory| {
                if let MemoryKind::Pinned(allocation) | MemoryKind::Device { allocation, .. } = memory {
                    self.known.insert(allocation.start, (allocation.end, memory.clone()));
                }
            }),
        }
    }
}

impl CopyPlan {
    pub fn new(device: &Device, kind: &CopyKind) -> Result<Self> {
        let (mut plan, mut locator) = (Self::default(), Locator { device, known: BTreeMap::new() });
        match kind {
            CopyKind::CopyList(copies) => plan.add_copies(&mut locator, copies),
            CopyKind::Gather(rows, indices) => plan.add_rows(&mut locator, *rows, indices, true),
            CopyKind::Scatter(rows, indices) => plan.add_rows(&mut locator, *rows, indices, false),
        }?;
        plan.is_local =
            !locator.known.values().any(|it| matches!(it.1, MemoryKind::Device { is_local: false, .. }));
        Ok(plan)
    }

    fn add_copies(&mut self, locator: &mut Locator, copies: &CopyList) -> Result<()> {
        for (number, block) in copies.iter().enumerate().filter(|(_, block)| block.bytes > 0) {
            let to =
                locator.locate(format_args!("the destination of copy {number}"), block.to, block.bytes)?;
            let from =
                locator.locate(format_args!("the source of copy {number}"), block.from, block.bytes)?;
            let route = self.route(&to, &from, block.bytes)?;
            self.add(route, block, if route == Route::Upload { &to } else { &from });
        }
        Ok(())
    }

    fn add_rows(
        &mut self,
        locator: &mut Locator,
        rows: IndexedRows,
        indices: &[usize],
        gathers: bool,
    ) -> Result<()> {
        if indices.is_empty() {
            return Ok(());
        }
        let table = locator.locate("the table", rows.table, rows.table_rows * rows.row_bytes)?;
        let packed = locator.locate("the array of rows", rows.packed, indices.len() * rows.row_bytes)?;
        let (to, from) = if gathers { (&packed, &table) } else { (&table, &packed) };
        let route = self.route(to, from, rows.row_bytes)?;
        if route != Route::Direct && !matches!(table, MemoryKind::Device { .. }) {
            self.add_host_rows(route, rows, indices);
            return Ok(());
        }
        let mut pairs = Vec::new();
        pairs.try_reserve_exact(indices.len())?;
        pairs.extend(indices.iter().copied().enumerate());
        if !gathers {
            // Copies run in any order, so only the last of equal indices is kept.
            let mut seen = HashSet::new();
            seen.try_reserve(indices.len())?;
            pairs.reverse();
            pairs.retain(|&(_, index)| seen.insert(index));
            pairs.reverse();
        }
        for run in pairs.chunk_by(|&(at, index), &next| (at + 1, index + 1) == next) {
            let (at, index) = run[0];
            let first = if gathers { rows.gathered(at, index) } else { rows.scattered(at, index) };
            self.add(route, Block { bytes: run.len() * rows.row_bytes, ..first }, &table);
        }
        Ok(())
    }

    fn route(&mut self, to: &MemoryKind, from: &MemoryKind, bytes: usize) -> Result<Route> {
        use MemoryKind::{Device, Pinned};
        self.reads_host |= !matches!(from, Device { .. });
        self.writes_host |= !matches!(to, Device { .. });
        match (to, from) {
            (Device { .. }, Device { .. }) => Ok(Route::Direct),
            (Device { .. }, Pinned(_)) | (Pinned(_), Device { .. }) if bytes >= DIRECT => Ok(Route::Direct),
            (Device { .. }, _) => Ok(Route::Upload),
            (_, Device { .. }) => Ok(Route::Download),
            _ => Err(error!(
                InvalidArgument,
                "both sides of a copy are in host memory; give that one to the CPU's copier"
            )),
        }
    }

    fn chunks(&mut self, route: Route) -> &mut Vec<Chunk> {
        if route == Route::Upload { &mut self.uploads } else { &mut self.downloads }
    }

    fn add_host_rows(&mut self, route: Route, rows: IndexedRows, indices: &[usize]) {
        let mut address = rows.packed;
        for indices in indices.chunks((CHUNK / rows.row_bytes).max(1)) {
            let bytes = indices.len() * rows.row_bytes;
            let (device, host_rows) =
                (vec![Fragment { address, offset: 0, bytes }], Some((rows, indices.into())));
            self.chunks(route).push(Chunk { bytes, device, host: Vec::new(), host_rows });
            address += bytes;
        }
    }

    /// `on_device` is the memory of the block's side that is on the GPU.
    fn add(&mut self, route: Route, block: Block, on_device: &MemoryKind) {
        if route == Route::Direct {
            return self.direct.push(block);
        }
        let (chunks, mut done) = (self.chunks(route), 0);
        while done < block.bytes {
            let mut chunk = chunks.pop_if(|last| last.bytes < CHUNK).unwrap_or_default();
            let Block { to, from, bytes } = block.slice(done, CHUNK - chunk.bytes);
            let (device, host) = if route == Route::Upload { (to, from) } else { (from, to) };
            // The driver refuses a copy that runs from one allocation into the next.
            let is_first =
                matches!(on_device, MemoryKind::Device { allocation, .. } if allocation.start == device);
            extend(&mut chunk.device, Fragment { address: device, offset: chunk.bytes, bytes }, !is_first);
            extend(&mut chunk.host, Fragment { address: host, offset: chunk.bytes, bytes }, true);
            chunk.bytes += bytes;
            done += bytes;
            chunks.push(chunk);
        }
    }
}

fn extend(fragments: &mut Vec<Fragment>, fragment: Fragment, may_join: bool) {
    match fragments.last_mut() {
        Some(last) if may_join && last.address + last.bytes == fragment.address => {
            last.bytes += fragment.bytes
        }
        _ => fragments.push(fragment),
    }
}

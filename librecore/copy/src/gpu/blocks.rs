//! Many copies in one kernel. The driver takes microseconds for each copy that it queues, however small.
#![allow(unsafe_code)]

use recore_common::Result;

use super::device::Device;
use super::vendor::Kernel;
use crate::copier::Stream;
use crate::request::Block;

/// The driver copies fewer blocks than this, and larger ones, as fast, and leaves the GPU's cores to others.
const FEWEST: usize = 4;
const LARGE: usize = 4 << 20;

/// What one warp copies.
const SLICE: usize = 8 << 10;
const WARP: usize = 32;

/// Bounds the pinned list.
const SLICES_PER_LAUNCH: usize = 1 << 16;

/// Queues the blocks, in any order. With a `kernel`, which is `copy_blocks`, the small ones go together.
///
/// # Safety
/// As for `Driver::copy`, of each block. With a kernel, each side is that device's memory or a pinned buffer of its
/// pool, and no destination overlaps anything else.
pub unsafe fn copy_all(
    device: &'static Device,
    kernel: Option<Kernel>,
    blocks: impl ExactSizeIterator<Item = Block>,
    stream: Stream,
) -> Result<()> {
    let (kernel, mut slices) = (kernel.filter(|_| blocks.len() >= FEWEST), Vec::new());
    for block in blocks {
        let Some(kernel) = kernel.filter(|_| block.bytes < LARGE) else {
            // SAFETY: the caller's promise.
            unsafe { device.driver.copy(block, 1, 0, stream) }?;
            continue;
        };
        if slices.len() + LARGE / SLICE > SLICES_PER_LAUNCH {
            // SAFETY: likewise.
            unsafe { launch(device, kernel, &slices, stream) }?;
            slices.clear();
        }
        slices.extend((0..block.bytes).step_by(SLICE).map(|offset| block.slice(offset, SLICE)));
    }
    // SAFETY: likewise.
    kernel.filter(|_| !slices.is_empty()).map_or(Ok(()), |it| unsafe { launch(device, it, &slices, stream) })
}

unsafe fn launch(device: &'static Device, kernel: Kernel, slices: &[Block], stream: Stream) -> Result<()> {
    let mut list = device.pinned_buffer(size_of_val(slices), stream)?;
    let (start, count) = (list.address(), slices.len());
    // SAFETY: the buffer is ours, aligned and that long. Its event keeps it until the kernel has read it.
    unsafe {
        (start as *mut Block).copy_from_nonoverlapping(slices.as_ptr(), count);
        list.queue(stream, || device.driver.launch(kernel, (count * WARP, 1), &[start, count], stream))
    }
}

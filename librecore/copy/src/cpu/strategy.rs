//! The loops that move blocks on one thread. They wait on memory, so they prefetch across blocks.
#![allow(unsafe_code)]

use recore_common::streaming::{
    CACHE_LINE, MIN_STREAMED_BYTES, PREFETCH_DISTANCE, PREFETCHED_BYTES, prefetch,
};

use crate::request::Block;

const MAX_LEAD_BLOCKS: usize = 16;

/// Below this, a request's sources and destinations fit in the last cache, and plain stores leave them there.
const BYPASS_BYTES: usize = 16 << 20;

/// Which stores copy a list of blocks, and how many blocks ahead it is prefetched.
#[derive(Clone, Copy)]
pub struct Strategy {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    bypass_cache: bool,
    lead_blocks: usize,
}

impl Strategy {
    /// For `count` blocks of `bytes` in all, with distinct destinations.
    pub fn for_blocks(count: usize, bytes: usize) -> Self {
        let mean = bytes / count.max(1);
        Self { bypass_cache: bytes >= BYPASS_BYTES && mean >= MIN_STREAMED_BYTES, ..Self::cached(mean) }
    }

    /// For blocks of about this size, written in order.
    pub fn cached(block_bytes: usize) -> Self {
        Self {
            bypass_cache: false,
            lead_blocks: (PREFETCH_DISTANCE / block_bytes.max(1)).clamp(1, MAX_LEAD_BLOCKS),
        }
    }

    /// # Safety
    /// As for [`super::parallel::copy`].
    pub unsafe fn copy(self, blocks: impl Iterator<Item = Block> + Clone) {
        let mut later = blocks.clone();
        later.nth(self.lead_blocks - 1);
        let pairs = blocks.map(move |block| (block, later.next().unwrap_or(block)));
        // SAFETY: the caller's promise, and AVX is used only where the processor has it.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx") {
                return if self.bypass_cache { copy_streaming(pairs) } else { copy_cached_with_avx(pairs) };
            }
            copy_cached(pairs)
        }
    }
}

/// # Safety
/// As for [`copy_cached`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_cached_with_avx(pairs: impl Iterator<Item = (Block, Block)>) {
    // SAFETY: the caller's promise.
    unsafe { copy_cached(pairs) }
}

/// Copies the first block of each pair, while it prefetches the start of the second.
///
/// # Safety
/// As for [`super::parallel::copy`].
#[inline(always)]
unsafe fn copy_cached(pairs: impl Iterator<Item = (Block, Block)>) {
    for (block, next) in pairs {
        // SAFETY: the caller's promise; each use is within the block.
        let copy = |offset: usize, bytes: usize| unsafe {
            copy_plainly(Block { to: block.to + offset, from: block.from + offset, bytes });
        };
        if (CACHE_LINE..=PREFETCHED_BYTES).contains(&block.bytes) {
            // A constant length compiles to a few moves, in place of a call. The last two may overlap.
            // Stores wait in their queue without stalling the loop, so only the source is prefetched.
            let (mut offset, last) = (0, block.bytes - CACHE_LINE);
            while offset < last {
                prefetch(next.from + offset);
                copy(offset, CACHE_LINE);
                offset += CACHE_LINE;
            }
            prefetch(next.from + last);
            if !(next.from | next.bytes).is_multiple_of(CACHE_LINE) {
                prefetch(next.from + next.bytes);
            }
            copy(last, CACHE_LINE);
        } else {
            let fetch = |offset| {
                prefetch(next.from + offset);
                prefetch(next.to + offset);
            };
            (0..next.bytes.min(PREFETCHED_BYTES)).step_by(CACHE_LINE).for_each(fetch);
            fetch(next.bytes.saturating_sub(1));
            copy(0, block.bytes);
        }
    }
}

/// # Safety
/// As for [`super::parallel::copy`].
#[inline(always)]
unsafe fn copy_plainly(Block { to, from, bytes }: Block) {
    if bytes > 0 {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) }
    }
}

/// As [`copy_cached`], with non-temporal stores.
///
/// # Safety
/// As for [`copy_cached`]. The destinations are distinct.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_streaming(pairs: impl Iterator<Item = (Block, Block)>) {
    use recore_common::streaming::{Simd, StreamingWriter};

    // SAFETY: this function has AVX, and no destination is touched again before it returns.
    let writer = unsafe { StreamingWriter::new(true, Simd::Avx) };
    for (Block { to, from, bytes }, next) in pairs {
        // A block's unaligned ends are stored plainly, which reads them first.
        if !(next.to | next.bytes).is_multiple_of(CACHE_LINE) {
            prefetch(next.to);
            prefetch(next.to + next.bytes);
        }
        prefetch(next.from + next.bytes.min(PREFETCH_DISTANCE).saturating_sub(1));
        if bytes > 0 {
            // SAFETY: the caller's promise.
            unsafe { writer.copy_block(to as *mut u8, from as *const u8, bytes, next.from) };
        }
    }
}

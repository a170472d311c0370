//! Asking the processor for memory ahead of its use.
#![allow(unsafe_code)]

use super::Format;
use crate::util::LINE;

/// Starts fetching the line at `address` into the second cache, which can await far more lines than the first.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch reads nothing and never faults, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
pub fn prefetch_values(cell: *const u8, format: Format) {
    prefetch_floats(cell.cast(), format.bytes().div_ceil(size_of::<f32>()));
}

/// Starts fetching a row. Past its first lines, the processor's own prefetcher follows it.
#[inline(always)]
pub fn prefetch_floats(start: *const f32, count: usize) {
    let (start, bytes) = (start.cast::<u8>(), (count * size_of::<f32>()).min(8 * LINE));
    if count == 1 {
        return prefetch(start);
    }
    for line in 0..bytes.div_ceil(LINE) {
        prefetch(start.wrapping_add(line * LINE));
    }
    // Rows of other lengths straddle lines.
    if !bytes.is_multiple_of(LINE) {
        prefetch(start.wrapping_add(bytes - 1));
    }
}

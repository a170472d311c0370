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

/// Likewise into the first cache.
#[inline(always)]
pub fn prefetch_near<T>(address: *const T) {
    // SAFETY: as in `prefetch`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
pub fn prefetch_values(cell: *const u8, format: Format) {
    prefetch_row(cell, format.bytes());
}

/// Starts fetching a row that is about to be used.
#[inline(always)]
pub fn prefetch_floats(start: *const f32, count: usize) {
    prefetch_row(start.cast(), count * size_of::<f32>());
}

/// Past a row's first lines, the processor's own prefetcher follows it.
#[inline(always)]
fn prefetch_row(start: *const u8, bytes: usize) {
    let bytes = bytes.min(16 * LINE);
    for line in 0..bytes.div_ceil(LINE) {
        prefetch_near(start.wrapping_add(line * LINE));
    }
    // Rows of other lengths straddle lines.
    if !bytes.is_multiple_of(LINE) && !bytes.is_power_of_two() {
        prefetch_near(start.wrapping_add(bytes - 1));
    }
}

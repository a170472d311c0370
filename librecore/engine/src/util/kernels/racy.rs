//! Copies of rows that race with each other: the data side of a seqlock.
//!
//! A plain access that races is undefined behaviour even if its result is thrown away, and Rust has no atomic
//! `memcpy`. So the vector loads and stores here are inline assembly, and mean what a relaxed atomic access to
//! each byte would. Miri and ThreadSanitizer cannot see into assembly, and get just those accesses.
#![allow(unsafe_code)]

use std::arch::asm;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::Kernels;

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128, __m256, __m512};

/// Fills `target`, perhaps with a mix of several writes.
///
/// # Safety
/// `shared` is valid for `target.len()` bytes outside `target`. Any write to them meanwhile is atomic.
#[inline(always)]
pub unsafe fn racy_load(kernels: Kernels, shared: *const u8, target: &mut [u8]) {
    // SAFETY: as the caller promised.
    unsafe { copy::<false>(kernels, shared.cast_mut(), target.as_mut_ptr(), target.len()) }
}

/// # Safety
/// `shared` is valid for `source.len()` bytes outside `source`. Any other access to them meanwhile is a `racy_load`.
#[inline(always)]
pub unsafe fn racy_store(kernels: Kernels, shared: *mut u8, source: &[u8]) {
    // SAFETY: as the caller promised, and a store only reads its own side.
    unsafe { copy::<true>(kernels, shared, source.as_ptr().cast_mut(), source.len()) }
}

#[inline(always)]
unsafe fn copy<const STORES: bool>(kernels: Kernels, shared: *mut u8, own: *mut u8, len: usize) {
    // SAFETY: as the caller promised, and the processor has the kernels' instructions.
    unsafe {
        match kernels {
            #[cfg(target_arch = "x86_64")]
            _ if kernels.has_avx512() => avx512::<STORES>(shared, own, len),
            #[cfg(target_arch = "x86_64")]
            _ if kernels != Kernels::BASELINE => avx::<STORES>(shared, own, len),
            _ => baseline::<STORES>(shared, own, len),
        }
    }
}

/// Declares a copy that uses each kind of register in turn, the widest first, and then single bytes.
macro_rules! copier {
    ($name:ident, $feature:literal, $(($type:ty, $class:ident, $load:literal, $store:literal)),+) => {
        #[inline]
        #[target_feature(enable = $feature)]
        unsafe fn $name<const STORES: bool>(shared: *mut u8, own: *mut u8, len: usize) {
            let mut at = 0;
            // SAFETY: each access is in bounds on both sides, at any alignment, and atomic on the shared one.
            unsafe {
                $(while !cfg!(any(miri, thread_sanitizer)) && at + size_of::<$type>() <= len {
                    let (shared, own) = (shared.add(at), own.add(at).cast::<$type>());
                    if STORES {
                        asm!($store, in($class) own.read_unaligned(), in(reg) shared, options(nostack, preserves_flags));
                    } else {
                        let value: $type;
                        asm!($load, lateout($class) value, in(reg) shared, options(pure, readonly, nostack, preserves_flags));
                        own.write_unaligned(value);
                    }
                    at += size_of::<$type>();
                })+
                for (byte, own) in (at..len).map(|at| (AtomicU8::from_ptr(shared.add(at)), own.add(at))) {
                    if STORES { byte.store(*own, Relaxed) } else { *own = byte.load(Relaxed) }
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
copier! {
    avx512, "avx512f",
    (__m512, zmm_reg, "vmovups {0}, [{1}]", "vmovups [{1}], {0}"),
    (__m256, ymm_reg, "vmovups {0}, [{1}]", "vmovups [{1}], {0}"),
    (__m128, xmm_reg, "vmovups {0}, [{1}]", "vmovups [{1}], {0}"),
    (u32, reg, "mov {0:e}, [{1}]", "mov [{1}], {0:e}")
}

#[cfg(target_arch = "x86_64")]
copier! {
    avx, "avx",
    (__m256, ymm_reg, "vmovups {0}, [{1}]", "vmovups [{1}], {0}"),
    (__m128, xmm_reg, "vmovups {0}, [{1}]", "vmovups [{1}], {0}"),
    (u32, reg, "mov {0:e}, [{1}]", "mov [{1}], {0:e}")
}

#[cfg(target_arch = "x86_64")]
copier! {
    baseline, "sse",
    (__m128, xmm_reg, "movups {0}, [{1}]", "movups [{1}], {0}"),
    (u32, reg, "mov {0:e}, [{1}]", "mov [{1}], {0:e}")
}

#[cfg(target_arch = "aarch64")]
copier! {
    baseline, "neon",
    (std::arch::aarch64::float32x4_t, vreg, "ldr {0:q}, [{1}]", "str {0:q}, [{1}]"),
    (u32, reg, "ldr {0:w}, [{1}]", "str {0:w}, [{1}]")
}

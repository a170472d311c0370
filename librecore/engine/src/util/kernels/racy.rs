//! Copies of rows that race with each other: the data side of a seqlock.
//!
//! A plain access that races is undefined behaviour even if its result is thrown away, and Rust has no atomic
//! `memcpy`. So the vector loads and stores here are inline assembly, and mean what a relaxed atomic access to
//! each byte would. Miri and ThreadSanitizer cannot see into assembly, and get just those accesses.
#![allow(unsafe_code)]

use std::arch::asm;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use bytemuck::Pod;

use super::{Kernels, LaneOp};

#[cfg(target_arch = "x86_64")]
use {
    bytemuck::cast,
    std::arch::x86_64::{__m128, __m256, __m512},
};

/// The value may be a mix of several writes.
///
/// # Safety
/// `shared` is valid for a `T`, at any alignment. Any write to it meanwhile is atomic.
#[inline(always)]
pub unsafe fn racy_read<T: Pod>(kernels: Kernels, shared: *const u8) -> T {
    let mut value = T::zeroed();
    // SAFETY: as the caller promised, and any bytes are a `T`.
    unsafe { copy_one::<T, false>(kernels, shared.cast_mut(), (&raw mut value).cast()) };
    value
}

/// # Safety
/// As for `racy_store`, for a `T`.
#[inline(always)]
pub unsafe fn racy_write<T: Pod>(kernels: Kernels, shared: *mut u8, mut value: T) {
    // SAFETY: as the caller promised.
    unsafe { copy_one::<T, true>(kernels, shared, (&raw mut value).cast()) }
}

/// # Safety
/// As for `racy_read`, for `target.len()` bytes outside `target`.
#[inline(always)]
pub unsafe fn racy_load(kernels: Kernels, shared: *const u8, target: &mut [u8]) {
    // SAFETY: as the caller promised.
    unsafe { copy::<false>(kernels, shared.cast_mut(), target.as_mut_ptr(), target.len()) }
}

/// # Safety
/// `shared` is valid for `source.len()` bytes outside `source`. Any other access to them meanwhile is a racy load.
#[inline(always)]
pub unsafe fn racy_store(kernels: Kernels, shared: *mut u8, source: &[u8]) {
    // SAFETY: as the caller promised, and a store only reads its own side.
    unsafe { copy::<true>(kernels, shared, source.as_ptr().cast_mut(), source.len()) }
}

/// Loads 16 lanes with instructions that also do `op`, if the processor has them. `sum` is for `LaneOp::Add`.
///
/// # Safety
/// As for `racy_read`, for the values that `op` reads.
#[inline(always)]
#[allow(unused_variables)]
pub unsafe fn racy_lanes(
    kernels: Kernels,
    op: LaneOp,
    shared: *const u8,
    sum: [f32; 16],
) -> Option<[f32; 16]> {
    #[cfg(target_arch = "x86_64")]
    if kernels != Kernels::BASELINE && !cfg!(any(miri, thread_sanitizer)) {
        let [low, high] = cast(sum);
        // SAFETY: as the caller promised, and the processor has the instructions.
        return Some(unsafe {
            match kernels.has_avx512() {
                true => cast(zmm_lanes::<0>(op, shared, cast(sum))),
                false => cast([ymm_lanes::<0>(op, shared, low), ymm_lanes::<8>(op, shared, high)]),
            }
        });
    }
    None
}

/// Both pointers are valid for `len` bytes.
#[inline(always)]
unsafe fn copy<const STORES: bool>(kernels: Kernels, shared: *mut u8, own: *mut u8, len: usize) {
    let mut at = 0;
    macro_rules! in_units_of {
        ($($unit:ty),+) => {$(
            while len - at >= size_of::<$unit>() {
                // SAFETY: the unit is in bounds.
                unsafe { copy_one::<$unit, STORES>(kernels, shared.add(at), own.add(at)) };
                at += size_of::<$unit>();
            }
        )+};
    }
    in_units_of!([u8; 64], [u8; 16], u32, u8);
}

/// Both pointers are valid for a `T`. Its size picks the instructions, so that only those are compiled.
#[inline(always)]
#[allow(unused_variables)]
unsafe fn copy_one<T, const STORES: bool>(kernels: Kernels, shared: *mut u8, own: *mut u8) {
    macro_rules! try_with {
        ($mover:ident, $bytes:literal, $is_available:expr) => {
            if const {
                size_of::<T>().is_multiple_of($bytes) && ($bytes == 1 || !cfg!(any(miri, thread_sanitizer)))
            } && $is_available
            {
                let mut at = 0;
                while at < size_of::<T>() {
                    // SAFETY: the bytes are in bounds, and the processor has the instruction.
                    unsafe { $mover::<STORES>(shared.add(at), own.add(at)) };
                    at += $bytes;
                }
                return;
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    {
        try_with!(zmm, 64, kernels.has_avx512());
        try_with!(ymm, 32, kernels != Kernels::BASELINE);
        try_with!(xmm, 16, kernels != Kernels::BASELINE);
    }
    try_with!(vector, 16, true);
    try_with!(word, 4, true);
    try_with!(byte, 1, true);
}

#[inline]
unsafe fn byte<const STORES: bool>(shared: *mut u8, own: *mut u8) {
    // SAFETY: both are valid, and every access to the shared one is atomic.
    unsafe {
        let shared = AtomicU8::from_ptr(shared);
        if STORES { shared.store(*own, Relaxed) } else { *own = shared.load(Relaxed) }
    }
}

/// Declares functions that each move one register's worth.
macro_rules! movers {
    ($($name:ident($feature:literal, $type:ty, $class:ident, $load:literal, $store:literal);)+) => {$(
        #[inline]
        #[target_feature(enable = $feature)]
        unsafe fn $name<const STORES: bool>(shared: *mut u8, own: *mut u8) {
            let own = own.cast::<$type>();
            // SAFETY: each instruction touches only those bytes, at any alignment.
            unsafe {
                if STORES {
                    asm!($store, in($class) own.read_unaligned(), in(reg) shared, options(nostack, preserves_flags));
                } else {
                    let value: $type;
                    asm!($load, lateout($class) value, in(reg) shared, options(pure, readonly, nostack, preserves_flags));
                    own.write_unaligned(value);
                }
            }
        }
    )+};
}

#[cfg(target_arch = "x86_64")]
movers! {
    zmm("avx512f", __m512, zmm_reg, "vmovups {0}, [{1}]", "vmovups [{1}], {0}");
    ymm("avx", __m256, ymm_reg, "vmovups {0}, [{1}]", "vmovups [{1}], {0}");
    xmm("avx", __m128, xmm_reg, "vmovups {0}, [{1}]", "vmovups [{1}], {0}");
    vector("sse", __m128, xmm_reg, "movups {0}, [{1}]", "movups [{1}], {0}");
    word("sse", u32, reg, "mov {0:e}, [{1}]", "mov [{1}], {0:e}");
}

/// Declares a function that fills one register for `racy_lanes`, from value number `FIRST` on.
macro_rules! lanes {
    ($name:ident($feature:literal, $type:ty, $class:ident)) => {
        #[cfg(target_arch = "x86_64")]
        #[inline]
        #[target_feature(enable = $feature)]
        unsafe fn $name<const FIRST: usize>(op: LaneOp, shared: *const u8, mut lanes: $type) -> $type {
            macro_rules! run {
                        ($direction:ident, $bytes:literal, $code:literal) => {
                            asm!($code, $direction($class) lanes, in(reg) shared, const $bytes * FIRST,
                                options(pure, readonly, nostack, preserves_flags))
                        };
                    }
            // SAFETY: each reads only a register's worth of values.
            unsafe {
                match op {
                    LaneOp::Add => run!(inout, 4, "vaddps {0}, {0}, [{1} + {2}]"),
                    LaneOp::Broadcast => run!(lateout, 0, "vbroadcastss {0}, [{1} + {2}]"),
                    LaneOp::F32 => run!(lateout, 4, "vmovups {0}, [{1} + {2}]"),
                    LaneOp::F16 => run!(lateout, 2, "vcvtph2ps {0}, [{1} + {2}]"),
                    LaneOp::Bf16 => run!(lateout, 2, "vpmovzxwd {0}, [{1} + {2}]\nvpslld {0}, {0}, 16"),
                    LaneOp::U8 => run!(lateout, 1, "vpmovzxbd {0}, [{1} + {2}]\nvcvtdq2ps {0}, {0}"),
                }
            }
            lanes
        }
    };
}

lanes!(zmm_lanes("avx512f", __m512, zmm_reg));
lanes!(ymm_lanes("avx2", __m256, ymm_reg));

#[cfg(target_arch = "aarch64")]
movers! {
    vector("neon", std::arch::aarch64::float32x4_t, vreg, "ldr {0:q}, [{1}]", "str {0:q}, [{1}]");
    word("neon", u32, reg, "ldr {0:w}, [{1}]", "str {0:w}, [{1}]");
}

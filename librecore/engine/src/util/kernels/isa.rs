//! Compiles each hot loop once for every instruction set and common width, and picks one at run time.
//!
//! The loops are written once, over fixed blocks of lanes, with no fused multiply-add and a fixed order
//! of summation. So every kernel set gives the same bits.
#![allow(unsafe_code)]

use recore_common::streaming::{Simd, StreamingWriter};
use recore_common::{Result, error};

/// A set of vector kernels that this processor can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernels(Isa);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Isa {
    /// What the target always has: SSE2 on x86-64, NEON on aarch64.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Kernels {
    pub(crate) const BASELINE: Self = Self(Isa::Baseline);

    #[inline(always)]
    pub fn has_avx512(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => true,
            _ => false,
        }
    }

    /// # Safety
    /// As for `StreamingWriter::new`: nothing touches what it has written until it is dropped.
    #[inline(always)]
    pub unsafe fn streaming_writer(self, bypasses_cache: bool) -> StreamingWriter {
        // SAFETY: the processor has this set, and the caller promised the rest.
        unsafe {
            StreamingWriter::new(
                bypasses_cache,
                if self.has_avx512() { Simd::Avx512 } else { Simd::Baseline },
            )
        }
    }

    /// Every set that this processor can run, the best last.
    pub fn available() -> Vec<Self> {
        #[allow(unused_mut)]
        let mut sets = vec![Self(Isa::Baseline)];
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("bmi1") && has!("bmi2") && has!("lzcnt") && has!("f16c") {
                sets.push(Self(Isa::Avx2));
                if has!("avx512f") && has!("avx512vl") && has!("avx512dq") && has!("fma") {
                    sets.push(Self(Isa::Avx512));
                }
            }
        }
        sets
    }

    /// The best set that this processor can run.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Isa::Baseline))
    }

    /// The set that `RECORE_KERNELS` names, or else the best.
    pub fn chosen() -> Result<Self> {
        match std::env::var("RECORE_KERNELS") {
            Ok(name) if !name.is_empty() => {
                Self::named(&name).map_err(|cause| cause.within("RECORE_KERNELS"))
            }
            _ => Ok(Self::best()),
        }
    }

    /// The set of that name, if this processor can run it.
    pub fn named(name: &str) -> Result<Self> {
        Self::available().into_iter().find(|set| set.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::available().into_iter().map(Self::name).collect();
            error!(InvalidArgument, "this processor has no {name:?} kernels; it runs {}", names.join(", "))
        })
    }

    /// `portable`, `neon`, `avx2` or `avx512`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Isa::Baseline if cfg!(target_arch = "aarch64") => "neon",
            Isa::Baseline => "portable",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => "avx512",
        }
    }

    /// Runs `body` with this set's instructions. It, and all it calls, must be `#[inline(always)]`.
    #[inline(always)]
    pub fn run<R>(self, body: impl FnOnce() -> R) -> R {
        inlined!(self.run_knowing(), |_| body())
    }

    /// As `run`, passing this set as a constant.
    #[inline(always)]
    pub fn run_knowing<R>(self, body: impl FnOnce(Self) -> R) -> R {
        match self.0 {
            Isa::Baseline => baseline(body),
            // SAFETY: only `available` makes this variant, having found its features.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => unsafe { avx2(body) },
            // SAFETY: likewise.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => unsafe { avx512(body) },
        }
    }
}

#[inline(never)]
fn baseline<R>(body: impl FnOnce(Kernels) -> R) -> R {
    body(Kernels::BASELINE)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,f16c")]
fn avx2<R>(body: impl FnOnce(Kernels) -> R) -> R {
    body(Kernels(Isa::Avx2))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512vl,avx512dq,bmi1,bmi2,lzcnt")]
fn avx512<R>(body: impl FnOnce(Kernels) -> R) -> R {
    body(Kernels(Isa::Avx512))
}

//! Compiles each hot loop once for every instruction set and common width, and picks one at run time.
//!
//! The loops are written once, over fixed blocks of lanes, with no fused multiply-add and a fixed order
//! of summation. So every kernel set gives the same bits.
#![allow(unsafe_code)]

pub mod convert;
pub mod math;
pub mod overflow;
pub mod prefetch;
mod probe;
pub mod store;

use recore_common::{Result, error};

use convert::{DType, Format};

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
        self.run_knowing(
            #[inline(always)]
            |_| body(),
        )
    }

    /// As `run`, passing this set as a constant.
    #[inline(always)]
    pub(crate) fn run_knowing<R>(self, body: impl FnOnce(Self) -> R) -> R {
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

    /// As `run`, passing `format` as a constant if it is a common one, so that loops over a row unroll.
    pub fn run_at<R>(self, format: Format, body: impl FnOnce(Format) -> R) -> R {
        macro_rules! with {
            ($dtype:expr, $width:expr) => {
                self.run_knowing(
                    #[inline(always)]
                    |kernels| body(Format { dtype: $dtype, width: $width, kernels }),
                )
            };
        }
        match (format.dtype, format.width) {
            (DType::F32, 16) => with!(DType::F32, 16),
            (DType::F32, 32) => with!(DType::F32, 32),
            (DType::F32, 64) => with!(DType::F32, 64),
            (DType::F32, 128) => with!(DType::F32, 128),
            (DType::F32, width) => with!(DType::F32, width),
            (DType::F16, 64) => with!(DType::F16, 64),
            (DType::Int8, 64) => with!(DType::Int8, 64),
            (DType::Bf16, 64) => with!(DType::Bf16, 64),
            (dtype, 128) => with!(dtype, 128),
            (dtype, width) => with!(dtype, width),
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

//! Initial rows: a pure function of seed, key and column.
//!
//! Missing keys read from it, so it is part of the stored format. It uses only IEEE operations, never
//! the platform's logarithm or sine, and gives the same bits everywhere. `docs/reference/tables.md` spells it out.

use std::f32::consts::{LN_2, PI};

use recore_common::{Result, require};
use serde::{Deserialize, Serialize};

use crate::util::{Format, mix, random_bits, random_stream};

/// What a key reads as before it has a row. A seed that is left out comes from the table's name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Init {
    Zeros {},
    Constant {
        value: f64,
    },
    Uniform {
        low: f64,
        high: f64,
        seed: Option<u64>,
    },
    Normal {
        mean: f64,
        std: f64,
        seed: Option<u64>,
    },
    /// Uniform within `gain * sqrt(6 / (fan_in + width))`. `fan_in` is the width unless given.
    Xavier {
        gain: f64,
        fan_in: Option<u64>,
        seed: Option<u64>,
    },
}

impl Default for Init {
    fn default() -> Self {
        Self::Zeros {}
    }
}

impl Init {
    /// Fills in the seed, so that the settings alone decide the rows.
    pub fn seeded(mut self, table: &str) -> Self {
        if let Self::Uniform { seed, .. } | Self::Normal { seed, .. } | Self::Xavier { seed, .. } = &mut self
        {
            seed.get_or_insert(seed_of_name(table));
        }
        self
    }

    /// What stochastic rounding draws from.
    pub(crate) fn seed(self, table: &str) -> u64 {
        match self {
            Self::Uniform { seed, .. } | Self::Normal { seed, .. } | Self::Xavier { seed, .. } => seed,
            Self::Zeros {} | Self::Constant { .. } => None,
        }
        .unwrap_or_else(|| seed_of_name(table))
    }
}

/// FNV-1a.
fn seed_of_name(table: &str) -> u64 {
    table
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// An initializer, ready to make rows: `offset + scale * sample`.
#[derive(Clone, Copy)]
pub struct Initializer {
    sample: Sample,
    offset: f32,
    scale: f32,
    seed: u64,
}

#[derive(Clone, Copy)]
enum Sample {
    None,
    Uniform,
    Normal,
}

impl Initializer {
    pub const ZEROS: Self = Self { sample: Sample::None, offset: 0.0, scale: 0.0, seed: 0 };

    pub fn new(init: Init, width: usize) -> Result<Self> {
        let (sample, offset, scale, seed) = match init {
            Init::Zeros {} => return Ok(Self::ZEROS),
            Init::Constant { value } => (Sample::None, value, 0.0, None),
            Init::Uniform { low, high, seed } => (Sample::Uniform, low, high - low, seed),
            Init::Normal { mean, std, seed } => (Sample::Normal, mean, std, seed),
            Init::Xavier { gain, fan_in, seed } => {
                let bound = gain * (6.0 / (fan_in.unwrap_or(width as u64) as f64 + width as f64)).sqrt();
                (Sample::Uniform, -bound, 2.0 * bound, seed)
            }
        };
        let (offset, scale) = (offset as f32, scale as f32);
        require!(
            offset.is_finite() && scale.is_finite(),
            "the initializer's values must be finite in float32"
        );
        require!(scale >= 0.0, "the initializer needs low <= high, and a std or gain that is not negative");
        Ok(Self { sample, offset, scale, seed: mix(seed.unwrap_or(0).wrapping_add(0x9e37_79b9_7f4a_7c15)) })
    }

    /// As a row of that format would hold it. It is compiled apart, so that the loops over rows stay short.
    #[cold]
    #[inline(never)]
    pub fn fill_rounded(&self, key: u64, row: &mut [f32], format: Format) {
        inlined!(format.kernels.run(), || {
            self.fill(key, row);
            format.round(row);
        });
    }

    #[inline(always)]
    fn fill(&self, key: u64, row: &mut [f32]) {
        let Self { offset, scale, .. } = *self;
        let stream = random_stream(self.seed, key);
        match self.sample {
            Sample::None => row.fill(offset),
            Sample::Uniform => {
                for (column, value) in row.iter_mut().enumerate() {
                    *value = offset + scale * draw(stream, column as u32);
                }
            }
            Sample::Normal => {
                for (column, value) in row.iter_mut().enumerate() {
                    let counter = 2 * column as u32;
                    // Box and Muller's transform.
                    let radius = (-2.0 * ln(draw(stream, counter))).sqrt();
                    *value = offset + scale * (radius * sin(PI * (draw(stream, counter + 1) - 0.5)));
                }
            }
        }
    }
}

/// A draw of a stream, strictly between 0 and 1.
#[inline(always)]
fn draw(stream: u64, counter: u32) -> f32 {
    (random_bits(stream, counter) >> 8 | 1) as i32 as f32 / (1 << 24) as f32
}

/// For a normal `x` in (0, 1): splits off a power of two, and sums the series of 2 artanh for the rest.
#[inline(always)]
fn ln(x: f32) -> f32 {
    let exponent = (x.to_bits() as i32 - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let rest = f32::from_bits((x.to_bits() as i32 - (exponent << 23)) as u32);
    let z = (rest - 1.0) / (rest + 1.0);
    let zz = z * z;
    exponent as f32 * LN_2 + z * (2.0 + zz * (2.0 / 3.0 + zz * (2.0 / 5.0 + zz * (2.0 / 7.0))))
}

/// Taylor's series, for `x` within a quarter turn of zero.
#[inline(always)]
fn sin(x: f32) -> f32 {
    let xx = x * x;
    let tail = -1.0 / 5040.0 + xx * (1.0 / 362_880.0 + xx * (-1.0 / 39_916_800.0));
    x * (1.0 + xx * (-1.0 / 6.0 + xx * (1.0 / 120.0 + xx * tail)))
}

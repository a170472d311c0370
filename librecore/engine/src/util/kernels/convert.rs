//! Rows in fewer bits than float32's. Each conversion is free of branches, so loops over it are vectorized.
#![allow(unsafe_code)]

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use super::{Kernels, LaneOp, racy_lanes};
use crate::util::{random_bits, random_stream};

const LANES: usize = 16;
const MAGNITUDE: u32 = 0x7fff_ffff;
const INFINITY: u32 = 0x7f80_0000;
/// As float32's bits: float16's largest value, its least normal one, and the difference of the two biases.
const F16_MAX: u32 = 0x477f_e000;
const F16_NORMAL: u32 = 113 << 23;
const F16_BIAS: u32 = 112 << 23;
const BF16_MAX: u32 = 0x7f7f_0000;

/// How a table holds its rows' values. Calls always give and take float32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DType {
    #[default]
    F32,
    F16,
    /// The high half of a float32.
    Bf16,
    /// A byte for each value, then the row's float32 scale and offset. It cannot be trained.
    Int8,
}

impl DType {
    /// As settings spell it.
    pub fn name(self) -> &'static str {
        ["f32", "f16", "bf16", "int8"][self as usize]
    }
}

/// Which of its two neighbours a value becomes. Finite values stay finite: they stop at the largest.
#[derive(Clone, Copy)]
pub enum Rounding {
    Nearest,
    /// Either, with the odds that keep the mean, drawn from this stream.
    Stochastic(u64),
}

impl Rounding {
    #[inline(always)]
    pub(crate) fn stochastic(step_seed: u64, key: u64) -> Self {
        Self::Stochastic(random_stream(step_seed, key))
    }
}

/// The values of a row, as they are held.
#[derive(Clone, Copy)]
pub struct Format {
    pub dtype: DType,
    pub width: usize,
    /// Those that the running loop was compiled for. The results are the same.
    pub kernels: Kernels,
}

impl Format {
    pub fn new(dtype: DType, width: usize) -> Self {
        Self { dtype, width, kernels: Kernels::BASELINE }
    }

    /// The size of a cell, which holds one row.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        match self.dtype {
            DType::F32 => 4 * self.width,
            DType::F16 | DType::Bf16 => 2 * self.width,
            DType::Int8 => self.width + 8,
        }
    }

    /// Replaces each of `out` by `combine` of it and the cell's value.
    #[inline(always)]
    pub(crate) fn decode_with(self, cell: impl Cell, out: &mut [f32], combine: impl Fn(f32, f32) -> f32) {
        assert!(out.len() == self.width);
        match self.dtype {
            DType::F32 => self.fold(cell, out, (LaneOp::F32, |value| value), combine),
            DType::F16 => self.fold(cell, out, (LaneOp::F16, from_f16), combine),
            DType::Bf16 => self.fold(cell, out, (LaneOp::Bf16, from_bf16), combine),
            DType::Int8 => self.fold(cell, out, (LaneOp::U8, u8::into), combine),
        }
    }

    #[inline(always)]
    fn fold<T: Pod>(
        self,
        cell: impl Cell,
        out: &mut [f32],
        (op, widen): (LaneOp, impl Fn(T) -> f32),
        combine: impl Fn(f32, f32) -> f32,
    ) {
        let [scale, offset] = match op {
            LaneOp::U8 => [cell.repeat(self.kernels, self.width), cell.repeat(self.kernels, self.width + 4)],
            _ => [[0.0; LANES]; 2],
        };
        let scaled =
            |value, lane: usize| if size_of::<T>() == 1 { offset[lane] + scale[lane] * value } else { value };
        let (blocks, rest) = out.as_chunks_mut::<LANES>();
        for (at, block) in blocks.iter_mut().enumerate() {
            let (start, mut lanes) = (at * size_of::<[T; LANES]>(), *block);
            let values = match cell.lanes(self.kernels, op, start, lanes) {
                Some(values) => values,
                None => lanewise(cell.load(start), &widen),
            };
            for lane in 0..LANES {
                lanes[lane] = combine(lanes[lane], scaled(values[lane], lane));
            }
            *block = lanes;
        }
        let (start, (fours, rest)) = (blocks.len() * LANES, rest.as_chunks_mut::<4>());
        for (at, four) in fours.iter_mut().enumerate() {
            let (values, mut lanes): ([T; 4], _) = (cell.load((start + 4 * at) * size_of::<T>()), *four);
            for lane in 0..4 {
                lanes[lane] = combine(lanes[lane], scaled(widen(values[lane]), lane));
            }
            *four = lanes;
        }
        for (at, value) in (start + 4 * fours.len()..).zip(rest) {
            *value = combine(*value, scaled(widen(cell.load(at * size_of::<T>())), 0));
        }
    }

    /// From a cell to float32.
    #[inline(always)]
    pub fn decode(self, cell: &[u8], out: &mut [f32]) {
        assert!(cell.len() == self.bytes());
        self.decode_with(cell, out, |_, value| value)
    }

    /// Adds a cell's values, times `weight`.
    #[inline(always)]
    pub fn add_to(self, cell: &[u8], sum: &mut [f32], weight: f32) {
        assert!(cell.len() == self.bytes());
        self.decode_with(cell, sum, |sum, value| sum + weight * value)
    }

    /// As `encode`, for a row that was decoded from a cell of this format: the new cell reads as exactly the same.
    /// An int8 row's greatest value has been rounded, so the scale that it gives may be off in its last bits.
    pub fn reencode(self, row: &[f32], cell: &mut [u8], scratch: &mut [f32]) {
        self.encode(row, cell, Rounding::Nearest);
        if self.dtype != DType::Int8 {
            return;
        }
        let scale: u32 = bytemuck::pod_read_unaligned(&cell[self.width..][..4]);
        for error in [0, 1, -1, 2, -2, 3, -3, 4, -4, 0] {
            cell[self.width..][..4].copy_from_slice(&scale.saturating_add_signed(error).to_le_bytes());
            self.decode(cell, scratch);
            if scratch == row {
                return;
            }
        }
    }

    /// From float32 to a cell.
    #[inline(always)]
    pub fn encode(self, row: &[f32], cell: &mut [u8], rounding: Rounding) {
        assert!(row.len() == self.width && cell.len() == self.bytes());
        match (self.dtype, rounding) {
            (DType::F32, _) => cell.copy_from_slice(bytemuck::cast_slice(row)),
            (DType::F16, Rounding::Nearest) => inlined!(halve(row, cell), |value, _| to_f16(value, None)),
            (DType::Bf16, Rounding::Nearest) => inlined!(halve(row, cell), |value, _| to_bf16(value, None)),
            (DType::F16, Rounding::Stochastic(stream)) => {
                inlined!(halve(row, cell), |value, column| to_f16(value, Some(random_bits(stream, column))))
            }
            (DType::Bf16, Rounding::Stochastic(stream)) => {
                inlined!(halve(row, cell), |value, column| to_bf16(value, Some(random_bits(stream, column))))
            }
            (DType::Int8, _) => {
                let (scaling, (levels, rest)) = (Scaling::of(row), cell.split_at_mut(self.width));
                for (level, &value) in levels.iter_mut().zip(row) {
                    *level = scaling.level(value);
                }
                rest.copy_from_slice(bytemuck::cast_slice(&[scaling.scale, scaling.offset]));
            }
        }
    }

    /// Makes the row what it would read as, once written.
    #[inline(always)]
    pub(crate) fn round(self, row: &mut [f32]) {
        match self.dtype {
            DType::F32 => {}
            DType::F16 => inlined!(map_values(row), |value| from_f16(to_f16(value, None))),
            DType::Bf16 => inlined!(map_values(row), |value| from_bf16(to_bf16(value, None))),
            DType::Int8 => {
                let scaling = Scaling::of(row);
                inlined!(map_values(row), |value| scaling.offset
                    + scaling.scale * f32::from(scaling.level(value)));
            }
        }
    }
}

/// The bytes of one row's values.
///
/// # Safety
/// `address` is valid for `len` bytes, and any write to them meanwhile is a racy store.
pub unsafe trait Cell: Copy {
    fn address(self, offset: usize, len: usize) -> *const u8;

    fn load<T: Pod>(self, offset: usize) -> T;

    /// As `racy_lanes`.
    #[inline(always)]
    fn lanes(self, kernels: Kernels, op: LaneOp, offset: usize, sum: [f32; LANES]) -> Option<[f32; LANES]> {
        let len = match op {
            LaneOp::Broadcast => 4,
            LaneOp::U8 => LANES,
            LaneOp::F16 | LaneOp::Bf16 => 2 * LANES,
            LaneOp::Add | LaneOp::F32 => 4 * LANES,
        };
        // SAFETY: as the trait requires.
        unsafe { racy_lanes(kernels, op, self.address(offset, len), sum) }
    }

    /// One float32 in every lane.
    #[inline(always)]
    fn repeat(self, kernels: Kernels, offset: usize) -> [f32; LANES] {
        self.lanes(kernels, LaneOp::Broadcast, offset, [0.0; LANES]).unwrap_or([self.load(offset); LANES])
    }
}

// SAFETY: the range is checked, and the bytes are borrowed.
unsafe impl Cell for &[u8] {
    #[inline(always)]
    fn address(self, offset: usize, len: usize) -> *const u8 {
        self[offset..][..len].as_ptr()
    }

    #[inline(always)]
    fn load<T: Pod>(self, offset: usize) -> T {
        bytemuck::pod_read_unaligned(&self[offset..][..size_of::<T>()])
    }
}

#[inline(always)]
fn map_values(row: &mut [f32], map: impl Fn(f32) -> f32) {
    for value in row {
        *value = map(*value);
    }
}

#[inline(always)]
fn lanewise<T: Copy>(block: [T; LANES], widen: impl Fn(T) -> f32) -> [f32; LANES] {
    let mut values = [0.0; LANES];
    for lane in 0..LANES {
        values[lane] = widen(block[lane]);
    }
    values
}

#[inline(always)]
fn halve(row: &[f32], cell: &mut [u8], convert: impl Fn(f32, u32) -> u16) {
    let ((blocks, rest), halves) = (row.as_chunks::<LANES>(), cell.as_chunks_mut::<2>().0);
    let (targets, last) = halves.as_chunks_mut::<LANES>();
    for (at, (target, &block)) in targets.iter_mut().zip(blocks).enumerate() {
        let mut lanes = [0; LANES];
        for lane in 0..LANES {
            lanes[lane] = convert(block[lane], (at * LANES + lane) as u32);
        }
        *target = bytemuck::cast(lanes);
    }
    for (column, (half, &value)) in (blocks.len() * LANES..).zip(last.iter_mut().zip(rest)) {
        *half = convert(value, column as u32).to_le_bytes();
    }
}

#[inline(always)]
fn from_bf16(half: u16) -> f32 {
    f32::from_bits(u32::from(half) << 16)
}

#[inline(always)]
fn to_bf16(value: f32, noise: Option<u32>) -> u16 {
    let magnitude = value.to_bits() & MAGNITUDE;
    let finite = magnitude.min(BF16_MAX);
    let rounded = (finite + noise.map_or(0x7fff + (finite >> 16 & 1), |noise| noise >> 16)) >> 16;
    let half = if magnitude < INFINITY { rounded } else { 0x7f80 | u32::from(magnitude > INFINITY) << 6 };
    (half | value.to_bits() >> 16 & 0x8000) as u16
}

/// It makes no subnormal float32 on the way, which would be slow, or zero if the caller flushes them.
#[inline(always)]
fn from_f16(half: u16) -> f32 {
    let (sign, rest) = (u32::from(half & 0x8000) << 16, u32::from(half & 0x7fff) << 13);
    let subnormal = (f32::from_bits(rest | F16_NORMAL) - f32::from_bits(F16_NORMAL)).to_bits();
    let normal = rest + if rest >= 0x7c00 << 13 { 2 * F16_BIAS } else { F16_BIAS };
    f32::from_bits(sign | if rest < 1 << 23 { subnormal } else { normal })
}

#[inline(always)]
fn to_f16(value: f32, noise: Option<u32>) -> u16 {
    let magnitude = value.to_bits() & MAGNITUDE;
    let finite = magnitude.min(F16_MAX);
    // Adding a larger float shifts a subnormal value's bits into place, and rounds them.
    let shifted = |larger: f32| (f32::from_bits(finite) + larger).to_bits() - larger.to_bits();
    let (is_normal, wide) = (finite >= F16_NORMAL, finite.wrapping_sub(F16_BIAS));
    let rounded = match noise {
        None if is_normal => (wide + 0xfff + (wide >> 13 & 1)) >> 13,
        None => shifted(0.5),
        Some(noise) => {
            ((noise >> 19) + if is_normal { wide } else { shifted(f32::from_bits(F16_NORMAL)) }) >> 13
        }
    };
    let half = if magnitude < INFINITY { rounded } else { 0x7c00 | u32::from(magnitude > INFINITY) << 9 };
    (half | value.to_bits() >> 16 & 0x8000) as u16
}

/// An int8 row's 256 levels, evenly spaced from its least value to its greatest.
#[derive(Clone, Copy)]
#[repr(C)]
struct Scaling {
    scale: f32,
    offset: f32,
}

impl Scaling {
    #[inline(always)]
    fn of(row: &[f32]) -> Self {
        // As integers in the floats' order, whose minimum and maximum vectorize.
        let flip = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
        let ordered = row.iter().map(|value| flip(value.to_bits() as i32));
        let (least, greatest) =
            ordered.fold((i32::MAX, i32::MIN), |(low, high), it| (low.min(it), high.max(it)));
        let [least, greatest] = [least, greatest].map(|bits| f32::from_bits(flip(bits) as u32));
        Self { scale: (greatest - least) / 255.0, offset: least }
    }

    #[inline(always)]
    fn level(self, value: f32) -> u8 {
        let level = if self.scale > 0.0 { (value - self.offset) / self.scale } else { 0.0 };
        // Adding 2^23 rounds to the nearest whole number, and leaves it in the low bits.
        (if level < 255.0 { level } else { 255.0 } + 8_388_608.0).to_bits() as u8
    }
}

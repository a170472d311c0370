//! An array in a file, read a run of rows at a time.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use recore_engine::key_of_text;

/// About the most bytes of strings that are read at a time.
const TEXT_BYTES: usize = 1 << 20;

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    F16,
    Bf16,
    F32,
    F64,
    /// Of 1, 2, 4 or 8 bytes.
    Integer {
        bytes: usize,
        is_signed: bool,
    },
    /// NumPy's strings, padded with zeros to `len` units: bytes, or code points of 4 bytes.
    Text {
        len: usize,
        unit: usize,
    },
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
            Self::Integer { bytes, .. } => bytes,
            Self::Text { len, unit } => len * unit,
        }
    }

    fn is_float(self) -> bool {
        !matches!(self, Self::Integer { .. } | Self::Text { .. })
    }
}

/// Where an array lies in its file, and how.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub element: Element,
    pub shape: Vec<u64>,
    pub offset: u64,
    pub is_big_endian: bool,
    pub is_column_major: bool,
    /// The file in a zip archive that it is in.
    pub member: Option<String>,
}

/// An array with the file that has its bytes as they are.
pub struct ArrayFile {
    pub(super) file: File,
    pub(super) array: Array,
}

impl Array {
    /// Its rows and width, if it is a matrix of floats.
    pub fn as_matrix(&self, what: &str) -> Result<(u64, u64)> {
        let &[rows, width] = &self.shape[..] else {
            bail!("{what} must be a matrix, not of shape {:?}", self.shape)
        };
        ensure!(self.element.is_float(), "{what} must be f16, bf16, f32 or f64, not integers or strings");
        Ok((rows, width))
    }

    /// Whether it has an integer or a string for each of `rows`, as a vector or a single column.
    pub fn could_be_keys(&self, rows: u64) -> bool {
        !self.element.is_float() && (self.shape == [rows] || self.shape == [rows, 1])
    }

    /// Checks that it is a key for each of `rows`.
    pub fn check_keys(&self, rows: u64) -> Result<()> {
        ensure!(!self.element.is_float(), "keys must be integers or strings, not floats");
        ensure!(self.could_be_keys(rows), "the keys have shape {:?}, but there are {rows} rows", self.shape);
        Ok(())
    }
}

impl ArrayFile {
    /// Some of a vector of integers, or the hashes of some of its strings.
    pub fn keys(&self, range: Range<u64>) -> Result<Vec<u64>> {
        let Element::Text { len, unit } = self.array.element else { return self.integers(range) };
        let (at_once, mut keys) = (TEXT_BYTES.div_ceil(len * unit), Vec::new());
        for start in range.clone().step_by(at_once) {
            let strings = self.read(start..range.end.min(start + at_once as u64))?;
            for (row, padded) in (start..).zip(strings.chunks(len * unit)) {
                let used =
                    padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| (last / unit + 1) * unit);
                if unit == 1 {
                    keys.push(key_of_text(&padded[..used]));
                    continue;
                }
                let characters =
                    padded[..used].as_chunks().0.iter().map(|&it| char::from_u32(u32::from_le_bytes(it)));
                let text = characters
                    .collect::<Option<String>>()
                    .with_context(|| format!("row {row} is not Unicode"))?;
                keys.push(key_of_text(text.as_bytes()));
            }
        }
        Ok(keys)
    }

    /// Some of a vector of integers. A negative one wraps, so -1 is 2^64-1 at any size.
    pub fn integers(&self, range: Range<u64>) -> Result<Vec<u64>> {
        let Element::Integer { bytes, is_signed } = self.array.element else {
            bail!("it has no integers where they belong")
        };
        let widen = |key: &[u8]| {
            let mut wide = [if is_signed && key[bytes - 1] >= 0x80 { 0xff } else { 0 }; 8];
            wide[..bytes].copy_from_slice(key);
            u64::from_le_bytes(wide)
        };
        Ok(self.read(range)?.chunks_exact(bytes).map(widen).collect())
    }

    /// Some rows of a matrix of floats, one after another.
    pub fn rows(&self, range: Range<u64>) -> Result<Vec<f32>> {
        let (rows, width) = self.array.as_matrix("rows")?;
        if !self.array.is_column_major {
            return self.floats(range.start * width..range.end * width);
        }
        let mut all = vec![0.0; ((range.end - range.start) * width) as usize];
        for column in 0..width {
            let values = self.floats(column * rows + range.start..column * rows + range.end)?;
            all.chunks_exact_mut(width as usize).zip(values).for_each(|(row, it)| row[column as usize] = it);
        }
        Ok(all)
    }

    fn floats(&self, elements: Range<u64>) -> Result<Vec<f32>> {
        fn each<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().copied().map(convert).collect()
        }
        let bytes = self.read(elements)?;
        Ok(match self.array.element {
            Element::F16 => each(&bytes, |it| f16::from_le_bytes(it).to_f32()),
            Element::Bf16 => each(&bytes, |it| bf16::from_le_bytes(it).to_f32()),
            Element::F32 => each(&bytes, f32::from_le_bytes),
            Element::F64 => {
                let mut values = bytes.as_chunks().0.iter().copied().map(f64::from_le_bytes);
                if let Some(value) = values.find(|&it| it.is_finite() && (it as f32).is_infinite()) {
                    bail!("it holds {value:e}, which is too large for float32");
                }
                each(&bytes, |it| f64::from_le_bytes(it) as f32)
            }
            Element::Integer { .. } | Element::Text { .. } => bail!("rows must be floats"),
        })
    }

    /// The elements' bytes, little-endian.
    fn read(&self, elements: Range<u64>) -> Result<Vec<u8>> {
        let size = self.array.element.bytes();
        let mut bytes = vec![0; (elements.end - elements.start) as usize * size];
        self.file.read_exact_at(&mut bytes, self.array.offset + elements.start * size as u64)?;
        if self.array.is_big_endian {
            let unit = if let Element::Text { unit, .. } = self.array.element { unit } else { size };
            bytes.chunks_exact_mut(unit).for_each(<[u8]>::reverse);
        }
        Ok(bytes)
    }
}

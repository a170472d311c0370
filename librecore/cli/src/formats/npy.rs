//! NumPy's .npy: a mark, a version, a length, a Python dict of `descr`, `fortran_order` and `shape`, then data.
//!
//! The dict of a plain array does not nest, so this parser has no recursion for a file to exhaust.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

use super::array::{Array, Element};
use super::header::{check_size, read_header};

pub const MARK: &[u8] = b"\x93NUMPY";
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_DIMENSIONS: usize = 64;
const MAX_STRING_LENGTH: usize = 1 << 16;
const ALIGNMENT: usize = 64;

/// The header of a version 1 file. `descr` is a type such as `<f4`.
pub fn header(descr: &str, shape: &[u64]) -> Vec<u8> {
    let shape: String = shape.iter().map(|length| format!("{length},")).collect();
    let dict = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape})}}");
    let before = MARK.len() + 4;
    let length = (before + dict.len() + 1).next_multiple_of(ALIGNMENT) - before;
    [MARK, &[1, 0], &(length as u16).to_le_bytes(), format!("{dict:0$}\n", length - 1).as_bytes()].concat()
}

/// The array of a file of `size` bytes.
pub fn parse(file: &mut impl Read, size: u64) -> Result<Array> {
    let (mut start, mut length) = ([0; 8], [0; 4]);
    file.read_exact(&mut start).context("it is cut short")?;
    ensure!(start.starts_with(MARK), "it is no .npy file");
    let length_bytes = match start[6..] {
        [1, 0] => 2,
        [2 | 3, 0] => 4,
        _ => bail!("it is .npy version {}.{}, and only 1.0, 2.0 and 3.0 are known", start[6], start[7]),
    };
    file.read_exact(&mut length[..length_bytes]).context("it is cut short")?;
    let (at, length) = (8 + length_bytes as u64, u64::from(u32::from_le_bytes(length)));
    let header = read_header(file, at, length, MAX_HEADER_BYTES, size)?;
    let array = Text(&String::from_utf8_lossy(&header)).array(at + length)?;
    let bytes = array.shape.iter().try_fold(array.element.bytes() as u64, |bytes, &it| bytes.checked_mul(it));
    let bytes = bytes.with_context(|| format!("its shape {:?} is impossibly large", array.shape))?;
    check_size(size, u128::from(array.offset) + u128::from(bytes))?;
    Ok(array)
}

/// Also says whether it is big-endian.
fn element(descr: &str) -> Result<(Element, bool)> {
    let code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    let element = match code.as_bytes() {
        b"f2" => Element::F16,
        b"f4" => Element::F32,
        b"f8" => Element::F64,
        &[kind @ (b'i' | b'u'), bytes @ (b'1' | b'2' | b'4' | b'8')] => {
            Element::Integer { bytes: (bytes - b'0').into(), is_signed: kind == b'i' }
        }
        &[kind @ (b'S' | b'U'), ..] => {
            let len = code[1..].parse().ok().filter(|len| (1..=MAX_STRING_LENGTH).contains(len));
            let len =
                len.with_context(|| format!("its strings must have 1 to {MAX_STRING_LENGTH} characters"))?;
            Element::Text { len, unit: if kind == b'U' { 4 } else { 1 } }
        }
        [b'O', ..] => bail!("it holds pickled Python objects; save an array of numbers, or one of dtype=str"),
        b"V2" => bail!("its type is two raw bytes, as .npy has no bfloat16; use float32 or safetensors"),
        _ => bail!("its type {descr:.20} is not an integer, a string, float16, float32 or float64"),
    };
    Ok((element, descr.starts_with('>')))
}

/// What is left of a header.
struct Text<'a>(&'a str);

impl<'a> Text<'a> {
    fn array(mut self, offset: u64) -> Result<Array> {
        let (mut descr, mut order, mut shape) = (None, None, None);
        self.expect("{")?;
        self.items("}", |text| {
            let key = text.string()?;
            text.expect(":")?;
            let is_repeated = match key {
                "descr" if text.eat("[") => bail!("it holds records; save each field as an array of its own"),
                "descr" => descr.replace(text.string()?).is_some(),
                "fortran_order" => order.replace(text.boolean()?).is_some(),
                "shape" => shape.replace(text.shape()?).is_some(),
                _ => bail!("its header is malformed: it has the unknown key {key:.20}"),
            };
            ensure!(!is_repeated, "its header is malformed: it has {key} twice");
            Ok(())
        })?;
        ensure!(self.0.trim().is_empty(), self.lacks("the end"));
        let (Some(descr), Some(is_column_major), Some(shape)) = (descr, order, shape) else {
            bail!("its header is malformed: it needs descr, fortran_order and shape")
        };
        let (element, is_big_endian) = element(descr)?;
        Ok(Array { element, shape, offset, is_big_endian, is_column_major, member: None })
    }

    /// Items with commas between them, and perhaps after them, up to `end`.
    fn items(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        while !self.eat(end) {
            item(self)?;
            if !self.eat(",") {
                return self.expect(end);
            }
        }
        Ok(())
    }

    fn shape(&mut self) -> Result<Vec<u64>> {
        let mut shape = Vec::new();
        self.expect("(")?;
        self.items(")", |text| {
            let rest = text.0.trim_start_matches(|it: char| it.is_ascii_digit());
            let length = text.0[..text.0.len() - rest.len()].parse().ok();
            shape.push(length.with_context(|| text.lacks("a length"))?);
            ensure!(shape.len() <= MAX_DIMENSIONS, "it has more than {MAX_DIMENSIONS} dimensions");
            // Python 2 marked its long integers.
            text.0 = rest.strip_prefix('L').unwrap_or(rest);
            Ok(())
        })?;
        Ok(shape)
    }

    fn boolean(&mut self) -> Result<bool> {
        if self.eat("True") { Ok(true) } else { self.expect("False").map(|()| false) }
    }

    fn string(&mut self) -> Result<&'a str> {
        let quoted =
            ["'", "\""].into_iter().find(|quote| self.eat(quote)).and_then(|it| self.0.split_once(it));
        let (string, rest) = quoted.with_context(|| self.lacks("a string"))?;
        self.0 = rest;
        Ok(string)
    }

    /// Passes white space, and then `token` if that is next.
    fn eat(&mut self, token: &str) -> bool {
        self.0 = self.0.trim_start();
        self.0.strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.eat(token), self.lacks(token));
        Ok(())
    }

    fn lacks(&self, what: &str) -> String {
        format!("its header is malformed: expected {what} at `{:.20}`", self.0.trim())
    }
}

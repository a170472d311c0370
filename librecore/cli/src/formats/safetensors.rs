//! safetensors: a length, a JSON header, then data. The `safetensors` crate wants a whole file in memory, so
//! it handles only the header, in which it checks that the tensors tile the data.

use std::collections::HashMap;
use std::io::Read;

use anyhow::{Context, Result};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::array::{Array, Element};
use super::header::{check_size, read_header};
use super::tensors::{Tensor, Tensors};

/// Enough for 100,000 tensors. Parsed, a header can take dozens of times its size.
const MAX_HEADER_BYTES: u64 = 16 << 20;

/// All that comes before the data of these tensors, and where each starts in the file.
pub fn header(
    tensors: &[(&str, Dtype, &[u64])],
    metadata: HashMap<String, String>,
) -> Result<(Vec<u8>, Vec<u64>)> {
    let (mut listed, mut starts, mut end) = (Vec::new(), Vec::new(), 0usize);
    for &(name, dtype, shape) in tensors {
        let shape: Vec<usize> = shape.iter().map(|&length| length as usize).collect();
        let bytes = shape.iter().try_fold(dtype.bitsize() / 8, |bytes, &length| bytes.checked_mul(length));
        let start = end;
        end = bytes.and_then(|bytes| start.checked_add(bytes)).context("the table is impossibly large")?;
        listed.push((name.into(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
        starts.push(start);
    }
    let mut json = serde_json::to_vec(&Metadata::new(Some(metadata), listed)?)?;
    // Readers that map the file need its data aligned.
    json.resize(json.len().next_multiple_of(8), b' ');
    let header = [&(json.len() as u64).to_le_bytes()[..], &json].concat();
    let offsets = starts.into_iter().map(|start| (header.len() + start) as u64).collect();
    Ok((header, offsets))
}

/// The tensors of a file of `size` bytes.
pub fn parse(file: &mut impl Read, size: u64) -> Result<Tensors> {
    let mut length = [0; 8];
    file.read_exact(&mut length).context("it is cut short")?;
    let json = read_header(file, 8, u64::from_le_bytes(length), MAX_HEADER_BYTES, size)?;
    let header: Metadata = serde_json::from_slice(&json).context("its header is malformed")?;
    let data_offset = 8 + json.len() as u64;
    check_size(size, u128::from(data_offset) + header.data_len() as u128)?;
    let mut infos = Vec::from_iter(header.tensors());
    infos.sort_by_key(|(_, info)| info.data_offsets);
    let all =
        infos.into_iter().map(|(name, info)| Tensor { name, array: array(info, data_offset) }).collect();
    Ok(Tensors { all, metadata: header.metadata().clone().unwrap_or_default() })
}

fn array(info: &TensorInfo, data_offset: u64) -> Result<Array, String> {
    let integer = |is_signed| Element::Integer { bytes: info.dtype.bitsize() / 8, is_signed };
    let element = match info.dtype {
        Dtype::F16 => Element::F16,
        Dtype::BF16 => Element::Bf16,
        Dtype::F32 => Element::F32,
        Dtype::F64 => Element::F64,
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => integer(true),
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => integer(false),
        other => return Err(format!("it has type {other}, which is not an integer, F16, BF16, F32 or F64")),
    };
    let shape = info.shape.iter().map(|&length| length as u64).collect();
    let offset = data_offset + info.data_offsets.0 as u64;
    Ok(Array { element, shape, offset, is_big_endian: false, is_column_major: false, member: None })
}

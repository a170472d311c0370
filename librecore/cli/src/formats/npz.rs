//! NumPy's .npz: a zip archive of .npy files.

use std::fs::File;
use std::io::{self, Read, Seek};

use anyhow::{Context, Result, ensure};
use zip::{CompressionMethod, ZipArchive};

use super::array::Array;
use super::npy;
use super::tensors::{Tensor, Tensors};

fn archive<R: Read + Seek>(file: R) -> Result<ZipArchive<R>> {
    ZipArchive::new(file).context("it is a zip archive that is cut short or damaged")
}

fn members(archive: &ZipArchive<impl Read + Seek>) -> Result<Vec<String>> {
    archive.file_names().map(|name| Ok(name?.into_owned())).collect()
}

/// Whether `torch.save` made it.
pub fn is_pytorchs(file: impl Read + Seek) -> Result<bool> {
    Ok(members(&archive(file)?)?.iter().any(|name| name.ends_with("/data.pkl")))
}

/// Each array's offset is within its member.
pub fn parse(file: impl Read + Seek) -> Result<Tensors> {
    let (mut archive, mut tensors) = (archive(file)?, Tensors::default());
    for member in members(&archive)? {
        let Some(name) = member.strip_suffix(".npy").map(String::from) else { continue };
        let mut bytes = archive.by_name(&member).with_context(|| format!("cannot read {member:?} in it"))?;
        let size = bytes.size();
        let array = npy::parse(&mut bytes, size).map(|array| Array { member: Some(member.clone()), ..array });
        tensors.all.push(Tensor { name, array: array.map_err(|cause| format!("{cause:#}")) });
    }
    ensure!(!tensors.all.is_empty(), "it is a zip archive with no .npy file; unpack it first");
    Ok(tensors)
}

/// A file that has the member's bytes, which have been checked, and their offset there.
pub fn unpack(file: &File, member: &str) -> Result<(File, u64)> {
    let mut archive = archive(file)?;
    let bytes = archive.by_name(member)?;
    let (size, start) =
        (bytes.size(), bytes.data_start().filter(|_| bytes.compression() == CompressionMethod::Stored));
    // One byte more, so that it meets the member's end, where its checksum is compared.
    let mut bytes = bytes.take(size.saturating_add(1));
    let (file, copied) = match start {
        Some(_) => (file.try_clone()?, io::copy(&mut bytes, &mut io::sink())),
        None => {
            let mut file = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
            let copied = io::copy(&mut bytes, &mut file);
            (file, copied)
        }
    };
    let copied = copied.with_context(|| format!("cannot unpack {member:?}"))?;
    ensure!(copied == size, "{member:?} is damaged: it has {copied} bytes, not {size}");
    Ok((file, start.unwrap_or(0)))
}

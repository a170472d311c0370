//! The files that tables are imported from and exported to.
//!
//! A parser returns only arrays that lie wholly within the file, so later arithmetic on them cannot overflow.

mod array;
pub mod batches;
#[cfg(test)]
mod fuzz;
mod header;
pub mod npy;
mod npz;
pub mod pytorch;
#[cfg(test)]
#[path = "../../../../tests/rust/rounds.rs"]
mod rounds;
pub mod safetensors;
mod tensors;
pub mod vectors;

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use rustix::fs::{Mode, OFlags};

pub use array::{Array, ArrayFile};
use batches::Container;
pub use tensors::Tensors;

/// What a file's start says.
pub enum Header {
    Npy(Array),
    Tensors(Tensors),
    Batches(Container),
    PyTorch,
    /// Or else nothing that is known.
    Text,
}

/// Tells the format by the first bytes, whatever the file's name.
pub fn open(path: &Path) -> Result<(File, Header)> {
    // Opening a FIFO would otherwise wait for its writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let found = file.metadata()?;
    ensure!(!found.is_dir(), "it is a directory, with no .parquet or .arrow file in it");
    ensure!(found.is_file(), "it is not a regular file; save it to disk first");
    let header = parse(&mut file, found.len())?;
    file.rewind()?;
    Ok((file, header))
}

/// Makes one of a file's arrays ready to be read.
pub fn open_array(file: &File, array: &Array) -> Result<ArrayFile> {
    let (file, start) = match &array.member {
        Some(member) => npz::unpack(file, member)?,
        None => (file.try_clone()?, 0),
    };
    Ok(ArrayFile { file, array: Array { offset: start + array.offset, ..array.clone() } })
}

fn parse(file: &mut (impl Read + Seek), size: u64) -> Result<Header> {
    let mut start = Vec::new();
    file.take(16).read_to_end(&mut start)?;
    file.rewind()?;
    match &start[..] {
        [] => bail!("it is empty"),
        start if start.starts_with(npy::MARK) => npy::parse(file, size).map(Header::Npy),
        // Before pickles: the length of a safetensors header may begin with their mark.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::parse(file, size).map(Header::Tensors),
        start if start.starts_with(pytorch::PICKLE_MARK) => Ok(Header::PyTorch),
        [b'P', b'K', 3 | 5, 4 | 6, ..] if npz::is_pytorchs(&mut *file)? => Ok(Header::PyTorch),
        [b'P', b'K', 3 | 5, 4 | 6, ..] => npz::parse(file).map(Header::Tensors),
        [b'P', b'A', b'R', b'1', next, ..] if !b" \t".contains(next) => {
            Ok(Header::Batches(Container::Parquet))
        }
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] => Ok(Header::Batches(Container::ArrowFile)),
        [0xff, 0xff, 0xff, 0xff, ..] => Ok(Header::Batches(Container::ArrowStream)),
        start if start.starts_with(&recore_frozen::MARK) => {
            bail!("it is a frozen file; export its table first")
        }
        [0x1f, 0x8b, ..] => bail!("it is gzipped, and an import reads its rows in place; unpack it first"),
        [0x80, 2..=5, ..] => {
            bail!("it is a pickle, which only running it can read; save the array with numpy.save")
        }
        b"version https://" => bail!("it is a Git LFS pointer; fetch the real file with `git lfs pull`"),
        _ => Ok(Header::Text),
    }
}

//! The files that tables are imported from and exported to.
//!
//! A parser returns only arrays that lie wholly within the file, so later arithmetic on them cannot overflow.

mod array;
#[cfg(test)]
mod fuzz;
mod header;
pub mod npy;
#[cfg(test)]
#[path = "../../../../tests/rust/rounds.rs"]
mod rounds;
pub mod safetensors;

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use rustix::fs::{Mode, OFlags};

pub use array::Array;

/// What a file's header says.
pub enum Header {
    Npy(Array),
    Safetensors(safetensors::Tensors),
}

/// Tells the format by the first bytes, whatever the file's name.
pub fn open(path: &Path) -> Result<(File, Header)> {
    // Opening a FIFO would otherwise wait for its writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let found = file.metadata()?;
    ensure!(!found.is_dir(), "it is a directory");
    ensure!(found.is_file(), "it is not a regular file; save it to disk first");
    let header = parse(&mut file, found.len())?;
    Ok((file, header))
}

fn parse(file: &mut (impl Read + Seek), size: u64) -> Result<Header> {
    let mut start = Vec::new();
    file.take(16).read_to_end(&mut start)?;
    file.rewind()?;
    const ADVICE: &str = "load it in Python, and save the array with numpy.save or safetensors";
    match &start[..] {
        [] => bail!("it is empty"),
        start if start.starts_with(npy::MARK) => npy::parse(file, size).map(Header::Npy),
        // Before pickles: the length of a safetensors header may begin with their mark.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::parse(file, size).map(Header::Safetensors),
        [b'P', b'K', 3 | 5, 4 | 6, ..] => bail!("it is a zip archive, as .npz and .pt files are; {ADVICE}"),
        [0x1f, 0x8b, ..] => bail!("it is gzipped, and an import reads its rows in place; unpack it first"),
        [0x80, 2..=5, ..] => bail!("it is a pickle, which only running it can read; {ADVICE}"),
        b"version https://" => bail!("it is a Git LFS pointer; fetch the real file with `git lfs pull`"),
        _ => bail!("it is neither a safetensors nor an .npy file"),
    }
}

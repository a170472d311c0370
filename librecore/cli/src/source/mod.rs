//! The keys, rows and optimizer state that one file gives an import.

mod arrays;
mod chunks;
mod columns;
mod range_index;
mod words;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use recore_engine::MAX_WIDTH;

use crate::formats::batches::BatchFile;
use crate::formats::{self, Header};
use crate::inputs::Input;
use arrays::Arrays;
pub use arrays::RowReader;
pub use chunks::{Choice, Chunk, KeyType, Shape, Source};
use columns::Columns;
use words::Words;

pub fn open(input: &Input, choice: &Choice) -> Result<Box<dyn Source>> {
    let (file, header) = formats::open(&input.path)?;
    let source: Box<dyn Source> = match header {
        Header::Text => Box::new(Words::open(file, choice)?),
        _ if choice.key_type.is_some() => {
            bail!("--key-type is for text files; this one's keys have their own type")
        }
        Header::Npy(rows) => Box::new(Arrays::of_npy(file, rows, choice)?),
        Header::Tensors(tensors) => Box::new(Arrays::of_tensors(file, &tensors, choice)?),
        Header::Batches(container) => {
            Box::new(Columns::open(BatchFile::open(file, container)?, input, choice)?)
        }
        Header::PyTorch => bail!("it has changed since the import began"),
    };
    source.shape().width.map_or(Ok(()), check_width).map(|()| source)
}

/// For a file whose rows can be read in any order, and which needs no choice.
pub fn open_matrix(path: &Path) -> Result<RowReader> {
    let arrays = match formats::open(path)? {
        (file, Header::Npy(rows)) => Arrays::of_npy(file, rows, &Choice::default())?,
        (file, Header::Tensors(tensors)) => Arrays::of_tensors(file, &tensors, &Choice::default())?,
        _ => bail!("it is neither a safetensors nor a NumPy file"),
    };
    arrays.reader().and_then(|reader| check_width(reader.shape.1).map(|()| reader))
}

fn check_width(width: u64) -> Result<()> {
    ensure!(
        (1..=MAX_WIDTH as u64).contains(&width),
        "its rows have width {width}, and a table's is from 1 to {MAX_WIDTH}"
    );
    Ok(())
}

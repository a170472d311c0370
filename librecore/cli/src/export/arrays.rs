//! A table as safetensors or .npy. Its row count is known, so each array has its offset before any row is read.

use anyhow::{Result, bail, ensure};
use recore_engine::{Backend, Description, Keys, Lookup, MatrixMut, Missing, SavedRows};
use recore_frozen::SourceTable;
use safetensors::Dtype;

use super::rows::read;
use crate::formats::{self, npy};
use crate::origin::{KEYS, Origin, ROWS, STATE};
use crate::output::Output;
use crate::store::{CHUNK_BYTES, in_memory};
use crate::terminal::{Usage, count, progress};

/// What `torch.nn.Embedding` calls its matrix.
const WEIGHT: &str = "weight";

/// Unless `--rows` asks for it, a dense matrix of more bytes than this needs a real row in every so many.
const SMALL_MATRIX_BYTES: u128 = 1 << 30;
const SPARSEST: u128 = 100;

/// Writes rows of one array of a file.
#[derive(Clone, Copy)]
struct ArrayWriter<'a> {
    output: &'a Output,
    offset: u64,
    width: usize,
}

impl ArrayWriter<'_> {
    fn put<T: bytemuck::Pod>(self, first_row: u64, values: &[T]) -> Result<()> {
        self.output.write_at(values, self.offset + first_row * (self.width * size_of::<T>()) as u64)
    }
}

/// `rows` is the matrix's length, if that was asked for.
pub fn write_dense(table: &SourceTable, output: &Output, rows: Option<u64>, is_npy: bool) -> Result<u64> {
    let (description, length) = (&table.description, dense_length(table, rows)?);
    let width = description.width;
    output.check_space(u128::from(length) * 4 * width as u128)?;
    let shape = [length, width as u64];
    let header = if is_npy {
        npy::header("<f4", &shape)
    } else {
        formats::safetensors::header(&[(WEIGHT, Dtype::F32, &shape)], Origin::metadata(description)?)?.0
    };
    output.write_at(&header, 0)?;
    let matrix = ArrayWriter { output, offset: header.len() as u64, width };
    if length > table.row_count {
        write_initial_rows(description, matrix, length)?;
    }
    let mut run = Vec::new();
    read(table, "exporting", |SavedRows { keys, rows, .. }| {
        // Neighbouring keys go in one write.
        let mut sorted: Vec<_> = keys.iter().copied().zip(rows.chunks_exact(width)).collect();
        sorted.sort_unstable_by_key(|&(key, _)| key);
        sorted.chunk_by(|one, next| one.0 + 1 == next.0).try_for_each(|neighbours| {
            run.clear();
            neighbours.iter().for_each(|(_, row)| run.extend_from_slice(row));
            matrix.put(neighbours[0].0, &run)
        })
    })?;
    Ok(length)
}

/// A length that is above every key.
fn dense_length(table: &SourceTable, asked: Option<u64>) -> Result<u64> {
    let mut largest = None;
    read(table, "reading keys", |batch| {
        largest = largest.max(batch.keys.iter().copied().max());
        Ok(())
    })?;
    let Some(key) = largest else { return Ok(asked.unwrap_or(0)) };
    let (name, rows, length) = (&table.description.name, table.row_count, u128::from(key) + 1);
    let is_small = length * 4 * table.description.width as u128 <= SMALL_MATRIX_BYTES;
    match asked {
        _ if key.cast_signed() < 0 => bail!(
            "table {name:?} has key {key} ({} as int64), which no matrix has a row for; leave out --dense",
            key.cast_signed()
        ),
        Some(asked) if key >= asked => {
            bail!("table {name:?} has key {key}, which is out of range for --rows {asked}")
        }
        Some(asked) => Ok(asked),
        None if is_small || length <= u128::from(rows) * SPARSEST => Ok(key + 1),
        None => bail!(
            "table {name:?} has only {} but a key of {key}, so its matrix would be huge and nearly empty; \
             leave out --dense, or insist with --rows {length}",
            count(rows, "row")
        ),
    }
}

pub fn write_npy(table: &SourceTable, rows: &Output, keys: &Output) -> Result<u64> {
    ensure!(rows.path != keys.path, Usage("FILE and --keys must be different files"));
    let (count, width) = (table.row_count, table.description.width);
    let start = |output, header: Vec<u8>, width, value_bytes: usize| {
        let array = ArrayWriter { output, offset: header.len() as u64, width };
        output.check_space(u128::from(count) * (width * value_bytes) as u128)?;
        output.write_at(&header, 0).map(|()| array)
    };
    let keys = start(keys, npy::header("<i8", &[count]), 1, 8)?;
    let rows = start(rows, npy::header("<f4", &[count, width as u64]), width, 4)?;
    write_keyed(table, keys, rows, None)
}

pub fn write_safetensors(table: &SourceTable, output: &Output, with_state: bool) -> Result<u64> {
    let (description, count) = (&table.description, table.row_count);
    let (width, state_width) = (description.width, if with_state { description.state_width() } else { 0 });
    output.check_space(u128::from(count) * (8 + 4 * (width + state_width)) as u128)?;
    let shapes = ([count], [count, width as u64], [count, state_width as u64]);
    let mut tensors = vec![(KEYS, Dtype::I64, &shapes.0[..]), (ROWS, Dtype::F32, &shapes.1)];
    tensors.extend(with_state.then_some((STATE, Dtype::F32, &shapes.2[..])));
    let (header, offsets) = formats::safetensors::header(&tensors, Origin::metadata(description)?)?;
    output.write_at(&header, 0)?;
    let array = |at: usize, width| ArrayWriter { output, offset: offsets[at], width };
    write_keyed(table, array(0, 1), array(1, width), with_state.then(|| array(2, state_width)))
}

fn write_keyed(
    table: &SourceTable,
    keys: ArrayWriter,
    rows: ArrayWriter,
    state: Option<ArrayWriter>,
) -> Result<u64> {
    let mut done = 0;
    read(table, "exporting", |batch| {
        keys.put(done, batch.keys)?;
        rows.put(done, batch.rows)?;
        state.map_or(Ok(()), |state| state.put(done, batch.state))?;
        done += batch.keys.len() as u64;
        Ok(())
    })?;
    Ok(done)
}

/// Fills the matrix with what an empty table of the same settings reads as.
fn write_initial_rows(description: &Description, matrix: ArrayWriter, length: u64) -> Result<()> {
    let (engine, width, bar) = (in_memory()?, description.width, progress("filling", length));
    let empty = engine.create_table(&description.name, width, description.schema.settings.into(), false)?;
    let (chunk, mut rows) = (CHUNK_BYTES / (8 + 4 * width), Vec::new());
    for start in (0..length).step_by(chunk) {
        let keys: Vec<u64> = (start..length).take(chunk).collect();
        rows.resize(keys.len() * width, 0.0);
        let out = MatrixMut::new("rows", &mut rows, (keys.len(), width))?;
        let lookup = Lookup::new(empty.clone(), Keys::new(&keys, None, None)?, Missing::Initial, out)?;
        engine.lookup(vec![lookup])?;
        matrix.put(start, &rows)?;
        bar.inc(keys.len() as u64);
    }
    Ok(())
}

//! `recore export`. A checkpoint's row count is known, so each array has its offset before any row is read.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use recore_engine::{
    Backend, CheckpointReader, Description, Keys, LocalDisk, Lookup, MatrixMut, Missing, SavedRows,
    SavedTableReader,
};
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::formats::{self, npy};
use crate::output::Output;
use crate::servers::{AccessArgs, path_or_servers};
use crate::source::{KEYS, Origin, ROWS, STATE};
use crate::store::{CHUNK_BYTES, ReadArgs, in_memory};
use crate::terminal::{Usage, count, progress, say, spinner};

/// What `torch.nn.Embedding` calls its matrix.
const WEIGHT: &str = "weight";

/// Unless `--rows` asks for it, a dense matrix of more bytes than this needs a real row in every so many.
const SMALL_MATRIX_BYTES: u128 = 1 << 30;
const SPARSEST: u128 = 100;

#[derive(Args)]
#[command(mut_args(path_or_servers))]
pub struct Export {
    #[command(flatten)]
    store: ReadArgs,
    /// The table's name
    table: String,
    /// The file to write, ending in .safetensors or .npy
    file: PathBuf,
    /// For an .npy FILE, the .npy file that gets the keys
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    /// For a safetensors FILE, add the optimizer's state
    #[arg(long)]
    state: bool,
    /// Write one matrix, in which row i is key i's
    #[arg(long, conflicts_with_all = ["keys", "state"])]
    dense: bool,
    /// The dense matrix's length, in place of the largest key plus one
    #[arg(long, value_name = "N", requires = "dense")]
    rows: Option<u64>,
    /// Overwrite files that exist
    #[arg(long)]
    force: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: AccessArgs,
}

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

impl Export {
    pub fn run(self) -> Result<()> {
        let is_npy = self.is_npy()?;
        let output = Output::create(&self.file, self.force)?;
        let keys = self.keys.as_ref().map(|path| Output::create(path, self.force)).transpose()?;
        let (_download, reader) = self.open(&output)?;
        let id = reader.checkpoint().id;
        let table = reader.tables().find(|it| it.description().name == self.table).with_context(|| {
            let names: Vec<_> = reader.tables().map(|it| &it.description().name).collect();
            format!("checkpoint {id} has no table {:?}; it has {names:?}", self.table)
        })?;
        let rows = match &keys {
            Some(keys) => write_npy(table, &output, keys)?,
            None if self.dense => self.write_dense(table, &output, is_npy)?,
            None => write_safetensors(table, &output, self.state)?,
        };
        Output::finish(keys.into_iter().chain([output]).collect())?;
        if self.json {
            return say(json!({"checkpoint": id, "table": self.table, "rows": rows}).to_string());
        }
        say(format!("Exported {} of checkpoint {id} to {}.", count(rows, "row"), self.file.display()))
    }

    /// A table on servers is first downloaded, since it is read more than once and may not fit in memory.
    fn open(&self, output: &Output) -> Result<(Option<TempDir>, CheckpointReader)> {
        let Some(client) = self.access.attach(&self.store.path)? else {
            return Ok((None, self.store.unsharded_reader()?));
        };
        let (download, _spinner) = (output.scratch_directory()?, spinner("downloading"));
        let disk = || LocalDisk::new(download.path());
        client.copy_table(self.store.checkpoint.as_deref(), &self.table, disk())?;
        let reader = CheckpointReader::open(disk(), None)?;
        Ok((Some(download), reader))
    }

    /// Also checks that the flags suit the format.
    fn is_npy(&self) -> Result<bool, Usage> {
        match self.file.extension().and_then(|it| it.to_str()) {
            _ if self.rows.is_some() && !self.dense => Err(Usage("--rows is for --dense")),
            Some("npy") if self.state => Err(Usage("--state needs a .safetensors FILE")),
            Some("npy") if self.keys.is_none() && !self.dense => {
                Err(Usage("an .npy file holds one array: pass --keys KEYS.npy, or --dense"))
            }
            Some("npy") => Ok(true),
            Some("safetensors") if self.keys.is_some() => {
                Err(Usage("--keys is for an .npy FILE: a safetensors file holds its own keys"))
            }
            Some("safetensors") => Ok(false),
            _ => Err(Usage("FILE must end in .safetensors or .npy")),
        }
    }

    fn write_dense(&self, table: SavedTableReader, output: &Output, is_npy: bool) -> Result<u64> {
        let (description, length) = (table.description(), self.dense_length(table)?);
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
        if length > table.row_count() {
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
    fn dense_length(&self, table: SavedTableReader) -> Result<u64> {
        let mut largest = None;
        read(table, "reading keys", |batch| {
            largest = largest.max(batch.keys.iter().copied().max());
            Ok(())
        })?;
        let Some(key) = largest else { return Ok(self.rows.unwrap_or(0)) };
        let (name, rows, length) = (&self.table, table.row_count(), u128::from(key) + 1);
        let is_small = length * 4 * table.description().width as u128 <= SMALL_MATRIX_BYTES;
        match self.rows {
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
}

fn write_npy(table: SavedTableReader, rows: &Output, keys: &Output) -> Result<u64> {
    ensure!(rows.path != keys.path, Usage("FILE and --keys must be different files"));
    let (count, width) = (table.row_count(), table.description().width);
    let start = |output, header: Vec<u8>, width, value_bytes: usize| {
        let array = ArrayWriter { output, offset: header.len() as u64, width };
        output.check_space(u128::from(count) * (width * value_bytes) as u128)?;
        output.write_at(&header, 0).map(|()| array)
    };
    let keys = start(keys, npy::header("<i8", &[count]), 1, 8)?;
    let rows = start(rows, npy::header("<f4", &[count, width as u64]), width, 4)?;
    write_keyed(table, keys, rows, None)
}

fn write_safetensors(table: SavedTableReader, output: &Output, with_state: bool) -> Result<u64> {
    let (description, count) = (table.description(), table.row_count());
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
    table: SavedTableReader,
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

fn read(
    table: SavedTableReader,
    verb: &'static str,
    mut take: impl FnMut(SavedRows) -> Result<()>,
) -> Result<()> {
    let bar = progress(verb, table.row_count());
    table.read(|batch| {
        bar.inc(batch.keys.len() as u64);
        take(batch)
    })
}

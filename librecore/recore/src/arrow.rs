//! A table as a stream of Arrow batches, and a stream of Arrow strings as keys.

use arrow_array::{ArrayReader, RecordBatch, RecordBatchReader};
use arrow_schema::{ArrowError, SchemaRef};
use recore_arrow::{batch_of, is_text, schema_of, write_keys};
use recore_common::{Error, Result, contain_panic, error, require};
use recore_engine::{SavedRows, Scan};

use crate::process::exit;
use crate::process::fork::Generation;
use crate::store::OpenTable;

const BATCH_BYTES: usize = 4 << 20;

pub struct TableBatches {
    /// A forked child leaks it, as it does its parent's handles.
    table: Option<OpenTable>,
    born: Generation,
    scan: Scan,
    schema: SchemaRef,
    keys: Vec<u64>,
    rows: Vec<f32>,
}

impl TableBatches {
    pub fn new(table: OpenTable) -> Result<Self> {
        let (scan, width) = (Scan::new(table.check_alive()?.clone()), table.handle().width());
        let most = BATCH_BYTES / (8 + 4 * width);
        let (keys, rows, schema) = (vec![0; most], vec![0.0; most * width], schema_of(width, 0).into());
        Ok(Self { table: Some(table), born: Generation::current(), scan, schema, keys, rows })
    }

    fn read(&mut self) -> Result<Option<RecordBatch>> {
        self.born.check()?;
        let table = self.table.as_ref().expect("it is there until this is dropped");
        let count = self.scan.next(table.store().enter()?, &mut self.keys, &mut self.rows, None)?;
        let (keys, rows) = (&self.keys[..count], &self.rows[..count * table.handle().width()]);
        Ok((count > 0).then(|| batch_of(&self.schema, SavedRows { keys, rows, state: &[] })))
    }
}

impl Iterator for TableBatches {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let batch = exit::as_call(|| contain_panic(|| self.read()));
        batch
            .map_err(|cause| ArrowError::ExternalError(cause.message.replace('\0', "\\0").into()))
            .transpose()
    }
}

impl RecordBatchReader for TableBatches {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

impl Drop for TableBatches {
    fn drop(&mut self) {
        std::mem::forget(self.table.take_if(|_| !self.born.is_current()));
    }
}

pub fn unreadable(cause: ArrowError) -> Error {
    error!(InvalidArgument, "the Arrow stream cannot be read: {cause}")
}

pub fn hash_all(arrays: impl ArrayReader, keys: &mut [u64]) -> Result<()> {
    let (kind, mut done) = (arrays.field().data_type().clone(), 0);
    require!(is_text(&kind) || keys.is_empty(), "only strings and bytes are hashed; got {kind}");
    for array in arrays {
        let array = array.map_err(unreadable)?;
        require!(array.len() <= keys.len() - done, "the stream has more than {} strings", keys.len());
        if !array.is_empty() {
            write_keys(&array, done as u64, &mut keys[done..][..array.len()])?;
        }
        done += array.len();
    }
    require!(done == keys.len(), "the stream has {done} strings, not {}", keys.len());
    Ok(())
}

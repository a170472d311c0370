//! Parquet and Arrow files, as record batches.

use std::cell::Cell;
use std::fs::File;
use std::io::{BufReader, Seek};
use std::os::unix::fs::FileExt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use anyhow::{Context, Result, anyhow, ensure};
use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::SchemaRef;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

/// What an Arrow stream ends with.
const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

#[derive(Clone, Copy, PartialEq)]
pub enum Container {
    Parquet,
    /// Also called Feather.
    ArrowFile,
    ArrowStream,
}

pub struct BatchFile {
    file: File,
    container: Container,
    pub schema: SchemaRef,
    /// Only Parquet states it.
    pub rows: Option<u64>,
}

impl BatchFile {
    pub fn open(file: File, container: Container) -> Result<Self> {
        if container == Container::ArrowStream {
            let mut end = [0; 8];
            file.read_exact_at(&mut end, file.metadata()?.len().saturating_sub(8))
                .context("it is cut short")?;
            ensure!(end == END_OF_STREAM, "it is an Arrow stream that is cut short, or was never closed");
        }
        let (schema, rows) = decode(|| match container {
            Container::Parquet => {
                let builder = ParquetRecordBatchReaderBuilder::try_new(file.try_clone()?)?;
                Ok((
                    builder.schema().clone(),
                    Some(builder.metadata().file_metadata().num_rows().try_into()?),
                ))
            }
            _ => Ok((open_arrow(&file, container, None)?.schema(), None)),
        })?;
        Ok(Self { file, container, schema, rows })
    }

    /// Those columns, which are in order. An Arrow file's batches are as it was written, whatever `at_once` asks.
    /// Each comes with the share of the file that has then been read.
    pub fn read(
        &self,
        columns: &[usize],
        at_once: usize,
    ) -> Result<impl Iterator<Item = Result<(RecordBatch, f64)>>> {
        let mut batches = decode(|| match self.container {
            Container::Parquet => {
                let builder = ParquetRecordBatchReaderBuilder::try_new(self.file.try_clone()?)?;
                let mask = ProjectionMask::roots(builder.parquet_schema(), columns.iter().copied());
                Ok(Box::new(builder.with_projection(mask).with_batch_size(at_once).build()?) as _)
            }
            _ => open_arrow(&self.file, self.container, Some(columns.into())),
        })?;
        let (size, mut done) = (self.file.metadata()?.len(), 0);
        let mut next = move || {
            let Some(batch) = decode(|| Ok(batches.next().transpose()?))? else {
                let stated = self.rows.unwrap_or(done);
                ensure!(done == stated, "it is damaged: it has {done} rows, but its footer says {stated}");
                return Ok(None);
            };
            done += batch.num_rows() as u64;
            let (part, whole) =
                self.rows.map_or(((&self.file).stream_position()?, size), |rows| (done, rows));
            Ok(Some((batch, part as f64 / whole as f64)))
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }
}

fn open_arrow(
    file: &File,
    container: Container,
    columns: Option<Vec<usize>>,
) -> Result<Box<dyn RecordBatchReader>> {
    let mut file = BufReader::new(file.try_clone()?);
    file.rewind()?;
    Ok(match container {
        Container::ArrowStream => Box::new(StreamReader::try_new(file, columns)?),
        _ => Box::new(FileReader::try_new(file, columns)?),
    })
}

/// The decoders panic at some damage, which is the file's fault, and so is reported as any other.
fn decode<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    thread_local!(static IS_DECODING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| _ = (!IS_DECODING.get()).then(|| report(info))));
    });
    IS_DECODING.set(true);
    let decoded = panic::catch_unwind(AssertUnwindSafe(body));
    IS_DECODING.set(false);
    decoded
        .unwrap_or_else(|_| Err(anyhow!("a length in it is impossible")))
        .context("it is cut short or damaged")
}

//! A table as Parquet or Arrow.

use std::io::{BufWriter, Write};

use anyhow::{Context, Result};
use arrow_array::RecordBatchWriter;
use arrow_ipc::writer::FileWriter;
use arrow_schema::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use recore_arrow::{batch_of, schema_of};
use recore_frozen::SourceTable;

use super::rows::read;
use crate::origin::Origin;
use crate::output::{Output, cannot_write};

/// The writer holds one row group.
const ROW_GROUP_BYTES: usize = 32 << 20;

/// Trained floats neither repeat nor compress, so they are written plainly.
pub fn write_parquet(table: &SourceTable, output: &Output, with_state: bool) -> Result<u64> {
    let schema = prepare(table, output, with_state)?;
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_max_row_group_bytes(Some(ROW_GROUP_BYTES));
    let mut file = BufWriter::new(output.file());
    let rows = write(
        table,
        output,
        &schema,
        ArrowWriter::try_new(&mut file, schema.clone(), Some(properties.build()))?,
    )?;
    file.flush().with_context(|| cannot_write(&output.path)).map(|()| rows)
}

pub fn write_arrow(table: &SourceTable, output: &Output, with_state: bool) -> Result<u64> {
    let schema = prepare(table, output, with_state)?;
    let writer = FileWriter::try_new(output.file(), &schema).with_context(|| cannot_write(&output.path))?;
    write(table, output, &schema, writer)
}

fn prepare(table: &SourceTable, output: &Output, with_state: bool) -> Result<SchemaRef> {
    let (width, state_width) =
        (table.description.width, if with_state { table.description.state_width() } else { 0 });
    output.check_space(u128::from(table.row_count) * (8 + 4 * (width + state_width)) as u128)?;
    Ok(schema_of(width, state_width).with_metadata(Origin::metadata(&table.description)?).into())
}

fn write(
    table: &SourceTable,
    output: &Output,
    schema: &SchemaRef,
    mut writer: impl RecordBatchWriter,
) -> Result<u64> {
    let failed = || cannot_write(&output.path);
    read(table, "exporting", |rows| writer.write(&batch_of(schema, rows)).with_context(failed))?;
    writer.close().with_context(failed).map(|()| table.row_count)
}

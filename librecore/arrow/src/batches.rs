//! A table's rows as record batches.

use std::sync::Arc;

use arrow_array::{ArrayRef, FixedSizeListArray, Float32Array, Int64Array, RecordBatch};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use recore_engine::SavedRows;

/// The columns' names.
pub const KEY: &str = "key";
pub const ROW: &str = "row";
pub const STATE: &str = "optimizer_state";

/// With a `state_width` of zero, it has no column of optimizer state.
pub fn schema_of(width: usize, state_width: usize) -> Schema {
    let lists =
        [(ROW, width), (STATE, state_width)].into_iter().filter(|it| it.1 > 0).map(|(name, width)| {
            Field::new(name, DataType::new_fixed_size_list(DataType::Float32, width as i32, true), false)
        });
    Schema::new(Vec::from_iter([Field::new(KEY, DataType::Int64, false)].into_iter().chain(lists)))
}

/// `schema` is one that `schema_of` gave for these rows.
pub fn batch_of(schema: &SchemaRef, SavedRows { keys, rows, state }: SavedRows) -> RecordBatch {
    let keys = Int64Array::from_iter_values(keys.iter().map(|key| key.cast_signed()));
    let mut columns: Vec<ArrayRef> = vec![Arc::new(keys)];
    for (field, values) in schema.fields()[1..].iter().zip([rows, state]) {
        let DataType::FixedSizeList(item, width) = field.data_type() else { unreachable!("rows are lists") };
        let values = Arc::new(Float32Array::from(values.to_vec()));
        columns.push(Arc::new(FixedSizeListArray::new(item.clone(), *width, values, None)));
    }
    RecordBatch::try_new(schema.clone(), columns).expect("the columns are the schema's")
}

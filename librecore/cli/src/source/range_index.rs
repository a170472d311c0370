//! An evenly spaced pandas index, which a file holds in its metadata and in no column.

use arrow_schema::{DataType, Field, Schema};
use serde_json::Value;

pub struct RangeIndex {
    /// The column that it stands for.
    pub field: Field,
    start: i64,
    step: i64,
    pub len: u64,
}

impl RangeIndex {
    /// The index that a frame has by default does not count.
    pub fn of(schema: &Schema) -> Option<Self> {
        let pandas: Value = serde_json::from_str(schema.metadata().get("pandas")?).ok()?;
        let index = Some(&pandas["index_columns"][0]).filter(|it| it["kind"] == "range")?;
        let (start, stop, step) =
            (index["start"].as_i64()?, index["stop"].as_i64()?, index["step"].as_i64()?);
        let name = index["name"].as_str().or(((start, step) != (0, 1)).then_some("__index_level_0__"))?;
        let len = (i128::from(stop) - i128::from(start) + i128::from(step) - i128::from(step.signum()))
            .checked_div(step.into())?;
        let field = Field::new(name, DataType::Int64, false);
        schema.index_of(name).is_err().then_some(Self { field, start, step, len: len.max(0) as u64 })
    }

    pub fn key(&self, row: u64) -> u64 {
        self.start.wrapping_add(self.step.wrapping_mul(row as i64)) as u64
    }
}

//! A mutation as the log holds it: JSON, and then its arrays as they lie in memory.
//!
//! It holds the call, not the rows that came of it. Replay gives the same rows, since the calls have one order.

use bytemuck::{Pod, cast_slice, try_cast_slice};
use recore_common::{Error, Result, error, require};
use serde::{Deserialize, Serialize};

use crate::batch::{Bags, Batch, Import, Keys, Matrix, Pooling, Step, Write};
use crate::schema::{Description, PartitionSet, Schema};
use crate::storage::padding;

/// Each is the `Mutation` of that name, but `Steps`, which is an `Update` or a `Step`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// Each part has its keys, rows and any state.
    Write(Vec<WritePart>),
    /// Each batch has its keys, any offsets and weights, and its gradients.
    Steps(Vec<TableStep>),
    SkipStep {
        table: String,
    },
    Delete {
        table: String,
        keys: usize,
    },
    Clear {
        table: String,
    },
    SetSteps {
        table: String,
        steps: u64,
    },
    SetRate {
        table: String,
        lr: f64,
    },
    CreateTable(Description),
    Configure {
        table: String,
        schema: Schema,
    },
    DropTable {
        table: String,
    },
    /// It has the records.
    ImportRows {
        table: String,
        bytes: usize,
    },
    ImportCounters {
        table: String,
        partitions: PartitionSet,
        bytes: usize,
    },
    ImportCounts(Description),
}

#[derive(Serialize, Deserialize)]
pub struct WritePart {
    pub table: String,
    pub keys: KeyShape,
    pub has_state: bool,
}

/// Floats that may not be finite are held as their bits.
#[derive(Serialize, Deserialize)]
pub struct TableStep {
    pub table: String,
    pub lr: f64,
    pub bound: u64,
    /// With each one's scale.
    pub batches: Vec<(KeyShape, u32)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct KeyShape {
    count: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    padding: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bags: Option<BagShape>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct BagShape {
    offsets: usize,
    has_weights: bool,
    is_mean: bool,
}

/// It borrows the caller's arrays.
pub struct Entry<'a> {
    pub operation: Operation,
    /// In pieces, each array padded.
    pub arrays: Vec<&'a [u8]>,
}

impl From<Operation> for Entry<'_> {
    fn from(operation: Operation) -> Self {
        Self { operation, arrays: Vec::new() }
    }
}

fn push_keys<'a>(arrays: &mut Vec<&'a [u8]>, keys: &'a Keys) -> KeyShape {
    arrays.push(cast_slice(&keys.ids));
    let bags = keys.bags.as_ref().map(|Bags { offsets, weights, pooling }| {
        let weight_bytes = cast_slice(weights.as_deref().unwrap_or_default());
        arrays.extend([cast_slice(offsets), weight_bytes, padding(weight_bytes.len())]);
        BagShape {
            offsets: offsets.len(),
            has_weights: weights.is_some(),
            is_mean: *pooling == Pooling::Mean,
        }
    });
    KeyShape { count: keys.ids.len(), padding: keys.padding, bags }
}

fn push_matrix<'a>(arrays: &mut Vec<&'a [u8]>, matrix: &'a Matrix) {
    let (rows, width) = matrix.shape();
    arrays.extend(matrix.runs(0..rows).map(cast_slice).chain([padding(4 * rows * width)]));
}

impl<'a> Entry<'a> {
    pub fn write(parts: &'a [Write]) -> Self {
        let mut arrays = Vec::new();
        let part = |part: &'a Write| {
            let keys = push_keys(&mut arrays, &part.keys);
            [&part.rows].into_iter().chain(&part.state).for_each(|it| push_matrix(&mut arrays, it));
            WritePart { table: part.table.name().into(), keys, has_state: part.state.is_some() }
        };
        Self { operation: Operation::Write(parts.iter().map(part).collect()), arrays }
    }

    pub fn steps(steps: &[Step<'a>]) -> Self {
        let mut arrays = Vec::new();
        let mut batch = |batch: &&'a Batch| {
            let keys = push_keys(&mut arrays, &batch.keys);
            push_matrix(&mut arrays, &batch.grads);
            (keys, batch.scale.to_bits())
        };
        let step = |Step { table, lr, batches, bound }: &Step<'a>| {
            let batches = batches.iter().map(&mut batch).collect();
            TableStep { table: table.name().into(), lr: *lr, bound: bound.to_bits(), batches }
        };
        Self { operation: Operation::Steps(steps.iter().map(step).collect()), arrays }
    }

    pub fn delete(table: &str, keys: &'a [u64]) -> Self {
        let operation = Operation::Delete { table: table.into(), keys: keys.len() };
        Self { operation, arrays: vec![cast_slice(keys)] }
    }

    pub fn import(table: &str, import: Import<'a>) -> Self {
        let table = table.into();
        let (operation, records) = match import {
            Import::Rows(records) => (Operation::ImportRows { table, bytes: records.len() }, records),
            Import::Counters(partitions, records) => {
                (Operation::ImportCounters { table, partitions, bytes: records.len() }, records)
            }
            Import::Counts(counts) => (Operation::ImportCounts(counts.clone()), &[][..]),
        };
        Self { operation, arrays: vec![records, padding(records.len())] }
    }
}

impl Operation {
    /// What comes before the arrays.
    pub fn to_bytes(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("it has only text keys");
        [&(json.len() as u64).to_le_bytes()[..], &json, padding(json.len())].concat()
    }

    /// Whether it is how a full disk is made room on.
    pub fn frees_space(&self) -> bool {
        matches!(self, Self::Delete { .. } | Self::Clear { .. } | Self::DropTable { .. })
    }
}

/// What is left of an entry that is being read. It is aligned.
pub struct Arrays<'a>(&'a [u8]);

fn too_short() -> Error {
    error!(InvalidArgument, "it is shorter than its arrays")
}

impl<'a> Arrays<'a> {
    pub fn parse(body: &'a [u8]) -> Result<(Operation, Self)> {
        let mut arrays = Self(body);
        let json_bytes = arrays.take::<u64>(1)?[0] as usize;
        let operation = serde_json::from_slice(arrays.take(json_bytes)?);
        Ok((operation.map_err(|cause| error!(InvalidArgument, "{cause}"))?, arrays))
    }

    pub fn take<T: Pod>(&mut self, count: usize) -> Result<&'a [T]> {
        let bytes = count.checked_mul(size_of::<T>()).and_then(|len| self.0.split_off(..len));
        let bytes = bytes.ok_or_else(too_short)?;
        self.0.split_off(..padding(bytes.len()).len()).ok_or_else(too_short)?;
        try_cast_slice(bytes).map_err(|_| too_short())
    }

    pub fn keys(&mut self, shape: KeyShape) -> Result<Keys<'a>> {
        let ids = self.take(shape.count)?;
        let bags = |BagShape { offsets, has_weights, is_mean }| -> Result<Bags<'a>> {
            let offsets = self.take(offsets)?.into();
            let weights = has_weights.then(|| self.take(shape.count)).transpose()?.map(Into::into);
            Ok(Bags { offsets, weights, pooling: if is_mean { Pooling::Mean } else { Pooling::Sum } })
        };
        Keys::new(ids, shape.bags.map(bags).transpose()?, shape.padding)
    }

    pub fn matrix(&mut self, rows: usize, width: usize) -> Result<Matrix<'a>> {
        Matrix::new("rows", self.take(rows * width)?, None, (rows, width))
    }

    pub fn check_empty(self) -> Result<()> {
        require!(self.0.is_empty(), "it is longer than its arrays");
        Ok(())
    }
}

//! Sending a workload's batches to a table, and counting the bytes that they must move.

use std::sync::Arc;

use recore_common::Result;
use recore_engine::{
    Backend, Bags, Gradients, Keys, Lookup, Matrix, MatrixMut, Missing, Mutation, Pooling, TableHandle, Write,
};

use super::workload::{Generator, Workload};
use crate::model::Perceptron;

const BAG: usize = 20;

/// The least that any store would have to move.
#[derive(Default)]
pub struct Traffic {
    /// Reads and writes both count, as in STREAM.
    pub memory_bytes: usize,
    pub wire_bytes: usize,
}

/// A table, with buffers for a batch.
pub struct Calls<'a> {
    backend: &'a dyn Backend,
    table: &'a Arc<TableHandle>,
    offsets: Vec<i64>,
    input: Vec<f32>,
    output: Vec<f32>,
    model: Option<Perceptron>,
}

impl<'a> Calls<'a> {
    pub fn new(backend: &'a dyn Backend, table: &'a Arc<TableHandle>, batch: usize) -> Self {
        let offsets = (0..batch).step_by(BAG).chain([batch]).map(|offset| offset as i64).collect();
        let input: Vec<_> = (0..batch * table.width()).map(|at| (at % 201) as f32 / 100.0 - 1.0).collect();
        Self { backend, table, offsets, output: input.clone(), input, model: None }
    }

    pub fn send(&mut self, workload: Workload, batch: &Generator) -> Result<()> {
        let is_pooled = matches!(workload, Workload::Pool | Workload::Train | Workload::Step);
        let bags =
            is_pooled.then(|| Bags { offsets: (&self.offsets).into(), weights: None, pooling: Pooling::Sum });
        let (keys, width) = (Keys::new(&batch.reads, bags, None)?, self.table.width());
        let (shape, len) = ((keys.rows(), width), keys.rows() * width);
        if len > 0 {
            let out = MatrixMut::new("out", &mut self.output[..len], shape)?;
            let lookup = Lookup::new(self.table.clone(), keys.clone(), Missing::Initial, out)?;
            self.backend.lookup(vec![lookup])?;
        }
        if workload == Workload::Step {
            let model = self.model.get_or_insert_with(|| Perceptron::new(width));
            model.step(&self.output[..len], &mut self.input[..len]);
        }
        if matches!(workload, Workload::Train | Workload::Step) {
            let grads = Matrix::new("grads", &self.input[..len], None, shape)?;
            let update = Gradients::new(self.table.clone(), keys, grads)?;
            return self.backend.apply(Mutation::Update(vec![update])).map(drop);
        }
        let modified = self.input.iter_mut().zip(&self.output[..batch.modified * width]);
        modified.for_each(|(new, old)| *new = -old);
        self.write(&batch.writes)
    }

    pub fn write(&self, keys: &[u64]) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let width = self.table.width();
        let rows = Matrix::new("rows", &self.input[..keys.len() * width], None, (keys.len(), width))?;
        let write = Write::new(self.table.clone(), Keys::new(keys, None, None)?, rows, None)?;
        self.backend.apply(Mutation::Write(vec![write])).map(drop)
    }

    pub fn count(&self, workload: Workload, batch: &Generator, traffic: &mut Traffic) {
        let (keys, bags) = (batch.reads.len() + batch.writes.len(), self.offsets.len() - 1);
        // The table's rows that are read or written, the caller's, and the keys that are sent.
        let (stored, callers, keys) = match workload {
            Workload::Pool => (keys, bags, keys),
            Workload::Train | Workload::Step => (3 * keys, 2 * bags, 2 * keys),
            _ => (keys, keys, keys),
        };
        let row_bytes = self.table.width() * size_of::<f32>();
        traffic.memory_bytes += (stored + callers) * row_bytes;
        traffic.wire_bytes += callers * row_bytes + keys * size_of::<u64>();
    }
}

#[test]
fn each_workload_does_its_work_on_the_table() {
    use recore_common::Workers;
    use recore_engine::Engine;

    let store = Engine::open(&<_>::default(), Arc::new(Workers::new(1).unwrap())).unwrap();
    for (name, workload) in super::workload::WORKLOADS {
        let table = store.create_table(name, 4, recore_engine::Settings::default().into(), false).unwrap();
        let (mut calls, mut batch) = (Calls::new(&store, &table, 90), Generator::new(50, 0));
        calls.write(&Vec::from_iter((0..50).map(super::workload::key_of))).unwrap();
        calls.output.fill(f32::NAN);
        batch.draw(workload, 90);
        calls.send(workload, &batch).unwrap();
        let rows_out = if ["pool", "train", "step"].contains(&name) { 5 } else { batch.reads.len() };
        assert_eq!(calls.output.iter().filter(|value| value.is_finite()).count(), 4 * rows_out, "{name}");
        assert_eq!(
            (store.table_stats(&table).unwrap().rows, table.steps()),
            (batch.rows, ["train", "step"].contains(&name).into()),
            "{name}"
        );
        assert_eq!(batch.rows > 50, name == "ycsb_d");
    }
}

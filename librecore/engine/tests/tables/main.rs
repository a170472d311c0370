//! Tables through the engine's public interface.

mod concurrency;
mod damage;
mod dense;
mod dtypes;
mod eviction;
mod fake_disk;
mod faults;
mod histories;
mod kernels;
mod log;
mod log_damage;
mod map;
mod model;
mod mutations;
#[path = "../../../../tests/rust/rounds.rs"]
mod rounds;

use std::collections::HashMap;
use std::sync::Arc;

use recore_common::{Result, Workers};
use recore_engine::*;

/// A table, with calls that take and return plain vectors.
struct Fixture {
    engine: Engine,
    table: Arc<TableHandle>,
}

/// Each key's values, followed by its state.
type Contents = HashMap<u64, Vec<f32>>;

fn reader(disk: Arc<dyn Disk>) -> DirectoryOptions {
    DirectoryOptions { read_only: true, ..DirectoryOptions::new(disk) }
}

fn exec(threads: usize, kernels: Kernels) -> Exec {
    Exec { workers: Arc::new(Workers::new(threads).unwrap()), kernels }
}

fn checkpoint(engine: &Engine, label: Label) -> Result<Checkpoint> {
    let mut taken = None;
    engine.checkpoints()?.take(label, &mut |new| taken = Some(new)).map(|()| taken.unwrap())
}

fn keys(ids: &[u64]) -> Keys<'_> {
    Keys::new(ids, None, None).unwrap()
}

/// Distinct for each pair, and spread over all 64 bits.
fn scramble(a: u64, b: u64) -> u64 {
    let x = (a ^ b.rotate_left(32)).wrapping_mul(0x2545_f491_4f6c_dd1d);
    (x ^ x >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Between -1 and 1.
fn noise(seed: u64, count: usize) -> Vec<f32> {
    (0..count as u64).map(|at| (scramble(at, seed) >> 40) as f32 / (1 << 23) as f32 - 1.0).collect()
}

impl Fixture {
    fn new(threads: usize, kernels: Kernels, width: usize, optimizer: Optimizer, init: Init) -> Self {
        let engine = Engine::new(exec(threads, kernels), None, None).unwrap();
        let table = engine.create_table(
            "t",
            width,
            Settings { optimizer, init, ..Settings::default() }.into(),
            false,
        );
        Self { engine, table: table.unwrap() }
    }

    /// The table "t" of a store on this disk, made if it is not there.
    fn open(
        directory: DirectoryOptions,
        memory: Option<u64>,
        threads: usize,
        width: usize,
        settings: Settings,
    ) -> Result<Self> {
        let engine = Engine::new(exec(threads, Kernels::best()), memory, Some(directory))?;
        Ok(Self { table: engine.create_table("t", width, settings.into(), true)?, engine })
    }

    fn stats(&self) -> TableStats {
        self.engine.table_stats(&self.table).unwrap()
    }

    fn set_dense_keys(&self, bound: u64) {
        let fields = serde_json::json!({"dense_keys": bound});
        self.engine
            .apply(Mutation::Configure(&self.table, SchemaEdit::Set(fields.as_object().unwrap())))
            .unwrap();
    }

    fn checkpoint(&self) -> Result<Checkpoint> {
        checkpoint(&self.engine, Label::default())
    }

    fn lookup(&self, keys: Keys) -> Vec<f32> {
        let shape = (keys.rows(), self.table.width());
        let mut rows = vec![f32::NAN; shape.0 * shape.1];
        let out = MatrixMut::new("out", &mut rows, shape).unwrap();
        self.engine
            .lookup(vec![Lookup::new(self.table.clone(), keys, Missing::Initial, out).unwrap()])
            .unwrap();
        rows
    }

    fn matrix<'a>(&self, keys: &Keys, rows: &'a [f32]) -> Matrix<'a> {
        Matrix::new("rows", rows, None, (keys.rows(), self.table.width())).unwrap()
    }

    fn write(&self, keys: Keys, rows: &[f32]) {
        self.try_write(keys, rows).unwrap();
    }

    fn try_write(&self, keys: Keys, rows: &[f32]) -> Result<()> {
        let rows = self.matrix(&keys, rows);
        self.engine
            .apply(Mutation::Write(vec![Write::new(self.table.clone(), keys, rows, None).unwrap()]))
            .map(drop)
    }

    fn gradients<'a>(&self, keys: Keys<'a>, grads: &'a [f32]) -> Vec<Gradients<'a>> {
        let grads = self.matrix(&keys, grads);
        vec![Gradients::new(self.table.clone(), keys, grads).unwrap()]
    }

    fn update(&self, keys: Keys, grads: &[f32]) {
        self.engine.apply(Mutation::Update(self.gradients(keys, grads))).unwrap();
    }

    fn scan(&self, batch: usize) -> Contents {
        self.try_scan(batch).unwrap()
    }

    fn try_scan(&self, batch: usize) -> Result<Contents> {
        let (width, state_width) = (self.table.width(), self.table.state_width());
        let (mut ids, mut rows, mut state) =
            (vec![0; batch], vec![0.0; batch * width], vec![0.0; batch * state_width]);
        let (mut scan, mut all) = (Scan::new(self.table.clone()), HashMap::new());
        loop {
            let count = scan.next(&self.engine, &mut ids, &mut rows, Some(&mut state))?;
            for at in 0..count {
                let unit = [&rows[at * width..][..width], &state[at * state_width..][..state_width]].concat();
                assert!(all.insert(ids[at], unit).is_none(), "the scan gave key {} twice", ids[at]);
            }
            if count == 0 {
                return Ok(all);
            }
        }
    }
}

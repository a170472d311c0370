//! Embedding tables in memory. Knows no socket and no GPU.
//!
//! An [`Engine`] runs calls on [`Table`]s. Every call checks its arguments and reserves its memory
//! before it changes a row, so a refused call changes nothing.

mod accumulate;
mod block;
mod error;
mod gradients;
mod groups;
mod index;
mod init;
mod kernels;
mod keys;
mod lookup;
mod matrix;
mod memory;
mod merge;
mod norm;
mod optimizer;
mod piece;
mod reader;
mod rows;
mod scan;
mod settings;
mod slots;
mod sync;
mod table;
mod tiles;
mod update;
mod workers;
mod write;

use std::sync::Arc;

pub use error::{Error, Result};
pub use gradients::Gradients;
pub use init::Init;
pub use kernels::Kernels;
pub use keys::{Bags, Keys, MAX_KEYS, Pooling};
pub use lookup::{Lookup, Missing};
pub use matrix::{Matrix, MatrixMut};
pub use optimizer::{Adagrad, Adam, Ftrl, Optimizer, Sgd};
pub use scan::Scan;
pub use settings::{MAX_WIDTH, NonFinite, Settings};
pub use table::{Table, TableStats};
pub use workers::Workers;
pub use write::Write;

use memory::Budget;

/// What the tables of one store share: threads, kernels and a memory budget.
pub struct Engine {
    workers: Arc<Workers>,
    kernels: Kernels,
    budget: Arc<Budget>,
}

impl Engine {
    /// `memory` bounds the bytes of all tables' rows, state and index.
    pub fn new(workers: Arc<Workers>, memory: Option<u64>, kernels: Kernels) -> Self {
        Self { workers, kernels, budget: Arc::new(Budget::new(memory)) }
    }

    /// Makes an empty table.
    pub fn create_table(&self, name: &str, width: usize, settings: Settings) -> Result<Arc<Table>> {
        Table::new(name, width, settings, self.budget.clone()).map(Arc::new)
    }

    /// The most threads that one call uses.
    pub fn threads(&self) -> usize {
        self.workers.threads()
    }

    /// The vector kernels in use.
    pub fn kernels(&self) -> Kernels {
        self.kernels
    }

    /// The memory budget in bytes, if there is one.
    pub fn memory(&self) -> Option<u64> {
        self.budget.limit()
    }
}

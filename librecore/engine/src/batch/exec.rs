//! What a call runs on.

use std::sync::Arc;

use recore_common::{Result, Workers};

use crate::util::Kernels;

/// A pool of threads, and the vector kernels that they use.
#[derive(Clone)]
pub struct Exec {
    pub workers: Arc<Workers>,
    pub kernels: Kernels,
}

impl Exec {
    /// With the kernels that `Kernels::chosen` gives.
    pub fn new(workers: Arc<Workers>) -> Result<Self> {
        Ok(Self { workers, kernels: Kernels::chosen()? })
    }
}

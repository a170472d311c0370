//! A checked list of reads or of writes, from its start to its future's completion.

use std::sync::{Arc, OnceLock};

use recore_common::{Future, Result, error};

use super::descriptor::{Direction, Extent};
use super::region::RegionGuard;
use crate::net::DeadlineGuard;

/// Dropping it completes its future, so it must live for as long as anything may touch the local region.
pub struct Transfer {
    pub direction: Direction,
    pub local: RegionGuard,
    /// At least one, and none is empty. Each lies in the local region.
    pub extents: Vec<Extent>,
    /// Last, so that the guard above is dropped before the future completes.
    pub outcome: Outcome,
}

pub struct Outcome {
    future: Arc<Future>,
    result: OnceLock<Result<()>>,
    _request: DeadlineGuard,
}

impl Outcome {
    pub fn new(future: &Arc<Future>, request: DeadlineGuard) -> Self {
        Self { future: future.clone(), result: OnceLock::new(), _request: request }
    }

    /// Only the first result counts.
    pub fn set(&self, result: Result<()>) {
        _ = self.result.set(result);
    }
}

impl Drop for Outcome {
    fn drop(&mut self) {
        let abandoned = || Err(error!(Disconnected, "the connection ended during the transfer"));
        self.future.complete(self.result.take().unwrap_or_else(abandoned));
    }
}

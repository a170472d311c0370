//! A checked list of reads or of writes, from its start to its future's completion.

use std::sync::{Arc, OnceLock};

use recore_common::{Future, Result, error};

use super::descriptor::{Direction, Extent};
use super::region::RegionGuard;
use crate::net::connection_state::RequestGuard;

/// Dropping it completes its future, so it must live for as long as anything may touch the local region.
pub struct Transfer {
    direction: Direction,
    local: RegionGuard,
    /// At least one, and none is empty. Each lies in the local region.
    extents: Vec<Extent>,
    /// Last, so that the guard above is dropped before the future completes.
    outcome: Outcome,
}

impl Transfer {
    pub fn new(
        direction: Direction,
        local: RegionGuard,
        extents: Vec<Extent>,
        request: RequestGuard,
    ) -> Self {
        let outcome = Outcome { future: Arc::default(), result: OnceLock::new(), _request: request };
        Self { direction, local, extents, outcome }
    }

    pub fn future(&self) -> Arc<Future> {
        self.outcome.future.clone()
    }

    pub fn direction(&self) -> Direction {
        self.direction
    }

    pub fn local(&self) -> &RegionGuard {
        &self.local
    }

    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// Only the first result counts.
    pub fn set_result(&self, result: Result<()>) {
        _ = self.outcome.result.set(result);
    }

    pub fn finish(self, result: Result<()>) {
        self.set_result(result);
    }
}

struct Outcome {
    future: Arc<Future>,
    result: OnceLock<Result<()>>,
    _request: RequestGuard,
}

impl Drop for Outcome {
    fn drop(&mut self) {
        let abandoned = || Err(error!(Disconnected, "the connection ended during the transfer"));
        self.future.complete(self.result.take().unwrap_or_else(abandoned));
    }
}

//! A checked batch of reads or of writes, from its start to its future's completion.

use std::sync::{Arc, OnceLock};

use recore_common::{Future, Result, error};

use super::line::{Place, Watch};
use super::region::Use;

/// The most pieces in a batch.
pub const MAX_PIECES: usize = 1 << 16;

/// As the side that starts a transfer sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the remote region to the local one.
    Read,
    /// From the local region to the remote one.
    Write,
}

/// A run of bytes, by its offset in each region.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// Its offset in the local region.
    pub local: u64,
    /// Its offset in the remote one.
    pub remote: u64,
    /// Its bytes.
    pub len: u64,
}

/// Dropping it completes its future, so it must live for as long as anything may touch the local region.
pub struct Transfer {
    pub direction: Direction,
    pub local: Use,
    /// At least one, and none is empty. Each lies in the local region.
    pub pieces: Vec<Piece>,
    /// Last, so that the use above has ended before the future completes.
    pub(super) outcome: Outcome,
}

impl Transfer {
    /// Only the first result counts.
    pub fn settle(&self, result: Result<()>) {
        _ = self.outcome.result.set(result);
    }

    pub fn finish(self, result: Result<()>) {
        self.settle(result);
    }
}

pub(super) struct Outcome {
    pub future: Arc<Future>,
    pub result: OnceLock<Result<()>>,
    pub _held: Option<(Place, Watch)>,
}

impl Drop for Outcome {
    fn drop(&mut self) {
        let abandoned = || Err(error!(Disconnected, "the connection ended during the transfer"));
        self.future.complete(self.result.take().unwrap_or_else(abandoned));
    }
}

//! What the CPU's copier and a GPU's have in common.

use std::sync::Arc;

use recore_common::{Future, Result};

use crate::request::CopyRequest;

/// The caller's CUDA or HIP stream. Zero is the default stream, and the only one that the CPU's copier takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub usize);

/// Runs requests in the background. Dropping it waits for them all.
pub trait Copier: Send + Sync {
    /// Starts the request, after the stream's earlier work. If it fails, no memory has been touched.
    fn submit(&self, request: CopyRequest, stream: Stream) -> Result<Arc<Future>>;

    /// A JSON object with at least "device" and "threads".
    fn info(&self) -> serde_json::Value;
}

//! Copies, gathers and scatters within one machine: in host memory, and to and from GPUs. Knows no table.

mod copier;
mod cpu;
pub mod gpu;
mod request;

use std::sync::Arc;

use recore_common::{Result, Workers};
use serde::Deserialize;

pub use copier::{Copier, Stream};
pub use request::{AddressRange, Block, CopyRequest};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// "cpu", which is the default, "cuda:N" or "hip:N".
    pub device: Option<String>,
    /// The most that one request uses; the cores by default.
    pub threads: Option<usize>,
}

/// Opens the copier of a device. `pool` gives the workers for a number of threads.
pub fn open(options: &Options, pool: impl FnOnce(usize) -> Result<Arc<Workers>>) -> Result<Box<dyn Copier>> {
    let workers = pool(options.threads.unwrap_or_else(recore_common::cores))?;
    Ok(match options.device.as_deref() {
        None | Some("cpu") => Box::new(cpu::CpuCopier::new(workers)),
        Some(device) => Box::new(gpu::GpuCopier::open(device, workers)?),
    })
}

//! CUDA and HIP, loaded at first use.
//!
//! `driver` is all that a vendor supplies, and nothing else here names one. Copies go on the caller's stream.
//! The host waits only for events on that stream, never for the whole device.

mod allocation;
mod copier;
mod cuda;
mod device;
mod driver;
mod hip;
mod library;
mod mirror;
mod pinned;
mod plan;

pub use allocation::Allocation;
pub(crate) use copier::GpuCopier;
pub use device::{Device, VENDORS};
pub use mirror::{Array, Mirror};

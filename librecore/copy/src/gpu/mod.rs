//! CUDA and HIP, loaded at first use.
//!
//! `cuda` and `hip` each implement `vendor`, and nothing else differs by vendor.
//! Copies go on the caller's stream.
//! The host waits only for events on that stream, never for the whole device.

mod blocks;
mod copier;
mod cuda;
mod device;
mod driver;
mod hip;
mod mirror;
mod pinned;
mod plan;
mod vendor;

pub(crate) use copier::GpuCopier;
pub use device::{Device, VENDORS};
pub use driver::Allocation;
pub use mirror::{Array, Mirror};

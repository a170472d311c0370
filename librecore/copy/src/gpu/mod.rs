//! CUDA and HIP, loaded at first use.
//!
//! `cuda` and `hip` each implement `vendor`, and nothing else but `blas` differs by vendor.
//! Copies go on the caller's stream.
//! The host waits only for events on that stream, never for the whole device.

mod blas;
mod blocks;
mod copier;
mod cuda;
mod device;
mod driver;
mod hip;
mod hiprtc;
mod mirror;
mod pinned;
mod plan;
mod vendor;

pub use blas::Matmul;
pub(crate) use copier::GpuCopier;
pub use device::{Device, VENDORS};
pub use driver::{Allocation, Driver, Event, OwnedStream};
pub use mirror::{Array, Mirror};
pub use pinned::PinnedBuffer;
pub use vendor::{BLOCK_THREADS, Kernel, MemoryKind, Program};

//! Copies within host memory.

mod copier;
pub mod parallel;
mod strategy;

pub use copier::CpuCopier;

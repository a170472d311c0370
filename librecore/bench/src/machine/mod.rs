//! The machine's own limits.

mod compute;
mod copies;
mod disk;
mod gpu_compute;
mod latency;
mod memory;
mod stream;
pub mod transports;

use recore_common::Result;

use crate::case::Case;
use crate::plan::Plan;

pub use disk::DiskProbe;
pub use memory::ALL_MEMORY;
pub use transports::largest_messages;

pub fn cases(plan: &Plan) -> Result<Vec<Case<'_>>> {
    let parts = [
        memory::cases(plan),
        compute::cases(plan),
        gpu_compute::cases(plan),
        copies::cases(plan),
        disk::cases(plan)?,
        transports::cases(plan),
    ];
    Ok(parts.into_iter().flatten().collect())
}

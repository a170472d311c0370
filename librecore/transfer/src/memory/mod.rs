//! Memory that peers may read and write, and the transfers that use it.
//!
//! Invariants:
//! - A region's memory is touched only under a `RegionGuard`, and closing the region waits for those.
//! - A transfer's future completes only once its guard has been dropped.
//! - Whatever holds a guard while it waits for the peer has a deadline. At that the connection ends, which is
//!   the only way to be sure that no bytes come later.

mod descriptor;
mod mapping;
mod region;
mod table;
mod transfer;

pub use descriptor::{Access, Descriptor, Direction, Extent, MAX_EXTENTS, fits};
pub use mapping::Mapping;
pub use region::{Region, RegionGuard};
pub use table::{OwnedRegion, RegionTable, Revoke};
pub use transfer::{Outcome, Transfer};

//! Files: the disk behind a trait, batched reads, and the space that is kept in reserve.

mod dax;
mod disk;
mod extents;
mod files;
mod local;
mod nvme;
mod passthrough;
mod reads;
mod remote;
mod request;
mod reserve;
mod ring;

pub use dax::DaxMapping;
pub use disk::{Disk, File, Lease, Lock, OpenMode};
pub use extents::Extents;
pub use files::{
    Bypass, FOLLOWERS_FILE, Files, IoStats, LOCK_FILE, Numbered, SegmentId, batch_records, is_full,
};
pub use local::LocalDisk;
pub use reads::Reads;
pub use remote::{CLUSTER_SCHEME, RemoteDirectory, RemoteDisk, is_url, names_servers};
pub use request::ReadRequest;
pub use reserve::{Loan, RESERVE_FILE, Reserve, SpaceUse};
pub use ring::Ring;

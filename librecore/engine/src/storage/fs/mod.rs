//! Files: the disk behind a trait, batched reads, and the space that is kept in reserve.

mod disk;
mod files;
mod local;
mod reads;
mod remote;
mod request;
mod reserve;
mod ring;

pub use disk::{Disk, File, Lease, Lock, OpenMode};
pub use files::{FOLLOWERS_FILE, Files, IoStats, LOCK_FILE, Numbered, SegmentId, batch_records, is_full};
pub use local::LocalDisk;
pub use reads::Reads;
pub use remote::{CLUSTER_SCHEME, RemoteDirectory, RemoteDisk, is_url, names_servers};
pub use request::ReadRequest;
pub use reserve::{Loan, RESERVE_FILE, Reserve, SpaceUse};
pub use ring::Ring;

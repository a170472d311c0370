//! Files and checkpoints in S3, behind calls that block. `docs/internals/format.md` describes a checkpoint's objects.
//!
//! The modules are listed from the lowest layer up, and each imports only those before it.

mod errors;

mod location;

mod download;
mod head;
mod upload;

mod copy;
mod directory;

pub use copy::{Copied, copy_checkpoint};
pub use directory::disk;
pub use download::{download, fetch};
pub use location::Location;
pub use upload::upload;

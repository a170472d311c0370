//! The protocol. Keys and rows travel in flat table batches, and all else as JSON.

mod batch;
mod control;
mod frame;
mod peer;
mod poll;
mod records;
mod session;

pub use batch::*;
pub use control::*;
pub use frame::*;
pub use peer::*;
pub use poll::*;
pub use records::*;
pub use recore_transfer::MAX_FRAME_BYTES;
pub use session::*;

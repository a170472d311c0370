//! Moves bytes between processes, over shared memory, RDMA or TCP. Knows no table and no GPU.
//!
//! An [`Endpoint`] makes both of these. They begin on TCP, where the sides authenticate and pick a transport.
//! - A [`Channel`] carries the frames of requests and replies.
//! - A [`Connection`] reads and writes a peer's registered memory, and carries messages.
//!
//! Each module uses only those before it: `net`, `memory`, `rdma`, `rma`, `rpc`, `options`, `endpoint`.

mod endpoint;
mod memory;
mod net;
mod options;
mod rdma;
mod rma;
mod rpc;

pub use endpoint::Endpoint;
pub use memory::{Access, Descriptor, Direction, Extent, MAX_EXTENTS, OwnedRegion, Region, RegionTable};
pub use net::credentials::TokenFile;
pub use net::{Auth, Listener, MAX_MESSAGE_BYTES, Transport};
pub use options::Options;
pub use rma::Connection;
pub use rpc::{Channel, Closer, Frame, MAX_FRAME_BYTES, WINDOW};

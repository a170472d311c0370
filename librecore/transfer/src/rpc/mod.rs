//! Channels: frames for requests and replies, moved by the caller's own thread.
//!
//! Invariants:
//! - Each direction holds `WINDOW` frames of any size while its receiver is blocked in sending. So a client
//!   with no more requests than that unanswered cannot deadlock with its server.
//! - Every length and counter from the peer is read once, and checked before it is used.
//! - A send that fails may have sent part of a frame, so nothing is sent after it.

mod channel;
mod frame;
mod io;
mod rdma;
mod shm;
mod spin;
mod tcp;

pub use channel::{Channel, ChannelKind, Closer};
pub use frame::{Frame, MAX_FRAME_BYTES};
pub use io::WINDOW;
pub use {rdma::Rdma, shm::Shm, tcp::Tcp};

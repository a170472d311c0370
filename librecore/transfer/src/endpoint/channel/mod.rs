//! Channels: frames for requests and replies, moved by the caller's own thread.
//!
//! Invariants:
//! - Each direction holds `WINDOW` frames of any size while its receiver is blocked in sending. So a client
//!   with no more requests than that unanswered cannot deadlock with its server.
//! - Every length and counter from the peer is read once, and checked before it is used.
//! - A send that fails may have sent part of a frame, so nothing is sent after it.

mod frame;
mod rdma;
mod shm;
mod slots;
mod spin;
mod tcp;
#[cfg(test)]
mod tests;
mod trim;

use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use recore_common::{Error, Result, error, require};

use super::Transport;

pub use frame::Frame;
pub(super) use {rdma::Rdma, shm::Shm, slots::Slots, tcp::Tcp};

/// The longest frame. The shortest has one byte.
pub const MAX_FRAME_BYTES: usize = 1 << 20;

/// How many requests a client may leave unanswered while it goes on sending.
pub const WINDOW: usize = 4;

/// A transport's part of a channel. Lengths are checked before they reach it.
pub(super) trait Carrier: Send {
    fn room(&mut self, len: usize, deadline: Instant) -> Result<&mut [u8]>;
    /// Comes only after a `room` that succeeded, with its length.
    fn send(&mut self, len: usize, deadline: Instant) -> Result<()>;
    fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()>;
    fn receive(&mut self, deadline: Instant) -> Result<&[u8]>;
    fn receive_owned(&mut self, deadline: Instant) -> Result<Frame>;
    fn release(&mut self);
    fn check(&mut self) -> Result<()>;
    /// Gives a way to end the connection, which wakes both sides' waits.
    fn breaker(&self) -> Box<dyn Fn() + Send + Sync>;
}

/// A connection that carries whole frames, in order. Dropping it closes it, without waiting for the peer.
///
/// A client's waits end at an [`interrupt`](recore_common::interrupt). A listener's just sleep.
pub struct Channel {
    carrier: Box<dyn Carrier>,
    ending: Arc<Ending>,
    transport: Transport,
    is_read_only: bool,
    /// The length of a `room` that has not been sent.
    room: Option<usize>,
    send_failure: Option<Error>,
}

struct Ending {
    peer: String,
    /// Set by a `Closer`.
    cause: OnceLock<Error>,
    breaker: Box<dyn Fn() + Send + Sync>,
}

impl Ending {
    fn check(&self) -> Result<()> {
        self.cause.get().cloned().map_or(Ok(()), Err)
    }

    /// A carrier cannot tell a `Closer` from the peer's going.
    fn guard<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        call().map_err(|cause| self.check().err().unwrap_or(cause))
    }
}

/// Ends a channel from any thread, but does not keep it open.
#[derive(Clone)]
pub struct Closer(Weak<Ending>);

impl Closer {
    /// The channel's waits, and its later calls, fail with `Status::Closed`.
    pub fn close(&self) {
        if let Some(ending) = self.0.upgrade() {
            ending.cause.get_or_init(|| error!(Closed, "the channel to {} is closed", ending.peer));
            (ending.breaker)();
        }
    }
}

impl Channel {
    pub(super) fn new(
        carrier: Box<dyn Carrier>,
        transport: Transport,
        peer: &str,
        is_read_only: bool,
    ) -> Self {
        let ending =
            Arc::new(Ending { peer: peer.into(), cause: OnceLock::new(), breaker: carrier.breaker() });
        Self { carrier, ending, transport, is_read_only, room: None, send_failure: None }
    }

    /// Never `Auto`.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// The other side's address.
    pub fn peer(&self) -> &str {
        &self.ending.peer
    }

    /// On the listener's side: whether the client proved only the `read_token`.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Space for the next frame, at a multiple of 64, in place of any that was not sent.
    ///
    /// It may hold this channel's earlier bytes, but no other's. Over shm it is the shared memory.
    pub fn room(&mut self, len: usize, deadline: Instant) -> Result<&mut [u8]> {
        self.start_frame(len)?;
        self.ending.guard(|| self.carrier.room(len, deadline)).inspect(|_| self.room = Some(len))
    }

    /// Sends the last `room`.
    pub fn send(&mut self, deadline: Instant) -> Result<()> {
        let len = self.room.take().ok_or_else(|| error!(InvalidArgument, "send must follow room"))?;
        let sent = self.ending.guard(|| self.carrier.send(len, deadline));
        sent.inspect_err(|cause| self.send_failure = Some(cause.clone()))
    }

    /// Sends the caller's bytes as one frame, and abandons any `room`.
    pub fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()> {
        self.start_frame(frame.len())?;
        let sent = self.ending.guard(|| self.carrier.send_from(frame, deadline));
        sent.inspect_err(|cause| self.send_failure = Some(cause.clone()))
    }

    fn start_frame(&mut self, len: usize) -> Result<()> {
        self.room = None;
        require!(is_frame_len(len), "a frame has 1 to {MAX_FRAME_BYTES} bytes; got {len}");
        self.send_failure.clone().map_or(Ok(()), Err)
    }

    /// The next frame, at a multiple of 64. At the deadline it is `Status::Pending`, and nothing is lost.
    ///
    /// Over shm it is the shared memory, which a faulty peer could still change. So check a value only after
    /// copying it out, or use `receive_owned`.
    pub fn receive(&mut self, deadline: Instant) -> Result<&[u8]> {
        self.ending.guard(|| self.carrier.receive(deadline))
    }

    /// As `receive`, in a buffer that the peer cannot change.
    pub fn receive_owned(&mut self, deadline: Instant) -> Result<Frame> {
        self.ending.guard(|| self.carrier.receive_owned(deadline))
    }

    /// Gives up the frame that `receive` last lent, as the next call would. It is for a channel that may now be idle.
    pub fn release(&mut self) {
        self.carrier.release();
    }

    /// Fails if the peer is known to have gone, though it may have left frames. It does not wait.
    pub fn check(&mut self) -> Result<()> {
        self.ending.guard(|| self.carrier.check())
    }

    /// Lets another thread end the channel.
    pub fn closer(&self) -> Closer {
        Closer(Arc::downgrade(&self.ending))
    }
}

fn is_frame_len(len: usize) -> bool {
    (1..=MAX_FRAME_BYTES).contains(&len)
}

fn no_frame(peer: &str) -> Error {
    error!(Pending, "no frame has come from {peer}")
}

fn no_room(peer: &str) -> Error {
    error!(Deadline, "{peer} did not take its frames in time")
}

//! A channel's checks, and closing it from another thread.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use recore_common::{Error, Result, error, random, require};

use super::frame::{Frame, MAX_FRAME_BYTES, is_frame_len};
use super::io::ChannelIo;
use super::shm::Shm;
use crate::net::Transport;

pub enum ChannelKind {
    /// Frames are written and read in place.
    Shared(Box<Shm>),
    /// Frames are copied from and to private buffers.
    Copying(Box<dyn ChannelIo>),
}

impl ChannelKind {
    fn io(&mut self) -> &mut dyn ChannelIo {
        match self {
            Self::Shared(shm) => &mut **shm,
            Self::Copying(io) => &mut **io,
        }
    }
}

/// Carries whole frames, in order. Dropping it closes it, without waiting for the peer.
///
/// A client's waits end at an [`interrupt`](recore_common::interrupt). A listener's just sleep.
pub struct Channel {
    kind: ChannelKind,
    close_state: Arc<CloseState>,
    transport: Transport,
    is_read_only: bool,
    /// The length of a frame that is reserved, and not yet sent.
    reserved: Option<usize>,
    send_failure: Option<Error>,
    /// For a copying transport: the reserved frame, and the one that `receive` last returned.
    outgoing: Option<Frame>,
    incoming: Option<Frame>,
    /// Marks its buffers in the pool.
    id: u64,
}

struct CloseState {
    peer: String,
    /// Set by a `Closer`.
    cause: OnceLock<Error>,
    shut_down: Box<dyn Fn() + Send + Sync>,
}

impl CloseState {
    fn check(&self) -> Result<()> {
        self.cause.get().cloned().map_or(Ok(()), Err)
    }

    /// A transport cannot tell a `Closer` from a disconnection.
    fn guard<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        call().map_err(|cause| self.check().err().unwrap_or(cause))
    }
}

/// Ends a channel from any thread, but does not keep it open.
#[derive(Clone)]
pub struct Closer(Weak<CloseState>);

impl Closer {
    /// The channel's waits, and its later calls, fail with `Status::Closed`.
    pub fn close(&self) {
        if let Some(close_state) = self.0.upgrade() {
            close_state.cause.get_or_init(|| error!(Closed, "the channel to {} is closed", close_state.peer));
            (close_state.shut_down)();
        }
    }
}

impl Channel {
    pub(crate) fn new(mut kind: ChannelKind, transport: Transport, peer: &str, is_read_only: bool) -> Self {
        let shut_down = kind.io().shutdown_handle();
        let close_state = Arc::new(CloseState { peer: peer.into(), cause: OnceLock::new(), shut_down });
        let (id, (reserved, send_failure, outgoing, incoming)) = (random(), Default::default());
        Self { kind, close_state, transport, is_read_only, reserved, send_failure, outgoing, incoming, id }
    }

    /// Never `Auto`.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    pub fn peer(&self) -> &str {
        &self.close_state.peer
    }

    /// On the listener's side: whether the client proved only the `read_token`.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Space for the next frame, at a multiple of 64, in place of any that was not sent.
    ///
    /// It may hold this channel's earlier bytes, but no other's. Over shm it is the shared memory.
    pub fn reserve_frame(&mut self, len: usize, deadline: Instant) -> Result<&mut [u8]> {
        self.start_frame(len)?;
        let reserved = self.close_state.guard(|| match &mut self.kind {
            ChannelKind::Shared(shm) => shm.reserve_frame(len, deadline),
            ChannelKind::Copying(_) => Ok(&mut **self.outgoing.insert(Frame::for_owner(len, self.id)?)),
        });
        reserved.inspect(|_| self.reserved = Some(len))
    }

    /// Sends the frame that was last reserved.
    pub fn send(&mut self, deadline: Instant) -> Result<()> {
        let len =
            self.reserved.take().ok_or_else(|| error!(InvalidArgument, "send must follow reserve_frame"))?;
        self.incoming = None;
        let sent = self.close_state.guard(|| match &mut self.kind {
            ChannelKind::Shared(shm) => shm.send(len),
            ChannelKind::Copying(io) => {
                io.send_from(&self.outgoing.take().expect("it was reserved"), deadline)
            }
        });
        sent.inspect_err(|cause| self.send_failure = Some(cause.clone()))
    }

    /// Sends the caller's bytes as one frame, and abandons any that is reserved.
    pub fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()> {
        self.start_frame(frame.len())?;
        let sent = self.close_state.guard(|| self.kind.io().send_from(frame, deadline));
        sent.inspect_err(|cause| self.send_failure = Some(cause.clone()))
    }

    fn start_frame(&mut self, len: usize) -> Result<()> {
        (self.reserved, self.outgoing, self.incoming) = (None, None, None);
        require!(is_frame_len(len), "a frame has 1 to {MAX_FRAME_BYTES} bytes; got {len}");
        self.send_failure.clone().map_or(Ok(()), Err)
    }

    /// The next frame, at a multiple of 64. At the deadline it is `Status::Pending`, and nothing is lost.
    ///
    /// Over shm it is the shared memory, which a faulty peer could still change. So check a value only after
    /// copying it out, or use `receive_owned`.
    pub fn receive(&mut self, deadline: Instant) -> Result<&[u8]> {
        self.incoming = None;
        self.close_state.guard(|| match &mut self.kind {
            ChannelKind::Shared(shm) => shm.receive(deadline),
            ChannelKind::Copying(io) => Ok(&**self.incoming.insert(io.receive_owned(deadline)?)),
        })
    }

    /// As `receive`, in a buffer that the peer cannot change.
    pub fn receive_owned(&mut self, deadline: Instant) -> Result<Frame> {
        self.incoming = None;
        self.close_state.guard(|| self.kind.io().receive_owned(deadline))
    }

    /// Gives up the frame that `receive` last returned, as the next call would. For a channel that goes idle.
    pub fn release(&mut self) {
        self.incoming = None;
        if let ChannelKind::Shared(shm) = &mut self.kind {
            shm.release();
        }
    }

    /// Fails if the peer is known to have gone, though it may have left frames. It does not wait.
    pub fn check(&mut self) -> Result<()> {
        self.incoming = None;
        self.close_state.guard(|| self.kind.io().check())
    }

    /// Lets another thread end the channel.
    pub fn closer(&self) -> Closer {
        Closer(Arc::downgrade(&self.close_state))
    }
}

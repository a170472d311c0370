//! Keeps frames in private buffers, for the transports that copy them.

use std::time::Instant;

use recore_common::Result;

use super::frame::Frame;
use super::io::ChannelIo;

/// The part of `ChannelIo` that such a transport provides.
pub trait CopyingIo: Send {
    fn send(&mut self, frame: &[u8], deadline: Instant) -> Result<()>;
    fn receive(&mut self, deadline: Instant) -> Result<Frame>;
    fn check(&self) -> Result<()>;
    fn shutdown_handle(&self) -> Box<dyn Fn() + Send + Sync>;
}

pub struct Buffered<T> {
    io: T,
    /// Marks its buffers in the pool.
    id: u64,
    reserved: Option<Frame>,
    /// What `receive` last returned.
    borrowed: Option<Frame>,
}

impl<T> Buffered<T> {
    pub fn new(io: T) -> Self {
        Self { io, id: recore_common::random(), reserved: None, borrowed: None }
    }
}

impl<T: CopyingIo> ChannelIo for Buffered<T> {
    fn reserve_frame(&mut self, len: usize, _: Instant) -> Result<&mut [u8]> {
        (self.borrowed, self.reserved) = (None, None);
        Ok(self.reserved.insert(Frame::for_owner(len, self.id)?))
    }

    fn send(&mut self, _: usize, deadline: Instant) -> Result<()> {
        let frame = self.reserved.take().expect("a frame was reserved");
        self.send_from(&frame, deadline)
    }

    fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()> {
        (self.borrowed, self.reserved) = (None, None);
        self.io.send(frame, deadline)
    }

    fn receive(&mut self, deadline: Instant) -> Result<&[u8]> {
        let frame = self.receive_owned(deadline)?;
        Ok(self.borrowed.insert(frame))
    }

    fn receive_owned(&mut self, deadline: Instant) -> Result<Frame> {
        self.release();
        self.io.receive(deadline)
    }

    fn release(&mut self) {
        self.borrowed = None;
    }

    fn check(&mut self) -> Result<()> {
        self.release();
        self.io.check()
    }

    fn shutdown_handle(&self) -> Box<dyn Fn() + Send + Sync> {
        self.io.shutdown_handle()
    }
}

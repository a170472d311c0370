//! Frames as a connection's messages. Its threads always read, and its credit holds more than `WINDOW`
//! frames.

use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, error, spawn};

use super::{Carrier, Frame, is_frame_len, no_frame, no_room};
use crate::endpoint::line::Line;
use crate::endpoint::talk::gone;
use crate::endpoint::wait::Waiter;
use crate::endpoint::{Connection, random};

pub struct Rdma {
    /// Taken only by `drop`.
    connection: Option<Connection>,
    line: Arc<Line>,
    waiter: Waiter,
    /// Marks its buffers in the pool.
    id: u128,
    room: Option<Frame>,
    /// What `receive` last returned.
    lent: Option<Frame>,
}

impl Rdma {
    pub fn new(connection: Connection, line: Arc<Line>, waiter: Waiter) -> Self {
        Self { connection: Some(connection), line, waiter, id: random(), room: None, lent: None }
    }

    /// Repeats a call while it is pending. Gives none at the deadline.
    fn persist<T>(
        &mut self,
        deadline: Instant,
        call: impl Fn(&Connection, Duration) -> Result<T>,
    ) -> Result<Option<T>> {
        self.lent = None;
        let connection = self.connection.as_ref().expect("it has not been dropped");
        let mut result = call(connection, Duration::ZERO);
        while let Err(Error { status: Status::Pending, .. }) = result {
            if !self.waiter.turn(deadline, |time| result = call(connection, time))? {
                return Ok(None);
            }
        }
        result.map(Some).map_err(as_lost)
    }
}

/// A failed queue pair is a lost connection, which a new one may replace.
fn as_lost(cause: Error) -> Error {
    match cause {
        Error { status: Status::Device, message: text } => error!(Disconnected, "{text}"),
        cause => cause,
    }
}

impl Carrier for Rdma {
    fn room(&mut self, len: usize, _: Instant) -> Result<&mut [u8]> {
        (self.lent, self.room) = (None, None);
        Ok(self.room.insert(Frame::for_owner(len, self.id)?))
    }

    fn send(&mut self, _: usize, deadline: Instant) -> Result<()> {
        let frame = self.room.take().expect("room came first");
        self.send_from(&frame, deadline)
    }

    fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()> {
        self.room = None;
        let sent = self.persist(deadline, |connection, time| connection.send(frame, time))?;
        sent.ok_or_else(|| no_room(&self.line.peer))
    }

    fn receive(&mut self, deadline: Instant) -> Result<&[u8]> {
        let frame = self.receive_owned(deadline)?;
        Ok(self.lent.insert(frame))
    }

    fn receive_owned(&mut self, deadline: Instant) -> Result<Frame> {
        let message =
            self.persist(deadline, Connection::receive)?.ok_or_else(|| no_frame(&self.line.peer))?;
        if !is_frame_len(message.len()) {
            return Err(self.line.end(self.line.broken_rule("a frame is empty or too long")));
        }
        Frame::copy_of(&message).map_err(|cause| self.line.end(cause))
    }

    fn release(&mut self) {
        self.lent = None;
    }

    fn check(&mut self) -> Result<()> {
        self.release();
        self.line.check().map_err(as_lost)
    }

    fn breaker(&self) -> Box<dyn Fn() + Send + Sync> {
        let line = self.line.clone();
        Box::new(move || _ = line.end(gone(&line.peer)))
    }
}

impl Drop for Rdma {
    /// Closing waits for the last frames to arrive, which the caller must not.
    fn drop(&mut self) {
        if self.line.check().is_ok() {
            let connection = self.connection.take();
            _ = spawn("recore-close", move || drop(connection));
        }
    }
}

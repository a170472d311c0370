//! Frames as a connection's messages. Its threads always read, and its credit exceeds `WINDOW` frames.

use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, error, spawn};

use super::frame::{Frame, is_frame_len};
use super::io::{ChannelIo, no_frame, send_timed_out};
use crate::net::{ConnectionState, Waiter, disconnected};
use crate::rma::Connection;

pub struct Rdma {
    /// Taken only by `drop`.
    connection: Option<Connection>,
    state: Arc<ConnectionState>,
    waiter: Waiter,
}

impl Rdma {
    pub fn new(connection: Connection, waiter: Waiter) -> Self {
        Self { state: connection.state().clone(), connection: Some(connection), waiter }
    }

    /// Repeats a call while it is pending. Gives none at the deadline.
    fn retry<T>(
        &mut self,
        deadline: Instant,
        call: impl Fn(&Connection, Duration) -> Result<T>,
    ) -> Result<Option<T>> {
        let connection = self.connection.as_ref().expect("it has not been dropped");
        let mut result = call(connection, Duration::ZERO);
        while let Err(Error { status: Status::Pending, .. }) = result {
            if !self.waiter.wait_once(deadline, |time| result = call(connection, time))? {
                return Ok(None);
            }
        }
        result.map(Some).map_err(as_disconnected)
    }
}

/// A failed queue pair is a lost connection, which a new one may replace.
fn as_disconnected(cause: Error) -> Error {
    match cause {
        Error { status: Status::Device, message: text } => error!(Disconnected, "{text}"),
        cause => cause,
    }
}

impl ChannelIo for Rdma {
    fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()> {
        let sent = self.retry(deadline, |connection, time| connection.send(frame, time))?;
        sent.ok_or_else(|| send_timed_out(self.state.peer()))
    }

    fn receive_owned(&mut self, deadline: Instant) -> Result<Frame> {
        let message =
            self.retry(deadline, Connection::receive)?.ok_or_else(|| no_frame(self.state.peer()))?;
        if !is_frame_len(message.len()) {
            return Err(self.state.end(self.state.protocol_error("a frame is empty or too long")));
        }
        Frame::copy_of(&message).map_err(|cause| self.state.end(cause))
    }

    fn check(&mut self) -> Result<()> {
        self.state.check().map_err(as_disconnected)
    }

    fn shutdown_handle(&self) -> Box<dyn Fn() + Send + Sync> {
        let state = self.state.clone();
        Box::new(move || _ = state.end(disconnected(state.peer())))
    }
}

impl Drop for Rdma {
    /// Closing waits for the last frames to arrive, which the caller must not.
    fn drop(&mut self) {
        if self.state.check().is_ok() {
            let connection = self.connection.take();
            _ = spawn("recore-close", move || drop(connection));
        }
    }
}

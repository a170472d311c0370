//! What each transport provides for a channel.

use std::time::Instant;

use recore_common::{Error, Result, error};

use super::frame::Frame;

/// How many requests a client may leave unanswered while it goes on sending.
pub const WINDOW: usize = 4;

/// The methods are as `Channel` describes them. Lengths are checked before they reach it.
pub trait ChannelIo: Send {
    fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()>;
    fn receive_owned(&mut self, deadline: Instant) -> Result<Frame>;
    fn check(&mut self) -> Result<()>;
    /// Returns a function that ends the connection, which wakes both sides' waits.
    fn shutdown_handle(&self) -> Box<dyn Fn() + Send + Sync>;
}

pub fn no_frame(peer: &str) -> Error {
    error!(Pending, "no frame has come from {peer}")
}

pub fn send_timed_out(peer: &str) -> Error {
    error!(Deadline, "{peer} did not take its frames in time")
}

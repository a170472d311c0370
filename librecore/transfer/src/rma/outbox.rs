//! Frames on their way out. No caller waits for the socket: what it cannot take at once goes to a thread.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex};

use super::vectored::{self, RegionRanges};
use crate::net::Socket;

/// A body up to this size costs less to send than to hand over.
const SMALL_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct OutgoingFrame {
    pub(super) head: Vec<u8>,
    pub(super) head_sent: usize,
    pub(super) body: Option<RegionRanges>,
    pub(super) file: Option<Arc<OwnedFd>>,
    pub(super) is_reply: bool,
    /// Dropped after the body.
    pub(super) _held: Option<Arc<dyn Any + Send + Sync>>,
}

impl From<Vec<u8>> for OutgoingFrame {
    fn from(head: Vec<u8>) -> Self {
        Self { head, ..Self::default() }
    }
}

impl OutgoingFrame {
    fn is_sent(&self) -> bool {
        self.head_sent == self.head.len() && self.body.as_ref().is_none_or(RegionRanges::is_empty)
    }

    fn is_small(&self) -> bool {
        self.file.is_none() && self.body.as_ref().is_none_or(|body| body.is_within(SMALL_BYTES))
    }

    fn send_some(&mut self, socket: &Socket, waits: bool) -> io::Result<()> {
        let head = &self.head[self.head_sent..];
        let count = match self.file.take() {
            Some(file) => socket.send_with_file(head, &file)?,
            None => vectored::send(socket, head, self.body.as_ref(), waits)?,
        };
        let of_head = count.min(head.len());
        self.head_sent += of_head;
        self.body.iter_mut().for_each(|body| body.advance(count - of_head));
        Ok(())
    }
}

#[derive(Default)]
pub struct Outbox {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    frames: VecDeque<OutgoingFrame>,
    replies: usize,
    is_sending: bool,
    is_closed: bool,
}

impl Outbox {
    /// A frame that cannot be sent is dropped. The socket's reader sees the same failure, and reports it.
    pub fn post(&self, socket: &Socket, mut frame: OutgoingFrame) {
        let mut state = self.state.lock().unwrap();
        if state.is_closed {
            return;
        }
        if !state.is_sending && state.frames.is_empty() && frame.is_small() {
            // After a failure, the thread meets it again.
            if frame.send_some(socket, false).is_ok() && frame.is_sent() {
                return;
            }
        }
        state.replies += usize::from(frame.is_reply);
        state.frames.push_back(frame);
        if !state.is_sending {
            self.changed.notify_one();
        }
    }

    /// How many replies are queued.
    pub fn replies(&self) -> usize {
        self.state.lock().unwrap().replies
    }

    /// The thread's work, until the outbox is closed.
    pub fn drain(&self, socket: &Socket) -> io::Result<()> {
        while let Some(mut frame) = self.next() {
            while !frame.is_sent() {
                frame.send_some(socket, true)?;
            }
        }
        Ok(())
    }

    fn next(&self) -> Option<OutgoingFrame> {
        let mut state = self.state.lock().unwrap();
        state.is_sending = false;
        let mut state = self.changed.wait_while(state, |it| it.frames.is_empty() && !it.is_closed).unwrap();
        let frame = state.frames.pop_front()?;
        state.replies -= usize::from(frame.is_reply);
        state.is_sending = true;
        Some(frame)
    }

    pub fn close(&self) {
        let unsent = std::mem::replace(
            &mut *self.state.lock().unwrap(),
            State { is_closed: true, ..State::default() },
        );
        self.changed.notify_one();
        drop(unsent);
    }
}

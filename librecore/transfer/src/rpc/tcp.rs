//! Frames on a TCP socket, each after its length as a little-endian u64.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::Result;
use rustix::event::PollFlags;

use super::frame::{Frame, is_frame_len};
use super::io::{ChannelIo, WINDOW, no_frame, send_timed_out};
use super::spin::Spinner;
use crate::net::{NonBlocking, Socket, Waiter, disconnected, io_failure, poll, protocol_error};

/// A frame of up to 8 KiB comes with its length in one call. The rest of a longer one is not staged.
const STAGE_BYTES: usize = (8 << 10) + 128;

pub struct Tcp {
    stream: NonBlocking<Arc<Socket>>,
    peer: String,
    waiter: Waiter,
    spinner: Spinner,
    /// Frames that came during a send.
    inbox: VecDeque<Frame>,
    /// A frame, and how much of it has come.
    arriving: Option<(Frame, usize)>,
    stage: Box<[u8]>,
    staged: Range<usize>,
}

impl Tcp {
    pub fn new(stream: NonBlocking<Arc<Socket>>, peer: &str, waiter: Waiter) -> Self {
        let (inbox, arriving, staged) = Default::default();
        let (peer, spinner, stage) = (peer.into(), Spinner::new(), vec![0; STAGE_BYTES].into());
        Self { stream, peer, waiter, spinner, inbox, arriving, stage, staged }
    }

    /// The next frame, unless that needs a wait.
    fn read(&mut self) -> Result<Option<Frame>> {
        loop {
            if let Some(frame) = self.unstage()? {
                return Ok(Some(frame));
            }
            self.stage.copy_within(self.staged.clone(), 0);
            self.staged = 0..self.staged.len();
            let (frame, filled) = match &mut self.arriving {
                Some((frame, filled)) => (&mut frame[*filled..], filled),
                None => (&mut [][..], &mut 0),
            };
            let count = match self.stream.read(frame, &mut self.stage[self.staged.end..]) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                result => result.map_err(|cause| io_failure(&self.peer, &cause))?,
            };
            *filled += count.min(frame.len());
            self.staged.end += count.saturating_sub(frame.len());
        }
    }

    /// Moves staged bytes to their frame, and returns it when complete. A bad length stays, to fail again.
    fn unstage(&mut self) -> Result<Option<Frame>> {
        if let (None, Some(&head)) = (&self.arriving, self.stage[self.staged.clone()].first_chunk()) {
            let Some(len) = usize::try_from(u64::from_le_bytes(head)).ok().filter(|&len| is_frame_len(len))
            else {
                self.stream.socket().shutdown();
                return Err(protocol_error(&self.peer, "a frame is empty or too long"));
            };
            self.arriving = Some((Frame::new(len)?, 0));
            self.staged.start += head.len();
        }
        if let Some((frame, filled)) = &mut self.arriving {
            let count = self.staged.len().min(frame.len() - *filled);
            frame[*filled..][..count].copy_from_slice(&self.stage[self.staged.start..][..count]);
            *filled += count;
            self.staged.start += count;
        }
        Ok(self.arriving.take_if(|(frame, filled)| *filled == frame.len()).map(|(frame, _)| frame))
    }

    /// Returns false at the deadline.
    fn wait(&mut self, events: PollFlags, deadline: Instant) -> Result<bool> {
        let is_ready = |time| poll(self.stream.socket(), events, time);
        self.waiter.wait_once(deadline, |time| {
            _ = self.spinner.spin(time, || is_ready(Duration::ZERO)) || is_ready(time)
        })
    }
}

impl ChannelIo for Tcp {
    fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()> {
        let head = (frame.len() as u64).to_le_bytes();
        let mut parts = &mut [IoSlice::new(&head), IoSlice::new(frame)][..];
        loop {
            match self.stream.write(&mut parts) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                result => return result.map_err(|cause| io_failure(&self.peer, &cause)),
            }
            while self.inbox.len() < WINDOW
                && let Some(frame) = self.read()?
            {
                self.inbox.push_back(frame);
            }
            let reading = if self.inbox.len() < WINDOW { PollFlags::IN } else { PollFlags::empty() };
            if !self.wait(PollFlags::OUT | reading, deadline)? {
                return Err(send_timed_out(&self.peer));
            }
        }
    }

    fn receive_owned(&mut self, deadline: Instant) -> Result<Frame> {
        if let Some(frame) = self.inbox.pop_front() {
            return Ok(frame);
        }
        loop {
            if let Some(frame) = self.read()? {
                return Ok(frame);
            }
            if !self.wait(PollFlags::IN, deadline)? {
                return Err(no_frame(&self.peer));
            }
        }
    }

    fn check(&mut self) -> Result<()> {
        if self.stream.socket().has_ended() { Err(disconnected(&self.peer)) } else { Ok(()) }
    }

    fn shutdown_handle(&self) -> Box<dyn Fn() + Send + Sync> {
        let socket = self.stream.socket().clone();
        Box::new(move || socket.shutdown())
    }
}

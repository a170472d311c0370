//! Frames on a TCP socket, each after its length as a little-endian u64.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::Result;
use rustix::event::PollFlags;

use super::spin::Spinner;
use super::{Carrier, Frame, WINDOW, is_frame_len, no_frame, no_room};
use crate::endpoint::random;
use crate::endpoint::stream::Socket;
use crate::endpoint::talk::{broken_rule, gone, lost};
use crate::endpoint::wait::{Waiter, poll};
use crate::endpoint::wire::Wire;

/// A frame of up to 8 KiB comes with its length in one call. The rest of a longer one goes straight to its
/// place.
const STAGE_BYTES: usize = (8 << 10) + 128;

pub struct Tcp {
    wire: Wire<Arc<Socket>>,
    peer: String,
    waiter: Waiter,
    spinner: Spinner,
    /// Marks its buffers in the pool.
    id: u128,
    room: Option<Frame>,
    /// Frames that came during a send.
    inbox: VecDeque<Frame>,
    /// A frame, and how much of it has come.
    arriving: Option<(Frame, usize)>,
    stage: Box<[u8]>,
    staged: Range<usize>,
    /// What `receive` last returned.
    lent: Option<Frame>,
}

impl Tcp {
    pub fn new(wire: Wire<Arc<Socket>>, peer: &str, waiter: Waiter) -> Self {
        let (room, inbox, arriving, staged, lent) = Default::default();
        let (peer, spinner, stage) = (peer.into(), Spinner::new(), vec![0; STAGE_BYTES].into());
        Self { wire, peer, waiter, spinner, id: random(), room, inbox, arriving, stage, staged, lent }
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
            let count = match self.wire.read(frame, &mut self.stage[self.staged.end..]) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                result => result.map_err(|cause| lost(&self.peer, &cause))?,
            };
            *filled += count.min(frame.len());
            self.staged.end += count.saturating_sub(frame.len());
        }
    }

    /// Moves staged bytes to their frame, and returns it once it is whole. A bad length stays, to fail again.
    fn unstage(&mut self) -> Result<Option<Frame>> {
        if let (None, Some(&head)) = (&self.arriving, self.stage[self.staged.clone()].first_chunk()) {
            let Some(len) = usize::try_from(u64::from_le_bytes(head)).ok().filter(|&len| is_frame_len(len))
            else {
                self.wire.socket.shut();
                return Err(broken_rule(&self.peer, "a frame is empty or too long"));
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

    fn write(&mut self, frame: &[u8], deadline: Instant) -> Result<()> {
        self.lent = None;
        let head = (frame.len() as u64).to_le_bytes();
        let mut parts = &mut [IoSlice::new(&head), IoSlice::new(frame)][..];
        loop {
            match self.wire.write(&mut parts) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                result => return result.map_err(|cause| lost(&self.peer, &cause)),
            }
            while self.inbox.len() < WINDOW
                && let Some(frame) = self.read()?
            {
                self.inbox.push_back(frame);
            }
            let reading = if self.inbox.len() < WINDOW { PollFlags::IN } else { PollFlags::empty() };
            if !self.wait(PollFlags::OUT | reading, deadline)? {
                return Err(no_room(&self.peer));
            }
        }
    }

    /// Says false at the deadline.
    fn wait(&mut self, events: PollFlags, deadline: Instant) -> Result<bool> {
        let is_ready = |time| poll(&self.wire.socket, events, time);
        self.waiter
            .turn(deadline, |time| _ = self.spinner.spin(time, || is_ready(Duration::ZERO)) || is_ready(time))
    }
}

impl Carrier for Tcp {
    fn room(&mut self, len: usize, _: Instant) -> Result<&mut [u8]> {
        (self.lent, self.room) = (None, None);
        Ok(self.room.insert(Frame::for_owner(len, self.id)?))
    }

    fn send(&mut self, _: usize, deadline: Instant) -> Result<()> {
        let frame = self.room.take().expect("room came first");
        self.write(&frame, deadline)
    }

    fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()> {
        self.room = None;
        self.write(frame, deadline)
    }

    fn receive(&mut self, deadline: Instant) -> Result<&[u8]> {
        let frame = self.receive_owned(deadline)?;
        Ok(self.lent.insert(frame))
    }

    fn receive_owned(&mut self, deadline: Instant) -> Result<Frame> {
        self.lent = None;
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

    fn release(&mut self) {
        self.lent = None;
    }

    fn check(&mut self) -> Result<()> {
        self.release();
        if self.wire.socket.has_ended() { Err(gone(&self.peer)) } else { Ok(()) }
    }

    fn breaker(&self) -> Box<dyn Fn() + Send + Sync> {
        let socket = self.wire.socket.clone();
        Box::new(move || socket.shut())
    }
}

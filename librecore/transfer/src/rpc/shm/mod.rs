//! Frames in slots of shared memory.

mod doorbell;
mod slots;
#[cfg(test)]
mod tests;
mod trim;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use recore_common::streaming::copy_for_another_core;
use recore_common::{Result, error};
use rustix::event::PollFlags;

use super::frame::{Frame, is_frame_len};
use super::io::{ChannelIo, no_frame, send_timed_out};
use crate::net::{Handshake, Socket, Waiter, Watchdog, disconnected, poll};
use doorbell::Doorbell;
use slots::{ENTRIES, SLOTS, Slots};
use trim::Trimmer;

/// It keeps its own copy of all that it writes to the counters, and never reads that back.
pub struct Shm {
    slots: Slots,
    doorbell: Doorbell,
    trimmer: Trimmer,
    sent: u32,
    /// The slot of each frame that was sent lately, placed as its entry is.
    used: [usize; ENTRIES],
    /// The slot of the frame that was last reserved.
    reserved: usize,
    received: u32,
    /// Whether the last frame received has yet to be released.
    is_borrowed: bool,
}

impl Shm {
    /// The listener sends the slots' file before the first step, so the client does not wait for it.
    pub fn establish(
        handshake: &mut Handshake,
        socket: Socket,
        waiter: Waiter,
        watchdog: Watchdog,
    ) -> Result<Self> {
        let unshared = || error!(Unavailable, "the channel's memory could not be passed on");
        let slots = if handshake.is_client() {
            handshake.confirm(Ok(()))?;
            let has_come = poll(&socket, PollFlags::IN, Duration::ZERO);
            let file = has_come.then(|| socket.receive(&mut [0]).ok()?.1).flatten();
            file.as_ref().and_then(Slots::open).ok_or_else(unshared)
        } else {
            let send =
                |(slots, file)| socket.send_with_file(&[0], &file).map(|_| slots).map_err(|_| unshared());
            Ok(handshake.confirm(Slots::create().and_then(send))?)
        };
        Ok(Self::new(handshake.confirm(slots)?, socket, handshake.peer(), waiter, watchdog))
    }

    fn new(slots: Slots, socket: Socket, peer: &str, waiter: Waiter, watchdog: Watchdog) -> Self {
        let doorbell = Doorbell::new(socket, peer, waiter);
        let trimmer = Trimmer::new(slots.share_outgoing(), watchdog);
        let (sent, used, reserved, received, is_borrowed) = Default::default();
        Self { slots, doorbell, trimmer, sent, used, reserved, received, is_borrowed }
    }

    pub fn reserve_frame(&mut self, len: usize, deadline: Instant) -> Result<&mut [u8]> {
        self.release();
        self.doorbell.check()?;
        let (shared, when_full) = (self.slots.outgoing(), self.sent.wrapping_sub(SLOTS as u32));
        let released =
            self.doorbell.wait(&shared.released.0, when_full, &shared.sender_sleeps.0, deadline)?;
        let held = self.sent.wrapping_sub(released.ok_or_else(|| send_timed_out(&self.doorbell.peer))?);
        if held as usize >= SLOTS {
            return Err(self.doorbell.fail("it released frames that were not sent"));
        }
        // The lowest that is free, so that few pages are ever touched.
        let slot_of = |back| self.used[self.sent.wrapping_sub(back) as usize % ENTRIES];
        self.reserved =
            (1..=held).fold(0u32, |taken, back| taken | 1 << slot_of(back)).trailing_ones() as usize;
        self.trimmer.record(self.reserved, self.sent, len);
        Ok(self.slots.outgoing_frame(self.reserved, len))
    }

    pub fn send(&mut self, len: usize) -> Result<()> {
        self.release();
        self.doorbell.check()?;
        let (shared, at) = (self.slots.outgoing(), self.sent as usize % ENTRIES);
        shared.sent.0.entries[at].store((len << 8 | self.reserved) as u32, Relaxed);
        (self.used[at], self.sent) = (self.reserved, self.sent.wrapping_add(1));
        self.doorbell.publish(&shared.sent.0.count, self.sent, &shared.receiver_sleeps.0)
    }

    pub fn receive(&mut self, deadline: Instant) -> Result<&[u8]> {
        self.release();
        let shared = self.slots.incoming();
        let sent =
            self.doorbell.wait(&shared.sent.0.count, self.received, &shared.receiver_sleeps.0, deadline)?;
        let waiting = sent.ok_or_else(|| no_frame(&self.doorbell.peer))?.wrapping_sub(self.received);
        let entry = shared.sent.0.entries[self.received as usize % ENTRIES].load(Relaxed) as usize;
        let (len, slot) = (entry >> 8, entry & 255);
        if waiting as usize > SLOTS || slot >= SLOTS || !is_frame_len(len) {
            return Err(self.doorbell.fail("a frame's count, slot or length is out of range"));
        }
        (self.received, self.is_borrowed) = (self.received.wrapping_add(1), true);
        Ok(self.slots.incoming_frame(slot, len))
    }

    pub fn release(&mut self) {
        if std::mem::take(&mut self.is_borrowed) {
            let shared = self.slots.incoming();
            _ = self.doorbell.publish(&shared.released.0, self.received, &shared.sender_sleeps.0);
        }
    }
}

impl ChannelIo for Shm {
    fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()> {
        copy_for_another_core(self.reserve_frame(frame.len(), deadline)?, frame);
        self.send(frame.len())
    }

    fn receive_owned(&mut self, deadline: Instant) -> Result<Frame> {
        // A frame that there is no memory for stays the next.
        let frame = Frame::copy_of(self.receive(deadline)?)
            .inspect_err(|_| (self.received, self.is_borrowed) = (self.received.wrapping_sub(1), false));
        self.release();
        frame
    }

    fn check(&mut self) -> Result<()> {
        self.release();
        self.doorbell.check()?;
        if self.doorbell.socket.has_ended() { Err(disconnected(&self.doorbell.peer)) } else { Ok(()) }
    }

    fn shutdown_handle(&self) -> Box<dyn Fn() + Send + Sync> {
        let socket = self.doorbell.socket.clone();
        Box::new(move || socket.shutdown())
    }
}

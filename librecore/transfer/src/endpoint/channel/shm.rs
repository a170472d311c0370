//! Frames in shared slots. The Unix socket only wakes a side that sleeps, and shows the peer's end.
//!
//! A side sets its flag and then reads the counter; the other sets the counter and then reads the flag. All
//! four are sequentially consistent, so one of them sees the other, and no wake-up is lost. A counter's store
//! also releases the bytes and entries before it.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use recore_common::{Error, Result};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::slots::{ENTRIES, SLOTS, Slots};
use super::spin::Spinner;
use super::trim::Trimmer;
use super::{Carrier, Frame, is_frame_len, no_frame, no_room};
use crate::copy::copy_for_another_core;
use crate::endpoint::stream::Socket;
use crate::endpoint::talk::{broken_rule, gone};
use crate::endpoint::wait::{Waiter, poll};
use crate::endpoint::watchdog::Watchdog;

/// It keeps its own copy of all that it writes to the counters, and never reads that back.
pub struct Shm {
    slots: Slots,
    bell: Bell,
    trimmer: Trimmer,
    sent: u32,
    /// The slot of each frame that was sent lately, placed as its entry is.
    used: [usize; ENTRIES],
    /// The slot of the last `room`.
    room: usize,
    received: u32,
    /// Whether the last frame received has yet to be released.
    is_lent: bool,
}

struct Bell {
    socket: Arc<Socket>,
    peer: String,
    waiter: Waiter,
    spinner: Spinner,
    end: Option<Error>,
}

impl Bell {
    /// Sets a counter, and wakes the peer if it waits for that. A full socket has woken it already.
    fn publish(&self, counter: &AtomicU32, value: u32, sleeps: &AtomicU32) -> Result<()> {
        counter.store(value, SeqCst);
        if sleeps.load(SeqCst) == 0 || sleeps.swap(0, SeqCst) == 0 {
            return Ok(());
        }
        match send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(_) => Err(gone(&self.peer)),
        }
    }

    /// The counter's value once it is not `stale`, or none at the deadline. What the peer did outlasts it.
    fn watch(
        &mut self,
        counter: &AtomicU32,
        stale: u32,
        sleeps: &AtomicU32,
        deadline: Instant,
    ) -> Result<Option<u32>> {
        let (has_moved, mut is_late) = (|| counter.load(SeqCst) != stale, false);
        loop {
            match counter.load(SeqCst) {
                value if value != stale => return Ok(Some(value)),
                _ if is_late => return self.check().map(|()| None),
                _ => self.check()?,
            }
            let mut has_rung = false;
            is_late = !self.waiter.turn(deadline, |time| {
                if !self.spinner.spin(time, has_moved) {
                    sleeps.store(1, SeqCst);
                    has_rung = !has_moved() && poll(&self.socket, PollFlags::IN, time);
                    sleeps.store(0, Relaxed);
                }
            })?;
            if has_rung || is_late {
                self.listen();
            }
        }
    }

    fn listen(&mut self) {
        if !matches!(recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT), Ok((1.., _)) | Err(Errno::AGAIN))
        {
            self.end.get_or_insert_with(|| gone(&self.peer));
        }
    }

    fn check(&self) -> Result<()> {
        self.end.clone().map_or(Ok(()), Err)
    }

    fn fail(&mut self, rule: &str) -> Error {
        self.socket.shut();
        self.end.insert(broken_rule(&self.peer, rule)).clone()
    }
}

impl Shm {
    pub fn new(slots: Slots, socket: Socket, peer: &str, waiter: Waiter, watchdog: Arc<Watchdog>) -> Self {
        let bell =
            Bell { socket: Arc::new(socket), peer: peer.into(), waiter, spinner: Spinner::new(), end: None };
        let trimmer = Trimmer::new(slots.share_outgoing(), watchdog);
        Self { slots, bell, trimmer, sent: 0, used: [0; ENTRIES], room: 0, received: 0, is_lent: false }
    }
}

impl Carrier for Shm {
    fn room(&mut self, len: usize, deadline: Instant) -> Result<&mut [u8]> {
        self.release();
        self.bell.check()?;
        let (lane, when_full) = (self.slots.outgoing(), self.sent.wrapping_sub(SLOTS as u32));
        let released = self.bell.watch(&lane.released.0, when_full, &lane.sender_sleeps.0, deadline)?;
        let held = self.sent.wrapping_sub(released.ok_or_else(|| no_room(&self.bell.peer))?);
        if held as usize >= SLOTS {
            return Err(self.bell.fail("it released frames that were not sent"));
        }
        // The lowest that is free, so that few pages are ever touched.
        let slot_of = |back| self.used[self.sent.wrapping_sub(back) as usize % ENTRIES];
        self.room = (1..=held).fold(0u32, |taken, back| taken | 1 << slot_of(back)).trailing_ones() as usize;
        self.trimmer.note(self.room, self.sent, len);
        Ok(self.slots.room(self.room, len))
    }

    fn send(&mut self, len: usize, _: Instant) -> Result<()> {
        self.release();
        self.bell.check()?;
        let (lane, at) = (self.slots.outgoing(), self.sent as usize % ENTRIES);
        lane.sent.0.entries[at].store((len << 8 | self.room) as u32, Relaxed);
        (self.used[at], self.sent) = (self.room, self.sent.wrapping_add(1));
        self.bell.publish(&lane.sent.0.count, self.sent, &lane.receiver_sleeps.0)
    }

    fn send_from(&mut self, frame: &[u8], deadline: Instant) -> Result<()> {
        copy_for_another_core(self.room(frame.len(), deadline)?, frame);
        self.send(frame.len(), deadline)
    }

    fn receive(&mut self, deadline: Instant) -> Result<&[u8]> {
        self.release();
        let lane = self.slots.incoming();
        let sent = self.bell.watch(&lane.sent.0.count, self.received, &lane.receiver_sleeps.0, deadline)?;
        let waiting = sent.ok_or_else(|| no_frame(&self.bell.peer))?.wrapping_sub(self.received);
        let entry = lane.sent.0.entries[self.received as usize % ENTRIES].load(Relaxed) as usize;
        let (len, slot) = (entry >> 8, entry & 255);
        if waiting as usize > SLOTS || slot >= SLOTS || !is_frame_len(len) {
            return Err(self.bell.fail("a frame's count, slot or length is out of range"));
        }
        (self.received, self.is_lent) = (self.received.wrapping_add(1), true);
        Ok(self.slots.frame(slot, len))
    }

    fn receive_owned(&mut self, deadline: Instant) -> Result<Frame> {
        // A frame that there is no memory for stays the next.
        let frame = Frame::copy_of(self.receive(deadline)?)
            .inspect_err(|_| (self.received, self.is_lent) = (self.received.wrapping_sub(1), false));
        self.release();
        frame
    }

    fn release(&mut self) {
        if std::mem::take(&mut self.is_lent) {
            let lane = self.slots.incoming();
            _ = self.bell.publish(&lane.released.0, self.received, &lane.sender_sleeps.0);
        }
    }

    fn check(&mut self) -> Result<()> {
        self.release();
        self.bell.check()?;
        if self.bell.socket.has_ended() { Err(gone(&self.bell.peer)) } else { Ok(()) }
    }

    fn breaker(&self) -> Box<dyn Fn() + Send + Sync> {
        let socket = self.bell.socket.clone();
        Box::new(move || socket.shut())
    }
}

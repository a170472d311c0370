//! Waits for a shared counter to change. The socket only wakes a sleeper, and shows that the peer has gone.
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

use crate::net::{Socket, Waiter, disconnected, poll, protocol_error};
use crate::rpc::spin::Spinner;

pub struct Doorbell {
    pub(super) socket: Arc<Socket>,
    pub(super) peer: String,
    waiter: Waiter,
    spinner: Spinner,
    end: Option<Error>,
}

impl Doorbell {
    pub fn new(socket: Socket, peer: &str, waiter: Waiter) -> Self {
        Self { socket: Arc::new(socket), peer: peer.into(), waiter, spinner: Spinner::new(), end: None }
    }

    /// Sets a counter, and wakes the peer if it waits for that. A full socket has woken it already.
    pub fn publish(&self, counter: &AtomicU32, value: u32, sleeps: &AtomicU32) -> Result<()> {
        counter.store(value, SeqCst);
        if sleeps.load(SeqCst) == 0 || sleeps.swap(0, SeqCst) == 0 {
            return Ok(());
        }
        match send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(_) => Err(disconnected(&self.peer)),
        }
    }

    /// The counter's value once it is not `stale`, even if the peer has gone. None at the deadline.
    pub fn wait(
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
            is_late = !self.waiter.wait_once(deadline, |time| {
                if !self.spinner.spin(time, has_moved) {
                    sleeps.store(1, SeqCst);
                    has_rung = !has_moved() && poll(&self.socket, PollFlags::IN, time);
                    sleeps.store(0, Relaxed);
                }
            })?;
            if has_rung || is_late {
                self.drain_socket();
            }
        }
    }

    fn drain_socket(&mut self) {
        if !matches!(recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT), Ok((1.., _)) | Err(Errno::AGAIN))
        {
            self.end.get_or_insert_with(|| disconnected(&self.peer));
        }
    }

    pub fn check(&self) -> Result<()> {
        self.end.clone().map_or(Ok(()), Err)
    }

    pub fn fail(&mut self, rule: &str) -> Error {
        self.socket.shutdown();
        self.end.insert(protocol_error(&self.peer, rule)).clone()
    }
}

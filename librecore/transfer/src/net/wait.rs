//! Waits that end at a deadline, and that the program may interrupt.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use recore_common::{Result, interrupt};
use rustix::event::{PollFd, PollFlags, Timespec};

pub struct Waiter {
    is_interruptible: bool,
    /// The time waited since the last check. A check may take Python's lock, so short waits share one.
    unchecked: Duration,
}

impl Waiter {
    pub fn new(is_interruptible: bool) -> Self {
        Self { is_interruptible, unchecked: Duration::ZERO }
    }

    /// Calls `block` with the time that it may take. At the deadline, returns false instead.
    pub fn wait_once(&mut self, deadline: Instant, block: impl FnOnce(Duration)) -> Result<bool> {
        if self.unchecked >= interrupt::INTERVAL {
            self.unchecked = Duration::ZERO;
            interrupt::check()?;
        }
        let begun = Instant::now();
        if begun >= deadline {
            return Ok(false);
        }
        if self.is_interruptible {
            block((deadline - begun).min(interrupt::INTERVAL - self.unchecked));
            self.unchecked += begun.elapsed();
        } else {
            block(deadline - begun);
        }
        Ok(true)
    }
}

/// Whether one of the events, an error or a hang-up came in time. A signal may end it early.
pub fn poll(socket: impl AsFd, events: PollFlags, time: Duration) -> bool {
    let time = Timespec::try_from(time).ok();
    rustix::event::poll(&mut [PollFd::new(&socket, events)], time.as_ref()) == Ok(1)
}

//! Gives back the pages that large frames touched, once their slots have been idle for a while.
//!
//! Each side trims only its outgoing slots, and only those that the receiver has released, so the peer
//! takes no part. The sender records a large frame under the lock before it writes, so no frame is trimmed.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::slots::{Outgoing, SLOTS};
use crate::net::{Timer, Watchdog};

/// The start of a slot is never trimmed, so a frame that fits there takes no lock.
const KEPT_BYTES: usize = 4096;
/// A slot is trimmed after one to two of these. Touching a MiB of pages again takes under a millisecond.
const PERIOD: Duration = Duration::from_millis(500);

pub struct Trimmer {
    shared: Arc<Shared>,
    watchdog: Watchdog,
}

struct Shared {
    outgoing: Outgoing,
    /// The timer is set while any slot has one.
    last_frames: Mutex<[Option<LastFrame>; SLOTS]>,
}

/// A slot's last large frame.
#[derive(Clone, Copy)]
struct LastFrame {
    frame: u32,
    /// Whether it came since the timer last fired.
    is_recent: bool,
}

impl Trimmer {
    pub fn new(outgoing: Outgoing, watchdog: Watchdog) -> Self {
        Self { shared: Arc::new(Shared { outgoing, last_frames: Mutex::default() }), watchdog }
    }

    /// Comes before frame number `frame` is written.
    pub fn record(&self, slot: usize, frame: u32, len: usize) {
        if len > KEPT_BYTES {
            let mut last_frames = self.shared.last_frames.lock().unwrap();
            if last_frames.iter().all(Option::is_none) {
                self.watchdog.schedule(Instant::now() + PERIOD, &self.shared);
            }
            last_frames[slot] = Some(LastFrame { frame, is_recent: true });
        }
    }
}

impl Timer for Shared {
    fn fire(&self, now: Instant) -> Option<Instant> {
        let mut last_frames = self.last_frames.lock().unwrap();
        for (slot, last) in last_frames.iter_mut().enumerate() {
            let is_idle = |it: &mut LastFrame| !std::mem::take(&mut it.is_recent);
            if last.take_if(|it| is_idle(it) && self.outgoing.is_released(it.frame)).is_some() {
                self.outgoing.discard(slot, KEPT_BYTES);
            }
        }
        last_frames.iter().any(Option::is_some).then(|| now + PERIOD)
    }
}

//! Gives back the pages that large frames touched, once their slots have been idle for a while.
//!
//! Each side trims only the slots that it sends in, and only those that the receiver has released, so the peer
//! takes no part. The sender notes a large frame under the lock before it writes, so no frame is trimmed.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::slots::{Outgoing, SLOTS};
use crate::endpoint::watchdog::{Alarm, Watchdog};

/// The start of a slot is never trimmed, so a frame that fits there takes no lock.
const KEPT_BYTES: usize = 4096;
/// A slot is trimmed after one to two of these. Touching a MiB of pages again takes under a millisecond.
const PERIOD: Duration = Duration::from_millis(500);

pub struct Trimmer {
    shared: Arc<Shared>,
    watchdog: Arc<Watchdog>,
}

struct Shared {
    outgoing: Outgoing,
    /// The alarm is set while any slot has one.
    uses: Mutex<[Option<Use>; SLOTS]>,
}

/// A slot's last large frame.
#[derive(Clone, Copy)]
struct Use {
    frame: u32,
    /// Whether it came since the alarm last rang.
    is_recent: bool,
}

impl Trimmer {
    pub fn new(outgoing: Outgoing, watchdog: Arc<Watchdog>) -> Self {
        Self { shared: Arc::new(Shared { outgoing, uses: Mutex::default() }), watchdog }
    }

    /// Comes before frame number `frame` is written.
    pub fn note(&self, slot: usize, frame: u32, len: usize) {
        if len > KEPT_BYTES {
            let mut uses = self.shared.uses.lock().unwrap();
            if uses.iter().all(Option::is_none) {
                self.watchdog.set(Instant::now() + PERIOD, &self.shared);
            }
            uses[slot] = Some(Use { frame, is_recent: true });
        }
    }
}

impl Alarm for Shared {
    fn ring(&self, now: Instant) -> Option<Instant> {
        let mut uses = self.uses.lock().unwrap();
        for (slot, last) in uses.iter_mut().enumerate() {
            let is_idle = |it: &mut Use| !std::mem::take(&mut it.is_recent);
            if last.take_if(|it| is_idle(it) && self.outgoing.is_released(it.frame)).is_some() {
                self.outgoing.discard(slot, KEPT_BYTES);
            }
        }
        uses.iter().any(Option::is_some).then(|| now + PERIOD)
    }
}

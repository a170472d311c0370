//! An endpoint's timer thread. It ends connections at their deadlines, and trims idle channels.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use recore_common::{Result, spawn};

pub trait Timer: Send + Sync {
    /// Returns when to fire again, if at all.
    fn fire(&self, now: Instant) -> Option<Instant>;
}

/// The thread ends when the last clone is dropped.
#[derive(Clone)]
pub struct Watchdog(Sender<(Instant, Weak<dyn Timer>)>);

impl Watchdog {
    pub fn start() -> Result<Self> {
        let (sender, receiver) = channel();
        spawn("recore-watchdog", move || run(&receiver)).map(|_| Self(sender))
    }

    /// It does not keep the timer alive.
    pub fn schedule(&self, time: Instant, timer: &Arc<impl Timer + 'static>) {
        _ = self.0.send((time, Arc::downgrade(timer) as _));
    }
}

fn run(scheduled: &Receiver<(Instant, Weak<dyn Timer>)>) {
    let mut timers: BTreeMap<Instant, Vec<Weak<dyn Timer>>> = BTreeMap::new();
    loop {
        while let Some(due) = timers.first_entry().filter(|first| *first.key() <= Instant::now()) {
            for timer in due.remove() {
                if let Some(time) = timer.upgrade().and_then(|timer| timer.fire(Instant::now())) {
                    timers.entry(time).or_default().push(timer);
                }
            }
        }
        match scheduled
            .recv_timeout(timers.keys().next().map_or(Duration::MAX, |time| *time - Instant::now()))
        {
            Ok((time, timer)) => timers.entry(time).or_default().push(timer),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

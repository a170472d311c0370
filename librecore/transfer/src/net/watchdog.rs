//! An endpoint's timer thread. It ends connections at their deadlines, and trims idle channels.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Instant;

use recore_common::{Result, spawn};

pub trait Timer: Send + Sync {
    /// Returns when to fire again, if at all.
    fn fire(&self, now: Instant) -> Option<Instant>;
}

#[derive(Default)]
struct State {
    /// Each is here at most once, and may reschedule itself when it fires.
    timers: BTreeMap<Instant, Vec<Weak<dyn Timer>>>,
    has_stopped: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

pub struct Watchdog(Arc<Shared>);

impl Watchdog {
    pub fn start() -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let watchdog = Self(shared.clone());
        spawn("recore-watchdog", move || shared.run()).map(|_| watchdog)
    }

    /// It does not keep the timer alive.
    pub fn schedule(&self, time: Instant, timer: &Arc<impl Timer + 'static>) {
        self.0.schedule(time, Arc::downgrade(timer) as _);
    }
}

impl Shared {
    fn schedule(&self, time: Instant, timer: Weak<dyn Timer>) {
        self.state.lock().unwrap().timers.entry(time).or_default().push(timer);
        self.changed.notify_one();
    }

    /// Timers fire outside the lock, so that a slow one holds up no caller.
    fn run(&self) {
        while let Some(due) = self.next() {
            for timer in due {
                if let Some(time) = timer.upgrade().and_then(|timer| timer.fire(Instant::now())) {
                    self.schedule(time, timer);
                }
            }
        }
    }

    /// Waits until some are due, or it has stopped.
    fn next(&self) -> Option<Vec<Weak<dyn Timer>>> {
        let mut state = self.state.lock().unwrap();
        while !state.has_stopped {
            let now = Instant::now();
            state = match state.timers.first_entry() {
                Some(first) if *first.key() <= now => return Some(first.remove()),
                Some(first) => {
                    let time = *first.key() - now;
                    self.changed.wait_timeout(state, time).unwrap().0
                }
                None => self.changed.wait(state).unwrap(),
            };
        }
        None
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.0.state.lock().unwrap().has_stopped = true;
        self.0.changed.notify_one();
    }
}

//! The endpoint's timer. It ends a connection whose peer has let a deadline pass, and trims idle channels.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Instant;

use recore_common::{Result, spawn};

use super::line::{Line, Watch};

pub trait Alarm: Send + Sync {
    /// Gives when to ring again, if at all.
    fn ring(&self, now: Instant) -> Option<Instant>;
}

impl Alarm for Line {
    fn ring(&self, now: Instant) -> Option<Instant> {
        self.check_deadline(now)
    }
}

#[derive(Default)]
struct State {
    /// Each is here at most once, and may put itself off when it rings.
    alarms: BTreeMap<Instant, Vec<Weak<dyn Alarm>>>,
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

    /// For something that waits for the line's peer.
    pub fn watch(&self, line: &Arc<Line>) -> Watch {
        let (watch, time) = line.watch();
        if let Some(time) = time {
            self.set(time, line);
        }
        watch
    }

    /// It does not keep the alarm alive.
    pub fn set(&self, time: Instant, alarm: &Arc<impl Alarm + 'static>) {
        self.0.set(time, Arc::downgrade(alarm) as _);
    }
}

impl Shared {
    fn set(&self, time: Instant, alarm: Weak<dyn Alarm>) {
        self.state.lock().unwrap().alarms.entry(time).or_default().push(alarm);
        self.changed.notify_one();
    }

    /// Alarms ring outside the lock, so that a slow one holds up no caller.
    fn run(&self) {
        while let Some(due) = self.next() {
            for alarm in due {
                if let Some(time) = alarm.upgrade().and_then(|alarm| alarm.ring(Instant::now())) {
                    self.set(time, alarm);
                }
            }
        }
    }

    /// Waits until some are due, or it has stopped.
    fn next(&self) -> Option<Vec<Weak<dyn Alarm>>> {
        let mut state = self.state.lock().unwrap();
        while !state.has_stopped {
            let now = Instant::now();
            state = match state.alarms.first_entry() {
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

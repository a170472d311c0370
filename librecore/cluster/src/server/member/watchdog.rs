//! Noticing that the disk has hung, so that the other members go on without this one.

use std::sync::Mutex;
use std::time::{Duration, Instant};

/// Half of a client's default timeout.
const STALL: Duration = Duration::from_secs(15);

/// When each operation that is under way began.
#[derive(Default)]
pub struct Watchdog(Mutex<Vec<Instant>>);

impl Watchdog {
    /// An operation lasts until the guard is dropped.
    pub fn watch(&self) -> impl Sized {
        let began = Instant::now();
        self.0.lock().unwrap().push(began);
        scopeguard::guard((), move |()| {
            let mut running = self.0.lock().unwrap();
            running.iter().position(|&it| it == began).inspect(|&at| _ = running.swap_remove(at));
        })
    }

    pub fn has_stalled(&self) -> bool {
        self.0.lock().unwrap().iter().any(|it| it.elapsed() > STALL)
    }
}

//! The connections whose clients remember which tables there are. Each is ended when one may have gone, which
//! its client sees without a round trip.

use std::collections::HashMap;
use std::sync::Mutex;

use recore_transfer::Closer;

/// Each by a number of its own.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<u64, Closer>>);

impl Watchers {
    pub fn add(&self, number: u64, closer: Closer) {
        self.0.lock().unwrap().insert(number, closer);
    }

    pub fn remove(&self, number: u64) {
        self.0.lock().unwrap().remove(&number);
    }

    pub fn end_all(&self) {
        self.0.lock().unwrap().drain().for_each(|(_, closer)| closer.close());
    }
}

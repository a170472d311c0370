//! The connections whose clients cache table descriptions. Each is closed when a table may have gone, which
//! its client sees without a round trip.

use std::collections::HashMap;
use std::sync::Mutex;

use recore_transfer::Closer;

/// By a random id.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<u64, Closer>>);

impl Watchers {
    pub fn add(&self, id: u64, closer: Closer) {
        self.0.lock().unwrap().insert(id, closer);
    }

    pub fn remove(&self, id: u64) {
        self.0.lock().unwrap().remove(&id);
    }

    pub fn close_all(&self) {
        self.0.lock().unwrap().drain().for_each(|(_, closer)| closer.close());
    }
}

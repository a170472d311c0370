//! Sessions, and the pool of those that no call is using.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use recore_common::random;
use recore_transfer::Channel;
use scopeguard::{ScopeGuard, guard};

use super::view::View;
use crate::wire::{self, ControlRequest, Kind};

/// The most scratch space that an idle session keeps.
const KEPT_FLOATS: usize = 16 << 20;

/// A connection to each shard, and the sequence of the mutations that are sent through them.
#[derive(Default)]
pub struct Session {
    pub(super) id: u64,
    /// The sequence number of its last mutation that has finished.
    pub(super) finished: u64,
    /// Its connections are to this view's shards.
    pub view: Arc<View>,
    pub channels: Vec<Option<Channel>>,
    /// Whether shard 0 will close its connection once a table may have gone.
    pub(super) is_watching: bool,
    /// Kept between calls, which spares them its page faults.
    pub scratch: Vec<f32>,
}

impl Session {
    pub fn new(view: Arc<View>) -> Self {
        Self { id: random(), channels: view.shards().map(|_| None).collect(), view, ..Self::default() }
    }

    /// Its mutations keep their sequence.
    pub fn move_to(&mut self, view: Arc<View>) {
        if !Arc::ptr_eq(&self.view, &view) {
            (self.channels, self.is_watching) = (view.shards().map(|_| None).collect(), false);
            self.view = view;
        }
    }

    /// Closes its connections, which releases any locks that they hold.
    pub fn disconnect(&mut self) {
        self.channels.fill_with(|| None);
    }

    /// Tells the shards to forget the session, if that takes no waiting.
    pub fn end(self) {
        let goodbye = wire::to_json(&ControlRequest::Goodbye);
        for mut channel in self.channels.into_iter().flatten() {
            _ = wire::send(&mut channel, Kind::Control, &goodbye, Instant::now);
        }
    }
}

#[derive(Default)]
pub struct ConnectionPool {
    idle: Mutex<Vec<Session>>,
    busy: AtomicUsize,
    /// The tables that shard 0 has confirmed since a session last began to watch.
    confirmed: Mutex<BTreeSet<String>>,
    is_closed: AtomicBool,
}

impl ConnectionPool {
    pub(super) fn take(&self, view: Arc<View>) -> ScopeGuard<Session, impl FnOnce(Session)> {
        let idle = self.idle.lock().unwrap().pop();
        let mut session = idle.unwrap_or_else(|| Session::new(view.clone()));
        session.move_to(view);
        self.attach(session)
    }

    /// The session goes to the pool when the guard is dropped, unless it has been taken out of the guard.
    pub(super) fn attach(&self, session: Session) -> ScopeGuard<Session, impl FnOnce(Session)> {
        self.busy.fetch_add(1, Relaxed);
        let busy = guard(&self.busy, |busy| _ = busy.fetch_sub(1, Relaxed));
        guard(session, |mut session| {
            drop(busy);
            // After a panic, its connections may have replies in flight.
            if !std::thread::panicking() {
                if session.scratch.capacity() > KEPT_FLOATS {
                    session.scratch = Vec::new();
                }
                let mut idle = self.idle.lock().unwrap();
                if self.is_closed.load(Relaxed) { session.end() } else { idle.push(session) }
            }
        })
    }

    /// How many sessions are in calls.
    pub fn busy(&self) -> usize {
        self.busy.load(Relaxed)
    }

    /// Shard 0 has accepted the session's watch.
    pub fn begin_watch(&self, session: &mut Session) {
        if !std::mem::replace(&mut session.is_watching, true) {
            self.clear_confirmed();
        }
    }

    pub fn confirm(&self, table: &str) {
        self.confirmed.lock().unwrap().insert(table.into());
    }

    pub fn clear_confirmed(&self) {
        self.confirmed.lock().unwrap().clear();
    }

    /// Whether a watch shows that the table still exists. It does not wait.
    pub fn is_confirmed(&self, table: &str) -> bool {
        let is_watching =
            |it: &mut Session| it.is_watching && it.channels[0].as_mut().is_some_and(|it| it.check().is_ok());
        self.idle.lock().unwrap().iter_mut().rev().any(is_watching)
            && self.confirmed.lock().unwrap().contains(table)
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Relaxed);
        std::mem::take(&mut *self.idle.lock().unwrap()).into_iter().for_each(Session::end);
    }
}

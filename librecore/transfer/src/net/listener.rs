//! Accepts channels or connections. Each handshake has a thread, so that a stalled client holds up no other.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use recore_common::{Result, contain_panic, error, spawn};

use super::fork::{CloseOnFork, close_on_fork};
use super::handshake::Handshake;

/// The most that are in a handshake or await `accept`. Later ones wait in the kernel's queue.
const BACKLOG: usize = 256;
/// With a full backlog, a handshake that has taken this long is dropped.
const STALLED_AFTER: Duration = Duration::from_secs(1);
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(50);

/// Dropping it closes it, but not the connections that it gave.
pub struct Listener<T> {
    shared: Arc<Shared<T>>,
    address: SocketAddr,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared<T> {
    timeout: Duration,
    greet: Box<dyn Fn(Handshake) -> Result<T> + Send + Sync>,
    is_usable: fn(&mut T) -> bool,
    socket: CloseOnFork<TcpListener>,
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    /// By when they began.
    handshakes: BTreeMap<(Instant, SocketAddr), TcpStream>,
    ready: VecDeque<T>,
    is_closed: bool,
}

impl<T: Send + 'static> Listener<T> {
    /// `greet` runs each client's handshake, within `timeout`. A full backlog drops what fails `is_usable`.
    pub(crate) fn start(
        (socket, address): (TcpListener, SocketAddr),
        timeout: Duration,
        greet: impl Fn(Handshake) -> Result<T> + Send + Sync + 'static,
        is_usable: fn(&mut T) -> bool,
    ) -> Result<Self> {
        let state = State { handshakes: BTreeMap::new(), ready: VecDeque::new(), is_closed: false };
        let shared = Arc::new(Shared {
            timeout: timeout.min(LONGEST_HANDSHAKE),
            greet: Box::new(greet),
            is_usable,
            socket: close_on_fork(socket),
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        let acceptor = shared.clone();
        let thread = spawn("recore-listener", move || acceptor.accept_loop())?;
        Ok(Self { shared, address, thread: Mutex::new(Some(thread)) })
    }
}

impl<T> Listener<T> {
    /// With the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The next connection whose handshake has succeeded, or `Status::Pending` after `time`.
    pub fn accept(&self, time: Duration) -> Result<T> {
        let Shared { state, changed, .. } = &*self.shared;
        let is_idle = |state: &mut State<T>| state.ready.is_empty() && !state.is_closed;
        let mut state = changed.wait_timeout_while(state.lock().unwrap(), time, is_idle).unwrap().0;
        changed.notify_all();
        state.ready.pop_front().ok_or_else(|| match state.is_closed {
            true => error!(Closed, "the listener at {} is closed", self.address),
            false => error!(Pending, "no one has connected to {}", self.address),
        })
    }

    /// Stops listening, and ends the connections that were not accepted.
    pub fn close(&self) {
        let mut state = self.shared.state.lock().unwrap();
        state.is_closed = true;
        state.handshakes.values().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        let unaccepted = std::mem::take(&mut state.ready);
        drop(state);
        self.shared.changed.notify_all();
        _ = rustix::net::shutdown(&*self.shared.socket, rustix::net::Shutdown::Both);
        self.thread.lock().unwrap().take().map(JoinHandle::join);
        drop(unaccepted);
    }
}

impl<T> Drop for Listener<T> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<T: Send + 'static> Shared<T> {
    fn accept_loop(self: Arc<Self>) {
        while self.wait_for_backlog() {
            match self.socket.accept() {
                Ok((socket, peer)) => self.start_handshake(socket, peer),
                Err(_) if self.state.lock().unwrap().is_closed => {}
                Err(_out_of_descriptors) => thread::sleep(PAUSE),
            }
        }
    }

    /// Returns whether the listener is still open.
    fn wait_for_backlog(&self) -> bool {
        let mut state = self.state.lock().unwrap();
        while !state.is_closed && state.handshakes.len() + state.ready.len() >= BACKLOG {
            state.ready.retain_mut(self.is_usable);
            let stalled =
                state.handshakes.iter().take_while(|((begun, _), _)| begun.elapsed() > STALLED_AFTER);
            stalled.for_each(|(_, socket)| _ = socket.shutdown(Shutdown::Both));
            state = self.changed.wait_timeout(state, PAUSE).unwrap().0;
        }
        !state.is_closed
    }

    /// A client that fails is told why, and that is all.
    fn start_handshake(self: &Arc<Self>, socket: TcpStream, peer: SocketAddr) {
        let (key, Ok(copy)) = ((Instant::now(), peer), socket.try_clone()) else { return };
        let deadline = key.0 + self.timeout;
        let (shared, handshake) = (self.clone(), Handshake::new(socket, &peer.to_string(), false, deadline));
        self.state.lock().unwrap().handshakes.insert(key, copy);
        let greet = move || shared.end_handshake(key, contain_panic(|| (shared.greet)(handshake)).ok());
        if spawn("recore-handshake", greet).is_err() {
            self.end_handshake(key, None);
        }
    }

    fn end_handshake(&self, key: (Instant, SocketAddr), connection: Option<T>) {
        let mut state = self.state.lock().unwrap();
        state.handshakes.remove(&key);
        if !state.is_closed {
            state.ready.extend(connection);
        }
        self.changed.notify_all();
    }
}

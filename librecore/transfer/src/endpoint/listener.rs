//! Takes connections. Each handshake has a thread, so that a stalled client holds up no other.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use recore_common::{Result, contain_panic, error, spawn};

use super::fork::Unshared;
use super::talk::Talk;
use super::tls::Tls;
use super::{Channel, Connection, Endpoint, handshake};

/// The most that are in a handshake or await `accept`. Later ones wait in the kernel's queue.
const BACKLOG: usize = 256;
/// With a full backlog, a handshake that has taken this long gives up its place.
const PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(50);

type Greet<T> = fn(&Arc<Endpoint>, Talk) -> Result<T>;

/// Dropping it closes it, but not the connections that it gave.
pub struct Listener<T = Connection> {
    shared: Arc<Shared<T>>,
    address: SocketAddr,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared<T> {
    endpoint: Arc<Endpoint>,
    greet: Greet<T>,
    is_of_use: fn(&mut T) -> bool,
    socket: Unshared<TcpListener>,
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    /// By when they began.
    handshakes: BTreeMap<(Instant, SocketAddr), TcpStream>,
    ready: VecDeque<T>,
    is_closed: bool,
}

impl Endpoint {
    /// Listens at "HOST:PORT", or at ":PORT" on loopback. Port 0 takes any that is free.
    pub fn listen(self: &Arc<Self>, address: &str) -> Result<Listener> {
        self.options.check_for_connections()?;
        self.start_listener(address, handshake::connection, |connection| connection.is_of_use())
    }

    /// As `listen`, for clients that call `open_channel`.
    pub fn listen_for_channels(self: &Arc<Self>, address: &str) -> Result<Listener<Channel>> {
        self.accept_tls()?;
        let greet = |endpoint: &Arc<Self>, talk| handshake::channel(endpoint, talk, endpoint.accept_tls()?);
        self.start_listener(address, greet, |channel| channel.check().is_ok())
    }

    fn accept_tls(&self) -> Result<Option<rustls::Connection>> {
        self.tls.as_ref().map(Tls::accept).transpose()
    }

    fn start_listener<T: Send + 'static>(
        self: &Arc<Self>,
        address: &str,
        greet: Greet<T>,
        is_of_use: fn(&mut T) -> bool,
    ) -> Result<Listener<T>> {
        let (socket, address) = self.bind(address)?;
        let socket = Unshared::new(socket);
        let shared = Arc::new(Shared {
            endpoint: self.clone(),
            greet,
            is_of_use,
            socket,
            state: Mutex::new(State {
                handshakes: BTreeMap::new(),
                ready: VecDeque::new(),
                is_closed: false,
            }),
            changed: Condvar::new(),
        });
        let taker = shared.clone();
        let thread = spawn("recore-listener", move || taker.take_clients())?;
        Ok(Listener { shared, address, thread: Mutex::new(Some(thread)) })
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
    fn take_clients(self: Arc<Self>) {
        while self.wait_for_room() {
            match self.socket.accept() {
                Ok((socket, peer)) => self.start_handshake(socket, peer),
                Err(_) if self.state.lock().unwrap().is_closed => {}
                Err(_out_of_descriptors) => thread::sleep(PAUSE),
            }
        }
    }

    /// Says whether the listener is still open.
    fn wait_for_room(&self) -> bool {
        let mut state = self.state.lock().unwrap();
        while !state.is_closed && state.handshakes.len() + state.ready.len() >= BACKLOG {
            state.ready.retain_mut(self.is_of_use);
            let stalled = state.handshakes.iter().take_while(|((begun, _), _)| begun.elapsed() > PATIENCE);
            stalled.for_each(|(_, socket)| _ = socket.shutdown(Shutdown::Both));
            state = self.changed.wait_timeout(state, PAUSE).unwrap().0;
        }
        !state.is_closed
    }

    /// A client that fails is told why, and that is all.
    fn start_handshake(self: &Arc<Self>, socket: TcpStream, peer: SocketAddr) {
        let (key, Ok(copy)) = ((Instant::now(), peer), socket.try_clone()) else { return };
        let deadline = self.endpoint.deadline().min(key.0 + LONGEST_HANDSHAKE);
        let (shared, talk) = (self.clone(), Talk::new(socket, &peer.to_string(), false, deadline));
        self.state.lock().unwrap().handshakes.insert(key, copy);
        let greet =
            move || shared.end_handshake(key, contain_panic(|| (shared.greet)(&shared.endpoint, talk)).ok());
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

//! A connection's socket: requests, their answers, and messages, in both directions at once.
//!
//! One thread reads and another writes. The reader never waits for the writer, so two sides that are both
//! sending cannot block each other.

mod frame;
mod outbox;
mod reader;
mod socket;

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use recore_common::{Error, Result, contain_panic, spawn};

use super::line::Line;
use super::mapping::Mapping;
use super::transfer::Transfer;
use super::{Descriptor, Direction, Endpoint, Transport, rdma, talk};
use frame::{Header, Kind};
use outbox::{Frame, Outbox};
use reader::Reader;
use socket::Spans;

pub use socket::Socket;

/// How a peer's region is reached. A short cut comes with the region's true descriptor.
#[derive(Clone)]
pub enum Route {
    /// The peer checks each request.
    Stream,
    Mapped(Descriptor, Arc<Mapping>),
    Rdma(Descriptor, rdma::Remote),
}

impl Route {
    pub fn descriptor(&self) -> Option<Descriptor> {
        match self {
            Self::Stream => None,
            Self::Mapped(descriptor, _) | Self::Rdma(descriptor, _) => Some(*descriptor),
        }
    }
}

enum Request {
    Transfer(Arc<Transfer>),
    Resolve(u128, Sender<Result<Route>>),
}

impl Request {
    fn fail(self, cause: Error) {
        match self {
            Self::Transfer(transfer) => transfer.settle(Err(cause)),
            Self::Resolve(_, asker) => _ = asker.send(Err(cause)),
        }
    }
}

pub struct Stream {
    pub endpoint: Arc<Endpoint>,
    pub transport: Transport,
    pub line: Arc<Line>,
    pub link: Option<rdma::Link>,
    socket: Arc<Socket>,
    outbox: Outbox,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tickets: u64,
    unanswered: HashMap<u64, Request>,
    /// To the peer's regions, until it revokes them.
    routes: HashMap<u128, Route>,
    /// This side's regions that the peer has a route to.
    resolved: HashSet<u128>,
}

impl Stream {
    pub fn new(
        endpoint: &Arc<Endpoint>,
        transport: Transport,
        line: Arc<Line>,
        socket: Socket,
        link: Option<rdma::Link>,
    ) -> Result<Arc<Self>> {
        let (socket, outbox, state) = (Arc::new(socket), Outbox::default(), Mutex::default());
        let stream =
            Arc::new(Self { endpoint: endpoint.clone(), transport, line, link, socket, outbox, state });
        stream.line.attach(&stream.socket).inspect_err(|cause| stream.end(cause.clone()))?;
        endpoint.regions.add_stream(&stream);
        Ok(stream)
    }

    pub fn start(self: &Arc<Self>) -> Result<Vec<JoinHandle<()>>> {
        let (writer, reader) = (self.clone(), self.clone());
        // The peer's last messages may still be unread when a send fails, so only the reader ends the line.
        let write = move || _ = writer.outbox.drain(&writer.socket).inspect_err(|_| writer.socket.shut());
        let read = move || {
            let Err(cause) = contain_panic(|| Reader::new(&reader).run());
            reader.end(cause);
        };
        let threads = [spawn("recore-send", write), spawn("recore-receive", read)];
        threads.into_iter().collect::<Result<_>>().inspect_err(|cause| self.end(cause.clone()))
    }

    fn end(&self, cause: Error) {
        let cause = self.line.end(cause);
        self.link.iter().for_each(|link| link.close(&cause));
        let State { unanswered, .. } = std::mem::take(&mut *self.state.lock().unwrap());
        unanswered.into_values().for_each(|request| request.fail(cause.clone()));
        self.outbox.close();
    }

    fn lost(&self, cause: io::Error) -> Error {
        talk::lost(&self.line.peer, &cause)
    }

    fn post(&self, frame: impl Into<Frame>) {
        self.outbox.post(&self.socket, frame.into());
    }

    /// Gives the request a ticket, unless the line has ended: then no one would be left to fail it.
    fn await_answer(&self, request: Request) -> Option<u64> {
        let mut state = self.state.lock().unwrap();
        if let Err(cause) = self.line.check() {
            request.fail(cause);
            return None;
        }
        state.tickets += 1;
        let ticket = state.tickets;
        state.unanswered.insert(ticket, request);
        Some(ticket)
    }

    /// Asks the peer at the first use of each region, unless the transport has no short cuts.
    pub fn route(&self, region: u128) -> Result<Route> {
        if self.transport == Transport::Tcp {
            return Ok(Route::Stream);
        }
        if let Some(route) = self.state.lock().unwrap().routes.get(&region) {
            return Ok(route.clone());
        }
        let _held = (self.line.take_place()?, self.endpoint.watchdog.watch(&self.line));
        let (asker, answer) = channel();
        if let Some(ticket) = self.await_answer(Request::Resolve(region, asker)) {
            self.post(Header { ticket, region, ..Header::of(Kind::Resolve) }.before(&[]));
        }
        answer.recv().unwrap_or_else(|_| Err(self.line.broken_rule("its answer about a region is malformed")))
    }

    pub fn start_transfer(&self, transfer: Transfer, region: u128) {
        let transfer = Arc::new(transfer);
        let Some(ticket) = self.await_answer(Request::Transfer(transfer.clone())) else { return };
        let (kind, body) = match transfer.direction {
            Direction::Read => (Kind::Read, None),
            Direction::Write => (Kind::Write, Some(local_spans(&transfer))),
        };
        let ranges = frame::encode_ranges(transfer.pieces.iter().map(|piece| (piece.remote, piece.len)));
        let head = Header { kind, count: transfer.pieces.len() as u32, ticket, region }.before(&ranges);
        self.post(Frame { head, body, _held: Some(transfer), ..Frame::default() });
    }

    pub fn send(&self, message: &[u8]) {
        self.post(Header::of(Kind::Message).counting(message));
    }

    pub fn return_credit(&self, credit: usize) {
        self.post(Header { count: credit as u32, ..Header::of(Kind::Credit) }.before(&[]));
    }

    pub fn revoke(&self, region: u128) {
        if self.state.lock().unwrap().resolved.remove(&region) {
            self.post(Header { region, ..Header::of(Kind::Revoke) }.before(&[]));
        }
    }

    pub fn say_goodbye(&self) {
        self.post(Header { ticket: self.line.sent_count(), ..Header::of(Kind::Goodbye) }.before(&[]));
    }
}

fn local_spans(transfer: &Transfer) -> Spans {
    Spans::new(transfer.local.clone(), transfer.pieces.iter().map(|piece| (piece.local, piece.len)))
}

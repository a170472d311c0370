//! A connection's socket: requests, their replies, and messages, in both directions at once.
//!
//! One thread reads and another writes. The reader never waits for the writer, so two sides that are both
//! sending cannot block each other.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use recore_common::{Error, Result};

use super::frame::{self, Header, Kind};
use super::outbox::{Outbox, OutgoingFrame};
use super::vectored::RegionRanges;
use crate::memory::{Descriptor, Direction, Mapping, RegionTable, Revoke, Transfer};
use crate::net::{ConnectionState, Socket, Transport};
use crate::rdma;

/// How a peer's region is reached. A fast path comes with the region's true descriptor.
#[derive(Clone)]
pub enum Route {
    /// The peer checks each request.
    Socket,
    Mapped(Descriptor, Arc<Mapping>),
    Rdma(Descriptor, rdma::RemoteRegion),
}

pub enum Request {
    Transfer(Arc<Transfer>),
    Resolve(u128, Sender<Result<Route>>),
}

impl Request {
    pub fn fail(self, cause: Error) {
        match self {
            Self::Transfer(transfer) => transfer.outcome.set(Err(cause)),
            Self::Resolve(_, reply_to) => _ = reply_to.send(Err(cause)),
        }
    }
}

pub struct Multiplexer {
    pub(super) regions: Arc<RegionTable>,
    pub(super) transport: Transport,
    pub(super) state: Arc<ConnectionState>,
    pub(super) link: Option<rdma::Link>,
    pub(super) socket: Arc<Socket>,
    pub(super) outbox: Outbox,
    pub(super) requests: Mutex<Requests>,
}

#[derive(Default)]
pub struct Requests {
    tickets: u64,
    pub(super) pending: HashMap<u64, Request>,
    /// To the peer's regions, until it revokes them.
    pub(super) routes: HashMap<u128, Route>,
    /// This side's regions that the peer has a route to.
    pub(super) resolved: HashSet<u128>,
}

impl Multiplexer {
    pub fn new(
        regions: Arc<RegionTable>,
        transport: Transport,
        state: Arc<ConnectionState>,
        socket: Socket,
        link: Option<rdma::Link>,
    ) -> Result<Arc<Self>> {
        let (socket, outbox, requests) = (Arc::new(socket), Outbox::default(), Mutex::default());
        let mux = Arc::new(Self { regions, transport, state, link, socket, outbox, requests });
        mux.state.attach(&mux.socket).inspect_err(|cause| mux.end(cause.clone()))?;
        mux.regions.add_connection(Arc::downgrade(&mux) as _);
        Ok(mux)
    }

    pub fn end(&self, cause: Error) {
        let cause = self.state.end(cause);
        self.link.iter().for_each(|link| link.close(&cause));
        let Requests { pending, .. } = std::mem::take(&mut *self.requests.lock().unwrap());
        pending.into_values().for_each(|request| request.fail(cause.clone()));
        self.outbox.close();
    }

    pub fn post(&self, frame: impl Into<OutgoingFrame>) {
        self.outbox.post(&self.socket, frame.into());
    }

    /// Gives the request a ticket, unless the connection has ended: then no one would be left to fail it.
    fn await_reply(&self, request: Request) -> Option<u64> {
        let mut requests = self.requests.lock().unwrap();
        if let Err(cause) = self.state.check() {
            request.fail(cause);
            return None;
        }
        requests.tickets += 1;
        let ticket = requests.tickets;
        requests.pending.insert(ticket, request);
        Some(ticket)
    }

    /// Asks the peer at the first use of each region, unless the transport has no fast paths.
    pub fn route(&self, region: u128) -> Result<Route> {
        if self.transport == Transport::Tcp {
            return Ok(Route::Socket);
        }
        if let Some(route) = self.requests.lock().unwrap().routes.get(&region) {
            return Ok(route.clone());
        }
        let _request = self.state.start_request()?;
        let (reply_to, reply) = channel();
        if let Some(ticket) = self.await_reply(Request::Resolve(region, reply_to)) {
            self.post(Header { ticket, region, ..Header::of(Kind::Resolve) }.encode(&[]));
        }
        reply
            .recv()
            .unwrap_or_else(|_| Err(self.state.protocol_error("its answer about a region is malformed")))
    }

    pub fn start_transfer(&self, transfer: Transfer, region: u128) {
        let transfer = Arc::new(transfer);
        let Some(ticket) = self.await_reply(Request::Transfer(transfer.clone())) else { return };
        let (kind, body) = match transfer.direction {
            Direction::Read => (Kind::Read, None),
            Direction::Write => (Kind::Write, Some(local_ranges(&transfer))),
        };
        let ranges = frame::encode_ranges(transfer.extents.iter().map(|it| (it.remote, it.len)));
        let head = Header { kind, count: transfer.extents.len() as u32, ticket, region }.encode(&ranges);
        self.post(OutgoingFrame { head, body, _held: Some(transfer), ..OutgoingFrame::default() });
    }
}

impl Revoke for Multiplexer {
    fn revoke(&self, region: u128) {
        if self.requests.lock().unwrap().resolved.remove(&region) {
            self.post(Header { region, ..Header::of(Kind::Revoke) }.encode(&[]));
        }
    }
}

pub fn local_ranges(transfer: &Transfer) -> RegionRanges {
    RegionRanges::new(transfer.local.clone(), transfer.extents.iter().map(|it| (it.local, it.len)))
}

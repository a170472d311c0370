//! Checks transfers and messages, and hands each to what carries it.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use recore_common::{Future, Result, bail, contain_panic, require, spawn};
use serde_json::{Value, json};

use super::frame::{Header, Kind};
use super::multiplexer::{Multiplexer, Route};
use super::reader::Reader;
use crate::memory::{
    Descriptor, Direction, Extent, MAX_EXTENTS, Outcome, OwnedRegion, RegionTable, Transfer, fits,
};
use crate::net::{ConnectionState, MAX_MESSAGE_BYTES, PassedOver};
use crate::rdma;

/// Either side may start transfers and send messages, from any threads. Dropping it closes it.
pub struct Connection {
    mux: Arc<Multiplexer>,
    passed_over: PassedOver,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Connection {
    pub(crate) fn start(mux: Arc<Multiplexer>, passed_over: PassedOver) -> Result<Self> {
        let (writer, reader) = (mux.clone(), mux.clone());
        // The peer's last messages may be unread when a send fails, so only the reader ends the connection.
        let write = move || _ = writer.outbox.drain(&writer.socket).inspect_err(|_| writer.socket.shutdown());
        let read = move || {
            let Err(cause) = contain_panic(|| Reader::new(&reader).run());
            reader.end(cause);
        };
        let threads = [spawn("recore-send", write), spawn("recore-receive", read)];
        let threads =
            threads.into_iter().collect::<Result<_>>().inspect_err(|cause| mux.end(cause.clone()))?;
        Ok(Self { threads: Mutex::new(threads), mux, passed_over })
    }

    /// Its transport, peer, the transports passed over, RDMA's details, and why it has ended if it has.
    pub fn info(&self) -> Value {
        let Multiplexer { transport, state, link, .. } = &*self.mux;
        json!({
            "transport": transport,
            "peer": state.peer(),
            "passed_over": self.passed_over,
            "rdma": link.as_ref().map(rdma::Link::info),
            "error": state.check().err().map(|cause| cause.to_string()),
        })
    }

    pub(crate) fn state(&self) -> &Arc<ConnectionState> {
        &self.mux.state
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.mux.state.check().is_ok() || self.mux.state.has_messages()
    }

    /// Blocks only if too many are in flight, or for the peer's reply at a descriptor's first use.
    pub fn start_transfer(
        &self,
        direction: Direction,
        local: &OwnedRegion,
        remote: Descriptor,
        mut extents: Vec<Extent>,
    ) -> Result<Arc<Future>> {
        let Multiplexer { regions, state, link, .. } = &*self.mux;
        check_local(regions, local, &extents)?;
        remote.check(direction, remote_ranges(&extents))?;
        let local = local.acquire()?;
        if link.is_none() {
            local.check_on_host()?;
        }
        state.check()?;
        extents.retain(|extent| extent.len > 0);
        if extents.is_empty() {
            return Ok(Arc::new(Future::finished()));
        }
        let route = self.mux.route(remote.id)?;
        if let Route::Mapped(true_descriptor, _) | Route::Rdma(true_descriptor, _) = &route {
            true_descriptor.check(direction, remote_ranges(&extents))?;
        }
        if let Route::Mapped(_, mapping) = &route {
            local.copy_mapped(direction, mapping, &extents)?;
            return state.check().map(|()| Arc::new(Future::finished()));
        }

        let future = Arc::default();
        let transfer =
            Transfer { direction, local, extents, outcome: Outcome::new(&future, state.start_request()?) };
        match (route, link) {
            (Route::Rdma(_, remote), Some(link)) => link.start(transfer, remote),
            _ => self.mux.start_transfer(transfer, remote.id),
        }
        Ok(future)
    }

    /// Queues a copy. If the peer has left too many unreceived, it waits for `time`, and then sends nothing.
    pub fn send(&self, message: &[u8], time: Duration) -> Result<()> {
        let len = message.len();
        require!(len <= MAX_MESSAGE_BYTES, "a message has at most {MAX_MESSAGE_BYTES} bytes; got {len}");
        self.mux.state.take_credit(len, time)?;
        match &self.mux.link {
            Some(link) => link.send(message.to_vec()),
            None => self.mux.post(Header::of(Kind::Message).encode_counted(message)),
        }
        Ok(())
    }

    /// The next message, or `Status::Pending` after `time`.
    pub fn receive(&self, time: Duration) -> Result<Vec<u8>> {
        let (message, credit) = self.mux.state.receive(time)?;
        credit.inspect(|&it| {
            self.mux.post(Header { count: it as u32, ..Header::of(Kind::Credit) }.encode(&[]))
        });
        Ok(message)
    }

    /// Lets the messages that were sent arrive, within the timeout. Then ends the transfers in flight.
    pub fn close(&self) -> Result<()> {
        let (mut threads, state) = (self.threads.lock().unwrap(), &self.mux.state);
        let mut delivered = Ok(());
        if state.sent_count() > 0 {
            self.mux.post(Header { ticket: state.sent_count(), ..Header::of(Kind::Goodbye) }.encode(&[]));
            delivered = state.wait_for_end();
        }
        state.close();
        threads.drain(..).for_each(|thread| _ = thread.join());
        delivered
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        _ = self.close();
    }
}

fn remote_ranges(extents: &[Extent]) -> impl Iterator<Item = (u64, u64)> {
    extents.iter().map(|extent| (extent.remote, extent.len))
}

fn check_local(regions: &Arc<RegionTable>, local: &OwnedRegion, extents: &[Extent]) -> Result<()> {
    require!(local.is_of(regions), "the local region is another endpoint's");
    require!(extents.len() <= MAX_EXTENTS, "a batch has at most {MAX_EXTENTS} pieces; got {}", extents.len());
    let size = local.descriptor().len;
    if let Some(Extent { local, len, .. }) = extents.iter().find(|it| !fits((it.local, it.len), size)) {
        bail!(InvalidArgument, "{len} bytes at offset {local} lie outside the local region of {size}");
    }
    Ok(())
}

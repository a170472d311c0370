//! Checks transfers and messages, and hands each to what carries it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use recore_common::{Future, Result, error, require};
use serde_json::{Value, json};

use super::descriptor::fits;
use super::line::Line;
use super::stream::{Route, Socket, Stream};
use super::transfer::{Outcome, Transfer};
use super::{
    Descriptor, Direction, Endpoint, MAX_MESSAGE_BYTES, MAX_PIECES, Piece, Registered, Transport, rdma,
};

/// Either side may start transfers and send messages, from any threads. Dropping it closes it.
pub struct Connection {
    stream: Arc<Stream>,
    /// Why `auto` did not choose each better transport.
    passed_over: BTreeMap<String, String>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Connection {
    pub(super) fn start(
        endpoint: &Arc<Endpoint>,
        transport: Transport,
        passed_over: BTreeMap<String, String>,
        line: Arc<Line>,
        socket: Socket,
        link: Option<rdma::Link>,
    ) -> Result<Self> {
        let stream = Stream::new(endpoint, transport, line, socket, link)?;
        Ok(Self { threads: Mutex::new(stream.start()?), stream, passed_over })
    }

    /// Its transport, peer, the transports passed over, RDMA's details, and why it has ended if it has.
    pub fn info(&self) -> Value {
        let Stream { transport, line, link, .. } = &*self.stream;
        json!({
            "transport": transport,
            "peer": line.peer,
            "passed_over": self.passed_over,
            "rdma": link.as_ref().map(rdma::Link::info),
            "error": line.check().err().map(|cause| cause.to_string()),
        })
    }

    pub(super) fn is_of_use(&self) -> bool {
        self.stream.line.check().is_ok() || self.stream.line.has_messages()
    }

    /// Starts a batch. It waits only for room, or for the peer's answer at a descriptor's first use.
    pub fn start_transfer(
        &self,
        direction: Direction,
        local: &Registered,
        remote: Descriptor,
        mut pieces: Vec<Piece>,
    ) -> Result<Arc<Future>> {
        let Stream { endpoint, line, link, .. } = &*self.stream;
        check_local(endpoint, local, &pieces)?;
        remote.check(direction, remote_ranges(&pieces))?;
        let local = local.start_use()?;
        if link.is_none() {
            local.check_on_host()?;
        }
        line.check()?;
        pieces.retain(|piece| piece.len > 0);
        if pieces.is_empty() {
            return Ok(Arc::new(Future::finished()));
        }
        let route = self.stream.route(remote.id)?;
        if let Some(true_descriptor) = route.descriptor() {
            true_descriptor.check(direction, remote_ranges(&pieces))?;
        }
        if let Route::Mapped(_, mapping) = &route {
            mapping.copy(direction, &local, &pieces)?;
            return line.check().map(|()| Arc::new(Future::finished()));
        }

        let (place, future) = (line.take_place()?, Arc::<Future>::default());
        let held = Some((place, endpoint.watchdog.watch(line)));
        let outcome = Outcome { future: future.clone(), result: OnceLock::new(), _held: held };
        let transfer = Transfer { direction, local, pieces, outcome };
        match (route, link) {
            (Route::Rdma(_, remote), Some(link)) => link.start(transfer, remote),
            _ => self.stream.start_transfer(transfer, remote.id),
        }
        Ok(future)
    }

    /// Queues a copy. If the peer has left too many unreceived, it waits for `time`, and then sends nothing.
    pub fn send(&self, message: &[u8], time: Duration) -> Result<()> {
        let len = message.len();
        require!(len <= MAX_MESSAGE_BYTES, "a message has at most {MAX_MESSAGE_BYTES} bytes; got {len}");
        self.stream.line.take_credit(len, time)?;
        match &self.stream.link {
            Some(link) => link.send(message.to_vec()),
            None => self.stream.send(message),
        }
        Ok(())
    }

    /// The next message, or `Status::Pending` after `time`.
    pub fn receive(&self, time: Duration) -> Result<Vec<u8>> {
        let (message, credit) = self.stream.line.receive(time)?;
        credit.inspect(|&credit| self.stream.return_credit(credit));
        Ok(message)
    }

    /// Lets the messages that were sent arrive, within the timeout. Then ends the transfers in flight.
    pub fn close(&self) -> Result<()> {
        let (mut threads, line) = (self.threads.lock().unwrap(), &self.stream.line);
        let mut delivered = Ok(());
        if line.sent_count() > 0 {
            self.stream.say_goodbye();
            delivered = line.wait_for_end();
        }
        line.close();
        threads.drain(..).for_each(|thread| _ = thread.join());
        delivered
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        _ = self.close();
    }
}

fn remote_ranges(pieces: &[Piece]) -> impl Iterator<Item = (u64, u64)> {
    pieces.iter().map(|piece| (piece.remote, piece.len))
}

fn check_local(endpoint: &Endpoint, local: &Registered, pieces: &[Piece]) -> Result<()> {
    require!(local.is_of(&endpoint.regions), "the local region is another endpoint's");
    require!(pieces.len() <= MAX_PIECES, "a batch has at most {MAX_PIECES} pieces; got {}", pieces.len());
    let size = local.descriptor().len;
    match pieces.iter().find(|piece| !fits((piece.local, piece.len), size)) {
        Some(Piece { local, len, .. }) => Err(error!(
            InvalidArgument,
            "{len} bytes at offset {local} lie outside the local region of {size}"
        )),
        None => Ok(()),
    }
}

//! A server: one shard, and a thread for each connection to it.

mod checkpoints;
mod connection;
mod frontend;
mod ledger;
mod observe;
mod rows;
mod shard;
mod staging;
mod watchers;
mod writers;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use recore_common::trace::MemoryGauge;
use recore_common::{Error, Result, Status, contain_panic, require, spawn};
use recore_engine::{Backend, parse_bytes};
use recore_transfer::{Channel, Closer, Endpoint, Listener};
use serde_json::Value;

use crate::options::{self, JsonObject};
use connection::Connection;
use observe::Observer;
use shard::Shard;
use staging::Staging;

pub use frontend::{ConnectionPermit, Frontend};
pub use observe::Served;
pub use staging::Charge;

const DEFAULT_MAX_CONNECTIONS: usize = 4096;
const DEFAULT_MAX_CALL_BYTES: u64 = 1 << 30;

/// Dropping it stops it, and saves nothing.
pub struct Server {
    shared: Arc<Shared>,
    /// `None` once it has stopped taking calls.
    acceptor: Mutex<Option<JoinHandle<()>>>,
    watch: MemoryGauge,
}

struct Shared {
    shard: Arc<Shard>,
    directory: Option<String>,
    endpoint: Arc<Endpoint>,
    listener: Listener<Channel>,
    staging: Arc<Staging>,
    readers_staging: Arc<Staging>,
    /// How long a client that others wait for may be silent, or leave a reply unread.
    timeout: Duration,
    max_connections: usize,
    connections: Mutex<HashMap<u64, Closer>>,
    has_fewer: Condvar,
    /// The connections that speak other protocols.
    guests: AtomicUsize,
    observer: OnceLock<Observer>,
}

impl Server {
    /// As `recore_server_start` describes.
    pub fn start(mut options: JsonObject) -> Result<Self> {
        let address: String = options::take(&mut options, "listen")?.unwrap_or_else(|| ":0".into());
        let max_connections =
            options::take(&mut options, "max_connections")?.unwrap_or(DEFAULT_MAX_CONNECTIONS);
        require!(max_connections > 0, "max_connections must be at least 1");
        let max_call =
            options::take::<Value>(&mut options, "max_call")?.map(|it| parse_bytes("max_call", &it));
        let staging = Staging::new(max_call.transpose()?.unwrap_or(DEFAULT_MAX_CALL_BYTES));
        let tokens = [("token", "RECORE_TOKEN"), ("read_token", "RECORE_READ_TOKEN")];
        let (endpoint, timeout) = options::endpoint(&mut options, &tokens)?;
        let known = ["path", "memory", "threads", "keep", "index"];
        let unknown = options.keys().find(|name| !known.contains(&name.as_str()));
        require!(unknown.is_none(), "a server has no option {:?}", unknown.map_or("", String::as_str));

        // A port that is taken is reported before the wait for a large store.
        let listener = endpoint.listen_for_channels(&address)?;
        let shared = Arc::new(Shared {
            directory: options.get("path").and_then(Value::as_str).map(Into::into),
            shard: Arc::new(Shard::open(options::rest(options)?)?),
            endpoint,
            guests: 0.into(),
            observer: OnceLock::new(),
            listener,
            readers_staging: Staging::new(staging.max_call_bytes),
            staging,
            timeout,
            max_connections,
            connections: Mutex::default(),
            has_fewer: Condvar::new(),
        });
        let accepting = shared.clone();
        let acceptor = spawn("recore-accept", move || accepting.accept())?;
        let (shard, address) = (shared.shard.clone(), shared.listener.address().to_string());
        tracing::info!(address, directory = shared.directory, "started");
        let watch = MemoryGauge::new(move || {
            let mut stats = shard.store.tables().check_open().and_then(|()| shard.stats())?;
            stats.insert("address".into(), address.as_str().into());
            Ok(vec![stats])
        });
        Ok(Self { shared, acceptor: Mutex::new(Some(acceptor)), watch })
    }

    /// With the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.shared.listener.address()
    }

    /// Fails if it stopped with changes unsaved, or its last save is damaged, and has not been rolled back since.
    pub fn check_consistent(&self) -> Result<()> {
        self.shared.shard.check_consistent()
    }

    /// Finishes the changes under way, and ends the connections. If it `saves`, and has a directory, it will
    /// start again as it was. If saving fails, it can be closed again.
    pub fn close(&self, saves: bool) -> Result<()> {
        let (mut acceptor, shared) = (self.acceptor.lock().unwrap(), &self.shared);
        shared.listener.close();
        acceptor.take().map(JoinHandle::join);
        shared.shard.ledger.stop();
        let connections = shared.connections.lock().unwrap();
        connections.values().for_each(Closer::close);
        drop(shared.has_fewer.wait_while(connections, |connections| !connections.is_empty()));
        self.watch.record_now();
        shared.shard.close(saves)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.close(false);
    }
}

impl Shared {
    fn accept(self: Arc<Self>) {
        for number in 0.. {
            match self.listener.accept(Duration::MAX) {
                Ok(channel) => self.serve(number, channel),
                Err(Error { status: Status::Closed, .. }) => return,
                Err(_) => {}
            }
        }
    }

    fn serve(self: &Arc<Self>, number: u64, channel: Channel) {
        let mut connections = self.connections.lock().unwrap();
        if connections.len() + self.guests.load(Relaxed) >= self.max_connections {
            drop(connections);
            tracing::warn!(
                peer = channel.peer(),
                "turned a client away: there are {} connections",
                self.max_connections
            );
            return connection::turn_away(channel, self.max_connections);
        }
        let (shared, closer) = (self.clone(), channel.closer());
        let serve = move || {
            // Whatever ends a connection is its own affair.
            let peer = channel.peer().to_string();
            tracing::debug!(peer, transport = channel.transport().name(), "connected");
            let cause = contain_panic(|| Connection::greet(&shared, channel)?.run()).err();
            tracing::debug!(peer, cause = cause.map(|it| it.to_string()), "disconnected");
            shared.connections.lock().unwrap().remove(&number);
            shared.has_fewer.notify_all();
        };
        if spawn("recore-serve", serve).is_ok() {
            connections.insert(number, closer);
        }
    }
}

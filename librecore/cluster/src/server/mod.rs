//! A server: one shard, and a thread for each connection to it.

mod connection;
mod followers;
mod frontend;
mod lifecycle;
mod member;
mod notes;
mod participant;
mod replies;
mod request;
mod rows;
mod sequencer;
mod shard;
mod shared;
mod watchers;
mod writers;

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use recore_common::trace::MemoryGauge;
use recore_common::{Error, Result, Status, contain_panic, require, spawn};
use recore_engine::{Backend, JsonObject, parse_bytes};
use recore_transfer::{Channel, Closer, Endpoint};
use serde_json::Value;

use crate::options;
use member::{Agent, MemberOptions};
use request::RequestBudget;
use shard::Shard;
use shared::{Observer, Shared};

pub use frontend::{ConnectionPermit, Frontend};
pub use request::Charge;
pub use shared::Served;

const DEFAULT_MAX_CONNECTIONS: usize = 4096;
const DEFAULT_MAX_CALL_BYTES: u64 = 1 << 30;

/// Between two looks at the files of tokens and certificates.
const RELOAD_INTERVAL: Duration = Duration::from_millis(500);

/// Dropping it stops it, and saves nothing.
pub struct Server {
    shared: Arc<Shared>,
    /// `None` once it has stopped taking calls.
    acceptor: Mutex<Option<JoinHandle<()>>>,
    gauge: MemoryGauge,
    /// Set in a cluster.
    agent: Option<Agent>,
}

impl Server {
    /// As `recore_server_start` describes.
    pub fn start(options: JsonObject) -> Result<Self> {
        Self::start_then_load(options, |_| Ok(()))
    }

    /// `before_loading` runs once the server has its port, and before the wait for a large store.
    pub fn start_then_load(
        mut options: JsonObject,
        before_loading: impl FnOnce(&Arc<Endpoint>) -> Result<()>,
    ) -> Result<Self> {
        let address: String = options::take(&mut options, "listen")?.unwrap_or_else(|| ":0".into());
        let max_connections =
            options::take(&mut options, "max_connections")?.unwrap_or(DEFAULT_MAX_CONNECTIONS);
        require!(max_connections > 0, "max_connections must be at least 1");
        let max_call =
            options::take::<Value>(&mut options, "max_call")?.map(|it| parse_bytes("max_call", &it));
        let budget = RequestBudget::new(max_call.transpose()?.unwrap_or(DEFAULT_MAX_CALL_BYTES));
        let cluster = MemberOptions::take(&mut options)?;
        let tokens = [("token", "RECORE_TOKEN"), ("read_token", "RECORE_READ_TOKEN")];
        let (endpoint, timeout) = options::endpoint(&mut options, &tokens)?;
        let known = ["path", "memory", "threads", "keep", "index", "io", "log", "sync", "max_log"];
        let unknown = options.keys().find(|name| !known.contains(&name.as_str()));
        require!(unknown.is_none(), "a server has no option {:?}", unknown.map_or("", String::as_str));

        let listener = endpoint.listen_for_channels(&address)?;
        before_loading(&endpoint)?;
        let directory = options.get("path").and_then(Value::as_str).map(Into::into);
        let (shard, member) = match cluster {
            Some(cluster) => {
                cluster.open(options, listener.address()).map(|it| (it.shard().clone(), Some(it)))?
            }
            None => (Arc::new(Shard::open(options::rest(options)?)?), None),
        };
        let agent = member.as_ref().map(Agent::start).transpose()?;
        let shared = Arc::new(Shared {
            directory,
            shard,
            member,
            endpoint,
            followers: Default::default(),
            frontend_connections: 0.into(),
            observer: OnceLock::new(),
            listener,
            readers_budget: RequestBudget::new(budget.max_call_bytes),
            budget,
            timeout,
            max_connections,
            connections: Mutex::default(),
            connection_ended: Condvar::new(),
        });
        let accepting = shared.clone();
        let acceptor = spawn("recore-accept", move || accept(&accepting))?;
        let (shard, address) = (shared.shard.clone(), shared.listener.address().to_string());
        tracing::info!(address, directory = shared.directory, "started");
        let gauge = MemoryGauge::new(move || {
            let mut stats = shard.store.tables().check_open().and_then(|()| shard.stats())?;
            stats.insert("address".into(), address.as_str().into());
            Ok(vec![stats])
        });
        Ok(Self { shared, acceptor: Mutex::new(Some(acceptor)), gauge, agent })
    }

    /// With the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.shared.listener.address()
    }

    /// Fails if it stopped with changes neither saved nor logged, or its last save is damaged, and has not been rolled back since.
    pub fn check_consistent(&self) -> Result<()> {
        self.shared.shard.check_consistent()
    }

    /// Fails unless it would serve rows now.
    pub fn check_health(&self) -> Result<()> {
        self.shared.shard.sequencer.check_running().and_then(|()| self.check_consistent())?;
        self.shared.member.iter().try_for_each(|member| member.check_health())
    }

    /// As `check_health`. In a cluster, it also fails while any partition lacks a copy, when no server should be stopped.
    pub fn check_ready(&self) -> Result<()> {
        self.check_health()
            .and_then(|()| self.shared.member.iter().try_for_each(|member| member.check_replicated()))
    }

    /// Makes it a store of one shard, unless it is a store already. If it has lost updates, `recovers` rolls it
    /// back to its head, which for a lone shard is its last save.
    pub fn frontend(&self, recovers: bool) -> Result<Frontend> {
        Frontend::new(&self.shared, recovers)
    }

    /// The observer is called for every request with keys from now on. Only the first that is set counts.
    pub fn set_observer(&self, observer: Observer) {
        _ = self.shared.observer.set(observer);
    }

    /// As a client gets them for each shard.
    pub fn stats(&self) -> Result<JsonObject> {
        self.shared.stats()
    }

    /// Finishes the running mutations, and closes the connections. If it `saves`, and has a directory, it will
    /// start again as it was. If saving fails, it can be closed again.
    pub fn close(&self, saves: bool) -> Result<()> {
        let (mut acceptor, shared) = (self.acceptor.lock().unwrap(), &self.shared);
        shared.listener.close();
        self.agent.iter().for_each(Agent::stop);
        acceptor.take().map(JoinHandle::join);
        shared.shard.sequencer.stop();
        let connections = shared.connections.lock().unwrap();
        connections.values().for_each(Closer::close);
        drop(shared.connection_ended.wait_while(connections, |connections| !connections.is_empty()));
        self.gauge.record_now();
        shared.shard.close(saves)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.close(false);
    }
}

fn accept(shared: &Arc<Shared>) {
    let mut reloaded = Instant::now();
    for id in 0.. {
        if reloaded.elapsed() >= RELOAD_INTERVAL {
            shared.endpoint.auth().reload();
            reloaded = Instant::now();
        }
        match shared.listener.accept(RELOAD_INTERVAL.saturating_sub(reloaded.elapsed())) {
            Ok(channel) => serve(shared, id, channel),
            Err(Error { status: Status::Closed, .. }) => return,
            Err(_) => {}
        }
    }
}

fn serve(shared: &Arc<Shared>, id: u64, channel: Channel) {
    let (mut connections, most) = (shared.connections.lock().unwrap(), shared.max_connections);
    if connections.len() + shared.frontend_connections.load(Relaxed) >= most {
        drop(connections);
        tracing::warn!(client = channel.peer(), "turned a client away: there are {most} connections");
        return connection::reject(channel, most);
    }
    let (shared, closer) = (shared.clone(), channel.closer());
    let serve = move || {
        let _client = tracing::warn_span!("client", address = channel.peer()).entered();
        tracing::debug!(transport = channel.transport().name(), "connected");
        // No failure of a connection affects the server.
        let cause = contain_panic(|| connection::serve(&shared, channel)).err();
        tracing::debug!(cause = cause.map(|it| it.message), "disconnected");
        shared.connections.lock().unwrap().remove(&id);
        shared.connection_ended.notify_all();
    };
    if spawn("recore-serve", serve).is_ok() {
        connections.insert(id, closer);
    }
}

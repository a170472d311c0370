//! `recore serve`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Result, bail, ensure};
use clap::Args;
use recore_cluster::Server;
use recore_common::{Error, Status, trace};
use recore_engine::{JsonObject, Optimizer};
use recore_recstore::{Config, DEFAULT_OPTIMIZER, Gateway, find_config, finish_reports, start_reports};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use signal_hook::iterator::Signals;

use crate::log::Log;
use crate::monitor::Monitor;
use crate::recstore::open_rows;
use crate::terminal::{Usage, ending_signals, say, warn};

#[derive(Args)]
pub struct Serve {
    /// HOST:PORT, or :PORT for loopback. Port 0 takes any that is free [default: :7411]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// The directory of its checkpoints, log and cold rows. Without one, its rows are in memory only
    #[arg(long, value_name = "DIR")]
    path: Option<String>,
    /// Join this cluster: etcd://HOST:PORT/NAME
    #[arg(long, value_name = "URL", requires = "path", conflicts_with_all = ["no_log", "keep", "recstore"])]
    cluster: Option<String>,
    /// The HOST:PORT at which the cluster's servers and clients reach it [default: as it listens, or else by its hostname]
    #[arg(long, value_name = "ADDRESS", requires = "cluster")]
    advertise: Option<String>,
    /// The machine that it is on. Copies go to different ones [default: its hostname]
    #[arg(long, value_name = "NAME", requires = "cluster")]
    host: Option<String>,
    /// Its rack or availability zone. Copies go to different ones
    #[arg(long, value_name = "NAME", requires = "cluster")]
    zone: Option<String>,
    /// With TLS: the authority that signed the other servers' certificates [default: --tls-ca]
    #[arg(long, value_name = "FILE", requires_all = ["cluster", "tls_certificate"])]
    peer_ca: Option<String>,
    /// The memory budget for rows and index, such as 8GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// The most threads that one call uses
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Keep this many of the newest checkpoints, besides the named ones. Shard 0's setting counts
    #[arg(long, value_name = "N", requires = "path")]
    keep: Option<u32>,
    /// Where the index of rows beyond the budget is kept
    #[arg(long, value_parser = ["memory", "ssd"], requires = "path")]
    index: Option<String>,
    /// With nvme, rows beyond the budget are read by NVMe passthrough [default: auto]
    #[arg(long, value_parser = ["auto", "nvme"])]
    io: Option<String>,
    /// When the log reaches the disk: within a second, or before each change is acknowledged [default: second]
    #[arg(long, value_parser = ["second", "always"])]
    sync: Option<String>,
    /// The size of the log at which the shard saves by itself [default: one that keeps a replay short]
    #[arg(long, value_name = "SIZE")]
    max_log: Option<String>,
    /// Keep no log, so that a kill loses the changes since the last save
    #[arg(long, conflicts_with_all = ["sync", "max_log"])]
    no_log: bool,
    /// The only transport to accept
    #[arg(long, value_parser = ["auto", "shm", "rdma", "tcp"])]
    transport: Option<String>,
    /// RDMA's settings, such as '{"device": "mlx5_0"}'
    #[arg(long, value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<Value>(json))]
    rdma: Option<Value>,
    /// Holds the token that lets a client read and write, in place of RECORE_TOKEN
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Holds the token that lets it only read, in place of RECORE_READ_TOKEN
    #[arg(long, value_name = "FILE")]
    read_token_file: Option<PathBuf>,
    /// Let other hosts and users connect with no token or client certificate
    #[arg(long)]
    insecure: bool,
    /// The server's certificate chain, as PEM. Clients must then use TLS
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<String>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<String>,
    /// Take only clients with a certificate that this authority signed
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_ca: Option<String>,
    /// How long a token or authority is still taken, once its file has changed [default: 3600]
    #[arg(long, value_name = "SECONDS")]
    overlap: Option<f64>,
    /// How long a client may stall within a call [default: 30]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    /// The most bytes that one write or step may bring [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    max_call: Option<String>,
    /// The most connections at once [default: 4096]
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,
    /// Serve /metrics, /live, /health, /ready and /profile over HTTP, at this address
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<String>,
    /// Also serve RecStore's gRPC and bRPC clients, at this address
    #[arg(long, value_name = "ADDRESS")]
    recstore: Option<String>,
    /// Serve RecStore's clients as this file says, with a store for each of its shards. Without --listen, --path,
    /// --memory, --threads and --recstore, the default is the recstore_config.json that they would find
    #[arg(long = "config_path", alias = "config-path", value_name = "FILE", conflicts_with_all = PLAIN)]
    config_path: Option<PathBuf>,
    /// The file to use if there is none at --config_path
    #[arg(long = "brpc_config_path", value_name = "FILE", conflicts_with_all = PLAIN)]
    brpc_config_path: Option<PathBuf>,
    /// The port, in place of the file's, if that has one shard
    #[arg(long = "brpc_server_port", value_name = "PORT", conflicts_with_all = PLAIN)]
    brpc_server_port: Option<u16>,
    /// Start only this one of the file's shards, or with -1, all
    #[arg(long = "local_shard_id", alias = "local-shard-id", value_name = "N", conflicts_with_all = PLAIN)]
    #[arg(allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(-1..))]
    local_shard_id: Option<i32>,
    /// For RecStore's updates, such as '{"kind": "adagrad", "lr": 0.1}' [default: SGD at 0.01]
    #[arg(long, value_name = "JSON")]
    #[arg(value_parser = |json: &str| serde_json::from_str::<Optimizer>(json))]
    optimizer: Option<Optimizer>,
    /// With --recstore: if the server was killed without a log, go on from what it last saved
    #[arg(long)]
    recover: bool,
}

/// The options of a server that no file describes.
const PLAIN: [&str; 5] = ["listen", "path", "memory", "threads", "recstore"];

struct Started {
    servers: Vec<Server>,
    gateways: Vec<Gateway>,
    /// They say where it listens.
    lines: Vec<String>,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        keep_freed_buffers();
        let _log = Log::start()?;
        trace::start_from_environment()?;
        let config = self.config()?;
        if self.recstore.is_some() || config.is_some() {
            start_reports(config.as_deref())?;
        } else if self.local_shard_id.is_some() || self.brpc_server_port.is_some() {
            bail!(Usage("there is no recstore_config.json here or above; give --config_path"));
        } else if self.optimizer.is_some() || self.recover {
            bail!(Usage(
                "--optimizer and --recover are for RecStore's clients; give --recstore or --config_path"
            ));
        }
        let files = getrlimit(Resource::Nofile);
        _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let mut monitor = None;
        let Started { servers, gateways, mut lines } = match &config {
            Some(path) => self.start_all(path, &mut monitor)?,
            None => self.start(&mut monitor)?,
        };
        let servers = Arc::new(servers);
        if let Some(monitor) = monitor {
            monitor.watch(servers.clone())?;
            lines.push(format!("Metrics at {}", monitor.address()));
        }
        // Until now it had nothing to save, so a signal could simply end it.
        let mut signals = Signals::new(ending_signals())?;
        gateways.into_iter().try_for_each(Gateway::open)?;
        lines.iter().try_for_each(say)?;
        for _ in signals.forever() {
            let Err(cause) = close_all(&servers) else { break };
            warn(format!("{cause}; the rows are still here: fix that and signal again, or kill it"));
        }
        finish_reports();
        _ = trace::stop().inspect_err(|cause| warn(cause.to_string()));
        Ok(())
    }

    /// RecStore's launchers often name no file.
    fn config(&self) -> Result<Option<PathBuf>> {
        let named = [&self.config_path, &self.brpc_config_path].into_iter().flatten();
        if let Some(path) = named.min_by_key(|path| !path.exists()) {
            return Ok(Some(path.clone()));
        }
        let is_plain = self.threads.is_some()
            || [&self.listen, &self.path, &self.memory, &self.recstore].iter().any(|it| it.is_some());
        let found = if is_plain { None } else { find_config()? };
        Ok(found.inspect(|path| {
            warn(format!("using {}; for a server without it, give --listen", path.display()))
        }))
    }

    /// The monitor starts before the first store is loaded, so that a long load does not pass for a hang.
    fn start_server(&self, options: JsonObject, monitor: &mut Option<Arc<Monitor>>) -> Result<Server, Error> {
        Server::start_then_load(options, |endpoint| {
            if let (Some(address), None) = (&self.metrics, &monitor) {
                *monitor = Some(Monitor::start(endpoint.clone(), address)?);
            }
            Ok(())
        })
    }

    fn start(&self, monitor: &mut Option<Arc<Monitor>>) -> Result<Started> {
        let server = self.start_server(self.options()?, monitor)?;
        let mut lines = vec![format!("Listening at {}", server.address())];
        let gateway = self.recstore.as_ref().map(|address| self.gateway(&server, address, self.recover));
        let gateways = Vec::from_iter(gateway.transpose()?);
        lines.extend(gateways.iter().map(|gateway| format!("Server listening on {}", gateway.address())));
        _ = server.check_consistent().inspect_err(|cause| warn(cause.to_string()));
        Ok(Started { servers: vec![server], gateways, lines })
    }

    fn start_all(&self, path: &Path, monitor: &mut Option<Arc<Monitor>>) -> Result<Started> {
        let Config { mut shards, threads, memory, is_index_on_ssd, notes } = Config::read(path)?;
        let (last, only) = (shards.len() - 1, self.local_shard_id.and_then(|id| usize::try_from(id).ok()));
        ensure!(only.is_none_or(|id| id <= last), "{} has only shards 0 to {last}", path.display());
        if let ([shard], Some(port)) = (&mut shards[..], self.brpc_server_port) {
            shard.address = format!("{}:{port}", shard.host());
        }
        notes.iter().for_each(warn);
        let (mut servers, mut gateways, mut lines) = (Vec::new(), Vec::new(), Vec::new());
        for (number, shard) in shards.iter().enumerate().filter(|it| only.is_none_or(|id| id == it.0)) {
            let mut options = self.options()?;
            let threads = threads.min(recore_common::cores());
            let index = if is_index_on_ssd { "ssd" } else { "memory" };
            let own = json!({"listen": ":0", "path": shard.path, "memory": memory, "threads": threads, "index": index});
            options.extend(serde_json::from_value::<JsonObject>(own)?);
            let server = self.start_server(options, monitor)?;
            // RecStore's launchers kill a server that is slow to save, and expect the next one to start.
            let was_killed = server.check_consistent().is_err();
            let gateway = self.gateway(&server, &shard.address, true)?;
            if was_killed {
                warn(format!(
                    "shard {number} was killed with changes unsaved, and goes on from what it last saved"
                ));
            }
            // Launchers look for the host as the file gives it.
            let host = shard.host();
            let name = if last == 0 { "Server".into() } else { format!("Server shard {number}") };
            lines.push(format!("Shard {number} takes recore's own clients at {}", server.address()));
            lines.push(format!("{name} listening on {host}:{}", gateway.address().port()));
            gateways.push(gateway);
            servers.push(server);
        }
        Ok(Started { servers, gateways, lines })
    }

    fn gateway(&self, server: &Server, address: &str, recovers: bool) -> Result<Gateway> {
        let frontend = match server.frontend(recovers) {
            Err(Error { status: Status::LostUpdates, .. }) => bail!(
                "the server for {address} was killed, and lost updates; give --recover to go on from what it last saved"
            ),
            frontend => frontend?,
        };
        Ok(Gateway::bind(frontend, address, self.optimizer.unwrap_or(DEFAULT_OPTIMIZER), open_rows)?)
    }

    fn options(&self) -> Result<JsonObject> {
        ensure!(self.timeout.is_none_or(f64::is_finite), "timeout must be a finite number of seconds");
        ensure!(self.overlap.is_none_or(f64::is_finite), "overlap must be a finite number of seconds");
        let tls = |file| json!({"certificate": file, "key": self.tls_key, "ca": self.tls_ca});
        Ok(serde_json::from_value(json!({
            "listen": self.listen.as_deref().unwrap_or(":7411"),
            "path": self.path,
            "cluster": self.cluster,
            "advertise": self.advertise,
            "host": self.host,
            "zone": self.zone,
            "peer_ca": self.peer_ca,
            "memory": self.memory,
            "threads": self.threads,
            "keep": self.keep,
            "index": self.index,
            "io": self.io,
            "log": self.no_log.then_some(false),
            "sync": self.sync,
            "max_log": self.max_log,
            "transport": self.transport,
            "rdma": self.rdma,
            "token_file": serde_json::to_value(&self.token_file)?,
            "read_token_file": serde_json::to_value(&self.read_token_file)?,
            "overlap": self.overlap,
            "insecure": self.insecure,
            "tls": self.tls_certificate.as_ref().map(tls),
            "timeout": self.timeout,
            "max_call": self.max_call,
            "max_connections": self.max_connections,
        }))?)
    }
}

/// The shards save side by side, since a kill may follow the signal.
fn close_all(servers: &[Server]) -> Result<(), Error> {
    thread::scope(|scope| {
        // If there is no thread for one, the pass below closes it.
        for server in servers.iter().skip(1) {
            _ = thread::Builder::new().spawn_scoped(scope, || server.close(true));
        }
        servers.iter().map(|server| server.close(true)).fold(Ok(()), Result::and)
    })
}

/// Otherwise the allocator gives each reply's memory back to the system, and the next faults it in again.
#[allow(unsafe_code)]
fn keep_freed_buffers() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_TRIM_THRESHOLD, 16 << 20)] {
        // SAFETY: it only tunes the allocator, and no other thread has started.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

//! A server's port for monitoring: metrics, health and profiles, under the server's own access rules.

mod http;
mod metrics;
mod profile;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use recore_cluster::Server;

use http::{Reply, Request};
use metrics::Metrics;

const MAX_CONNECTIONS: usize = 256;
const PAUSE: Duration = Duration::from_millis(50);

pub struct Monitor {
    /// They have the same tokens and certificates.
    servers: Arc<Vec<Server>>,
    metrics: Metrics,
}

impl Monitor {
    /// Serves for as long as the process lasts. Gives the address, with the port that it got.
    pub fn start(servers: Arc<Vec<Server>>, address: &str) -> Result<SocketAddr> {
        let (listener, address) = servers[0].endpoint().auth().bind(address)?;
        let monitor = Arc::new(Self { metrics: Metrics::new(&servers)?, servers });
        thread::Builder::new().name("recore-monitor".into()).spawn(move || monitor.accept(listener))?;
        Ok(address)
    }

    fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            let has_room = Arc::strong_count(&self) <= MAX_CONNECTIONS;
            match has_room.then(|| listener.accept()) {
                Some(Ok((socket, _))) => {
                    let monitor = self.clone();
                    _ = thread::Builder::new().spawn(move || monitor.serve(socket));
                }
                _ => thread::sleep(PAUSE),
            }
        }
    }

    fn serve(&self, socket: TcpStream) {
        let tls = self.servers[0].endpoint().auth().listener_tls();
        if let Err(cause) = http::answer(socket, tls, |request| self.reply(request)) {
            tracing::debug!("a monitoring request failed: {cause:#}");
        }
    }

    fn reply(&self, Request { path, query, token }: Request) -> Reply {
        // A stranger learns only whether it is well.
        let access = self.servers[0].endpoint().auth().is_read_only(token);
        let result = match (path, access) {
            ("/health", access) => Ok(match self.servers.iter().try_for_each(Server::check_health) {
                Ok(()) => Reply::text(200, "ok"),
                Err(cause) if access.is_ok() => Reply::text(503, cause),
                Err(_) => Reply::text(503, "not serving"),
            }),
            (_, Err(cause)) => Ok(Reply::text(401, cause)),
            ("/metrics", _) => self.metrics.reply(&self.servers),
            ("/profile", Ok(true)) => Ok(Reply::text(403, "a profile needs the token that allows writing")),
            ("/profile", _) => profile::reply(query),
            _ => Ok(Reply::text(404, "there are /metrics, /health and /profile?seconds=N")),
        };
        result.unwrap_or_else(|cause| Reply::text(500, format!("{cause:#}")))
    }
}

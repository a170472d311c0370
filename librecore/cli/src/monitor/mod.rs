//! A server's port for monitoring: metrics, health and profiles, under the server's own access rules.

mod http;
mod metrics;
mod profile;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use hyper::{Method, header::AUTHORIZATION};
use recore_cluster::Server;

use http::{Request, Response, text};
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
        let tls = self.servers[0].endpoint().auth().listener_tls().map(|mut config| {
            config.alpn_protocols = vec![b"http/1.1".into()];
            Arc::new(config).into()
        });
        if let Err(cause) = http::serve(socket, tls, |request| self.respond(request)) {
            tracing::debug!("a monitoring request failed: {cause:#}");
        }
    }

    fn respond(&self, request: &Request) -> Response {
        let token =
            request.headers().get(AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
        // A client with no valid token learns only whether the server is healthy.
        let access = self.servers[0].endpoint().auth().is_read_only(token);
        let result = match (request.uri().path(), access) {
            _ if request.method() != Method::GET => Ok(text(405, "only GET is served")),
            ("/health", access) => Ok(match self.servers.iter().try_for_each(Server::check_health) {
                Ok(()) => text(200, "ok"),
                Err(cause) if access.is_ok() => text(503, cause),
                Err(_) => text(503, "not serving"),
            }),
            (_, Err(cause)) => Ok(text(401, cause)),
            ("/metrics", _) => self.metrics.respond(&self.servers),
            ("/profile", Ok(true)) => Ok(text(403, "a profile needs the token that allows writing")),
            ("/profile", _) => profile::respond(request.uri().query().unwrap_or_default()),
            _ => Ok(text(404, "there are /metrics, /health and /profile?seconds=N")),
        };
        result.unwrap_or_else(|cause| text(500, format!("{cause:#}")))
    }
}

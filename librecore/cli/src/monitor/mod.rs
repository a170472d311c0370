//! A server's port for monitoring: metrics, health and profiles, under the server's own access rules.

mod http;
mod metrics;
mod profile;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use anyhow::Result;
use hyper::{Method, header::AUTHORIZATION};
use recore_cluster::Server;
use recore_common::{Error, spawn};
use recore_transfer::{Auth, Endpoint};

use http::{Request, Response, text};
use metrics::Metrics;

const MAX_CONNECTIONS: usize = 256;
const PAUSE: Duration = Duration::from_millis(50);
const LOADING: &str = "loading the store";

pub struct Monitor {
    address: SocketAddr,
    /// The first server's. They all have the same tokens and certificates.
    endpoint: Arc<Endpoint>,
    /// Empty until they have loaded their stores.
    watched: OnceLock<(Arc<Vec<Server>>, Metrics)>,
}

impl Monitor {
    /// Serves for as long as the process lasts.
    pub fn start(endpoint: Arc<Endpoint>, address: &str) -> Result<Arc<Self>, Error> {
        let (listener, address) = endpoint.auth().bind(address)?;
        let monitor = Arc::new(Self { address, endpoint, watched: OnceLock::new() });
        let accepting = monitor.clone();
        spawn("recore-monitor", move || accepting.accept(listener)).map(|_| monitor)
    }

    /// With the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn watch(&self, servers: Arc<Vec<Server>>) -> Result<()> {
        Metrics::new(&servers).map(|metrics| _ = self.watched.set((servers, metrics)))
    }

    fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            let has_room = Arc::strong_count(&self) <= MAX_CONNECTIONS;
            match has_room.then(|| listener.accept()) {
                Some(Ok((socket, client))) => {
                    let monitor = self.clone();
                    _ = thread::Builder::new().spawn(move || monitor.serve(socket, client));
                }
                _ => thread::sleep(PAUSE),
            }
        }
    }

    fn serve(&self, socket: TcpStream, client: SocketAddr) {
        let tls = self.endpoint.auth().listener_tls().map(|mut config| {
            config.alpn_protocols = vec![b"http/1.1".into()];
            Arc::new(config).into()
        });
        if let Err(cause) = http::serve(socket, tls, |request| self.respond(request, client)) {
            // That is how TLS reports a client that it has refused.
            match cause.downcast_ref::<io::Error>().filter(|it| it.kind() == io::ErrorKind::InvalidData) {
                Some(cause) => self.endpoint.auth().record_refusal(&client.to_string(), &cause.to_string()),
                None => tracing::debug!("a monitoring request failed: {cause:#}"),
            }
        }
    }

    fn respond(&self, request: &Request, client: SocketAddr) -> Response {
        let token = request.headers().get(AUTHORIZATION).and_then(|it| Auth::bearer(it.as_bytes()));
        // A client with no valid token learns only whether the server is healthy.
        let access = self.endpoint.auth().is_read_only(token);
        let result = match (request.uri().path(), access, self.watched.get()) {
            _ if request.method() != Method::GET => Ok(text(405, "only GET is served")),
            ("/live", ..) => Ok(text(200, "ok")),
            ("/health" | "/ready", _, None) => Ok(text(503, LOADING)),
            (path @ ("/health" | "/ready"), access, Some((servers, _))) => {
                let check = if path == "/ready" { Server::check_ready } else { Server::check_health };
                Ok(match servers.iter().try_for_each(check) {
                    Ok(()) => text(200, "ok"),
                    Err(cause) if access.is_ok() => text(503, cause),
                    Err(_) => text(503, "not serving"),
                })
            }
            (_, Err(cause), _) => {
                self.endpoint.auth().record_refusal(&client.to_string(), &cause.message);
                Ok(text(401, cause))
            }
            ("/metrics", _, None) => Ok(text(503, LOADING)),
            ("/metrics", _, Some((servers, metrics))) => metrics.respond(servers),
            ("/profile", Ok(true), _) => Ok(text(403, "a profile needs the token that allows writing")),
            ("/profile", ..) => profile::respond(request.uri().query().unwrap_or_default()),
            _ => Ok(text(404, "there are /metrics, /live, /health, /ready and /profile?seconds=N")),
        };
        result.unwrap_or_else(|cause| text(500, format!("{cause:#}")))
    }
}

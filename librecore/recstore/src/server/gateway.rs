//! One port for both of RecStore's protocols, told apart by a connection's first bytes.
//!
//! Each connection has a thread, so a call that waits for a disk or a checkpoint holds up no other client.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use recore_cluster::Frontend;
use recore_common::{Result, spawn};
use recore_engine::Optimizer;
use tokio::io::{AsyncReadExt, BufReader};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::peer::{Peer, Stream};
use super::service::{OpenRows, Service};
use super::{brpc, grpc};
use crate::keyspace::KeySpace;

const PAUSE: Duration = Duration::from_millis(50);

/// The most connections that have shown no token yet. They do not count against the server's limit.
const MAX_UNAUTHENTICATED: usize = 256;

/// A port for RecStore's clients.
pub struct Gateway {
    listener: TcpListener,
    address: SocketAddr,
    service: Arc<Service>,
}

impl Gateway {
    /// Clients wait until it is opened.
    pub fn bind(server: Frontend, address: &str, optimizer: Optimizer, open_rows: OpenRows) -> Result<Self> {
        let (listener, address) = server.endpoint().auth().bind(address)?;
        let space = server.read(|store| KeySpace::new(store, optimizer))?;
        Ok(Self { listener, address, service: Arc::new(Service { server, space, open_rows }) })
    }

    /// With the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves for as long as the process lasts.
    pub fn open(self) -> Result<()> {
        spawn("recore-accept", move || self.accept()).map(drop)
    }

    fn accept(self) {
        let unauthenticated = Arc::new(());
        loop {
            let has_room = Arc::strong_count(&unauthenticated) <= MAX_UNAUTHENTICATED;
            let Some(Ok((socket, address))) = has_room.then(|| self.listener.accept()) else {
                thread::sleep(PAUSE);
                continue;
            };
            let peer = Peer::new(self.service.clone(), address, unauthenticated.clone());
            _ = spawn("recore-recstore", move || _ = run(socket, peer));
        }
    }
}

fn run(socket: TcpStream, peer: Peer) -> io::Result<()> {
    let _client = tracing::warn_span!("client", address = peer.address).entered();
    let (server, auth) = (&peer.service.server, peer.service.server.endpoint().auth());
    auth.check_user(&socket).inspect_err(|cause| peer.record_refusal(cause)).map_err(io::Error::other)?;
    let tls = auth.listener_tls().map(|mut config| {
        config.alpn_protocols = vec![b"h2".into(), b"baidu_std".into()];
        TlsAcceptor::from(Arc::new(config))
    });
    server.endpoint().configure_socket(&socket)?;
    socket.set_nonblocking(true)?;
    let limit = server.timeout();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let socket = tokio::net::TcpStream::from_std(socket)?;
        let Some(tls) = tls else { return dispatch(socket, peer).await };
        match timeout(limit, tls.accept(socket)).await? {
            Ok(stream) => dispatch(stream, peer).await,
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                peer.record_refusal(&cause);
                Err(cause)
            }
            Err(cause) => Err(cause),
        }
    })
}

async fn dispatch(stream: impl Stream, peer: Peer) -> io::Result<()> {
    let (mut stream, mut start) = (BufReader::new(stream), [0; 3]);
    // If no token is needed, it may be idle for as long as it likes.
    let is_authenticated = peer.try_authenticate(None).is_ok();
    let limit = if is_authenticated { Duration::MAX } else { peer.service.server.timeout() };
    timeout(limit, stream.read_exact(&mut start)).await??;
    let (reader, writer) = tokio::io::split(stream);
    let stream = tokio::io::join(io::Cursor::new(start).chain(reader), writer);
    match &start {
        b"PRI" => grpc::serve(stream, Arc::new(peer)).await,
        b"PRP" => brpc::serve(stream, &peer).await,
        _ => Ok(()),
    }
}

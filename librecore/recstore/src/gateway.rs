//! One port for both of RecStore's protocols, told apart by a connection's first bytes.
//!
//! Each connection has a thread, so a call that waits for a disk or a checkpoint holds up no other client.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use recore_cluster::{ConnectionPermit, Frontend};
use recore_common::{Result, error, spawn};
use recore_engine::Optimizer;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::service::{OpenRows, Service};
use crate::space::Space;
use crate::{brpc, grpc};

const PAUSE: Duration = Duration::from_millis(50);

/// The most connections that have shown no token yet. They take none of the server's places.
const MAX_STRANGERS: usize = 256;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

/// A port for RecStore's clients.
pub struct Gateway {
    listener: TcpListener,
    address: SocketAddr,
    service: Arc<Service>,
}

/// One connection.
pub struct Caller {
    pub service: Arc<Service>,
    standing: Mutex<Standing>,
}

enum Standing {
    Stranger { _counted: Arc<()> },
    Admitted { _place: ConnectionPermit },
}

impl Caller {
    /// Says whether the token lets it only read.
    pub fn admit(&self, token: Option<&[u8]>) -> Result<bool> {
        let (server, mut standing) = (&self.service.server, self.standing.lock().unwrap());
        let is_read_only = server.endpoint().auth().is_read_only(token)?;
        if let Standing::Stranger { .. } = *standing {
            let full = || error!(Unavailable, "the server takes no more connections");
            *standing = Standing::Admitted { _place: server.try_connect().ok_or_else(full)? };
        }
        Ok(is_read_only)
    }

    pub fn is_stranger(&self) -> bool {
        matches!(*self.standing.lock().unwrap(), Standing::Stranger { .. })
    }
}

impl Gateway {
    /// Clients wait until it is opened.
    pub fn bind(server: Frontend, address: &str, optimizer: Optimizer, open_rows: OpenRows) -> Result<Self> {
        let (listener, address) = server.endpoint().auth().bind(address)?;
        let space = server.read(|store| Space::new(store, optimizer))?;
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
        let tls = self.service.server.endpoint().auth().listener_tls().map(|mut config| {
            config.alpn_protocols = vec![b"h2".into(), b"baidu_std".into()];
            TlsAcceptor::from(Arc::new(config))
        });
        let strangers = Arc::new(());
        loop {
            let has_room = Arc::strong_count(&strangers) <= MAX_STRANGERS;
            let Some(Ok((socket, _))) = has_room.then(|| self.listener.accept()) else {
                thread::sleep(PAUSE);
                continue;
            };
            let standing = Mutex::new(Standing::Stranger { _counted: strangers.clone() });
            let (caller, tls) = (Caller { service: self.service.clone(), standing }, tls.clone());
            _ = spawn("recore-recstore", move || _ = run(socket, tls, caller));
        }
    }
}

fn run(socket: TcpStream, tls: Option<TlsAcceptor>, caller: Caller) -> io::Result<()> {
    let server = &caller.service.server;
    server.endpoint().auth().check_user(&socket).map_err(io::Error::other)?;
    server.endpoint().configure_socket(&socket)?;
    socket.set_nonblocking(true)?;
    let patience = server.timeout();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let socket = tokio::net::TcpStream::from_std(socket)?;
        match tls {
            Some(tls) => speak(timeout(patience, tls.accept(socket)).await??, caller).await,
            None => speak(socket, caller).await,
        }
    })
}

async fn speak(stream: impl Stream, caller: Caller) -> io::Result<()> {
    let (mut stream, mut start) = (BufReader::new(stream), [0; 3]);
    // If no token is needed, it may be idle for as long as it likes.
    let is_admitted = caller.admit(None).is_ok();
    let patience = if is_admitted { Duration::MAX } else { caller.service.server.timeout() };
    timeout(patience, stream.read_exact(&mut start)).await??;
    let (reader, writer) = tokio::io::split(stream);
    let stream = tokio::io::join(io::Cursor::new(start).chain(reader), writer);
    match &start {
        b"PRI" => grpc::serve(stream, Arc::new(caller)).await,
        b"PRP" => brpc::serve(stream, &caller).await,
        _ => Ok(()),
    }
}

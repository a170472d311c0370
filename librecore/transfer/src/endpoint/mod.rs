//! Endpoints: one-sided transfers and messages between processes, over shared memory, RDMA or TCP.
//!
//! A connection begins on TCP, where the two sides prove their token and choose a transport. It then has a
//! `stream`, which can carry everything. Shared memory and RDMA are short cuts beside it. A `channel` begins
//! in the same way, but carries only frames.
//!
//! Invariants:
//! - A region's memory is touched only through a `Use` of it, and closing the region waits for those.
//! - A transfer's future completes only once its `Use` has ended.
//! - Whatever holds a `Use` while it waits for the peer is watched. At its deadline the connection ends,
//!   which is the only way to be sure that no bytes come later.

mod channel;
mod connection;
mod descriptor;
mod dial;
mod foreign;
mod fork;
mod handshake;
mod line;
mod listener;
mod mapping;
mod options;
pub mod rdma;
mod region;
mod stream;
mod talk;
mod tls;
mod transfer;
mod user;
mod wait;
mod watchdog;
mod wire;

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use recore_common::{Result, error, require};
use serde_json::{Value, json};

use dial::dial;
use region::Regions;
use talk::Talk;
use tls::Tls;
use wait::Waiter;
use watchdog::Watchdog;

pub use channel::{Channel, Closer, Frame, MAX_FRAME_BYTES, WINDOW};
pub use connection::Connection;
pub use descriptor::{Access, Descriptor};
pub use line::MAX_MESSAGE_BYTES;
pub use listener::Listener;
pub use options::{Options, Transport};
pub use region::{Region, Registered};
pub use transfer::{Direction, MAX_PIECES, Piece};

/// A set of regions, and the settings of the connections through which peers reach them.
pub struct Endpoint {
    options: Options,
    tls: Option<Tls>,
    regions: Arc<Regions>,
    watchdog: Arc<Watchdog>,
    /// Opened by the first connection that might use it, and finds it.
    fabric: OnceLock<rdma::Fabric>,
}

impl Endpoint {
    /// Fails at once if it is told to use RDMA and cannot, or cannot read TLS's files.
    pub fn new(options: Options) -> Result<Arc<Self>> {
        options.check()?;
        let tls = options.tls.as_ref().map(Tls::load).transpose()?;
        let endpoint = Self {
            options,
            tls,
            regions: Arc::default(),
            watchdog: Arc::new(Watchdog::start()?),
            fabric: OnceLock::new(),
        };
        if endpoint.options.transport == Transport::Rdma {
            endpoint.fabric()?;
        }
        Ok(Arc::new(endpoint))
    }

    fn fabric(&self) -> Result<&rdma::Fabric> {
        let open = || rdma::Fabric::open(&self.options.rdma).map(|fabric| self.fabric.get_or_init(|| fabric));
        self.fabric.get().map_or_else(open, Ok)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.options.timeout()
    }

    /// Its transport, and its RDMA devices or why it has none.
    pub fn info(&self) -> Value {
        let fabric = self.fabric().map(rdma::Fabric::info);
        let (rdma, why_not) = (fabric.as_ref().ok(), fabric.as_ref().err());
        json!({"transport": self.options.transport, "rdma": rdma, "no_rdma": why_not.map(|it| it.to_string())})
    }

    /// The regions that its connections may use.
    pub fn regions(&self) -> &Arc<Regions> {
        &self.regions
    }

    /// Connects to the listener at "HOST:PORT".
    pub fn connect(self: &Arc<Self>, address: &str) -> Result<Connection> {
        self.options.check_for_connections()?;
        let deadline = self.deadline();
        let socket = dial(address, deadline, &mut Waiter::new(false))?;
        handshake::connection(self, Talk::new(socket, address, true, deadline))
    }

    /// Connects to what `listen_for_channels` gave. Only `Disconnected` and `Deadline` are worth a retry.
    pub fn open_channel(self: &Arc<Self>, address: &str, deadline: Instant) -> Result<Channel> {
        require!(
            self.options.read_token.is_none(),
            "read_token is for servers; a client gives it as its token"
        );
        let tls = self.tls.as_ref().map(|tls| tls.connect(address)).transpose()?;
        let socket = dial(address, deadline, &mut Waiter::new(true))?;
        handshake::channel(self, Talk::new(socket, address, true, deadline), tls)
    }
}

/// At least one address. Without a host, it is loopback.
fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let port = address.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
    require!(port.is_some(), "an address must be HOST:PORT, or :PORT for loopback; got {address:?}");
    let whole = if address.rfind(':') == Some(0) { format!("127.0.0.1{address}") } else { address.into() };
    let unknown = |cause| error!(Disconnected, "cannot find the host of {address:?}: {cause}");
    let found: Vec<_> = whole.to_socket_addrs().map_err(|cause| unknown(cause.to_string()))?.collect();
    if found.is_empty() { Err(unknown("it has no address".into())) } else { Ok(found) }
}

/// Unguessable.
fn random() -> u128 {
    let mut bytes = [0; 16];
    let filled = rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    });
    assert_eq!(filled, Ok(bytes.len()), "the kernel gives random bytes");
    u128::from_le_bytes(bytes)
}

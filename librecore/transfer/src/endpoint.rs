//! Listens and connects, and sets up the transport that a handshake chooses.

use std::io;
use std::net::TcpStream;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use recore_common::{Result, Status, require};
use serde_json::{Value, json};

use crate::memory::RegionTable;
use crate::net::tls::Tls;
use crate::net::{
    Auth, ConnectionState, Handshake, Listener, NonBlocking, PassedOver, Socket, Transport, Waiter, Watchdog,
    dial, greet, io_failure, unix,
};
use crate::options::Options;
use crate::rdma::Fabric;
use crate::rma::{Connection, Multiplexer};
use crate::rpc::{Channel, ChannelKind, Rdma, Shm, Tcp};

/// A set of regions, and the settings of the channels and connections that it makes.
pub struct Endpoint {
    options: Options,
    auth: Auth,
    regions: Arc<RegionTable>,
    watchdog: Watchdog,
    /// Opened by the first connection that might use it, and finds it.
    fabric: OnceLock<Fabric>,
}

impl Endpoint {
    /// Fails at once if it is told to use RDMA and cannot, or cannot read its tokens or certificates.
    pub fn new(options: Options) -> Result<Arc<Self>> {
        options.check()?;
        let endpoint = Self {
            auth: Auth::new(options.credentials(), options.insecure)?,
            options,
            regions: Arc::default(),
            watchdog: Watchdog::start()?,
            fabric: OnceLock::new(),
        };
        if endpoint.options.transport == Transport::Rdma {
            endpoint.fabric()?;
        }
        Ok(Arc::new(endpoint))
    }

    fn fabric(&self) -> Result<&Fabric> {
        let open = || Fabric::open(&self.options.rdma).map(|fabric| self.fabric.get_or_init(|| fabric));
        self.fabric.get().map_or_else(open, Ok)
    }

    /// Its transport, and its RDMA devices or why it has none.
    pub fn info(&self) -> Value {
        let fabric = self.fabric().map(Fabric::info);
        let (rdma, why_not) = (fabric.as_ref().ok(), fabric.as_ref().err());
        json!({"transport": self.options.transport, "rdma": rdma, "no_rdma": why_not.map(|it| it.to_string())})
    }

    /// The regions that its connections may use.
    pub fn regions(&self) -> &Arc<RegionTable> {
        &self.regions
    }

    pub fn auth(&self) -> &Auth {
        &self.auth
    }

    /// Gives another protocol's socket the same no-delay and keep-alive settings as the endpoint's own.
    pub fn configure_socket(&self, socket: &TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        Socket::tcp(socket, self.options.timeout()).map(drop)
    }

    /// Listens at "HOST:PORT", or at ":PORT" on loopback. Port 0 takes any that is free.
    pub fn listen(self: &Arc<Self>, address: &str) -> Result<Listener<Connection>> {
        self.check_for_connections()?;
        let endpoint = self.clone();
        let greet = move |handshake| endpoint.negotiate_connection(handshake);
        Listener::start(self.auth.bind(address)?, self.options.timeout(), greet, |it| it.is_usable())
    }

    /// Connects to the listener at "HOST:PORT".
    pub fn connect(&self, address: &str) -> Result<Connection> {
        self.check_for_connections()?;
        let deadline = Instant::now() + self.options.timeout();
        let socket = dial(address, deadline, &mut Waiter::new(false))?;
        self.negotiate_connection(Handshake::new(socket, address, true, deadline))
    }

    /// As `listen`, for clients that call `open_channel`.
    pub fn listen_for_channels(self: &Arc<Self>, address: &str) -> Result<Listener<Channel>> {
        let accept_tls =
            |endpoint: &Self| endpoint.auth.credentials().current().tls.as_ref().map(Tls::accept).transpose();
        accept_tls(self)?;
        let endpoint = self.clone();
        let greet = move |handshake: Handshake| {
            let client = handshake.peer().to_owned();
            endpoint.negotiate_channel(handshake, accept_tls(&endpoint)?).inspect_err(|cause| {
                if matches!(cause.status, Status::Denied | Status::Unavailable) {
                    endpoint.auth.record_refusal(&client, &cause.message);
                }
            })
        };
        Listener::start(self.auth.bind(address)?, self.options.timeout(), greet, |it| it.check().is_ok())
    }

    /// Connects to what `listen_for_channels` gave. Only `Disconnected` and `Deadline` are worth a retry.
    pub fn open_channel(&self, address: &str, deadline: Instant) -> Result<Channel> {
        require!(!self.options.has_read_token(), "read_token is for servers; a client gives it as its token");
        let tls =
            self.auth.credentials().refresh().tls.as_ref().map(|tls| tls.connect(address)).transpose()?;
        let socket = dial(address, deadline, &mut Waiter::new(true))?;
        self.negotiate_channel(Handshake::new(socket, address, true, deadline), tls)
    }

    fn check_for_connections(&self) -> Result<()> {
        let Options { token_file, tls, .. } = &self.options;
        require!(
            !self.options.has_read_token(),
            "read_token is for servers, not for an endpoint's connections"
        );
        require!(
            token_file.is_none(),
            "token_file is for servers and their clients; give an endpoint its token"
        );
        require!(tls.is_none(), "tls is for servers and their clients, not for an endpoint's connections");
        Ok(())
    }

    fn negotiate_connection(&self, mut handshake: Handshake) -> Result<Connection> {
        let (candidates, _) = greet(&mut handshake, &self.auth, self.options.transports())?;
        handshake.try_transports(&candidates, |handshake, transport, passed_over| {
            self.start_connection(handshake, transport, passed_over.clone())
        })
    }

    fn negotiate_channel(&self, handshake: Handshake, tls: Option<rustls::Connection>) -> Result<Channel> {
        let mut handshake = handshake.for_channel();
        tls.map_or(Ok(()), |tls| handshake.start_tls(tls))?;
        let (candidates, is_read_only) = greet(&mut handshake, &self.auth, self.options.transports())?;
        handshake.try_transports(&candidates, |handshake, transport, _| {
            let waiter = Waiter::new(handshake.is_client());
            let kind = match transport {
                Transport::Shm => {
                    let socket = self.socket_for(handshake, transport)?;
                    ChannelKind::Shared(
                        Shm::establish(handshake, socket, waiter, self.watchdog.clone())?.into(),
                    )
                }
                Transport::Rdma => {
                    let connection = self.start_connection(handshake, transport, PassedOver::new())?;
                    ChannelKind::Copying(Box::new(Rdma::new(connection, waiter)))
                }
                Transport::Tcp | Transport::Auto => {
                    let socket = Arc::new(self.socket_for(handshake, transport)?);
                    let stream = NonBlocking::new(socket, handshake.take_tls());
                    ChannelKind::Copying(Box::new(Tcp::new(stream, handshake.peer(), waiter)))
                }
            };
            Ok(Channel::new(kind, transport, handshake.peer(), is_read_only))
        })
    }

    fn start_connection(
        &self,
        handshake: &mut Handshake,
        transport: Transport,
        passed_over: PassedOver,
    ) -> Result<Connection> {
        let state = ConnectionState::new(handshake.peer(), self.options.timeout(), self.watchdog.clone());
        let link = match transport {
            Transport::Rdma => Some(handshake.confirm(self.fabric())?.establish(handshake, state.clone())?),
            _ => None,
        };
        let socket = self.socket_for(handshake, transport)?;
        let mux = Multiplexer::new(self.regions.clone(), transport, state, socket, link);
        handshake.unconfirmed(mux.and_then(|mux| Connection::start(mux, passed_over)))
    }

    fn socket_for(&self, handshake: &mut Handshake, transport: Transport) -> Result<Socket> {
        if transport == Transport::Shm {
            return unix::establish(handshake).map(Socket::local);
        }
        let socket = Socket::tcp(handshake.socket(), self.options.timeout());
        handshake.unconfirmed(socket.map_err(|cause| io_failure(handshake.peer(), &cause)))
    }
}

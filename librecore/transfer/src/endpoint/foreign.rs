//! An endpoint's access rules, for a listener that speaks some other protocol.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};

use recore_common::{Result, error, require};
use sha2::{Digest, Sha256};

use super::stream::Socket;
use super::tls::Tls;
use super::{Endpoint, resolve, user};

impl Endpoint {
    /// Whether nothing but the host and its user ids keeps strangers out.
    fn is_private(&self) -> bool {
        self.options.token.is_none()
            && self.options.read_token.is_none()
            && !self.tls.as_ref().is_some_and(Tls::is_mutual)
            && !self.options.insecure
    }

    /// Binds "HOST:PORT", or ":PORT" on loopback, and gives the port that it got.
    pub fn bind(&self, address: &str) -> Result<(TcpListener, SocketAddr)> {
        let candidates = resolve(address)?;
        require!(
            !self.is_private() || candidates.iter().all(|it| it.ip().is_loopback()),
            "other hosts can reach {address}, so the endpoint needs a token, or insecure set to true"
        );
        let refused = |cause| error!(Unavailable, "cannot listen at {address}: {cause}");
        let socket = TcpListener::bind(&candidates[..]).map_err(refused)?;
        _ = rustix::net::listen(&socket, 4096);
        let address = socket.local_addr().map_err(refused)?;
        Ok((socket, address))
    }

    /// Without a token, mutual TLS or `insecure`, refuses a client that another user of the host runs.
    pub fn check_user(&self, socket: &TcpStream) -> Result<()> {
        if self.is_private() { user::check(socket) } else { Ok(()) }
    }

    /// Has a socket send at once, and notice a peer that has gone.
    pub fn tune(&self, socket: &TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        Socket::tcp(socket, self.options.timeout()).map(drop)
    }

    /// What a listener's TLS must be, if it has any.
    pub fn listener_tls(&self) -> Option<rustls::ServerConfig> {
        self.tls.as_ref().and_then(Tls::listener_config)
    }

    /// Whether a client that shows this token may only read. It fails if the client may do nothing.
    pub fn is_read_only(&self, shown: Option<&[u8]>) -> Result<bool> {
        // Digests are compared, so the time taken tells nothing of the token.
        let is = |token: &Option<String>| {
            token.as_ref().zip(shown).is_some_and(|(it, shown)| Sha256::digest(it) == Sha256::digest(shown))
        };
        match (&self.options.token, &self.options.read_token) {
            (None, None) => Ok(false),
            (token, _) if is(token) => Ok(false),
            (_, read_token) if is(read_token) => Ok(true),
            _ => Err(error!(Denied, "the token is wrong or missing")),
        }
    }
}

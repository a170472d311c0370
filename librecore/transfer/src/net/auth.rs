//! Who may connect: tokens, TLS, and otherwise only this user's processes on this host.

use std::net::{SocketAddr, TcpListener, TcpStream};

use hmac::{Hmac, Mac};
use recore_common::{Result, error, require};
use sha2::{Digest, Sha256};

use super::dial::resolve;
use super::handshake::Handshake;
use super::peer_user;
use super::tls::Tls;

/// An endpoint's access rules. Listeners that speak other protocols apply them too.
pub struct Auth {
    token: Option<String>,
    read_token: Option<String>,
    tls: Option<Tls>,
    insecure: bool,
}

impl Auth {
    pub(crate) fn new(
        token: Option<String>,
        read_token: Option<String>,
        tls: Option<Tls>,
        insecure: bool,
    ) -> Self {
        Self { token, read_token, tls, insecure }
    }

    pub(crate) fn tls(&self) -> Option<&Tls> {
        self.tls.as_ref()
    }

    /// Whether nothing but the host and its user ids limits who connects.
    fn is_private(&self) -> bool {
        self.token.is_none()
            && self.read_token.is_none()
            && !self.tls.as_ref().is_some_and(Tls::is_mutual)
            && !self.insecure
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
        if self.is_private() { peer_user::check(socket) } else { Ok(()) }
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
        match (&self.token, &self.read_token) {
            (None, None) => Ok(false),
            (token, _) if is(token) => Ok(false),
            (_, read_token) if is(read_token) => Ok(true),
            _ => Err(error!(Denied, "the token is wrong or missing")),
        }
    }

    /// The token never crosses the network. The client proves it first, so an attacker gets no proof to
    /// crack. Returns whether it was the `read_token`.
    pub(super) fn prove_token(&self, handshake: &mut Handshake, nonces: [&String; 2]) -> Result<bool> {
        let proof = |side: &str, token: &str| {
            let mac = Hmac::<Sha256>::new_from_slice(token.as_bytes()).expect("a key may have any length");
            mac.chain_update(format!("{side} {} {}", nonces[0], nonces[1]))
        };
        let give = |side, token| proof(side, token).finalize().into_bytes().to_vec();
        // Having no token is proved as the empty one, which a listener with a `read_token` does not take.
        let (token, read_token) = (self.token.as_deref(), self.read_token.as_deref());
        let tokens = [token.or(read_token.is_none().then_some("")), read_token];
        let check = |side, given: Vec<u8>| {
            let proved =
                tokens.into_iter().flatten().find(|token| proof(side, token).verify_slice(&given).is_ok());
            proved.ok_or_else(|| error!(Denied, "the token is wrong, or only one side has one"))
        };
        if handshake.is_client() {
            handshake.exchange::<_, ()>(Ok(give("client", token.unwrap_or_default())))?;
            let given = handshake.exchange(Ok(()))?;
            handshake.exchange(check("listener", given).map(drop)).map(|()| false)
        } else {
            let proved = check("client", handshake.exchange(Ok(()))?);
            let proved = proved.and_then(|token| self.check_user(handshake.socket()).map(|()| token));
            handshake.exchange::<_, ()>(proved.clone().map(|token| give("listener", token)))?;
            handshake.exchange(Ok(())).map(|()| proved.ok() == read_token)
        }
    }
}

//! Who may connect: tokens, TLS, and otherwise only this user's processes on this host.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hmac::{Hmac, Mac};
use recore_common::{Error, Result, error, require};
use sha2::{Digest, Sha256};

use super::credentials::{Credentials, Reloader, Sources};
use super::dial::resolve;
use super::handshake::Handshake;
use super::peer_user;
use super::tls::Tls;

/// An endpoint's access rules. Listeners that speak other protocols apply them too.
pub struct Auth {
    credentials: Reloader,
    insecure: bool,
    refusals: AtomicU64,
}

impl Auth {
    pub(crate) fn new(sources: Sources, insecure: bool) -> Result<Self> {
        Ok(Self { credentials: Reloader::new(sources)?, insecure, refusals: 0.into() })
    }

    pub(crate) fn credentials(&self) -> &Reloader {
        &self.credentials
    }

    /// Looks for changes to the files of tokens and certificates. A listener calls it at intervals.
    pub fn reload(&self) {
        self.credentials.poll();
    }

    /// Why those files, as they are now, are not in use.
    pub fn reload_failure(&self) -> Option<Error> {
        self.credentials.failure()
    }

    /// Logs and counts a log-in that failed.
    pub fn record_refusal(&self, client: &str, cause: &str) {
        self.refusals.fetch_add(1, Relaxed);
        tracing::warn!(client, cause, "refused a log-in");
    }

    pub fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }

    /// Whether nothing but the host and its user ids limits who connects. No reload changes that.
    fn is_private(&self) -> bool {
        let Credentials { tokens, tls } = &*self.credentials.current();
        tokens.is_empty() && !tls.as_ref().is_some_and(Tls::is_mutual) && !self.insecure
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

    /// What a listener's TLS must be for its next client, if it has any.
    pub fn listener_tls(&self) -> Option<rustls::ServerConfig> {
        self.credentials.current().tls.as_ref().and_then(Tls::listener_config)
    }

    /// The token in the value of HTTP's `Authorization` header, whose scheme may be in any case.
    pub fn bearer(header: &[u8]) -> Option<&[u8]> {
        let (scheme, token) = header.split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii_start())
    }

    /// Whether a client that shows this token may only read. It fails if the client may do nothing.
    pub fn is_read_only(&self, shown: Option<&[u8]>) -> Result<bool> {
        let tokens = &self.credentials.current().tokens;
        // Digests are compared, so the time taken tells nothing of the token.
        let shown = shown.map(Sha256::digest);
        match tokens.iter().find(|(token, _)| Some(Sha256::digest(token)) == shown) {
            Some(&(_, is_read_only)) => Ok(is_read_only),
            None if tokens.is_empty() => Ok(false),
            None => Err(error!(Denied, "the token is wrong or missing")),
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
        let (credentials, none) = (self.credentials.current(), [(String::new(), false)]);
        let tokens = if credentials.tokens.is_empty() { &none } else { &credentials.tokens[..] };
        let check = |side, given: Vec<u8>| {
            let proved = tokens.iter().find(|(token, _)| proof(side, token).verify_slice(&given).is_ok());
            proved.ok_or_else(|| error!(Denied, "the token is wrong, or only one side has one"))
        };
        if handshake.is_client() {
            handshake.exchange::<_, ()>(Ok(give("client", &tokens[0].0)))?;
            let given = handshake.exchange(Ok(()))?;
            handshake.exchange(check("listener", given).map(drop)).map(|()| false)
        } else {
            let proved = check("client", handshake.exchange(Ok(()))?);
            let proved = proved.and_then(|token| self.check_user(handshake.socket()).map(|()| token));
            handshake.exchange::<_, ()>(proved.clone().map(|(token, _)| give("listener", token)))?;
            handshake.exchange::<_, ()>(Ok(())).and(proved).map(|&(_, is_read_only)| is_read_only)
        }
    }
}

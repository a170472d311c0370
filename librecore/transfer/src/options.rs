//! How an endpoint connects.

use std::path::PathBuf;
use std::time::Duration;

use recore_common::{Result, require};
use serde::Deserialize;

use crate::net::credentials::{Sources, Token};
use crate::net::{Transport, tls};
use crate::rdma;

/// As `recore_endpoint_new` describes them. Channels also have those of `recore_server_start`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    pub(super) transport: Transport,
    token: Option<String>,
    pub(super) token_file: Option<PathBuf>,
    read_token: Option<String>,
    read_token_file: Option<PathBuf>,
    pub(super) tls: Option<tls::Settings>,
    overlap: Option<f64>,
    pub(super) insecure: bool,
    timeout: Option<f64>,
    pub(super) rdma: rdma::Settings,
}

impl Options {
    pub(super) fn check(&self) -> Result<()> {
        let is_usable = self.timeout.is_none_or(|seconds| (1e-3..=1e6).contains(&seconds));
        require!(is_usable, "timeout must be from 0.001 to 1e6 seconds; got {}", self.timeout.unwrap_or(0.0));
        require!(self.token.as_deref() != Some(""), "a token must not be empty");
        require!(self.read_token.as_deref() != Some(""), "a read_token must not be empty");
        require!(self.token.is_none() || self.token_file.is_none(), "give token or token_file, not both");
        let has_both = self.read_token.is_some() && self.read_token_file.is_some();
        require!(!has_both, "give read_token or read_token_file, not both");
        let is_usable = self.overlap.is_none_or(|seconds| (0.0..=1e9).contains(&seconds));
        require!(is_usable, "overlap must be from 0 to 1e9 seconds; got {}", self.overlap.unwrap_or(0.0));
        let (transport, allows_tls) = (self.transport.name(), self.transport.allows(Transport::Tcp));
        require!(
            self.tls.is_none() || allows_tls,
            "with tls, transport must be tcp or auto; got {transport}"
        );
        self.rdma.check()
    }

    pub(super) fn has_read_token(&self) -> bool {
        self.read_token.is_some() || self.read_token_file.is_some()
    }

    pub(super) fn credentials(&self) -> Sources {
        let token = |text: &Option<String>, file: &Option<PathBuf>| {
            text.clone().map(Token::Text).or(file.clone().map(Token::File))
        };
        Sources {
            token: token(&self.token, &self.token_file),
            read_token: token(&self.read_token, &self.read_token_file),
            tls: self.tls.clone(),
            overlap: Duration::from_secs_f64(self.overlap.unwrap_or(3600.0)),
        }
    }

    /// The best first.
    pub(super) fn transports(&self) -> Vec<Transport> {
        let wanted = if self.tls.is_some() { Transport::Tcp } else { self.transport };
        let all = [Transport::Shm, Transport::Rdma, Transport::Tcp];
        all.into_iter().filter(|&it| wanted.allows(it)).collect()
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.timeout.unwrap_or(30.0))
    }
}

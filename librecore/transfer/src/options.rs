//! How an endpoint connects.

use std::time::Duration;

use recore_common::{Result, require};
use serde::Deserialize;

use crate::net::{Transport, tls};
use crate::rdma;

/// As `recore_endpoint_new` describes them. Channels also have `read_token` and `tls`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    pub(super) transport: Transport,
    pub(super) token: Option<String>,
    pub(super) read_token: Option<String>,
    pub(super) tls: Option<tls::Settings>,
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
        require!(self.token.is_none() || self.token != self.read_token, "read_token must differ from token");
        let (transport, allows_tls) = (self.transport.name(), self.transport.allows(Transport::Tcp));
        require!(
            self.tls.is_none() || allows_tls,
            "with tls, transport must be tcp or auto; got {transport}"
        );
        self.rdma.check()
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

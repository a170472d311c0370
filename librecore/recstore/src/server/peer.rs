//! One client's connection, and the slot that it occupies.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use recore_cluster::ConnectionPermit;
use recore_common::{Result, error};
use tokio::io::{AsyncRead, AsyncWrite};

use super::service::Service;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

pub struct Peer {
    pub(super) service: Arc<Service>,
    pub(super) address: String,
    slot: Mutex<Slot>,
}

enum Slot {
    Unauthenticated { _counted: Arc<()> },
    Authenticated { _permit: ConnectionPermit },
}

impl Peer {
    /// It holds `counted` until it has authenticated.
    pub fn new(service: Arc<Service>, address: SocketAddr, counted: Arc<()>) -> Self {
        Self {
            service,
            address: address.to_string(),
            slot: Mutex::new(Slot::Unauthenticated { _counted: counted }),
        }
    }

    /// Says whether the token lets it only read.
    pub fn authenticate(&self, token: Option<&[u8]>) -> Result<bool> {
        self.try_authenticate(token).inspect_err(|cause| self.record_refusal(cause))
    }

    pub fn record_refusal(&self, cause: &impl Display) {
        self.service.server.endpoint().auth().record_refusal(&self.address, &cause.to_string());
    }

    /// As `authenticate`, where a failure is no refusal.
    pub fn try_authenticate(&self, token: Option<&[u8]>) -> Result<bool> {
        let (server, mut slot) = (&self.service.server, self.slot.lock().unwrap());
        let is_read_only = server.endpoint().auth().is_read_only(token)?;
        if let Slot::Unauthenticated { .. } = *slot {
            let full = || error!(Unavailable, "the server takes no more connections");
            *slot = Slot::Authenticated { _permit: server.try_connect().ok_or_else(full)? };
        }
        Ok(is_read_only)
    }

    pub fn is_unauthenticated(&self) -> bool {
        matches!(*self.slot.lock().unwrap(), Slot::Unauthenticated { .. })
    }
}

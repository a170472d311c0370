//! One client's connection, and the slot that it occupies.

use std::sync::{Arc, Mutex};

use recore_cluster::ConnectionPermit;
use recore_common::{Result, error};
use tokio::io::{AsyncRead, AsyncWrite};

use super::service::Service;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

pub struct Peer {
    pub(super) service: Arc<Service>,
    slot: Mutex<Slot>,
}

enum Slot {
    Unauthenticated { _counted: Arc<()> },
    Authenticated { _permit: ConnectionPermit },
}

impl Peer {
    /// It holds `counted` until it has authenticated.
    pub fn new(service: Arc<Service>, counted: Arc<()>) -> Self {
        Self { service, slot: Mutex::new(Slot::Unauthenticated { _counted: counted }) }
    }

    /// Says whether the token lets it only read.
    pub fn authenticate(&self, token: Option<&[u8]>) -> Result<bool> {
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

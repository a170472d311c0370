//! Sockets, handshakes, authentication and deadlines: what channels and connections have in common.

mod auth;
mod connection_state;
pub mod credentials;
mod dial;
mod errors;
mod fork;
mod handshake;
mod hello;
mod listener;
mod nonblocking;
mod peer_user;
mod socket;
pub mod tls;
mod transport;
pub mod unix;
mod wait;
mod watchdog;

pub use auth::Auth;
pub use connection_state::{ConnectionState, DeadlineGuard, MAX_MESSAGE_BYTES, MAX_REQUESTS};
pub use dial::dial;
pub use errors::{disconnected, io_failure, protocol_error};
pub use handshake::{Handshake, PassedOver};
pub use hello::greet;
pub use listener::Listener;
pub use nonblocking::NonBlocking;
pub use socket::{Socket, not_at_end};
pub use transport::Transport;
pub use wait::{Waiter, poll};
pub use watchdog::{Timer, Watchdog};

/// For nonces and for regions' ids.
pub fn unguessable() -> u128 {
    u128::from(recore_common::random()) << 64 | u128::from(recore_common::random())
}

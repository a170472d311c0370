//! Sockets, handshakes, authentication and deadlines: what channels and connections have in common.

pub mod auth;
pub mod connection_state;
pub mod dial;
pub mod errors;
mod fork;
pub mod handshake;
pub mod hello;
pub mod listener;
pub mod nonblocking;
mod peer_user;
pub mod socket;
pub mod tls;
pub mod transport;
pub mod unix;
pub mod wait;
pub mod watchdog;

/// For nonces and for regions' ids.
pub fn unguessable() -> u128 {
    u128::from(recore_common::random()) << 64 | u128::from(recore_common::random())
}

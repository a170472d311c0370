//! Stores of embedding tables, and the C ABI through which every binding uses them.
//!
//! The modules are listed from the lowest layer up, and each imports only those before it.

mod location;
mod process;

mod store;

#[cfg(feature = "arrow")]
mod arrow;
mod freeze;
mod open;
#[cfg(feature = "servers")]
mod server;

#[cfg(feature = "recstore")]
mod recstore;

mod ffi;

//! A blocking client of etcd's keys and leases. Its messages are declared by hand, so building needs no protoc.

mod client;
mod connection;
mod credentials;
mod messages;

pub use client::{Entry, Etcd};
pub use credentials::Credentials;

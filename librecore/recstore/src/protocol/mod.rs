//! What goes on the wire, for clients and servers alike.

pub mod brpc;
pub mod codec;
pub mod extension;
pub mod messages;
pub mod payload;
pub mod placement;

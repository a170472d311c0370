//! RDMA through verbs. A `Fabric` establishes a `Link`, whose queue pairs carry transfers and messages.

mod fabric;
mod link;
mod messages;
mod port;
mod probe;
mod rails;
mod settings;
#[cfg(test)]
mod tests;
mod transfers;
mod verbs;

pub use fabric::Fabric;
pub use link::Link;
pub use settings::Settings;
pub use verbs::RemoteRegion;

//! The choice of a transport.

use serde::{Deserialize, Serialize};

/// What carries the bytes of a channel or a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    /// The first of the others that works between the two sides.
    #[default]
    Auto,
    /// Shared memory, between one user's processes on one host.
    Shm,
    /// Verbs.
    Rdma,
    Tcp,
}

impl Transport {
    /// As options spell it.
    pub fn name(self) -> &'static str {
        ["auto", "shm", "rdma", "tcp"][self as usize]
    }

    pub(crate) fn allows(self, other: Self) -> bool {
        self == Self::Auto || self == other
    }
}

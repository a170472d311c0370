//! A member's part in a running epoch.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use recore_common::Error;
use recore_replication::Leader;
use recore_transfer::Channel;

/// How long after a ping a member may serve reads, and so how long the others wait before they go on without it.
pub const LEASE: Duration = Duration::from_millis(1500);

pub struct Term {
    /// Among the map's members. The leader's is 0.
    pub position: usize,
    /// By position: the leader's to each other member, or a member's to the leader.
    pub links: Vec<Option<Channel>>,
    pub leader: Option<(Leader<Error>, Round)>,
    /// When it last got a ping, or else began.
    pub pinged: Instant,
    pub lease_end: Option<Instant>,
}

/// One round of pings.
#[derive(Default)]
pub struct Round {
    pub began: Option<Instant>,
    pub awaited: BTreeSet<usize>,
}

impl Term {
    pub fn has_lease(&self) -> bool {
        self.lease_end > Some(Instant::now())
    }
}

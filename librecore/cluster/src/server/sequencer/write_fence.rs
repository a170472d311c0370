//! Which mutations may begin, and how many are running.

use recore_common::{Result, error};

use crate::server::request::MutationRequest;
use crate::wire::Sequences;

#[derive(Default)]
pub(super) struct WriteFence {
    /// Set while mutations are paused: only those up to these sequence numbers may begin.
    pub(super) limits: Option<Sequences>,
    /// And in a cluster, those up to this LSN.
    pub(super) last_lsn: u64,
    pub(super) running: usize,
    pub(super) has_stopped: bool,
}

impl WriteFence {
    pub fn admits(&self, request: &MutationRequest) -> bool {
        self.limits.as_ref().is_none_or(|limits| limits.get(&request.session) >= Some(&request.sequence))
    }

    pub fn check_running(&self) -> Result<()> {
        if self.has_stopped { Err(error!(Disconnected, "the server is stopping")) } else { Ok(()) }
    }
}

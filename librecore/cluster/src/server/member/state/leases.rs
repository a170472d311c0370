//! Leases, without which a member serves no read. The leader grants them only while every member answers its pings, so
//! any one member knows when they all end.

use std::time::{Duration, Instant};

use super::member::State;
use super::term::{LEASE, Round};
use crate::wire::LinkMessage;

const PING_INTERVAL: Duration = Duration::from_millis(200);

/// For clocks that run at slightly different rates.
const MARGIN: Duration = Duration::from_millis(30);

/// Each returns what to send: the leader to all the members, or a member to the leader.
impl State {
    pub fn ping_if_due(&mut self) -> Option<LinkMessage> {
        let term = self.term.as_mut()?;
        let (_, round) = term.leader.as_mut()?;
        if !round.awaited.is_empty() || round.began.is_some_and(|it| it.elapsed() < PING_INTERVAL) {
            return None;
        }
        *round = Round { began: Some(Instant::now()), awaited: (0..term.links.len()).collect() };
        Some(LinkMessage::Ping)
    }

    pub fn on_ping(&mut self) -> Option<LinkMessage> {
        let now = Instant::now();
        (self.term.as_mut()?.pinged, self.promised.1) = (now, now + LEASE + MARGIN);
        Some(LinkMessage::Pong)
    }

    /// Each member got the ping between the round's beginning and now. So its lease ends before any member's promise does.
    pub fn on_pong(&mut self, member: usize) -> Option<LinkMessage> {
        let (_, Round { began, awaited }) = self.term.as_mut()?.leader.as_mut()?;
        let microseconds = LEASE.saturating_sub((*began)?.elapsed()).as_micros() as u32;
        (awaited.remove(&member) && awaited.is_empty()).then_some(LinkMessage::Lease { microseconds })
    }

    pub fn on_lease(&mut self, microseconds: u32) {
        let time = Duration::from_micros(microseconds.into()).min(LEASE);
        self.term.iter_mut().for_each(|term| term.lease_end = term.lease_end.max(Some(term.pinged + time)));
    }
}

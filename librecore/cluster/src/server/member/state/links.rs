//! The messages between the leader and the other members. Each direction has its own connection, so that the thread
//! that makes a message sends it.

use std::time::{Duration, Instant};

use recore_common::{Result, Status, error};
use recore_replication::{Id, Recipient, ToLeader, ToMember};
use recore_transfer::Channel;

use super::member::{Member, Pending, State};
use super::term::LEASE;
use crate::wire::{self, Header, Kind, LinkMessage};

/// Messages are so small that only a socket which has long been stuck has no room.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);

impl Member {
    fn send(&self, state: &mut State, to: usize, message: LinkMessage) {
        let Some(term) = &mut state.term else { return };
        let Some(link) = &mut term.links[to] else { return self.handle(state, to, message) };
        let sent =
            wire::send(link, Kind::Control, &wire::to_json(&message), || Instant::now() + SEND_TIMEOUT);
        _ = sent.map_err(|cause| self.end_term(state, &cause.message));
    }

    /// The leader is last, since what it then does may send more.
    fn broadcast(&self, state: &mut State, message: &LinkMessage) {
        let members = state.term.as_ref().map_or(0, |term| term.links.len());
        (0..members).rev().for_each(|member| self.send(state, member, message.clone()));
    }

    pub(super) fn tell_leader(&self, state: &mut State, message: ToLeader<recore_common::Error>) {
        self.send(state, 0, LinkMessage::ToLeader(message));
    }

    /// The leader's are due several times a second.
    pub fn ping(&self) {
        let mut state = self.lock();
        state.ping_if_due().inspect(|ping| self.broadcast(&mut state, ping));
    }

    fn handle(&self, state: &mut State, from: usize, message: LinkMessage) {
        match message {
            LinkMessage::ToLeader(message) => {
                let leader = state.term.as_mut().and_then(|term| term.leader.as_mut());
                match leader.and_then(|(leader, _)| leader.receive(from, message)) {
                    Some((Recipient::All, answer)) => self.broadcast(state, &LinkMessage::ToMember(answer)),
                    Some((Recipient::Sender, answer)) => {
                        self.send(state, from, LinkMessage::ToMember(answer))
                    }
                    None => {}
                }
            }
            LinkMessage::Pong => _ = state.on_pong(from).inspect(|lease| self.broadcast(state, lease)),
            _ if from > 0 => {}
            LinkMessage::ToMember(ToMember::Order { id, lsn }) => self.accept(state, id, lsn),
            LinkMessage::ToMember(ToMember::Commit { lsn }) => {
                state.replica.commit(lsn);
                self.changed.notify_all();
            }
            LinkMessage::ToMember(ToMember::Abort { id, refusal }) => {
                state.replica.abort(id);
                self.discard(
                    state,
                    id,
                    refusal.map_or_else(|| Err(error!(Disconnected, "the call was withdrawn")), Err),
                );
            }
            LinkMessage::Ping if self.has_stalled() => {
                tracing::error!("a change has waited for the disk for too long");
                self.end_term(state, "it has stalled")
            }
            LinkMessage::Ping => state.on_ping().into_iter().for_each(|pong| self.send(state, 0, pong)),
            LinkMessage::Lease { microseconds } => {
                state.on_lease(microseconds);
                self.changed.notify_all();
            }
        }
    }

    fn accept(&self, state: &mut State, id: Id, lsn: u64) {
        let _watch = self.watchdog.watch();
        let intent = state.pending.get(&id).and_then(|it| it.intent.as_ref());
        let unknown = || error!(Internal, "the leader has ordered a mutation that had no vote here");
        match intent.ok_or_else(unknown).and_then(|intent| self.intents.set_lsn(intent, lsn)) {
            Ok(()) => {
                state.replica.order(id, lsn);
                self.tell_leader(state, ToLeader::Accepted { lsn });
            }
            Err(cause) => self.end_term(state, &cause.message),
        }
    }

    /// For one that will not be applied.
    pub(super) fn discard(&self, state: &mut State, id: Id, result: Result<u64>) {
        state.pending.get(&id).inspect(|it| self.shard.sequencer.release(&it.requests, &result));
        self.finish(state, id, result);
    }

    pub(super) fn finish(&self, state: &mut State, id: Id, result: Result<u64>) {
        let Some(Pending { intent, outcome, .. }) = state.pending.remove(&id) else { return };
        let _watch = self.watchdog.watch();
        intent.into_iter().for_each(|intent| self.intents.free(intent));
        _ = outcome.set(result);
        self.changed.notify_all();
    }

    /// Takes that member's messages until the epoch ends. It may not have begun here yet.
    pub fn follow_link(&self, channel: &mut Channel, epoch: u64, from: usize) -> Result<()> {
        let is_running = |state: &State| {
            state.term.as_ref().is_some_and(|it| from < it.links.len())
                && state.map.as_ref().is_some_and(|it| it.epoch == epoch)
        };
        drop(self.wait(self.lock(), 4 * LEASE, |state| is_running(state) || state.sealed_epoch >= epoch));
        loop {
            let frame = channel.receive(Instant::now() + LEASE);
            let message = frame.and_then(|frame| {
                Header::parse(frame).and_then(|_| wire::from_json(&frame[Header::BYTES..]))
            });
            let mut state = self.lock();
            match message {
                _ if !is_running(&state) => return Ok(()),
                Ok(message) => self.handle(&mut state, from, message),
                Err(cause) if cause.status == Status::Pending => {}
                Err(cause) => self.end_term(&mut state, &cause.message),
            }
        }
    }
}

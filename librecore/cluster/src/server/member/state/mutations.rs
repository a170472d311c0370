//! A mutation's way through a member: its vote, and its turn.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use recore_common::{Result, Status, bail, error};
use recore_engine::{Backend, Settings};
use recore_replication::{Id, ToLeader};

use super::member::{Guard, Member, Pending, State, id_of};
use crate::server::member::intents::Intent;
use crate::server::request::MutationRequest;
use crate::server::rows;
use crate::wire::{self, Ddl, Kind, MutationResult};

/// How often a mutation that waits looks whether its client is still there.
const POLL: Duration = Duration::from_millis(100);

/// A mutation leaves this much of the disk to those that are under way, and to deletions.
const SPARE_DISK_BYTES: u64 = 32 << 20;

impl Member {
    /// Whatever could fail here and not elsewhere should do so now, while all can still refuse.
    fn prepare(&self, requests: &[MutationRequest]) -> Result<Intent> {
        let (shard, first) = (&self.shard, &requests[0]);
        shard.check_consistent()?;
        let ddl = (first.kind == Kind::Ddl).then(|| wire::from_json(&first.body.joined()?)).transpose()?;
        let frames = requests.iter().flat_map(|it| it.body.frames().unwrap_or_default());
        let mut needed = 3 * frames.map(|it| it.len() as u64).sum::<u64>() + SPARE_DISK_BYTES;
        if let Some(Ddl::Configure { name, schema }) = &ddl
            && let Ok(table) = shard.table(name)
        {
            rows::check_convertible(shard, &table, schema.settings.dtype)?;
            let layout = |it: Settings| (it.dtype, std::mem::discriminant(&it.optimizer));
            if layout(table.settings()) != layout(schema.settings) {
                needed += 3 * shard.store.table_stats(&table)?.cold_bytes;
            }
        }
        let _watch = self.watchdog.watch();
        let frees_space =
            first.kind == Kind::Delete || matches!(ddl, Some(Ddl::DropTable { .. } | Ddl::Clear { .. }));
        if !frees_space && shard.store.directory()?.free_bytes() < needed {
            bail!(Disk, "the disk is nearly full; free some space, or add a server");
        }
        if matches!(first.kind, Kind::Write | Kind::Update) {
            shard.store.make_room()?;
        }
        self.intents.write(requests)
    }

    /// Applies the requests once every member is sure to, and in their common order. Their sessions have been claimed.
    pub fn replicate(
        &self,
        requests: Vec<MutationRequest>,
        mut has_client_gone: impl FnMut() -> bool,
    ) -> Result<u64> {
        let prepared = self.prepare(&requests).map_err(|cause| cause.within(&self.node().address));
        let (id, epoch, refusal) =
            (id_of(&requests), requests[0].map_epoch, prepared.as_ref().err().cloned());
        let has_one_epoch = requests.iter().all(|it| it.map_epoch == epoch);
        let is_running =
            |state: &State| state.term.is_some() && state.map.as_ref().map(|it| it.epoch) == epoch;
        let (mut state, outcome) = (self.lock(), Arc::<OnceLock<_>>::default());
        state.pending.insert(
            id,
            Pending { requests: requests.into(), intent: prepared.ok(), outcome: outcome.clone() },
        );
        match epoch.filter(|_| has_one_epoch && is_running(&state)) {
            Some(epoch) => {
                state.replica.add(id, epoch, None);
                self.tell_leader(&mut state, ToLeader::Vote { id, refusal });
            }
            None => self.discard(&mut state, id, Err(error!(Disconnected, "the map is changing"))),
        }

        let is_due = |state: &State| !state.is_applying && state.replica.next() == Some(id);
        let mut has_withdrawn = false;
        loop {
            state = self.wait(state, POLL, |state| outcome.get().is_some() || is_due(state));
            if let Some(result) = outcome.get() {
                return result.clone();
            }
            if is_due(&state) {
                let applied;
                (state, applied) = self.apply(state, id);
                applied.map_err(|cause| error!(Disconnected, "{cause}"))?;
            } else if state.is_stopping || !is_running(&state) && has_client_gone() {
                // It stays pending, and the next map decides it.
                bail!(Disconnected, "the epoch has ended");
            } else if !has_withdrawn && has_client_gone() {
                has_withdrawn = true;
                self.tell_leader(&mut state, ToLeader::Withdraw { id });
            }
        }
    }

    /// If it fails, this member cannot keep up with the others, and leaves the epoch.
    fn apply<'a>(&'a self, mut state: Guard<'a>, id: Id) -> (Guard<'a>, Result<()>) {
        let (shard, lsn, requests) =
            (&self.shard, state.replica.applied() + 1, state.pending[&id].requests.clone());
        state.is_applying = true;
        drop(state);
        let applied = shard.sequencer.apply_in_order(&requests, lsn, || {
            // A conversion may take long.
            let _watch = (requests[0].kind != Kind::Ddl).then(|| self.watchdog.watch());
            shard.transact_in_order(&requests, lsn, |by_partition| {
                rows::mutate(shard, &requests, Some(by_partition))
            })
        });
        let has_diverged =
            applied.as_ref().is_ok_and(|it| matches!(it.status(), Status::Incomplete | Status::Internal));
        if has_diverged {
            shard.set_lost_updates();
            _ = shard.mark_unsaved(false);
        }
        let mut state = self.lock();
        state.is_applying = false;
        let failure = match applied {
            Ok(result) => {
                state.replica.advance();
                let failure = result.clone().err().filter(|_| has_diverged);
                // The client then asks the others.
                self.finish(
                    &mut state,
                    id,
                    if has_diverged { Err(error!(Disconnected, "it has diverged")) } else { result },
                );
                failure
            }
            Err(cause) => Some(cause),
        };
        if let Some(cause) = failure.as_ref().filter(|_| !state.is_stopping) {
            tracing::error!(cause = cause.message, "cannot apply a change that the other servers have");
            self.end_term(&mut state, &cause.message);
        }
        self.changed.notify_all();
        (state, failure.map_or(Ok(()), Err))
    }

    /// Applies all that is committed, whether or not a client still waits for it.
    pub(super) fn drain_committed<'a>(&'a self, mut state: Guard<'a>) -> Result<Guard<'a>> {
        loop {
            state = self.wait(state, Duration::MAX, |state| !state.is_applying);
            if state.is_stopping {
                bail!(Disconnected, "the server is stopping");
            }
            let Some(id) = state.replica.next().filter(|_| self.shard.check_consistent().is_ok()) else {
                return Ok(state);
            };
            let applied;
            (state, applied) = self.apply(state, id);
            applied?;
        }
    }
}

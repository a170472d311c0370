//! Decides when a mutation is applied: exactly once, together with its group's, and never during a pause.
//!
//! One mutex guards the sessions, the barrier and the fence, so that all three see each decision at once.

mod rank_barrier;
mod sessions;
mod write_fence;

use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use recore_common::{Result, contain_panic, error};

use super::request::MutationRequest;
use crate::wire::{MutationResult, PartitionResults, RankId, Sequences, ShardProgress};
use rank_barrier::RankBarrier;
use write_fence::WriteFence;

pub use sessions::SessionTable;

pub struct Sequencer {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    sessions: SessionTable,
    barrier: RankBarrier,
    fence: WriteFence,
}

type Guard<'a> = MutexGuard<'a, State>;

impl Sequencer {
    pub fn new(sessions: SessionTable) -> Self {
        Self { state: Mutex::new(State { sessions, ..State::default() }), changed: Condvar::new() }
    }

    fn lock(&self) -> Guard<'_> {
        self.state.lock().unwrap()
    }

    fn wait<'a>(&self, state: Guard<'a>, time: Duration, is_ready: impl Fn(&State) -> bool) -> Guard<'a> {
        self.changed.wait_timeout_while(state, time, |state| !is_ready(state)).unwrap().0
    }

    /// Waits for the mutations that are running.
    fn drain<'a>(&self, state: Guard<'a>) -> Guard<'a> {
        self.wait(state, Duration::MAX, |state| state.fence.running == 0)
    }

    /// For what no other thread waits on.
    pub fn sessions<T>(&self, access: impl FnOnce(&mut SessionTable) -> T) -> T {
        access(&mut self.lock().sessions)
    }

    /// Says whether the session is forgotten.
    pub fn disconnect(&self, session: u64, has_ended: bool) -> bool {
        let sessions = &mut self.lock().sessions;
        sessions.disconnect(session);
        let is_forgotten = has_ended && sessions.forget(session);
        if is_forgotten {
            self.changed.notify_all();
        }
        is_forgotten
    }

    /// Claims the session and calls `run`, unless this is a retry that has a result. A `rank` waits up to `timeout` for
    /// the rest of its group, and the last to arrive runs all their requests, in rank order. The claims last until
    /// `apply`, `apply_in_order` or `release`.
    pub fn submit(
        &self,
        request: MutationRequest,
        rank: Option<&RankId>,
        timeout: Duration,
        run: impl FnOnce(Vec<MutationRequest>) -> Result<u64>,
    ) -> Result<u64> {
        let run = |mut state: Guard, requests: Vec<MutationRequest>| {
            state.fence.check_running()?;
            requests.iter().for_each(|request| state.sessions.claim(request));
            drop(state);
            run(requests)
        };
        let MutationRequest { session, sequence, attempt, .. } = request;
        let result = |state: &State| state.sessions.result_of(session, sequence, attempt);
        let is_unclaimed = |state: &State| !state.sessions.is_claimed(session) || state.fence.has_stopped;
        let mut state = self.wait(self.lock(), Duration::MAX, is_unclaimed);
        if let Some(result) = result(&state) {
            return result;
        }
        let Some(rank) = rank else { return run(state, vec![request]) };
        let waiter = match state.barrier.arrive(rank, request) {
            Ok(group) => return run(state, group),
            Err(waiter) => waiter,
        };
        self.changed.notify_all();
        let mut state = self.wait(state, timeout, |state| {
            !state.barrier.is_waiting(&waiter) || state.fence.has_stopped || result(state).is_some()
        });
        let mut failure = Err(error!(Disconnected, "another connection has taken this rank"));
        if state.barrier.is_waiting(&waiter) {
            let absent = state.barrier.withdraw(waiter);
            let late = error!(Deadline, "ranks {absent:?} did not make this call in time; every rank must");
            failure = state.fence.check_running().and(Err(late));
        }
        result(&self.wait(state, Duration::MAX, is_unclaimed)).unwrap_or(failure)
    }

    pub fn apply(&self, requests: &[MutationRequest], apply: impl FnOnce() -> Result<u64>) -> Result<u64> {
        let may_begin = |it: &State| it.fence.has_stopped || requests.iter().any(|one| it.fence.admits(one));
        let mut state = self.wait(self.lock(), Duration::MAX, may_begin);
        // A rollback may have undone it meanwhile.
        let stored =
            requests.iter().find_map(|it| state.sessions.result_of(it.session, it.sequence, it.attempt));
        let result = match (stored, state.fence.check_running()) {
            (Some(result), _) => result,
            (None, Err(stopping)) => Err(stopping),
            (None, Ok(())) => {
                state.sessions.has_advanced = true;
                let result;
                (state, result) = self.run_unlocked(state, apply);
                if result.counts_in_digest() {
                    requests.iter().for_each(|request| state.sessions.add_to_digest(request));
                }
                result
            }
        };
        self.finish(state, requests, &result, &[]);
        result
    }

    /// For a cluster. If it fails, the mutation has no result yet, and keeps its LSN and its claims.
    pub fn apply_in_order(
        &self,
        requests: &[MutationRequest],
        lsn: u64,
        apply: impl FnOnce() -> Result<(Result<u64>, PartitionResults)>,
    ) -> Result<Result<u64>> {
        let may_begin = |State { fence, .. }: &State| {
            fence.has_stopped || fence.limits.is_none() || lsn <= fence.last_lsn
        };
        let state = self.wait(self.lock(), Duration::MAX, may_begin);
        state.fence.check_running()?;
        let (mut state, applied) = self.run_unlocked(state, apply);
        let (result, partitions) = applied.inspect_err(|_| self.changed.notify_all())?;
        if result.counts_in_digest() {
            requests.iter().for_each(|request| state.sessions.add_to_digest(request));
        }
        state.sessions.lsn = lsn;
        self.finish(state, requests, &result, &partitions);
        Ok(result)
    }

    /// For requests that will not be applied.
    pub fn release(&self, requests: &[MutationRequest], result: &Result<u64>) {
        self.finish(self.lock(), requests, result, &[]);
    }

    fn finish(
        &self,
        mut state: Guard,
        requests: &[MutationRequest],
        result: &Result<u64>,
        partitions: &[(u64, u64)],
    ) {
        requests.iter().for_each(|request| state.sessions.finish(request, result, partitions));
        drop(state);
        self.changed.notify_all();
    }

    fn run_unlocked<T>(&self, mut state: Guard, apply: impl FnOnce() -> Result<T>) -> (Guard<'_>, Result<T>) {
        state.fence.running += 1;
        drop(state);
        let result = contain_panic(apply);
        let mut state = self.lock();
        state.fence.running -= 1;
        (state, result)
    }

    /// For a mutation that has no session, and goes to no other shard.
    pub fn run_unsequenced(&self, apply: impl FnOnce() -> Result<()>) -> Result<()> {
        let may_begin = |state: &State| state.fence.has_stopped || state.fence.limits.is_none();
        let state = self.wait(self.lock(), Duration::MAX, may_begin);
        state.fence.check_running()?;
        let (state, result) = self.run_unlocked(state, apply);
        drop(state);
        self.changed.notify_all();
        result
    }

    pub fn check_running(&self) -> Result<()> {
        self.lock().fence.check_running()
    }

    /// As `ControlRequest::Progress` describes.
    pub fn progress(&self, if_just_started: bool) -> Option<ShardProgress> {
        let State { sessions, fence, .. } = &*self.lock();
        (fence.limits.is_none() && !(if_just_started && sessions.has_advanced())).then(|| sessions.progress())
    }

    /// Lets no mutation begin, and waits for those that are running.
    pub fn pause(&self) -> ShardProgress {
        let mut state = self.lock();
        (state.fence.limits, state.fence.last_lsn) = (Some(Sequences::new()), 0);
        self.drain(state).sessions.progress()
    }

    /// Admits the mutations that other shards have applied, and returns whether all came in time. It stays paused.
    pub fn catch_up(&self, targets: &Sequences, lsn: u64, time: Duration) -> bool {
        let has_caught_up = |State { fence, sessions, .. }: &State| {
            fence.running == 0 && sessions.have_reached(targets) && sessions.lsn >= lsn
        };
        let mut state = self.lock();
        (state.fence.limits, state.fence.last_lsn) = (Some(targets.clone()), lsn);
        self.changed.notify_all();
        let state = self.wait(state, time, |state| state.fence.has_stopped || has_caught_up(state));
        has_caught_up(&self.drain(state))
    }

    /// Makes the mutations up to these sequence numbers count as applied, so that none in flight will be.
    pub fn undo(&self, targets: &Sequences) {
        self.lock().sessions.undo(targets);
        self.changed.notify_all();
    }

    pub fn resume(&self) {
        self.lock().fence.limits = None;
        self.changed.notify_all();
    }

    /// Rejects all mutations from now on, and waits for those that are running.
    pub fn stop(&self) {
        let mut state = self.lock();
        state.fence.has_stopped = true;
        self.changed.notify_all();
        drop(self.drain(state));
    }
}

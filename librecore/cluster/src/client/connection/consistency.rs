//! What has happened to the store since the client connected: lost updates, which stop the client, and
//! rollbacks, which may have undone its mutations.
//!
//! Either closes the connections, so the client learns of both from `HelloReply`s, at no cost to other calls.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use recore_common::{Error, Result, Status, bail, error};

use super::membership::Membership;
use super::view::View;
use crate::wire::{HelloReply, MAX_ROLLBACKS, Rollback, epoch_after, lost_updates};

pub struct Consistency(Mutex<State>);

#[derive(Default)]
struct State {
    /// What the client's own rollbacks have as `Rollback::by`.
    author: String,
    rollbacks: Vec<Rollback>,
    own_writes: Option<OwnWrites>,
    /// How many mutations the client has made.
    mutations: u64,
    /// Why the store is unusable, and the first epoch in which it may be usable again.
    loss: Option<(Error, u64)>,
    /// Each shard's, and an epoch in which it had that.
    incarnations: Vec<(u64, u64)>,
    /// For each shard: its `start` that has yet to be compared with another shard, and the last that was.
    unchecked: BTreeMap<usize, u64>,
    checked: BTreeMap<usize, u64>,
}

/// Where the client's mutations are known to be.
#[derive(Clone, Copy)]
struct OwnWrites {
    /// The last in which the store had them.
    epoch: u64,
    /// The id of the first checkpoint that has them all.
    checkpoint: u64,
}

impl State {
    fn epoch(&self) -> u64 {
        epoch_after(&self.rollbacks)
    }

    /// Someone else's rollback that undid some of the client's mutations, or may have.
    fn undone_by(&self) -> Option<&Rollback> {
        let own = self.own_writes.filter(|own| own.epoch < self.epoch())?;
        let some_are_forgotten =
            self.rollbacks.len() >= MAX_ROLLBACKS && self.rollbacks[0].epoch > own.epoch + 1;
        let mut since = self.rollbacks.iter().rev().take_while(|it| it.epoch > own.epoch);
        since.find(|it| {
            some_are_forgotten || it.by != self.author && !it.undid_nothing && it.to < own.checkpoint
        })
    }

    /// The first cause stays, since it is the one to fix.
    fn record_loss(&mut self, cause: Error, until: u64) -> Error {
        let loss = self.loss.get_or_insert((cause, until));
        loss.1 = loss.1.max(until);
        loss.0.clone()
    }
}

impl Consistency {
    pub(super) fn new(author: String) -> Self {
        Self(Mutex::new(State { author, ..State::default() }))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn epoch(&self) -> u64 {
        self.lock().epoch()
    }

    pub fn loss(&self) -> Option<Error> {
        self.lock().loss.as_ref().map(|loss| loss.0.clone())
    }

    pub(super) fn observe(&self, membership: &Membership, view: &View, shard: usize, reply: &HelloReply) {
        let mut state = self.lock();
        let rollbacks = reply.rollbacks.as_deref().filter(|_| membership.has_epochs()).unwrap_or_default();
        let epoch = epoch_after(rollbacks);
        if epoch > state.epoch() {
            state.rollbacks = rollbacks.into();
            if state.undone_by().is_none() {
                state.own_writes = state.own_writes.map(|own| OwnWrites { epoch, ..own });
            }
        }
        if reply.has_lost_updates {
            let cause = reply.damage.as_ref().map_or_else(lost_updates, |it| Error::new(Status::Damaged, it));
            state.record_loss(view.blame(shard, cause), 0);
        }
        // A cluster's servers compare their own histories.
        if view.map().is_some() {
            return;
        }
        match reply.start.filter(|start| state.checked.get(&shard) != Some(start)) {
            Some(start) => state.unchecked.insert(shard, start),
            None => state.unchecked.remove(&shard),
        };
        let (incarnation, known_in) = state.incarnations[shard];
        if reply.has_lost_updates {
            return;
        }
        if incarnation == reply.incarnation || epoch > known_in {
            state.incarnations[shard] = (reply.incarnation, epoch);
        } else {
            // It was repaired, or recovered without epochs, so what was undone is unknown.
            let why = "the server has restarted, and was repaired, or another client has rolled the store back; connect again";
            state.loss = Some((view.blame(shard, error!(LostUpdates, "{why}")), u64::MAX));
        }
    }

    /// The shards have these incarnations, and have lost nothing.
    pub fn reset(&self, incarnations: impl Iterator<Item = u64>) {
        let mut state = self.lock();
        let epoch = state.epoch();
        (state.incarnations, state.loss) = (incarnations.map(|it| (it, epoch)).collect(), None);
    }

    /// For a loss that the shards know of. It lasts for as long as one of them reports it.
    pub(super) fn record_loss(&self, cause: Error) -> Error {
        self.lock().record_loss(cause, 0)
    }

    /// For one that no `HelloReply` shows. It lasts until the next rollback.
    pub fn record_hidden_loss(&self, cause: Error) -> Error {
        let mut state = self.lock();
        let next = state.epoch().saturating_add(1);
        state.record_loss(cause, next)
    }

    /// For one that nothing ends.
    pub(super) fn record_final_loss(&self, cause: Error) -> Error {
        self.lock().record_loss(cause, u64::MAX)
    }

    /// No shard reports a loss any longer.
    pub(super) fn expire_loss(&self) {
        let mut state = self.lock();
        let epoch = state.epoch();
        state.loss.take_if(|loss| loss.1 <= epoch);
    }

    /// Fails after a loss. Otherwise returns the restarts that have yet to be checked, by shard.
    pub(super) fn unchecked_restarts(&self) -> Result<BTreeMap<usize, u64>> {
        let state = self.lock();
        state.loss.as_ref().map_or_else(|| Ok(state.unchecked.clone()), |loss| Err(loss.0.clone()))
    }

    pub(super) fn record_checked(&self, shard: usize, start: u64) {
        let mut state = self.lock();
        state.checked.insert(shard, start);
        state.unchecked.retain(|&other, &mut its| (other, its) != (shard, start));
    }

    /// A mutation was applied in that epoch, or may have been.
    pub(super) fn record_mutation(&self, epoch: u64) {
        let mut state = self.lock();
        state.mutations += 1;
        if state.undone_by().is_none() {
            state.own_writes = Some(OwnWrites { epoch, checkpoint: u64::MAX });
        }
    }

    pub fn mutations(&self) -> u64 {
        self.lock().mutations
    }

    /// That checkpoint has the client's first `mutations`.
    pub fn record_checkpoint(&self, id: u64, mutations: u64) {
        let mut state = self.lock();
        if state.mutations == mutations && state.undone_by().is_none() {
            state.own_writes.iter_mut().for_each(|own| own.checkpoint = own.checkpoint.min(id));
        }
    }

    /// The record of a rollback that the client is about to make.
    pub fn next_rollback(&self, to: u64, undid_nothing: bool) -> Rollback {
        let state = self.lock();
        Rollback { epoch: state.epoch().saturating_add(1), to, by: state.author.clone(), undid_nothing }
    }

    /// The client has made this one, and now relies on its checkpoint.
    pub fn record_rollback(&self, rollback: &Rollback) {
        self.lock().own_writes = Some(OwnWrites { epoch: rollback.epoch, checkpoint: rollback.to });
    }

    /// Fails after a rollback that undid the client's mutations, until `acknowledge_undone`.
    pub fn check_not_undone(&self) -> Result<()> {
        let Some(to) = self.lock().undone_by().map(|it| it.to) else { return Ok(()) };
        let target = if to == 0 { "no tables".into() } else { format!("checkpoint {to}") };
        bail!(
            LostUpdates,
            "another client has rolled the store back to {target}, which undid this client's changes since then. \
             This call changed nothing, and any accumulated gradients are dropped. Restore the dense weights \
             to match, or call again to continue from the rows as they are"
        )
    }

    pub fn acknowledge_undone(&self) {
        self.lock().own_writes = None;
    }
}

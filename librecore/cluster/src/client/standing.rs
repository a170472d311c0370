//! What has befallen the store since the client connected: losses, which stop it, and rollbacks, which may
//! have undone its changes.
//!
//! It learns of both from greetings, since either ends the connections. No call pays a round trip for that.

use std::collections::BTreeMap;
use std::sync::MutexGuard;

use recore_common::{Error, Result, Status, error};

use super::Client;
use super::lane::Lane;
use super::progress::Progress;
use crate::wire::{Ask, Greeting, Held, MAX_ROLLBACKS, Rollback, epoch_after, lost_updates};

#[derive(Default)]
pub struct Standing {
    rollbacks: Vec<Rollback>,
    stake: Option<Stake>,
    /// How many changes the client has made.
    changes: u64,
    /// Why the store is of no use, and the first epoch in which it may be again.
    loss: Option<(Error, u64)>,
    /// Each shard's, and an epoch in which it had that.
    incarnations: Vec<(u64, u64)>,
    /// For each shard, its start that has yet to be compared with another shard, and the last that was.
    unchecked: BTreeMap<usize, u64>,
    checked: BTreeMap<usize, u64>,
}

/// What the client has put into the store.
#[derive(Clone, Copy)]
struct Stake {
    /// The last in which it was known to be there.
    epoch: u64,
    /// The id of the first checkpoint that is known to hold it all.
    checkpoint: u64,
}

impl Standing {
    fn epoch(&self) -> u64 {
        epoch_after(&self.rollbacks)
    }

    /// Another party's rollback that took some of the stake, or may have.
    fn undoing(&self, party: &str) -> Option<&Rollback> {
        let stake = self.stake.filter(|stake| stake.epoch < self.epoch())?;
        let some_are_forgotten =
            self.rollbacks.len() >= MAX_ROLLBACKS && self.rollbacks[0].epoch > stake.epoch + 1;
        let mut since = self.rollbacks.iter().rev().take_while(|it| it.epoch > stake.epoch);
        since.find(|it| some_are_forgotten || it.by != party && !it.undid_nothing && it.to < stake.checkpoint)
    }

    /// The first cause stays, since it is the one to mend.
    fn note_loss(&mut self, cause: Error, until: u64) -> Error {
        let loss = self.loss.get_or_insert((cause, until));
        loss.1 = loss.1.max(until);
        loss.0.clone()
    }
}

impl Client {
    fn standing(&self) -> MutexGuard<'_, Standing> {
        self.standing.lock().unwrap()
    }

    pub(super) fn epoch(&self) -> u64 {
        self.standing().epoch()
    }

    /// One shard that knew none would take a change from before a rollback, which the others would refuse.
    pub(super) fn has_epochs(&self) -> bool {
        self.greetings().iter().all(|it| it.rollbacks.is_some())
    }

    pub(super) fn loss(&self) -> Option<Error> {
        self.standing().loss.as_ref().map(|loss| loss.0.clone())
    }

    pub(super) fn take_in(&self, shard: usize, greeting: &Greeting) {
        let mut standing = self.standing();
        let rollbacks = greeting.rollbacks.as_deref().filter(|_| self.has_epochs()).unwrap_or_default();
        let epoch = epoch_after(rollbacks);
        if epoch > standing.epoch() {
            standing.rollbacks = rollbacks.into();
            if standing.undoing(&self.party).is_none() {
                standing.stake = standing.stake.map(|stake| Stake { epoch, ..stake });
            }
        }
        match greeting.start.filter(|start| standing.checked.get(&shard) != Some(start)) {
            Some(start) => standing.unchecked.insert(shard, start),
            None => standing.unchecked.remove(&shard),
        };
        let (incarnation, known_in) = standing.incarnations[shard];
        if greeting.has_lost_updates {
            let cause = greeting.damage.clone().map_or_else(lost_updates, |text| error!(Damaged, "{text}"));
            standing.note_loss(self.at(shard, cause), 0);
        } else if incarnation == greeting.incarnation || epoch > known_in {
            standing.incarnations[shard] = (greeting.incarnation, epoch);
        } else {
            // It was recovered without epochs, so there is no telling what was undone.
            let text =
                "the server has restarted, and another client has rolled the store back; connect again";
            standing.loss = Some((self.at(shard, error!(LostUpdates, "{text}")), u64::MAX));
        }
    }

    /// The servers are sound, and are these.
    pub(super) fn start_afresh(&self, incarnations: Vec<u64>) {
        let mut standing = self.standing();
        let epoch = standing.epoch();
        standing.incarnations = incarnations.into_iter().map(|it| (it, epoch)).collect();
        standing.loss = None;
    }

    /// For a loss that the shards know of. It lasts for as long as one of them reports it.
    pub(super) fn note_loss(&self, cause: Error) -> Error {
        self.standing().note_loss(cause, 0)
    }

    /// For one that no greeting shows. It lasts until the next rollback.
    pub(super) fn note_hidden_loss(&self, cause: Error) -> Error {
        let mut standing = self.standing();
        let next = standing.epoch().saturating_add(1);
        standing.note_loss(cause, next)
    }

    /// A change was applied in that epoch, or may have been.
    pub(super) fn note_change(&self, epoch: u64) {
        let mut standing = self.standing();
        standing.changes += 1;
        if standing.undoing(&self.party).is_none() {
            standing.stake = Some(Stake { epoch, checkpoint: u64::MAX });
        }
    }

    pub(super) fn changes(&self) -> u64 {
        self.standing().changes
    }

    /// That checkpoint holds the client's first `changes`.
    pub(super) fn note_checkpoint(&self, id: u64, changes: u64) {
        let mut standing = self.standing();
        if standing.changes == changes && standing.undoing(&self.party).is_none() {
            standing.stake.iter_mut().for_each(|stake| stake.checkpoint = stake.checkpoint.min(id));
        }
    }

    /// The client made this one, and now relies on its checkpoint.
    pub(super) fn note_rollback(&self, rollback: &Rollback) {
        self.standing().stake = Some(Stake { epoch: rollback.epoch, checkpoint: rollback.to });
    }

    /// Fails if the shards' rows do not belong together.
    pub(super) fn check_sound(&self) -> Result<()> {
        let standing = self.standing();
        if let Some((cause, _)) = &standing.loss {
            return Err(cause.clone());
        }
        let unchecked = standing.unchecked.clone();
        drop(standing);
        for (shard, start) in unchecked {
            self.check_restart(shard)?;
            let mut standing = self.standing();
            standing.checked.insert(shard, start);
            standing.unchecked.retain(|&other, &mut its| (other, its) != (shard, start));
        }
        Ok(())
    }

    /// Fails until the caller has been told of a rollback that undid the client's changes.
    pub(super) fn check_not_undone(&self) -> Result<()> {
        let Some(to) = self.standing().undoing(&self.party).map(|it| it.to) else { return Ok(()) };
        let place = if to == 0 { "no tables".into() } else { format!("checkpoint {to}") };
        Err(error!(
            LostUpdates,
            "another client has rolled the store back to {place}, which undid this client's changes since then. \
             This call changed nothing, and any gathered gradients are dropped. Put the rest of the model back \
             to match, or call again to go on from the rows as they are"
        ))
    }

    pub(super) fn check_consistent(&self) -> Result<()> {
        self.check_sound().and_then(|()| self.check_not_undone())
    }

    /// A shard that has started from an old copy of its directory cannot tell, but its tally is behind. While it
    /// has applied nothing, another can be ahead of it only by each session's last change.
    fn check_restart(&self, shard: usize) -> Result<()> {
        let (other, mut lane) = (usize::from(shard == 0), Lane::new(self));
        let mut glance =
            |at, if_just_started| match self.ask_one(&mut lane, at, &Ask::Glance { if_just_started }) {
                // A server of an earlier release does not know the request.
                Err(Error { status: Status::Unavailable, .. }) => Ok(None::<Held>),
                result => result,
            };
        let both = glance(other, false).and_then(|theirs| Ok(theirs.zip(glance(shard, true)?)));
        lane.end();
        self.loss().map_or(Ok(()), Err)?;
        if !both?.is_some_and(|both| Progress::new(Vec::from(<[Held; 2]>::from(both))).have_diverged()) {
            return Ok(());
        }
        let text = format!(
            "it has not had the same changes as shard {other}: one of the two was started from an old copy of its \
             directory, or lost a call; start it with its own, or connect with `recover` to go back to what \
             was last saved"
        );
        Err(self.note_loss(self.at(shard, error!(LostUpdates, "{text}"))))
    }

    /// Ends a loss that another client has mended.
    fn look_again(&self) -> Result<()> {
        let (mut lane, deadline) = (self.lane(), self.deadline());
        for shard in self.shards() {
            match lane.greet(self, shard, deadline) {
                Ok(greeting) if !greeting.has_lost_updates => {}
                Err(cause @ Error { status: Status::Interrupted, .. }) => return Err(cause),
                _ => return Ok(()),
            }
        }
        let mut standing = self.standing();
        let epoch = standing.epoch();
        standing.loss.take_if(|loss| loss.1 <= epoch);
        Ok(())
    }

    /// Makes one of the store's calls. If that meets a rollback which undid the client's changes, it catches up
    /// and says so. That is done here, where no table is locked.
    pub(super) fn call<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.loss().is_some() {
            self.look_again()?;
        }
        let result = body();
        if matches!(result, Err(Error { status: Status::LostUpdates, .. }))
            && self.loss().is_none()
            && let Err(notice) = self.check_not_undone()
        {
            self.reload_tables()?;
            self.standing().stake = None;
            return Err(notice);
        }
        result
    }
}

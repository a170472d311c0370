//! Checkpoints and rollbacks across all the shards.
//!
//! A checkpoint holds changes everywhere, lets through those that some shard has applied, and has each shard
//! write its part aside. It exists from when shard 0 lists it. The others follow then, or at the next lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, bail, error, interrupt, require};
use recore_engine::{
    Catalog, Checkpoint, Checkpoints, Description, Disk, Label, RecordKind, Shards, StoreBuilder,
};
use recore_transfer::Channel;

use super::Client;
use super::exchange::Exchange;
use super::lane::{self, Lane};
use super::progress::Progress;
use crate::wire::{self, Ask, Header, Kind, Numbers, Presence, Rollback, ShardStatus, malformed};

/// Before another try: after a broken connection, and after one that held up all changes in vain.
const PAUSES: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(1500));

/// All the shards' locks.
pub struct Locked<'a> {
    pub client: &'a Client,
    lane: &'a mut Lane,
    pub statuses: Vec<ShardStatus>,
}

impl Locked<'_> {
    pub fn ask<T: serde::de::DeserializeOwned>(
        &mut self,
        shards: std::ops::Range<usize>,
        ask: &Ask,
    ) -> Result<Vec<T>> {
        self.client.ask(self.lane, shards, ask, false)
    }

    pub fn all(&mut self, ask: &Ask) -> Result<()> {
        self.ask::<()>(self.client.shards(), ask).map(drop)
    }

    pub fn catalog(&self) -> Result<&Catalog> {
        self.statuses[0].catalog.as_ref().ok_or_else(|| malformed("status"))
    }

    /// The statuses are from before the shards followed shard 0, or were held.
    pub fn refresh(&mut self) -> Result<()> {
        self.ask(self.client.shards(), &Ask::Status).map(|statuses| self.statuses = statuses)
    }

    /// The head's first id, if no shard has changed since. Changes are held. A job's workers each save the same
    /// rows, and one's rollback to its own save must not count as undoing another's.
    fn unchanged_head(&mut self) -> Result<Option<u64>> {
        let is_unchanged = |locked: &Self| locked.statuses.iter().all(|it| !it.is_changed);
        if is_unchanged(self) {
            self.refresh()?;
        }
        Ok(self.catalog()?.head().filter(|_| is_unchanged(self)).map(Checkpoint::first_id))
    }

    pub fn follow(&mut self, leader: Catalog) -> Result<()> {
        self.ask::<()>(1..self.statuses.len(), &Ask::Follow { leader }).map(drop)
    }

    /// Has shard 0 change its list. That settles it, so the others' failure to follow is left to the next lock.
    fn lead(&mut self, ask: &Ask) -> Result<()> {
        let leader: Catalog = self.ask(0..1, ask)?.remove(0);
        self.client.head.fetch_max(leader.head.unwrap_or(0), Relaxed);
        _ = self.follow(leader);
        Ok(())
    }

    fn hold(&mut self) -> Result<Progress> {
        self.ask(self.client.shards(), &Ask::Hold).map(Progress::new)
    }

    /// Gives the changes that a cut must have on every shard. One that never will is reported once.
    fn hold_for_cut(&mut self) -> Result<Numbers> {
        let progress = self.hold()?;
        if !progress.is_torn() {
            return Ok(progress.on_the_way().map(|it| (it.session, it.number)).collect());
        }
        for (shard, owed) in progress.owed().into_iter().enumerate() {
            self.ask::<()>(
                shard..shard + 1,
                &Ask::Accept { gone: progress.abandoned(), tally: owed.wrapping_neg() },
            )?;
        }
        Err(error!(
            Incomplete,
            "a client or a server died, and left a call on only some shards, so no checkpoint was taken; roll the \
             store back to undo that, or checkpoint again to keep the rows as they are"
        ))
    }

    pub fn roll_back(&mut self, to: Option<&Checkpoint>) -> Result<()> {
        let mut undone = self.hold()?.numbers();
        undone.extend(self.client.unfinished_numbers());
        self.refresh()?;
        let id = to.map(|it| it.id);
        let is_there = |it: &ShardStatus| {
            !it.is_changed && !it.has_lost_updates && it.catalog.as_ref().is_some_and(|it| it.head == id)
        };
        let record = Rollback {
            // Every shard has greeted the client in its own epoch, or it would have refused the lock.
            epoch: self.client.epoch().saturating_add(1),
            to: to.map_or(0, Checkpoint::first_id),
            by: self.client.party.clone(),
            undid_nothing: self.statuses.iter().all(is_there),
        };
        self.all(&Ask::PrepareRollBack)?;
        // Shard 0 first, since the others follow its head.
        let roll_back = Ask::RollBack {
            uid: to.map(|it| it.uid.clone()),
            undone,
            record: self.client.has_epochs().then(|| record.clone()),
        };
        self.ask::<()>(0..1, &roll_back)?;
        self.ask::<()>(1..self.statuses.len(), &roll_back)?;
        self.client.unfinished.lock().unwrap().clear();
        self.client.note_rollback(&record);
        self.start_afresh();
        Ok(())
    }

    pub fn is_torn(&mut self) -> Result<bool> {
        let progress = self.hold()?;
        if !progress.is_torn() && progress.on_the_way().any(|it| it.presence == Presence::Away) {
            bail!(Pending, "a client has just gone, with a call on only some shards");
        }
        Ok(progress.is_torn())
    }

    pub fn start_afresh(&self) {
        self.client.start_afresh(self.statuses.iter().map(|it| it.incarnation).collect());
    }
}

impl Client {
    /// Runs `body` with every shard's lock and shard 0's list of checkpoints. A broken connection loses its
    /// lock, so then it all begins again, until the shards have failed it for a whole timeout.
    pub(super) fn locked<T>(&self, mut body: impl FnMut(&mut Locked) -> Result<T>) -> Result<T> {
        let (mut lane, mut deadline) = (self.lane(), None);
        loop {
            let started = Instant::now();
            let result = self.lock(&mut lane).and_then(|mut locked| {
                let result = body(&mut locked)?;
                locked.all(&Ask::Unlock).unwrap_or_else(|_| locked.lane.hang_up());
                Ok(result)
            });
            let Err(cause) = result else { return result };
            lane.hang_up();
            let deadline = *deadline.get_or_insert(started + self.timeout);
            let (resume, cause) = match cause {
                Error { status: Status::Disconnected, .. } => (Instant::now() + PAUSES.0, cause),
                Error { status: Status::Pending, message: text } => {
                    (Instant::now() + PAUSES.1, error!(Unavailable, "{text}"))
                }
                _ => return Err(cause),
            };
            if resume >= deadline {
                return Err(cause);
            }
            while Instant::now() < resume {
                thread::sleep(PAUSES.0);
                interrupt::check()?;
            }
        }
    }

    fn lock<'a>(&'a self, lane: &'a mut Lane) -> Result<Locked<'a>> {
        let mut locked = Locked { client: self, lane, statuses: Vec::new() };
        for shards in [0..1, 1..self.shards().len()] {
            let statuses = locked.ask(shards, &Ask::Lock)?;
            locked.statuses.extend(statuses);
        }
        // A damaged leader's list may lack checkpoints that its directory will have again, once that is mended.
        if self.check_can_take().is_ok() && locked.statuses[0].damage.is_none() {
            locked.follow(locked.catalog()?.clone())?;
        }
        Ok(locked)
    }

    pub(super) fn check_directories(&self) -> Result<()> {
        let without = self.greetings().iter().position(|it| !it.has_directory);
        require!(
            without.is_none(),
            "the server at {} keeps its rows in memory only; start every server with a directory to have checkpoints",
            self.options.servers[without.unwrap_or(0)]
        );
        Ok(())
    }

    pub(super) fn catalog(&self) -> Result<Catalog> {
        self.check_directories()?;
        self.ask_one::<ShardStatus>(&mut self.lane(), 0, &Ask::Status)?
            .catalog
            .ok_or_else(|| malformed("status"))
    }

    pub(super) fn take_checkpoint(&self, label: Label, begun: &mut dyn FnMut(Checkpoint)) -> Result<()> {
        self.check_can_take().and(self.check_consistent())?;
        self.check_finished().and_then(|()| self.send_rates())?;
        let (mut cut, changes) = (None, self.changes());
        self.locked(|locked| {
            let new = match &cut {
                Some(new) => Checkpoint::clone(new),
                None => {
                    self.check_consistent()?;
                    let mut new = Checkpoint::new(locked.catalog()?.next_id, label.clone());
                    let targets = locked.hold_for_cut()?;
                    new.same_as = locked.unchanged_head()?;
                    locked.all(&Ask::Cut { checkpoint: new.clone(), targets })?;
                    begun(new.clone());
                    cut.insert(new).clone()
                }
            };
            locked.all(&Ask::Await { uid: new.uid.clone() })?;
            locked.lead(&Ask::Commit { uid: new.uid.clone() })?;
            self.note_checkpoint(new.first_id(), changes);
            Ok(())
        })
    }

    pub(super) fn roll_back_to(&self, which: &str) -> Result<()> {
        self.check_can_take()?;
        self.locked(|locked| {
            let checkpoint = locked.catalog()?.find(which)?.clone();
            locked.all(&Ask::Verify { uid: checkpoint.uid.clone() })?;
            if locked.statuses[0].damage.is_some() {
                locked.follow(locked.catalog()?.clone())?;
            }
            locked.roll_back(Some(&checkpoint))
        })?;
        self.reload_tables()
    }

    /// Finishes the dropping of a table that a client left half done, so that its rows cannot come back.
    pub(super) fn drop_leftover(&self, name: &str) -> Result<()> {
        self.locked(|locked| {
            self.check_consistent().and_then(|()| locked.hold())?;
            match locked.ask::<Option<Description>>(0..1, &Ask::describe(name))?[..] {
                [None] => locked.all(&Ask::DropLeftover { table: name.into() }),
                _ => Ok(()),
            }
        })
    }

    pub(super) fn drop_listed(&self, which: &str) -> Result<()> {
        self.check_can_take()?;
        let uid = self.catalog()?.find(which)?.uid.clone();
        self.locked(|locked| locked.lead(&Ask::DropCheckpoint { uid: uid.clone() }))
    }

    pub(super) fn compact_shards(&self) -> Result<()> {
        self.check_can_take()?;
        if self.ask_all::<ShardStatus>(&mut self.lane(), &Ask::Status)?.iter().any(|it| it.is_changed) {
            self.take_checkpoint(Label::default(), &mut drop)?;
        }
        self.locked(|locked| locked.all(&Ask::Compact))
    }

    /// The rows come here, so no server is ever given a path.
    pub(super) fn download(&self, which: Option<&str>, disk: Arc<dyn Disk>) -> Result<()> {
        let catalog = self.catalog()?;
        let head =
            || catalog.head().cloned().ok_or_else(|| error!(NotFound, "the store has no checkpoint yet"));
        let checkpoint = which.map_or_else(head, |which| catalog.find(which).cloned())?;
        let (mut lane, mut assembly, uid) = (self.lane(), StoreBuilder::new(disk)?, &checkpoint.uid);
        for table in
            crate::reshard::join_tables(self.ask_all(&mut lane, &Ask::DescribeSaved { uid: uid.clone() })?)?
        {
            assembly.add_table(table.clone())?;
            for kind in RecordKind::ALL {
                let body = wire::to_json(&Ask::Export { uid: uid.clone(), table: table.name.clone(), kind });
                self.exchange(
                    &mut lane,
                    &mut Download { body, table: &table, kind, assembly: &mut assembly },
                )?;
            }
        }
        assembly.commit(&catalog, checkpoint, None)
    }
}

struct Download<'a> {
    body: Vec<u8>,
    table: &'a Description,
    kind: RecordKind,
    assembly: &'a mut StoreBuilder,
}

impl Exchange for Download<'_> {
    const IS_PATIENT: bool = true;

    fn check(&self, _: &Client, _: usize, _: bool) -> Result<()> {
        Ok(())
    }

    /// Records that came twice would damage the copy.
    fn reconnects(&self) -> bool {
        false
    }

    fn requests(&self, _: usize) -> usize {
        1
    }

    fn send(&mut self, _: usize, _: usize, channel: &mut Channel, deadline: Instant) -> Result<()> {
        lane::send(channel, Kind::Ask, &self.body, deadline)
    }

    fn take(&mut self, _: usize, _: usize, frame: &[u8]) -> Result<()> {
        let records = frame[Header::BYTES..].chunks_exact(self.kind.bytes(self.table));
        if !records.remainder().is_empty() {
            return Err(malformed("length"));
        }
        self.assembly.append(&self.table.name, self.kind, &records.collect::<Vec<_>>())
    }
}

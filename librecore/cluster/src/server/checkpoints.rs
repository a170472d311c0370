//! A shard's part in checkpoints and rollbacks, which the one client that has its lock leads.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::channel;
use std::sync::{Arc, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use recore_common::{Future, Result, bail, contain_panic, error, require, spawn};
use recore_engine::{Backend, Catalog, Checkpoint, Description, Mutation, RecordKind};

use super::shard::Shard;
use crate::wire::{Held, Numbers, Rollback, to_json};

/// How long all changes may be held up for one that has reached only other shards.
const CATCH_UP: Duration = Duration::from_millis(500);

/// How far one request may advance the ids of checkpoints, or the epoch. They only rise, so a longer leap could use them up.
const MAX_ID_LEAP: u64 = 1 << 32;

/// Dropping it ends whatever it had begun.
pub struct Lock<'a> {
    shard: &'a Arc<Shard>,
    pub steps: Steps,
    _turn: MutexGuard<'a, ()>,
}

/// How far the holder of the lock has got.
#[derive(Default)]
pub struct Steps {
    pub is_holding: bool,
    owes_rollback: bool,
    saving: Option<(JoinHandle<()>, Arc<Future>)>,
}

impl<'a> Lock<'a> {
    pub fn new(shard: &'a Arc<Shard>, turn: MutexGuard<'a, ()>) -> Self {
        Self { shard, steps: Steps::default(), _turn: turn }
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        self.shard.has_lost_updates.fetch_or(self.steps.owes_rollback, Relaxed);
        self.steps.release(self.shard);
        _ = self.steps.finish_saving();
    }
}

impl Steps {
    pub fn hold(&mut self, shard: &Shard) -> Result<Held> {
        self.finish_saving()?;
        // Its failures are the background thread's to report.
        _ = shard.store.directory().and_then(|it| it.compact_after_checkpoint());
        self.is_holding = true;
        Ok(shard.ledger.hold())
    }

    fn check_holding(&self) -> Result<()> {
        self.is_holding.then_some(()).ok_or_else(|| error!(Disconnected, "changes are not being held"))
    }

    fn release(&mut self, shard: &Shard) {
        if std::mem::take(&mut self.is_holding) {
            shard.ledger.release();
        }
    }

    pub fn cut(&mut self, shard: &Arc<Shard>, checkpoint: Checkpoint, targets: &Numbers) -> Result<()> {
        self.check_holding().and(shard.check_consistent())?;
        check_leap(&shard.catalog()?, checkpoint.id)?;
        if !shard.ledger.catch_up(targets, CATCH_UP) {
            self.release(shard);
            bail!(
                Pending,
                "a client's call has reached only some shards, and no checkpoint may hold half of it"
            );
        }
        let ((begun, instant), future) = (channel(), Arc::<Future>::default());
        let (saved, outcome) = (shard.clone(), future.clone());
        let save = move || outcome.complete(contain_panic(|| saved.stage(checkpoint, || _ = begun.send(()))));
        self.saving = Some((spawn("recore-save", save)?, future));
        let has_begun = instant.recv().is_ok();
        self.release(shard);
        if has_begun { Ok(()) } else { self.finish_saving() }
    }

    fn finish_saving(&mut self) -> Result<()> {
        self.saving.take().map_or(Ok(()), |(thread, future)| {
            _ = thread.join();
            future.wait(Duration::ZERO)
        })
    }

    pub fn await_saved(&mut self, shard: &Shard, uid: &str) -> Result<()> {
        self.finish_saving()?;
        let is_there = shard.catalog()?.all().any(|it| it.uid == uid);
        is_there.then_some(()).ok_or_else(|| {
            error!(Unavailable, "the checkpoint failed here, or a later one took its place; take another")
        })
    }

    pub fn accept(&self, shard: &Shard, gone: &[u64], tally: u64) -> Result<()> {
        self.check_holding().and_then(|()| shard.begin_change())?;
        shard.ledger.forget(gone);
        shard.ledger.set_tally(tally);
        Ok(())
    }

    pub fn drop_leftover(&self, shard: &Shard, table: &str) -> Result<()> {
        self.check_holding().and_then(|()| shard.begin_change())?;
        shard.store.apply(Mutation::DropTable(table)).map(drop)
    }

    pub fn prepare_rollback(&mut self, shard: &Shard) -> Result<()> {
        self.check_holding()?;
        shard.note_unsaved().map(|()| self.owes_rollback = true)
    }

    pub fn roll_back(
        &mut self,
        shard: &Shard,
        uid: Option<&str>,
        undone: &Numbers,
        record: Option<Rollback>,
    ) -> Result<()> {
        self.check_holding()?;
        let epochs = shard.epoch() + 1..=shard.epoch() + MAX_ID_LEAP;
        let is_possible = |it: &Rollback| epochs.contains(&it.epoch) && it.by.len() <= 255;
        require!(record.as_ref().is_none_or(is_possible), "the rollback's record is impossible");
        // First, so that a greeting which has the new epoch also has the undone changes.
        shard.ledger.undo(undone);
        shard.roll_back(uid, record)?;
        self.owes_rollback = false;
        Ok(())
    }
}

fn check_leap(catalog: &Catalog, id: u64) -> Result<()> {
    let next = catalog.next_id;
    require!(id <= next + MAX_ID_LEAP, "checkpoint {id} is too far past {next}, the next one here");
    Ok(())
}

/// This is the instant at which a checkpoint of all the shards comes to exist.
pub fn commit(shard: &Shard, uid: &str) -> Result<Catalog> {
    shard.relist(|catalog| {
        match catalog.prepared.iter().position(|it| it.uid == uid).map(|at| catalog.prepared.remove(at)) {
            Some(staged) => catalog.put(staged),
            None => _ = catalog.find(uid)?,
        }
        Ok(())
    })?;
    shard.listed()
}

pub fn restage(shard: &Shard, from: Option<&str>, new: Checkpoint, tables: Vec<Description>) -> Result<()> {
    check_leap(&shard.catalog()?, new.id)?;
    shard.store.directory()?.derive(from, new, tables, shard.setting_aside())
}

pub fn keep(shard: &Shard, uid: &str) -> Result<Catalog> {
    shard.relist(|catalog| catalog.list_prepared(uid))?;
    shard.listed()
}

/// A shard that lacks the leader's head keeps its own list, so that it can be rolled back to one that both have.
pub fn follow(shard: &Shard, leader: &Catalog) -> Result<()> {
    let mut catalog = shard.catalog()?;
    check_leap(&catalog, leader.next_id)?;
    let before = to_json(&catalog);
    if let Some(head) = leader.head().filter(|head| catalog.all().all(|own| own.uid != head.uid)) {
        return shard.note_missing_head(head, leader.next_id);
    }
    catalog.follow(leader)?;
    if to_json(&catalog) == before { Ok(()) } else { shard.relist(|catalog| catalog.follow(leader)) }
}

/// Dropping one that has gone already succeeds.
pub fn drop_checkpoint(shard: &Shard, uid: &str) -> Result<Catalog> {
    if shard.catalog()?.checkpoints.iter().any(|it| it.uid == uid) {
        shard.store.checkpoints()?.remove(uid)?;
    }
    shard.listed()
}

/// So that no shard begins a rollback that another cannot make.
pub fn verify(shard: &Shard, uid: &str) -> Result<()> {
    if shard.catalog()?.all().all(|it| it.uid != uid) {
        bail!(Damaged, "its directory lacks that checkpoint; roll the store back to another");
    }
    let snapshot = shard.store.directory()?.reader(Some(uid))?;
    let mut all = snapshot.tables().flat_map(|table| RecordKind::ALL.map(|kind| (table, kind)));
    all.try_for_each(|(table, kind)| table.records(kind, |_| Ok(())))
}

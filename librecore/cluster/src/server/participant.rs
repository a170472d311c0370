//! A shard's side of the two-phase commit of checkpoints and rollbacks. The client with its lock coordinates.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread::JoinHandle;
use std::time::Duration;

use recore_common::{Future, Result, bail, contain_panic, error, require, spawn};
use recore_engine::{Backend, Catalog, Checkpoint, Description, Mutation, PartitionSet, SavedImport};

use super::shard::Shard;
use crate::metadata;
use crate::wire::{Records, Rollback, Sequences, ShardProgress};

/// How long all mutations may be paused for one that has reached only other shards.
const CATCH_UP: Duration = Duration::from_millis(500);

/// How far one request may advance the checkpoint ids or the epoch. They only rise, so more could exhaust them.
const MAX_ID_LEAP: u64 = 1 << 32;

/// Dropping it ends whatever it had begun.
pub struct Participant<'a> {
    shard: &'a Arc<Shard>,
    is_paused: bool,
    is_rollback_prepared: bool,
    saving: Option<(JoinHandle<()>, Arc<Future>)>,
    restored: Option<SavedImport>,
}

impl Drop for Participant<'_> {
    fn drop(&mut self) {
        if self.is_rollback_prepared {
            self.shard.set_lost_updates();
        }
        self.resume();
        _ = self.finish_saving();
    }
}

impl<'a> Participant<'a> {
    pub fn new(shard: &'a Arc<Shard>) -> Self {
        Self { shard, is_paused: false, is_rollback_prepared: false, saving: None, restored: None }
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn pause(&mut self) -> Result<ShardProgress> {
        self.finish_saving()?;
        _ = self.shard.store.directory().and_then(|it| it.prepare_snapshot());
        self.is_paused = true;
        Ok(self.shard.sequencer.pause())
    }

    fn check_paused(&self) -> Result<()> {
        self.is_paused.then_some(()).ok_or_else(|| error!(Disconnected, "mutations are not paused"))
    }

    fn resume(&mut self) {
        if std::mem::take(&mut self.is_paused) {
            self.shard.sequencer.resume();
        }
    }

    pub fn snapshot(&mut self, checkpoint: Checkpoint, targets: &Sequences, lsn: u64) -> Result<()> {
        self.check_paused().and(self.shard.check_consistent())?;
        check_leap(&self.shard.catalog()?, checkpoint.id)?;
        if !self.shard.sequencer.catch_up(targets, lsn, CATCH_UP) {
            self.resume();
            bail!(
                Pending,
                "a client's call has reached only some shards, and no checkpoint may hold half of it"
            );
        }
        let ((begun, snapshot_taken), future) = (channel(), Arc::<Future>::default());
        let (shard, outcome) = (self.shard.clone(), future.clone());
        let save =
            move || outcome.complete(contain_panic(|| shard.prepare(checkpoint, || _ = begun.send(()))));
        self.saving = Some((spawn("recore-save", save)?, future));
        let has_begun = snapshot_taken.recv().is_ok();
        self.resume();
        if has_begun { Ok(()) } else { self.finish_saving() }
    }

    fn finish_saving(&mut self) -> Result<()> {
        let Some((thread, future)) = self.saving.take() else { return Ok(()) };
        _ = thread.join();
        future.wait(Duration::ZERO)
    }

    pub fn await_prepared(&mut self, uid: &str, time: Option<f64>) -> Result<()> {
        self.finish_saving()?;
        if self.shard.catalog()?.all().all(|it| it.uid != uid || time.is_some_and(|time| time != it.time)) {
            bail!(Unavailable, "the checkpoint failed here, or a later one took its place; take another");
        }
        Ok(())
    }

    pub fn save(&self) -> Result<()> {
        self.check_paused().and(self.shard.check_consistent()).and_then(|()| self.shard.save())
    }

    /// On shard 0, this is the commit point of the whole store's checkpoint.
    pub fn commit(&self, uid: &str) -> Result<Catalog> {
        self.shard.edit_checkpoints(|catalog| {
            match catalog.prepared.iter().position(|it| it.uid == uid).map(|at| catalog.prepared.remove(at)) {
                Some(prepared) => catalog.put(prepared),
                None => _ = catalog.find(uid)?,
            }
            Ok(())
        })?;
        self.shard.committed()
    }

    pub fn prepare_copy(&self, from: Option<&str>, new: Checkpoint, tables: Vec<Description>) -> Result<()> {
        check_leap(&self.shard.catalog()?, new.id)?;
        self.shard.store.directory()?.derive(from, new, tables, self.shard.replace_prepared())
    }

    pub fn keep(&self, uid: &str) -> Result<Catalog> {
        self.shard.edit_checkpoints(|catalog| catalog.list_prepared(uid))?;
        self.shard.committed()
    }

    pub fn follow(&self, leader: &Catalog) -> Result<()> {
        check_leap(&self.shard.catalog()?, leader.next_id).and_then(|()| self.shard.follow(leader))
    }

    pub fn restore(&mut self, body: &[u8]) -> Result<()> {
        let (Records { table, kind, records }, directory) =
            (Records::parse(body)?, self.shard.store.directory()?);
        self.restored.get_or_insert_with(|| directory.begin_import(1)).append(&table, kind, &records)
    }

    pub fn finish_restore(&mut self, uid: String) -> Result<()> {
        let is_prepared = self.shard.catalog()?.prepared.last().is_some_and(|it| it.uid == uid);
        require!(is_prepared, "only the checkpoint that was prepared last takes records");
        let Some(restored) = self.restored.take() else { return Ok(()) };
        self.shard.store.directory()?.replace_saved(&[uid], PartitionSet::default(), &restored)
    }

    /// Dropping one that has gone already succeeds.
    pub fn drop_checkpoint(&self, uid: &str) -> Result<Catalog> {
        if let Some(checkpoint) = self.shard.catalog()?.checkpoints.iter().find(|it| it.uid == uid) {
            self.shard.store.checkpoints()?.remove(uid)?;
            tracing::warn!(checkpoint = checkpoint.id, "dropped a checkpoint");
        }
        self.shard.committed()
    }

    pub fn accept(&self, gone: &[u64], digest: u64) -> Result<()> {
        self.check_paused().and_then(|()| self.shard.begin_mutation())?;
        self.shard.sequencer.sessions(|sessions| gone.iter().for_each(|&id| _ = sessions.forget(id)));
        self.shard.sequencer.sessions(|sessions| sessions.set_digest(digest));
        self.shard.note_snapshot()
    }

    pub fn drop_leftover(&self, table: &str) -> Result<()> {
        self.check_paused().and_then(|()| self.shard.begin_mutation())?;
        self.shard
            .transact(&[], || self.shard.store.apply(Mutation::DropTable(table)).map(|it| it.count))
            .map(drop)
    }

    /// So that no shard begins a rollback that another cannot make.
    pub fn verify(&self, uid: &str) -> Result<()> {
        if self.shard.catalog()?.all().all(|it| it.uid != uid) {
            bail!(Damaged, "its directory lacks that checkpoint; roll the store back to another");
        }
        let reader = self.shard.store.directory()?.reader(Some(uid))?;
        if self.shard.meta().cluster.is_some() {
            let fits = |it: &Description| metadata::check_fits_cluster(&it.name, &it.schema.settings);
            reader.descriptions().iter().try_for_each(fits)?;
        }
        metadata::verify(&reader)
    }

    pub fn prepare_rollback(&mut self) -> Result<()> {
        self.check_paused()?;
        self.shard.mark_unsaved(false).map(|()| self.is_rollback_prepared = true)
    }

    pub fn roll_back(
        &mut self,
        uid: Option<&str>,
        undone: &Sequences,
        record: Option<Rollback>,
    ) -> Result<()> {
        self.check_paused()?;
        let epochs = self.shard.epoch() + 1..=self.shard.epoch() + MAX_ID_LEAP;
        let is_valid = |it: &Rollback| epochs.contains(&it.epoch) && it.by.len() <= 255;
        require!(record.as_ref().is_none_or(is_valid), "the rollback's record is impossible");
        // First, so that a `HelloReply` with the new epoch also has the undone mutations.
        self.shard.sequencer.undo(undone);
        self.shard.roll_back(uid, record).map(|()| self.is_rollback_prepared = false)
    }
}

fn check_leap(catalog: &Catalog, id: u64) -> Result<()> {
    let next = catalog.next_id;
    require!(id <= next + MAX_ID_LEAP, "checkpoint {id} is too far past {next}, the next one here");
    Ok(())
}

//! A server's store, and what it must remember in order to know, after a restart, whether it lost anything.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Status, error, require};
use recore_engine::{
    Backend, Catalog, ChangePosition, Changes, Checkpoint, Cursor, Engine, JsonObject, Mutation, PARTITIONS,
    PartitionSet, TableHandle,
};

use super::notes::Note;
use super::request::MutationRequest;
use super::sequencer::Sequencer;
use super::watchers::Watchers;
use super::writers::Writers;
use crate::metadata::ShardMeta;
use crate::wire::{
    KeyPage, MAX_ROLLBACKS, MutationResult, PartitionResults, Rollback, ShardStatus, ShutdownSave,
    epoch_after, lost_updates, to_json,
};

/// A scan gets about this many keys at a time.
const PAGE_KEYS: usize = 16 * 1024;

pub struct Shard {
    pub(super) store: Engine,
    pub(super) sequencer: Arc<Sequencer>,
    pub(super) writers: Arc<Writers>,
    pub(super) watchers: Watchers,
    pub(super) has_directory: bool,
    pub(super) has_log: bool,
    /// Held by the one connection that may change the catalog, or for a save of the log.
    pub(super) catalog_lock: Arc<Mutex<()>>,
    /// As `HelloReply::start`.
    pub(super) start: Option<u64>,
    pub(super) has_lost_updates: AtomicBool,
    /// If those are the rows of a save or a log that cannot be read, why.
    pub(super) damage: Mutex<Option<String>>,
    pub(super) epoch: AtomicU64,
    /// Held while the catalog is changed, so that the two agree.
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub meta: ShardMeta,
    /// How many mutations have begun, less those that proved to change nothing.
    pub mutations: u64,
    /// How many of them its head or its shutdown save holds.
    pub saved_mutations: u64,
    /// The uid of the checkpoint with the last snapshot, and `mutations` at that snapshot.
    pub snapshot: Option<(String, u64)>,
    pub is_closed: bool,
}

impl Shard {
    pub fn catalog(&self) -> Result<Catalog> {
        self.store.checkpoints()?.catalog()
    }

    pub fn table(&self, name: &str) -> Result<Arc<TableHandle>> {
        self.store.tables().get(name).ok_or_else(|| error!(NotFound, "table {name:?} was dropped"))
    }

    pub fn changes(&self, asked: &[(String, Vec<ChangePosition>)], lists_keys: bool) -> Result<Vec<Changes>> {
        self.check_consistent()?;
        let tables = asked.iter().map(|(name, _)| self.table(name)).collect::<Result<Vec<_>>>()?;
        let asked = Vec::from_iter(tables.iter().zip(asked).map(|(table, (_, from))| (&**table, &from[..])));
        self.store.changes(&asked, lists_keys)
    }

    pub fn check_consistent(&self) -> Result<()> {
        let has_lost_updates = self.has_lost_updates.load(Relaxed);
        if has_lost_updates { self.check_undamaged().and(Err(lost_updates())) } else { Ok(()) }
    }

    pub fn set_lost_updates(&self) {
        self.has_lost_updates.store(true, Relaxed);
    }

    pub fn damage(&self) -> Option<String> {
        self.damage.lock().unwrap().clone()
    }

    pub fn check_undamaged(&self) -> Result<()> {
        self.damage().map_or(Ok(()), |text| Err(Error::new(Status::Damaged, text)))
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }

    /// Closes a connection from before a rollback. Its client learns of that from the next `HelloReply`.
    pub fn check_epoch(&self, epoch: u64) -> Result<()> {
        (epoch == self.epoch()).then_some(()).ok_or_else(|| error!(Disconnected, "the store was rolled back"))
    }

    /// Without the sessions and writers.
    pub fn meta(&self) -> ShardMeta {
        let meta = &self.state.lock().unwrap().meta;
        ShardMeta {
            members: meta.members.clone(),
            shutdown_save: meta.shutdown_save.clone(),
            head: meta.head.clone(),
            rollbacks: meta.rollbacks.clone(),
            cluster: meta.cluster.clone(),
            sessions: [].into(),
            writers: [].into(),
            ..*meta
        }
    }

    pub fn index(&self) -> usize {
        self.state.lock().unwrap().meta.shard_id().index
    }

    /// The catalog, without the prepared checkpoints and the shard's metadata.
    pub fn committed(&self) -> Result<Catalog> {
        let mut catalog = self.catalog()?;
        (catalog.prepared, catalog.shard) = (Vec::new(), None);
        Ok(catalog)
    }

    fn head_id(&self) -> Option<u64> {
        self.catalog().ok()?.head
    }

    /// As in a `HelloReply`.
    pub fn head_and_latest(&self) -> (u64, u64) {
        let (Ok(catalog), shutdown_save) = (self.catalog(), self.meta().shutdown_save) else { return (0, 0) };
        let prepared = catalog.prepared.iter().filter(|it| Some(&it.uid) != shutdown_save.as_ref());
        let latest = prepared.map(|it| it.id).fold(catalog.next_id.saturating_sub(1), u64::max);
        (catalog.head.unwrap_or(0), latest)
    }

    pub fn status(&self) -> ShardStatus {
        let meta = self.meta();
        ShardStatus {
            catalog: self.committed().ok(),
            incarnation: meta.incarnation,
            has_lost_updates: self.has_lost_updates.load(Relaxed),
            is_changed: meta.has_unsaved_changes || meta.shutdown_save.is_some(),
            has_logged_changes: meta.has_logged_changes() && self.check_consistent().is_ok(),
            damage: self.damage(),
            shutdown_save: meta.shutdown_save.map(|uid| ShutdownSave { uid, digest: meta.digest }),
        }
    }

    pub fn stats(&self) -> Result<JsonObject> {
        let (mut stats, meta) = (self.store.stats()?, self.meta());
        stats.entry("changed").and_modify(|changed| *changed = self.status().is_changed.into());
        stats.insert("store".into(), format!("{:016x}", meta.id).into());
        stats.insert("shard".into(), (!meta.members.is_empty()).then(|| meta.shard_id().index).into());
        stats.extend(self.damage().map(|text| ("background_error".into(), text.into())));
        Ok(stats)
    }

    /// Changes the metadata and any catalog together, or neither.
    pub(super) fn edit(
        &self,
        state: &mut State,
        edit: impl FnOnce(&mut ShardMeta, Option<&mut Catalog>) -> Result<()>,
    ) -> Result<()> {
        let mut meta = state.meta.clone();
        match self.has_directory {
            false => edit(&mut meta, None)?,
            true => self.store.directory()?.edit_catalog(|catalog| {
                edit(&mut meta, Some(catalog))?;
                if self.damage().is_none() {
                    meta.head = catalog.head().map(|head| head.uid.clone());
                }
                catalog.shard = Some(meta.to_entry());
                Ok(())
            })?,
        }
        self.store.set_shard(meta.shard_id());
        state.meta = meta;
        Ok(())
    }

    pub(super) fn edit_meta(&self, state: &mut State, edit: impl FnOnce(&mut ShardMeta)) -> Result<()> {
        self.edit(state, |meta, _| {
            edit(meta);
            Ok(())
        })
    }

    pub fn join(&self, members: Vec<u64>) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        let is_valid = members.contains(&state.meta.id) && members.len() <= PARTITIONS;
        require!(is_valid, "the list of servers is impossible");
        let is_free = state.meta.members.is_empty() || state.meta.members == members;
        require!(is_free, "another client has just made this server part of another store");
        self.edit_meta(&mut state, |meta| meta.members = members)
    }

    pub(super) fn digest(&self) -> u64 {
        self.sequencer.sessions(|it| it.digest())
    }

    pub fn check_joined(&self) -> Result<()> {
        require!(!self.state.lock().unwrap().meta.members.is_empty(), "the server is part of no store yet");
        Ok(())
    }

    /// Comes before every mutation. The first after a checkpoint waits for the disk.
    pub fn begin_mutation(&self) -> Result<()> {
        self.check_consistent()?;
        self.mark_unsaved(self.has_log)
    }

    /// Logs what `run` changes as one transaction, with its result for each of the requests.
    pub fn transact(&self, requests: &[MutationRequest], run: impl FnOnce() -> Result<u64>) -> Result<u64> {
        self.store.transact(run, |result| {
            let writers = self.writers.take_unlogged();
            if requests.is_empty() || !result.is_final() {
                return Vec::new();
            }
            let requests = requests.iter().map(|it| (it.session, it.sequence, it.attempt)).collect();
            to_json(&Note::Finished {
                requests,
                result: result.clone(),
                writers,
                lsn: None,
                partitions: Vec::new(),
            })
        })
    }

    /// As `transact`, for a cluster. It fails if the mutation has changed nothing for a reason that only this server may have.
    pub fn transact_in_order(
        &self,
        requests: &[MutationRequest],
        lsn: u64,
        run: impl FnOnce(&mut PartitionResults) -> Result<u64>,
    ) -> Result<(Result<u64>, PartitionResults)> {
        // Every member skips one that was sent before a rollback.
        let is_skipped = |result: &Result<u64>| result.status() == Status::Disconnected;
        let partitions = RefCell::default();
        let note = |result: &Result<u64>| {
            let writers = self.writers.take_unlogged();
            if !result.is_final() && !is_skipped(result) {
                return Vec::new();
            }
            let requests = requests
                .iter()
                .filter(|_| !is_skipped(result))
                .map(|it| (it.session, it.sequence, it.attempt));
            let (requests, partitions) = (requests.collect(), Vec::clone(&partitions.borrow()));
            to_json(&Note::Finished { requests, result: result.clone(), writers, lsn: Some(lsn), partitions })
        };
        let result = self.store.transact(|| run(&mut partitions.borrow_mut()), note);
        if !result.is_final() && !is_skipped(&result) {
            result.clone()?;
        }
        Ok((result, partitions.take()))
    }

    /// Adopts the leader's list of checkpoints. A shard that lacks its head keeps its own list, so that it can roll back to one
    /// that both have.
    pub fn follow(&self, leader: &Catalog) -> Result<()> {
        let mut catalog = self.catalog()?;
        let before = to_json(&catalog);
        if let Some(head) = leader.head().filter(|head| catalog.all().all(|own| own.uid != head.uid)) {
            return self.record_missing_head(head, leader.next_id);
        }
        catalog.follow(leader)?;
        if to_json(&catalog) == before { Ok(()) } else { self.edit_checkpoints(|it| it.follow(leader)) }
    }

    /// A page of keys, or as many as a moment's search finds of `only` some partitions.
    pub fn list_keys(&self, name: &str, from: Cursor, only: Option<PartitionSet>) -> Result<KeyPage> {
        self.check_consistent()?;
        let (table, mut page) = (self.table(name)?, KeyPage { keys: Vec::new(), next: Some(from) });
        let (mut listed, mut searched) = (Vec::new(), 0);
        while let Some(from) = page.next.filter(|_| page.keys.len() < PAGE_KEYS && searched < 16 * PAGE_KEYS)
        {
            page.next = self.store.list_keys(&table, from, &mut listed)?;
            searched += listed.len();
            page.keys.extend(listed.drain(..).filter(|&key| only.is_none_or(|it| it.has_key(key))));
        }
        Ok(page)
    }

    /// For a mutation that has no session, and goes to no other shard.
    pub fn run_unsequenced(&self, run: impl FnOnce() -> Result<()>) -> Result<()> {
        self.sequencer.run_unsequenced(|| self.transact(&[], || run().map(|()| 0)).map(drop))
    }

    /// A shard that has lost updates leaves its log as it is.
    pub fn note(&self, note: Note) -> Result<()> {
        let logs = self.has_log && self.check_consistent().is_ok();
        if logs { self.store.directory()?.log().note(|| to_json(&note)) } else { Ok(()) }
    }

    /// For when the sessions have been changed otherwise than by a mutation. Mutations are paused.
    pub fn note_snapshot(&self) -> Result<()> {
        let Ok(log) = self.store.directory().map(|it| it.log()) else { return Ok(()) };
        log.note(|| to_json(&Note::snapshot(&self.sequencer, &self.writers))).and_then(|()| log.sync())
    }

    /// Takes back a `begin_mutation` that proved to change nothing. No snapshot may have come in between.
    pub fn cancel_mutation(&self) {
        self.state.lock().unwrap().mutations -= 1;
    }

    /// Comes after a call that may have changed nothing. If the files hold every mutation, a crash now loses none,
    /// and the digest, which counts such calls too, must outlast it. A failure here only errs on the safe side.
    pub fn sync_digest_if_saved(&self) {
        let mut state = self.state.lock().unwrap();
        if state.mutations != state.saved_mutations || self.has_lost_updates.load(Relaxed) {
            return;
        }
        let digest = self.digest();
        if state.meta.has_unsaved_changes || state.meta.digest != digest {
            _ = self.edit_meta(&mut state, |meta| {
                (meta.has_unsaved_changes, meta.digest, meta.sessions) = (false, digest, [].into());
            });
        }
    }

    /// Unless what comes `is_logged`, a crash from now on loses updates.
    pub fn mark_unsaved(&self, is_logged: bool) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        state.mutations += 1;
        if state.meta.has_unsaved_changes && state.meta.is_logged == is_logged {
            return Ok(());
        }
        // The log then starts from the shutdown save, and keeps it for only as long as it needs it.
        let hands_over = is_logged && state.meta.shutdown_save.is_some();
        if is_logged {
            self.store.directory()?.log().start()?;
        }
        state.mutations += u64::from(hands_over);
        self.edit(&mut state, |meta, catalog| {
            (meta.has_unsaved_changes, meta.is_logged, meta.sessions) = (true, is_logged, [].into());
            catalog.into_iter().filter(|_| hands_over).for_each(|catalog| drop_shutdown_save(meta, catalog));
            Ok(())
        })
    }

    /// Writes a checkpoint, and records it as prepared. The caller keeps mutations paused until `begun`.
    pub fn prepare(&self, checkpoint: Checkpoint, begun: impl FnOnce()) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        state.snapshot = Some((checkpoint.uid.clone(), state.mutations));
        drop(state);
        self.store.directory()?.take_as(checkpoint, begun, self.replace_prepared())
    }

    /// Makes a checkpoint the only prepared one, apart from the shutdown save.
    pub fn replace_prepared(&self) -> impl FnOnce(&mut Catalog, Checkpoint) {
        let shutdown_save = self.meta().shutdown_save;
        move |catalog, new| {
            catalog.prepared.retain(|it| Some(&it.uid) == shutdown_save.as_ref());
            catalog.prepared.push(new);
        }
    }

    /// Changes the list of checkpoints. If the last snapshot becomes the head, the mutations before it are saved.
    pub fn edit_checkpoints(&self, edit: impl FnOnce(&mut Catalog) -> Result<()>) -> Result<()> {
        self.store.checkpoints()?.check_can_take()?;
        let mut state = self.state.lock().unwrap();
        let (mut snapshot, mutations) = (state.snapshot.clone(), state.mutations);
        self.edit(&mut state, |meta, catalog| {
            let catalog = catalog.expect("it has a directory");
            // It may be from before a crash, so only its position shows that it is newer than the shutdown save.
            let newest = catalog.prepared.last().map(|it| it.uid.clone());
            edit(catalog)?;
            let head = catalog.head().map(|it| it.uid.clone());
            snapshot.take_if(|(uid, _)| head.as_ref() != Some(uid));
            if snapshot.is_some() || head.is_some() && head == newest {
                drop_shutdown_save(meta, catalog);
            }
            if let Some((_, at_snapshot)) = snapshot {
                (meta.has_unsaved_changes, meta.digest) = (mutations != at_snapshot, self.digest());
            }
            Ok(())
        })?;
        if let Some((uid, at_snapshot)) = snapshot {
            (state.snapshot, state.saved_mutations) = (None, at_snapshot);
            tracing::info!(uid, "took a checkpoint");
        }
        Ok(())
    }

    /// The catalog lacks the store's head. Unless the rows come from a later save, they are not the store's.
    fn record_missing_head(&self, head: &Checkpoint, next_id: u64) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.meta.shutdown_save.is_none() && !state.meta.has_logged_changes() {
            let cause = format!("its directory lacks checkpoint {}, the store's head", head.id);
            self.damage.lock().unwrap().get_or_insert(describe_damage(&cause));
            self.set_lost_updates();
        }
        self.edit(&mut state, |meta, catalog| {
            catalog.into_iter().for_each(|catalog| catalog.next_id = catalog.next_id.max(next_id));
            meta.head = Some(head.uid.clone());
            Ok(())
        })
    }

    pub fn drop_tables(&self) -> Result<u64> {
        let drop_table = |it: &Arc<TableHandle>| self.store.apply(Mutation::DropTable(it.name()));
        self.store.tables().all().iter().map(|it| Ok(drop_table(it)?.count)).sum()
    }

    /// To that checkpoint, or else to an empty store. The caller has paused mutations.
    pub fn roll_back(&self, uid: Option<&str>, record: Option<Rollback>) -> Result<()> {
        match uid {
            Some(uid) => self.store.checkpoints()?.roll_back(uid)?,
            None => {
                let ShardMeta { head, shutdown_save, .. } = self.meta();
                require!(
                    head.or(shutdown_save).is_none(),
                    "the server has saved rows, which that would delete; recover with a client of its own release"
                );
                self.transact(&[], || self.drop_tables())?;
                self.store.directory().map_or(Ok(()), |directory| directory.clear_log())?
            }
        }
        self.sequencer.sessions(|it| it.set_digest(0));
        self.note_snapshot()?;
        let mut state = self.state.lock().unwrap();
        state.snapshot = None;
        self.edit(&mut state, |meta, catalog| {
            // A checkpoint that was prepared before must not be committed now.
            catalog.into_iter().for_each(|catalog| catalog.prepared.clear());
            (meta.has_unsaved_changes, meta.shutdown_save, meta.digest) = (false, None, 0);
            meta.head = uid.map(Into::into);
            meta.rollbacks.extend(record);
            meta.rollbacks.drain(..meta.rollbacks.len().saturating_sub(MAX_ROLLBACKS));
            Ok(())
        })?;
        tracing::warn!(checkpoint = self.head_id(), "rolled back");
        state.saved_mutations = state.mutations;
        self.begin_epoch(&state);
        Ok(())
    }

    /// Its rows are the store's again.
    pub(super) fn begin_epoch(&self, state: &State) {
        self.epoch.store(epoch_after(&state.meta.rollbacks), Relaxed);
        *self.damage.lock().unwrap() = None;
        self.has_lost_updates.store(false, Relaxed);
        self.watchers.close_all();
    }
}

pub(super) fn describe_damage(cause: &str) -> String {
    format!("the server serves no row until the store is rolled back to an intact checkpoint: {cause}")
}

pub(super) fn drop_shutdown_save(meta: &mut ShardMeta, catalog: &mut Catalog) {
    let shutdown_save = meta.shutdown_save.take();
    catalog.prepared.retain(|it| Some(&it.uid) != shutdown_save.as_ref());
}

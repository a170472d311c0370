//! A server's store, and what it must remember in order to know, after a restart, whether it lost anything.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Status, Workers, error, random, require};
use recore_engine::{
    Backend, Catalog, ChangePosition, Changes, Checkpoint, CheckpointReader, Engine, JsonObject, Label,
    LocalDisk, Mutation, Options, PARTITIONS, TableHandle,
};

use super::sequencer::{Sequencer, SessionTable};
use super::watchers::Watchers;
use super::writers::Writers;
use crate::metadata::ShardMeta;
use crate::wire::{MAX_ROLLBACKS, Rollback, ShardStatus, ShutdownSave, epoch_after, lost_updates};

pub struct Shard {
    pub(super) store: Engine,
    pub(super) sequencer: Sequencer,
    pub(super) writers: Writers,
    pub(super) watchers: Watchers,
    pub(super) has_directory: bool,
    /// Held by the one connection that may change the catalog.
    pub(super) catalog_lock: Mutex<()>,
    /// As `HelloReply::start`.
    pub(super) start: Option<u64>,
    has_lost_updates: AtomicBool,
    /// If those are the rows of a save that cannot be read, why.
    damage: Mutex<Option<String>>,
    epoch: AtomicU64,
    /// Held while the catalog is changed, so that the two agree.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    meta: ShardMeta,
    /// How many mutations have begun, less those that proved to change nothing.
    mutations: u64,
    /// How many of them its files hold.
    saved_mutations: u64,
    /// The uid of the checkpoint with the last snapshot, and `mutations` at that snapshot.
    snapshot: Option<(String, u64)>,
    is_closed: bool,
}

impl Shard {
    pub fn open(mut options: Options) -> Result<Self> {
        let catalog = match options.path.as_ref().map(|path| CheckpointReader::list(LocalDisk::new(path))) {
            None | Some(Err(Error { status: Status::NotFound, .. })) => None,
            Some(catalog) => Some(catalog?),
        };
        let mut meta = catalog.as_ref().map_or(Ok(None), ShardMeta::of)?.unwrap_or_else(ShardMeta::new);
        let is_listed = |uid: &String| catalog.iter().flat_map(Catalog::all).any(|it| it.uid == *uid);
        // A repair may have taken it out.
        meta.has_unsaved_changes |= meta.shutdown_save.take_if(|uid| !is_listed(uid)).is_some();
        if meta.has_unsaved_changes {
            meta.incarnation = random();
            meta.sessions.clear();
        }
        if meta.members.is_empty() && catalog.as_ref().is_some_and(|it| it.head.is_some()) {
            meta.members = vec![meta.id];
        }
        (options.checkpoint, options.as_shard) = (meta.shutdown_save.clone().map(Into::into), true);
        // The others keep whatever shard 0 lists.
        options.keep.take_if(|_| meta.shard_id().index > 0);
        let workers = Arc::new(Workers::new(options.threads())?);
        let opened = match &meta.head {
            // A lone shard's directory may have gone on as an embedded store.
            Some(uid) if meta.members.len() > 1 && meta.shutdown_save.is_none() && !is_listed(uid) => {
                Err(error!(Damaged, "its directory lacks the store's head"))
            }
            _ => Engine::open(&options, workers.clone()),
        };
        let (store, damage) = match opened {
            Err(Error { status: Status::Damaged, message: cause }) => {
                // A smaller `keep` must not end the checkpoints that it may have to go back to.
                (options.checkpoint, options.keep, options.loads_nothing) = (None, None, true);
                (Engine::open(&options, workers)?, Some(describe_damage(&cause)))
            }
            store => (store?, None),
        };
        let shard = Self {
            store,
            sequencer: Sequencer::new(SessionTable::new(meta.sessions.clone(), meta.digest)),
            writers: Writers::new(meta.writers.clone()),
            watchers: Watchers::default(),
            has_directory: options.path.is_some(),
            catalog_lock: Mutex::default(),
            has_lost_updates: (meta.has_unsaved_changes || damage.is_some()).into(),
            damage: damage.into(),
            start: (meta.members.len() > 1).then(random),
            epoch: epoch_after(&meta.rollbacks).into(),
            state: Mutex::new(State { meta, ..State::default() }),
        };
        shard.edit(&mut shard.state.lock().unwrap(), |_, _| Ok(()))?;
        Ok(shard)
    }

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
    fn edit(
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

    fn edit_meta(&self, state: &mut State, edit: impl FnOnce(&mut ShardMeta)) -> Result<()> {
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

    fn digest(&self) -> u64 {
        self.sequencer.sessions(|it| it.digest())
    }

    pub fn check_joined(&self) -> Result<()> {
        require!(!self.state.lock().unwrap().meta.members.is_empty(), "the server is part of no store yet");
        Ok(())
    }

    /// Comes before every mutation. The first after a checkpoint waits for the disk.
    pub fn begin_mutation(&self) -> Result<()> {
        self.check_consistent()?;
        self.mark_unsaved()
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

    pub fn mark_unsaved(&self) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        state.mutations += 1;
        if state.meta.has_unsaved_changes {
            return Ok(());
        }
        self.edit_meta(&mut state, |meta| (meta.has_unsaved_changes, meta.sessions) = (true, [].into()))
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
    pub fn record_missing_head(&self, head: &Checkpoint, next_id: u64) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.meta.shutdown_save.is_none() {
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
                let tables = self.store.tables().all();
                tables.iter().try_for_each(|it| self.store.apply(Mutation::DropTable(it.name())).map(drop))?
            }
        }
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
        self.sequencer.sessions(|it| it.set_digest(0));
        self.epoch.store(epoch_after(&state.meta.rollbacks), Relaxed);
        *self.damage.lock().unwrap() = None;
        self.has_lost_updates.store(false, Relaxed);
        self.watchers.close_all();
        Ok(())
    }

    /// No connection is left.
    pub fn close(&self, saves: bool) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.is_closed {
            return Ok(());
        }
        if saves && self.has_directory && self.check_consistent().is_ok() {
            let (sessions, writers) = (self.sequencer.sessions(|it| it.saved()), self.writers.saved());
            let meta = ShardMeta { sessions, writers, digest: self.digest(), ..state.meta.clone() };
            if meta.has_unsaved_changes {
                self.save_for_restart(meta)?;
            } else {
                self.store.directory()?.save_changes()?;
                self.edit_meta(&mut state, |old| *old = meta)?;
            }
        }
        tracing::info!(saves, "stopping");
        self.store.close(false).map(|()| state.is_closed = true)
    }

    /// A store with one shard needs no other's agreement, so this is a checkpoint like any other.
    fn save_for_restart(&self, mut meta: ShardMeta) -> Result<()> {
        // The manifest then has the digest too, for a repair that finds no catalog.
        let digest = (meta.members.len() > 1).then(|| meta.digest.to_string());
        let new = Checkpoint::new(self.catalog()?.next_id, Label::new(None, digest.as_deref())?);
        let record = |catalog: &mut Catalog, new: Checkpoint| {
            drop_shutdown_save(&mut meta, catalog);
            if meta.members.len() > 1 {
                meta.shutdown_save = Some(new.uid.clone());
                catalog.prepared.push(new);
            } else {
                catalog.prepared.clear();
                catalog.put(new);
            }
            meta.has_unsaved_changes = false;
            catalog.shard = Some(meta.to_entry());
        };
        self.store.directory()?.take_as(new, || {}, record)
    }
}

fn describe_damage(cause: &str) -> String {
    format!("the server serves no row until the store is rolled back to an intact checkpoint: {cause}")
}

fn drop_shutdown_save(meta: &mut ShardMeta, catalog: &mut Catalog) {
    let shutdown_save = meta.shutdown_save.take();
    catalog.prepared.retain(|it| Some(&it.uid) != shutdown_save.as_ref());
}

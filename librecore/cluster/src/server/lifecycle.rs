//! Opening a shard as it was when its server stopped, and saving it for the next start.

use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Status, Workers, error, random, require};
use recore_engine::{Backend, Catalog, Checkpoint, CheckpointReader, Engine, Label, LocalDisk, Options};

use super::notes::Bookkeeping;
use super::sequencer::{Sequencer, SessionTable};
use super::shard::{Shard, State, describe_damage, drop_shutdown_save};
use super::watchers::Watchers;
use super::writers::Writers;
use crate::metadata::ShardMeta;
use crate::wire::epoch_after;

impl Shard {
    pub fn open(mut options: Options) -> Result<Self> {
        let catalog = match options.path.as_ref().map(|path| CheckpointReader::list(LocalDisk::new(path))) {
            None | Some(Err(Error { status: Status::NotFound, .. })) => None,
            Some(catalog) => Some(catalog?),
        };
        let mut meta = catalog.as_ref().map_or(Ok(None), ShardMeta::of)?.unwrap_or_else(ShardMeta::new);
        require!(
            options.in_cluster || meta.cluster.is_none(),
            "the directory is a cluster's server's; give the cluster's URL as --cluster"
        );
        let is_listed = |uid: &String| catalog.iter().flat_map(Catalog::all).any(|it| it.uid == *uid);
        // A repair may have taken it out.
        if meta.shutdown_save.take_if(|uid| !is_listed(uid)).is_some() {
            (meta.has_unsaved_changes, meta.is_logged) = (true, false);
        }
        let has_lost_updates = meta.has_volatile_changes();
        if has_lost_updates {
            meta.incarnation = random();
            meta.sessions.clear();
        }
        let replays = !has_lost_updates && catalog.as_ref().is_some_and(|it| it.log.is_some());
        options.checkpoint = meta.shutdown_save.clone().filter(|_| !replays).map(Into::into);
        options.skips_log = !replays;
        // The others keep whatever shard 0 lists.
        options.keep.take_if(|_| meta.shard_id().index > 0);

        let has_log = options.log(true)?.is_some();
        let sequencer =
            Arc::new(Sequencer::new(SessionTable::new(meta.sessions.clone(), meta.digest, meta.lsn)));
        let (writers, catalog_lock) =
            (Arc::new(Writers::new(meta.writers.clone(), has_log)), Arc::<Mutex<()>>::default());
        let books = Bookkeeping {
            sequencer: sequencer.clone(),
            writers: writers.clone(),
            catalog_lock: catalog_lock.clone(),
        };
        options.server = Some(Arc::new(books));
        let has_later_rows = meta.shutdown_save.is_some() || replays && meta.has_unsaved_changes;
        // A lone shard's directory may have gone on as an embedded store.
        let lacks_head =
            !meta.is_alone() && !has_later_rows && meta.head.as_ref().is_some_and(|it| !is_listed(it));
        let has_directory = options.path.is_some();
        let (store, damage) = open_engine(options, lacks_head)?;

        // An embedded store's log may have changes, and its rows are all those of a store.
        if replays && damage.is_none() && store.directory()?.is_changed() {
            (meta.has_unsaved_changes, meta.is_logged) = (true, true);
        }
        let has_rows =
            catalog.as_ref().is_some_and(|it| it.head.is_some()) || !store.tables().all().is_empty();
        if meta.members.is_empty() && has_rows {
            meta.members = vec![meta.id];
        }
        let is_log_ending = meta.has_logged_changes() && !has_log && damage.is_none();
        let shard = Self {
            store,
            sequencer,
            writers,
            watchers: Watchers::default(),
            has_directory,
            has_log,
            catalog_lock,
            has_lost_updates: (has_lost_updates || damage.is_some()).into(),
            damage: damage.into(),
            start: (meta.members.len() > 1).then(random),
            epoch: epoch_after(&meta.rollbacks).into(),
            state: Mutex::new(State {
                mutations: meta.has_logged_changes().into(),
                meta,
                ..State::default()
            }),
        };
        shard.edit(&mut shard.state.lock().unwrap(), |_, _| Ok(()))?;
        // Or a later crash would lose those changes too.
        if is_log_ending { shard.save().map(|()| shard) } else { Ok(shard) }
    }

    /// No connection is left.
    pub fn close(&self, saves: bool) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.is_closed {
            return Ok(());
        }
        if saves && self.has_directory && self.check_consistent().is_ok() {
            let (directory, meta) = (self.store.directory()?, self.meta_to_save(&state));
            if meta.has_unsaved_changes {
                self.save_as(&mut state, meta)?;
            } else {
                directory.save_changes()?;
                self.edit_meta(&mut state, |old| *old = meta)?;
            }
            // A log that is left holds no change.
            _ = directory.end_log();
        }
        tracing::info!(saves, "stopping");
        self.store.close(false).map(|()| state.is_closed = true)
    }

    /// Makes a shutdown save, and goes on. No mutation is running.
    pub fn save(&self) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        let meta = self.meta_to_save(&state);
        if meta.has_unsaved_changes { self.save_as(&mut state, meta) } else { Ok(()) }
    }

    fn meta_to_save(&self, state: &State) -> ShardMeta {
        let (sessions, writers) = (self.sequencer.sessions(|it| it.saved()), self.writers.saved());
        ShardMeta {
            sessions,
            writers,
            digest: self.digest(),
            lsn: self.sequencer.sessions(|it| it.lsn()),
            ..state.meta.clone()
        }
    }

    /// A store with one shard needs no other's agreement, so this is a checkpoint like any other.
    fn save_as(&self, state: &mut State, mut meta: ShardMeta) -> Result<()> {
        // The manifest then has the digest too, for a repair that finds no catalog.
        let digest = (!meta.is_alone()).then(|| meta.digest.to_string());
        let new = Checkpoint::new(self.catalog()?.next_id, Label::new(None, digest.as_deref())?);
        let record = |catalog: &mut Catalog, new: Checkpoint| {
            drop_shutdown_save(&mut meta, catalog);
            if !meta.is_alone() {
                meta.shutdown_save = Some(new.uid.clone());
                catalog.prepared.push(new);
            } else {
                catalog.prepared.clear();
                catalog.put(new);
            }
            meta.has_unsaved_changes = false;
            catalog.shard = Some(meta.to_entry());
        };
        self.store.directory()?.take_as(new, || {}, record)?;
        (state.meta, state.saved_mutations, state.snapshot) = (meta, state.mutations, None);
        Ok(())
    }
}

/// A damaged store opens with no tables, so that it can be rolled back. Then this also gives the damage.
fn open_engine(mut options: Options, lacks_head: bool) -> Result<(Engine, Option<String>)> {
    let workers = Arc::new(Workers::new(options.threads())?);
    let opened = match lacks_head {
        true => Err(error!(Damaged, "its directory lacks the store's head")),
        false => Engine::open(&options, workers.clone()),
    };
    match opened {
        Err(Error { status: Status::Damaged, message: cause }) => {
            // A smaller `keep` must not end the checkpoints that it may have to go back to.
            (options.checkpoint, options.keep, options.loads_nothing) = (None, None, true);
            Ok((Engine::open(&options, workers)?, Some(describe_damage(&cause))))
        }
        store => Ok((store?, None)),
    }
}

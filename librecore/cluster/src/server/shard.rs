//! A server's store, and what it must remember in order to know, after a restart, whether it lost anything.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Status, Workers, error, random, require};
use recore_engine::{
    Backend, Catalog, Checkpoint, CheckpointReader, Engine, Label, LocalDisk, Mutation, Options, PARTITIONS,
    TableHandle,
};

use super::ledger::Ledger;
use super::watchers::Watchers;
use super::writers::Writers;
use crate::notes::Notes;
use crate::wire::{MAX_ROLLBACKS, Rollback, ShardStatus, StopSave, epoch_after, lost_updates};

pub struct Shard {
    pub store: Engine,
    pub ledger: Ledger,
    pub writers: Writers,
    pub watchers: Watchers,
    pub has_directory: bool,
    /// Held by the one connection that may change the catalog.
    pub turn: Mutex<()>,
    pub has_lost_updates: AtomicBool,
    /// If those are the rows of a save that cannot be read, why.
    damage: Mutex<Option<String>>,
    /// As a greeting gives it.
    pub start: Option<u64>,
    epoch: AtomicU64,
    /// Held while the catalog is changed, so that the two agree.
    state: Mutex<State>,
}

struct State {
    notes: Notes,
    /// How many changes have begun, less those that proved to change nothing.
    changes: u64,
    /// How many of them its files hold.
    saved_changes: u64,
    /// The uid of the last checkpoint that was cut, and `changes` as it was then.
    cut: Option<(String, u64)>,
    is_closed: bool,
}

impl Shard {
    pub fn open(mut options: Options) -> Result<Self> {
        let catalog = match options.path.as_ref().map(|path| CheckpointReader::list(LocalDisk::new(path))) {
            None | Some(Err(Error { status: Status::NotFound, .. })) => None,
            Some(catalog) => Some(catalog?),
        };
        let mut notes = catalog.as_ref().map_or(Ok(None), Notes::of)?.unwrap_or_else(Notes::new);
        let is_listed = |uid: &String| catalog.iter().flat_map(Catalog::all).any(|it| it.uid == *uid);
        // A repair may have taken it out.
        notes.has_unsaved_changes |= notes.resume.take_if(|uid| !is_listed(uid)).is_some();
        if notes.has_unsaved_changes {
            notes.incarnation = random();
            notes.sessions.clear();
        }
        if notes.members.is_empty() && catalog.as_ref().is_some_and(|it| it.head.is_some()) {
            notes.members = vec![notes.id];
        }
        (options.checkpoint, options.as_shard) = (notes.resume.clone().map(Into::into), true);
        // The others keep whatever shard 0 lists.
        options.keep.take_if(|_| notes.place().index > 0);
        let workers = Arc::new(Workers::new(options.threads())?);
        let opened = match &notes.head {
            // A lone shard's directory may have gone on as an embedded store.
            Some(uid) if notes.members.len() > 1 && notes.resume.is_none() && !is_listed(uid) => {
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
            ledger: Ledger::new(notes.sessions.clone(), notes.tally),
            writers: Writers::new(notes.writers.clone()),
            watchers: Watchers::default(),
            has_directory: options.path.is_some(),
            turn: Mutex::default(),
            has_lost_updates: (notes.has_unsaved_changes || damage.is_some()).into(),
            damage: damage.into(),
            start: (notes.members.len() > 1).then(random),
            epoch: epoch_after(&notes.rollbacks).into(),
            state: Mutex::new(State { notes, changes: 0, saved_changes: 0, cut: None, is_closed: false }),
        };
        shard.edit(|_, _| Ok(())).map(|()| shard)
    }

    pub fn catalog(&self) -> Result<Catalog> {
        self.store.checkpoints()?.catalog()
    }

    pub fn table(&self, name: &str) -> Result<Arc<TableHandle>> {
        self.store.tables().get(name).ok_or_else(|| error!(NotFound, "table {name:?} was dropped"))
    }

    pub fn check_consistent(&self) -> Result<()> {
        match self.has_lost_updates.load(Relaxed) {
            true => self.check_undamaged().and(Err(lost_updates())),
            false => Ok(()),
        }
    }

    pub fn damage(&self) -> Option<String> {
        self.damage.lock().unwrap().clone()
    }

    pub fn check_undamaged(&self) -> Result<()> {
        self.damage().map_or(Ok(()), |text| Err(error!(Damaged, "{text}")))
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }

    /// Ends a connection from before a rollback. Its client hears of that in the next greeting.
    pub fn check_epoch(&self, epoch: u64) -> Result<()> {
        (epoch == self.epoch()).then_some(()).ok_or_else(|| error!(Disconnected, "the store was rolled back"))
    }

    /// Without the sessions and writers.
    pub fn notes(&self) -> Notes {
        let notes = &self.state.lock().unwrap().notes;
        Notes {
            members: notes.members.clone(),
            resume: notes.resume.clone(),
            head: notes.head.clone(),
            rollbacks: notes.rollbacks.clone(),
            sessions: [].into(),
            writers: [].into(),
            ..*notes
        }
    }

    /// The catalog, without what is only this shard's.
    pub fn listed(&self) -> Result<Catalog> {
        let mut catalog = self.catalog()?;
        (catalog.prepared, catalog.shard) = (Vec::new(), None);
        Ok(catalog)
    }

    /// As a greeting gives them.
    pub fn head_and_latest(&self) -> (u64, u64) {
        let (Ok(catalog), resume) = (self.catalog(), self.notes().resume) else { return (0, 0) };
        let staged = catalog.prepared.iter().filter(|it| Some(&it.uid) != resume.as_ref()).map(|it| it.id);
        (catalog.head.unwrap_or(0), staged.fold(catalog.next_id.saturating_sub(1), u64::max))
    }

    pub fn status(&self) -> ShardStatus {
        let notes = self.notes();
        ShardStatus {
            catalog: self.listed().ok(),
            incarnation: notes.incarnation,
            has_lost_updates: self.has_lost_updates.load(Relaxed),
            is_changed: notes.has_unsaved_changes || notes.resume.is_some(),
            damage: self.damage(),
            stop_save: notes.resume.map(|uid| StopSave { uid, tally: notes.tally }),
        }
    }

    /// Changes the notes and any catalog together, or neither.
    fn edit(&self, edit: impl FnOnce(&mut Notes, Option<&mut Catalog>) -> Result<()>) -> Result<()> {
        self.edit_in(&mut self.state.lock().unwrap(), edit)
    }

    fn edit_in(
        &self,
        state: &mut State,
        edit: impl FnOnce(&mut Notes, Option<&mut Catalog>) -> Result<()>,
    ) -> Result<()> {
        let mut notes = state.notes.clone();
        match self.has_directory {
            false => edit(&mut notes, None)?,
            true => self.store.directory()?.edit_catalog(|catalog| {
                edit(&mut notes, Some(catalog))?;
                if self.damage().is_none() {
                    notes.head = catalog.head().map(|head| head.uid.clone());
                }
                catalog.shard = Some(notes.to_shard());
                Ok(())
            })?,
        }
        self.store.set_shard(notes.place());
        state.notes = notes;
        Ok(())
    }

    pub fn join(&self, members: Vec<u64>) -> Result<()> {
        self.edit(|notes, _| {
            require!(
                members.contains(&notes.id) && members.len() <= PARTITIONS,
                "the list of servers is impossible"
            );
            require!(
                notes.members.is_empty() || notes.members == members,
                "another client has just made this server part of another store"
            );
            notes.members = members;
            Ok(())
        })
    }

    pub fn check_joined(&self) -> Result<()> {
        require!(!self.state.lock().unwrap().notes.members.is_empty(), "the server is part of no store yet");
        Ok(())
    }

    /// Comes before every change. The first after a checkpoint waits for the disk.
    pub fn begin_change(&self) -> Result<()> {
        self.check_consistent()?;
        self.note_unsaved()
    }

    /// Makes a change that no cut can come in the middle of. One that `is_void` leaves nothing unsaved.
    pub fn change<T>(
        &self,
        apply: impl FnOnce() -> Result<T>,
        is_void: impl FnOnce(&Result<T>) -> bool,
    ) -> Result<T> {
        self.begin_change()?;
        let result = apply();
        if is_void(&result) {
            self.state.lock().unwrap().changes -= 1;
        }
        result
    }

    /// Comes after a call that may have changed nothing. If the files hold every change, a crash now loses none,
    /// and the tally, which counts such calls too, must outlast it. A failure here only errs on the safe side.
    pub fn note_if_saved(&self) {
        let mut state = self.state.lock().unwrap();
        if state.changes != state.saved_changes || self.has_lost_updates.load(Relaxed) {
            return;
        }
        let tally = self.ledger.tally();
        if state.notes.has_unsaved_changes || state.notes.tally != tally {
            _ = self.edit_in(&mut state, |notes, _| {
                (notes.has_unsaved_changes, notes.tally) = (false, tally);
                notes.sessions.clear();
                Ok(())
            });
        }
    }

    pub fn note_unsaved(&self) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        state.changes += 1;
        if state.notes.has_unsaved_changes {
            return Ok(());
        }
        self.edit_in(&mut state, |notes, _| {
            notes.has_unsaved_changes = true;
            notes.sessions.clear();
            Ok(())
        })
    }

    /// Writes a checkpoint that is set aside. The caller holds changes until `begun`.
    pub fn stage(&self, checkpoint: Checkpoint, begun: impl FnOnce()) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        state.cut = Some((checkpoint.uid.clone(), state.changes));
        drop(state);
        self.store.directory()?.take_as(checkpoint, begun, self.setting_aside())
    }

    /// Puts a checkpoint in place of any other that awaits its commit, and after what was saved at a stop.
    pub fn setting_aside(&self) -> impl FnOnce(&mut Catalog, Checkpoint) {
        let resume = self.notes().resume;
        move |catalog, new| {
            catalog.prepared.retain(|it| Some(&it.uid) == resume.as_ref());
            catalog.prepared.push(new);
        }
    }

    /// Changes the list of checkpoints. If the last cut becomes the head, the changes before it are saved.
    pub fn relist(&self, edit: impl FnOnce(&mut Catalog) -> Result<()>) -> Result<()> {
        self.store.checkpoints()?.check_can_take()?;
        let mut state = self.state.lock().unwrap();
        let (mut cut, changes) = (state.cut.clone(), state.changes);
        self.edit_in(&mut state, |notes, catalog| {
            let catalog = catalog.expect("it has a directory");
            // It may have been cut before a crash, so only its place tells that it is newer than `resume`.
            let newest = catalog.prepared.last().map(|it| it.uid.clone());
            edit(catalog)?;
            let head = catalog.head().map(|it| it.uid.clone());
            cut.take_if(|(uid, _)| head.as_ref() != Some(uid));
            if cut.is_some() || head.is_some() && head == newest {
                start_from_head(notes, catalog);
            }
            if let Some((_, at_cut)) = cut {
                (notes.has_unsaved_changes, notes.tally) = (changes != at_cut, self.ledger.tally());
            }
            Ok(())
        })?;
        if let Some((uid, at_cut)) = cut {
            (state.cut, state.saved_changes) = (None, at_cut);
            tracing::info!(uid, "took a checkpoint");
        }
        Ok(())
    }

    /// The catalog lacks the store's head. Unless the rows come from a later save, they are not the store's.
    pub fn note_missing_head(&self, head: &Checkpoint, next_id: u64) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.notes.resume.is_none() {
            let cause = format!("its directory lacks checkpoint {}, the store's head", head.id);
            self.damage.lock().unwrap().get_or_insert(describe_damage(&cause));
            self.has_lost_updates.store(true, Relaxed);
        }
        self.edit_in(&mut state, |notes, catalog| {
            catalog.into_iter().for_each(|catalog| catalog.next_id = catalog.next_id.max(next_id));
            notes.head = Some(head.uid.clone());
            Ok(())
        })
    }

    /// To that checkpoint, or else to no tables. The caller holds changes.
    pub fn roll_back(&self, uid: Option<&str>, record: Option<Rollback>) -> Result<()> {
        match uid {
            Some(uid) => self.store.checkpoints()?.roll_back(uid)?,
            None => {
                let Notes { head, resume, .. } = self.notes();
                require!(
                    head.or(resume).is_none(),
                    "the server has saved rows, which that would delete; recover with a client of its own release"
                );
                self.store
                    .tables()
                    .all()
                    .iter()
                    .try_for_each(|it| self.store.apply(Mutation::DropTable(it.name())).map(drop))?
            }
        }
        let mut state = self.state.lock().unwrap();
        state.cut = None;
        self.edit_in(&mut state, |notes, catalog| {
            // A checkpoint that was cut before must not be committed now.
            catalog.into_iter().for_each(|catalog| catalog.prepared.clear());
            (notes.has_unsaved_changes, notes.resume, notes.tally) = (false, None, 0);
            notes.head = uid.map(Into::into);
            notes.rollbacks.extend(record);
            notes.rollbacks.drain(..notes.rollbacks.len().saturating_sub(MAX_ROLLBACKS));
            Ok(())
        })?;
        tracing::info!(uid, "rolled back");
        state.saved_changes = state.changes;
        self.ledger.set_tally(0);
        self.epoch.store(epoch_after(&state.notes.rollbacks), Relaxed);
        *self.damage.lock().unwrap() = None;
        self.has_lost_updates.store(false, Relaxed);
        self.watchers.end_all();
        Ok(())
    }

    /// No connection is left.
    pub fn close(&self, saves: bool) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.is_closed {
            return Ok(());
        }
        if saves && self.has_directory && self.check_consistent().is_ok() {
            let (sessions, writers) = (self.ledger.saved(), self.writers.saved());
            let notes = Notes { sessions, writers, tally: self.ledger.tally(), ..state.notes.clone() };
            match notes.has_unsaved_changes {
                true => self.save_for_restart(notes)?,
                false => {
                    self.store.directory()?.save_changes()?;
                    self.edit_in(&mut state, |old, _| {
                        *old = notes;
                        Ok(())
                    })?
                }
            }
        }
        tracing::info!(saves, "stopping");
        self.store.close(false).map(|()| state.is_closed = true)
    }

    /// A store with one shard needs no other's agreement, so this is a checkpoint like any other.
    fn save_for_restart(&self, mut notes: Notes) -> Result<()> {
        // The manifest then has the tally too, for a repair that finds no catalog.
        let tally = (notes.members.len() > 1).then(|| notes.tally.to_string());
        let new = Checkpoint::new(self.catalog()?.next_id, Label::new(None, tally.as_deref())?);
        let place = |catalog: &mut Catalog, new: Checkpoint| {
            start_from_head(&mut notes, catalog);
            if notes.members.len() > 1 {
                notes.resume = Some(new.uid.clone());
                catalog.prepared.push(new);
            } else {
                catalog.prepared.clear();
                catalog.put(new);
            }
            notes.has_unsaved_changes = false;
            catalog.shard = Some(notes.to_shard());
        };
        self.store.directory()?.take_as(new, || {}, place)
    }
}

fn describe_damage(cause: &str) -> String {
    format!("the server serves no row until the store is rolled back to a sound checkpoint: {cause}")
}

fn start_from_head(notes: &mut Notes, catalog: &mut Catalog) {
    let resume = notes.resume.take();
    catalog.prepared.retain(|it| Some(&it.uid) != resume.as_ref());
}

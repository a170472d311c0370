//! A server's store, and what it must remember in order to know, after a restart, whether it lost anything.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Workers, require};
use recore_engine::{
    Backend, Catalog, Checkpoint, Embedded, Engine, Label, LocalDisk, Options, PARTITIONS, Snapshot, Table,
    random,
};

use super::ledger::Ledger;
use super::writers::Writers;
use crate::notes::Notes;
use crate::wire::Status;

pub struct Shard {
    pub store: Embedded,
    pub ledger: Ledger,
    pub writers: Writers,
    pub has_directory: bool,
    /// Held by the one connection that may change the catalog.
    pub turn: Mutex<()>,
    pub has_lost_updates: AtomicBool,
    /// Held while the catalog is changed, so that the two agree.
    state: Mutex<State>,
}

struct State {
    notes: Notes,
    /// How many changes have begun.
    changes: u64,
    /// The uid of the last checkpoint that was cut, and `changes` as it was then.
    cut: Option<(String, u64)>,
    is_closed: bool,
}

impl Shard {
    pub fn open(mut options: Options) -> Result<Self> {
        let saved = match options.path.as_ref().map(|path| Snapshot::list(LocalDisk::new(path))) {
            None | Some(Err(Error::NotFound(_))) => None,
            Some(catalog) => Notes::of(&catalog?)?,
        };
        let mut notes = saved.unwrap_or_else(Notes::new);
        let has_lost_updates = notes.has_unsaved_changes;
        if has_lost_updates {
            (notes.incarnation, notes.resume) = (random(), None);
            notes.sessions.clear();
        }
        (options.checkpoint, options.as_shard) = (notes.resume.clone().map(Into::into), true);
        // The others keep whatever shard 0 lists.
        options.keep.take_if(|_| notes.place().index > 0);
        let store = Embedded::open(&options, Arc::new(Workers::new(options.threads())?))?;
        if notes.members.is_empty() && store.engine().current_checkpoint().is_some() {
            notes.members = vec![notes.id];
        }
        let shard = Self {
            store,
            ledger: Ledger::new(notes.sessions.clone(), notes.tally),
            writers: Writers::new(notes.writers.clone()),
            has_directory: options.path.is_some(),
            turn: Mutex::default(),
            has_lost_updates: has_lost_updates.into(),
            state: Mutex::new(State { notes, changes: 0, cut: None, is_closed: false }),
        };
        shard.edit(|_, _| Ok(())).map(|()| shard)
    }

    pub fn engine(&self) -> &Engine {
        self.store.engine()
    }

    pub fn table(&self, name: &str) -> Result<Arc<Table>> {
        self.engine().table(name).ok_or_else(|| Error::NotFound(format!("table {name:?} was dropped")))
    }

    pub fn check_whole(&self) -> Result<()> {
        if self.has_lost_updates.load(Relaxed) {
            return Err(Error::LostUpdates(
                "the server stopped without saving, or during a rollback, and lost updates; roll the store \
                 back to a checkpoint, or connect with `recover` to go back to the last one, or to no tables if there is none"
                    .into(),
            ));
        }
        Ok(())
    }

    /// Without the sessions and writers.
    pub fn notes(&self) -> Notes {
        let notes = &self.state.lock().unwrap().notes;
        Notes {
            members: notes.members.clone(),
            resume: notes.resume.clone(),
            sessions: [].into(),
            writers: [].into(),
            ..*notes
        }
    }

    /// The catalog, without what is only this shard's.
    pub fn listed(&self) -> Result<Catalog> {
        let mut catalog = self.engine().catalog()?;
        (catalog.aside, catalog.shard) = (Vec::new(), None);
        Ok(catalog)
    }

    /// As a greeting gives them.
    pub fn head_and_latest(&self) -> (u64, u64) {
        let (Ok(catalog), resume) = (self.engine().catalog(), self.notes().resume) else { return (0, 0) };
        let staged = catalog.aside.iter().filter(|it| Some(&it.uid) != resume.as_ref()).map(|it| it.id);
        (catalog.head.unwrap_or(0), staged.fold(catalog.next_id.saturating_sub(1), u64::max))
    }

    pub fn status(&self) -> Status {
        let notes = self.notes();
        Status {
            catalog: self.listed().ok(),
            incarnation: notes.incarnation,
            has_lost_updates: self.has_lost_updates.load(Relaxed),
            is_changed: notes.has_unsaved_changes || notes.resume.is_some(),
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
            true => self.engine().edit_catalog(|catalog| {
                edit(&mut notes, Some(catalog)).map(|()| catalog.shard = Some(notes.to_shard()))
            })?,
        }
        self.engine().set_place(notes.place());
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
        self.check_whole()?;
        self.note_unsaved()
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

    /// Writes a checkpoint that is set aside, in place of any other that awaits its commit. The caller holds
    /// changes until `begun`.
    pub fn stage(&self, checkpoint: Checkpoint, begun: impl FnOnce()) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        state.cut = Some((checkpoint.uid.clone(), state.changes));
        let resume = state.notes.resume.clone();
        drop(state);
        self.engine().checkpoint_as(checkpoint, begun, |catalog, new| {
            catalog.aside.retain(|it| Some(&it.uid) == resume.as_ref());
            catalog.aside.push(new);
        })
    }

    /// Changes the list of checkpoints. If the last cut becomes the head, the changes before it are saved.
    pub fn relist(&self, edit: impl FnOnce(&mut Catalog) -> Result<()>) -> Result<()> {
        self.engine().check_can_checkpoint()?;
        let mut state = self.state.lock().unwrap();
        let (cut, changes, mut is_committed) = (state.cut.clone(), state.changes, false);
        self.edit_in(&mut state, |notes, catalog| {
            let catalog = catalog.expect("it has a directory");
            edit(catalog)?;
            if let Some((_, at_cut)) = cut.filter(|(uid, _)| catalog.head().is_some_and(|it| it.uid == *uid))
            {
                is_committed = true;
                start_from_head(notes, catalog);
                (notes.has_unsaved_changes, notes.tally) = (changes != at_cut, self.ledger.tally());
            }
            Ok(())
        })?;
        state.cut.take_if(|_| is_committed).inspect(|(uid, _)| tracing::info!(uid, "took a checkpoint"));
        Ok(())
    }

    /// To that checkpoint, or else to no tables. The caller holds changes.
    pub fn roll_back(&self, uid: Option<&str>) -> Result<()> {
        match uid {
            Some(uid) => self.store.roll_back(uid)?,
            None => {
                self.engine().tables().iter().try_for_each(|it| self.store.drop_table(it.name()).map(drop))?
            }
        }
        let mut state = self.state.lock().unwrap();
        state.cut = None;
        self.edit_in(&mut state, |notes, catalog| {
            // A checkpoint that was cut before must not be committed now.
            catalog.into_iter().for_each(|catalog| catalog.aside.clear());
            (notes.has_unsaved_changes, notes.resume, notes.tally) = (false, None, 0);
            Ok(())
        })?;
        tracing::info!(uid, "rolled back");
        self.ledger.set_tally(0);
        self.has_lost_updates.store(false, Relaxed);
        Ok(())
    }

    /// No connection is left.
    pub fn close(&self, saves: bool) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.is_closed {
            return Ok(());
        }
        if saves && self.has_directory && self.check_whole().is_ok() {
            let (sessions, writers) = (self.ledger.saved(), self.writers.saved());
            let notes = Notes { sessions, writers, tally: self.ledger.tally(), ..state.notes.clone() };
            match notes.has_unsaved_changes {
                true => self.save_for_restart(notes)?,
                false => self.edit_in(&mut state, |old, _| {
                    *old = notes;
                    Ok(())
                })?,
            }
        }
        tracing::info!(saves, "stopping");
        self.store.close(false).map(|()| state.is_closed = true)
    }

    /// A store with one shard needs no other's agreement, so this is a checkpoint like any other.
    fn save_for_restart(&self, mut notes: Notes) -> Result<()> {
        let new = Checkpoint::new(self.engine().catalog()?.next_id, Label::default());
        let place = |catalog: &mut Catalog, new: Checkpoint| {
            start_from_head(&mut notes, catalog);
            if notes.members.len() > 1 {
                notes.resume = Some(new.uid.clone());
                catalog.aside.push(new);
            } else {
                catalog.aside.clear();
                catalog.put(new);
            }
            notes.has_unsaved_changes = false;
            catalog.shard = Some(notes.to_shard());
        };
        self.engine().checkpoint_as(new, || {}, place)
    }
}

fn start_from_head(notes: &mut Notes, catalog: &mut Catalog) {
    let resume = notes.resume.take();
    catalog.aside.retain(|it| Some(&it.uid) != resume.as_ref());
}

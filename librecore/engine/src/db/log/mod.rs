//! The log of a store's mutations. The store is its base, a checkpoint, with the log's transactions applied.
//!
//! Space is taken before a mutation is applied, and its entry is written after, before the call returns. So a full
//! disk refuses the mutation, and the log has only those that took effect. Every save becomes the new base.

mod base;
mod entry;
mod transaction;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use recore_common::{Result, bail, error, random};
use serde::{Deserialize, Serialize};

use crate::storage::{FrameKind, LogFile, LogMeta, LogPosition, LogWriter, SpaceUse, VersionSet};

pub use base::Cut;
pub use entry::{Arrays, Entry, Operation, TableStep};
pub use transaction::Recorder;

/// When the log is synced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SyncMode {
    /// In the background. A power loss takes at most a second of changes, and a crash of the process none.
    #[default]
    Second,
    /// Before each call returns.
    Always,
}

#[derive(Clone, Copy, Default)]
pub struct LogOptions {
    pub sync: SyncMode,
    /// The size at which the store saves, in place of one that suits it.
    pub max_bytes: Option<u64>,
}

/// A server, which keeps state of its own in the log, as notes. It makes all its mutations in `Engine::transact`.
pub trait LogOwner: Send + Sync {
    /// A note that replaces all earlier ones.
    fn snapshot(&self) -> Vec<u8>;
    fn replay(&self, note: &[u8]) -> Result<()>;
    /// Runs `save` unless this is a bad time. No transaction runs until `save` calls its argument, or returns.
    fn between_transactions(&self, save: &mut dyn FnMut(&dyn Fn()) -> Result<()>) -> Result<()>;
}

/// What a replay would have to do.
#[derive(Clone, Copy, Default)]
pub struct LogLength {
    pub bytes: u64,
    pub mutations: u64,
    /// How long those took to apply.
    pub work: Duration,
}

#[derive(Clone, Debug, Serialize)]
pub struct LogStats {
    pub sync: SyncMode,
    /// Since the last save.
    pub bytes: u64,
    pub mutations: u64,
    /// How long the oldest change has waited to be synced.
    pub unsynced_seconds: f64,
    /// The saves that the store has made by itself since it was opened.
    pub saves: u64,
    /// What opening it took.
    pub replay_seconds: f64,
}

/// Every writer of a directory has one, since it may find a log there, even if it keeps none itself.
pub struct Log {
    versions: Arc<VersionSet>,
    /// `None` if mutations are not logged.
    options: Option<LogOptions>,
    owner: Option<Arc<dyn LogOwner>>,
    /// Held for an owner's transaction, and for each mutation within the barrier.
    transactions: Mutex<()>,
    mutations: Mutex<()>,
    /// It comes before the catalog's lock.
    state: Mutex<State>,
}

/// What a new log would start from.
#[derive(Clone, Default)]
pub enum Base {
    /// None may start: the store was not loaded, or is closing.
    #[default]
    Unknown,
    Empty,
    /// With its uid.
    Save(String),
}

#[derive(Default)]
struct State {
    /// Without one, the store is equal to `base`, and the next frame starts a log from there.
    writer: Option<Arc<LogWriter>>,
    base: Base,
    /// Whether the catalog's log, if it has one, leads to this store. It does not if that was opened elsewhere.
    is_adopted: bool,
    is_replaying: bool,
    /// Whether a save is under way that no log leads from, so that nothing may change until it ends.
    is_held: bool,
    /// Since the store was opened, but for the writer's bytes; and as much of that as the base has.
    length: LogLength,
    saved: LogLength,
    /// The mutations that await a commit, and the LSN after the last commit.
    uncommitted: u64,
    committed: u64,
    /// Whether a mutation has failed part way, which a replay would not repeat.
    has_diverged: bool,
    /// Whether one was refused for lack of space, which under a quota or `ulimit -f` nothing else shows.
    was_refused: bool,
    saves: u64,
    /// When the last save ended, and how long it took.
    last_save: Option<(Instant, Duration)>,
    replay_time: Duration,
}

impl State {
    fn length(&self) -> LogLength {
        let bytes = self.length.bytes + self.writer.as_ref().map_or(0, |it| it.written_bytes());
        LogLength { bytes, ..self.length }
    }

    fn unsaved(&self) -> LogLength {
        let (all, saved) = (self.length(), self.saved);
        LogLength {
            bytes: all.bytes - saved.bytes,
            mutations: all.mutations - saved.mutations,
            work: all.work - saved.work,
        }
    }

    fn restart(&mut self, base: Base) {
        (self.length, self.saved) = Default::default();
        (self.writer, self.base, self.is_adopted) = (None, base, true);
        (self.uncommitted, self.committed, self.has_diverged) = (0, 0, false);
    }
}

impl Log {
    /// The store has been opened at `base`. If it `replays`, `resume` comes next.
    pub fn new(
        versions: Arc<VersionSet>,
        options: Option<LogOptions>,
        owner: Option<Arc<dyn LogOwner>>,
        base: Base,
        replays: bool,
    ) -> Self {
        let state = State { base, is_replaying: replays, ..State::default() }.into();
        Self { versions, options, owner, transactions: Mutex::default(), mutations: Mutex::default(), state }
    }

    pub fn is_on(&self) -> bool {
        self.options.is_some()
    }

    pub fn owner(&self) -> Option<&dyn LogOwner> {
        self.owner.as_deref()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn replay_note(&self, note: &[u8]) -> Result<()> {
        self.owner().filter(|_| !note.is_empty()).map_or(Ok(()), |owner| owner.replay(note))
    }

    /// Goes on from where a replay has ended, and cuts off any torn tail.
    pub fn resume(&self, meta: &LogMeta, unsynced: Range<LogPosition>, length: LogLength) -> Result<()> {
        let mut state = self.state();
        (state.is_replaying, state.is_adopted) = (false, true);
        (state.length, state.replay_time) = (length, length.work);
        if !self.is_on() || meta.files.is_empty() {
            return Ok(());
        }
        let kept = Vec::from_iter(meta.files.iter().copied().filter(|&it| it <= unsynced.end.file));
        // First, since the frames in later files must never follow new ones.
        if kept.len() < meta.files.len() {
            self.versions.edit(|catalog| {
                catalog.log.iter_mut().for_each(|log| log.files = kept.clone());
                Ok(())
            })?;
        }
        let writer = LogWriter::resume(self.versions.files().clone(), meta.salt, &kept, unsynced)?;
        state.writer = Some(writer.into());
        Ok(())
    }

    /// Starts the log if it has not been. That replaces any which the store was not opened from.
    fn writer(&self, state: &mut State) -> Result<Arc<LogWriter>> {
        if state.is_held {
            bail!(Disk, "the log cannot be written until the store has been saved; try again");
        }
        if let Some(writer) = &state.writer {
            return Ok(writer.clone());
        }
        let (files, uid) = match &state.base {
            Base::Unknown => bail!(Closed, "the store is closing, or was not loaded"),
            Base::Empty => (self.versions.files(), None),
            Base::Save(uid) => (self.versions.files(), Some(uid)),
        };
        let writer = self.versions.change(|catalog| {
            let gone =
                || error!(NotFound, "the checkpoint that the store was opened at has gone; take another");
            let find = |uid: &String| catalog.all().find(|it| it.uid == *uid).cloned().ok_or_else(gone);
            let (base, file) = (uid.map(find).transpose()?, LogFile::create(files)?);
            let (salt, start) = (random() as u32 | 1, LogPosition { file: file.number, offset: 0, lsn: 1 });
            let writer = LogWriter::new(files.clone(), salt, file, start);
            self.write_base(&writer, uid.map(String::as_str)).and_then(|()| writer.sync())?;
            // To go on from an earlier checkpoint is to roll back to it.
            let listed = base.as_ref().filter(|base| catalog.checkpoints.iter().any(|it| it.uid == base.uid));
            catalog.head = listed.filter(|_| self.owner.is_none()).map_or(catalog.head, |it| Some(it.id));
            catalog.log = Some(LogMeta::new(base, salt, start));
            Ok(writer)
        });
        self.versions.remove_obsolete_files();
        let writer = Arc::new(writer?);
        (state.writer, state.is_adopted) = (Some(writer.clone()), true);
        Ok(writer)
    }

    fn write_base(&self, writer: &LogWriter, uid: Option<&str>) -> Result<()> {
        let borrows = Some(SpaceUse::Manifests);
        writer.append(FrameKind::Base, &[uid.unwrap_or_default().as_bytes()], borrows)?;
        self.owner
            .iter()
            .try_for_each(|it| writer.append(FrameKind::Note, &[&it.snapshot()], borrows).map(drop))
    }

    /// Starts it, if it is on.
    pub fn start(&self) -> Result<()> {
        if self.is_on() { self.writer(&mut self.state()).map(drop) } else { Ok(()) }
    }

    /// Writes one of the owner's, which is made under the lock that its snapshots are.
    pub fn note(&self, note: impl FnOnce() -> Vec<u8>) -> Result<()> {
        if !self.is_on() {
            return Ok(());
        }
        let mut state = self.state();
        self.writer(&mut state)?.append(FrameKind::Note, &[&note()], None).map(drop)
    }

    pub fn sync(&self) -> Result<()> {
        let writer = self.state().writer.clone();
        writer.map_or(Ok(()), |writer| writer.sync())
    }

    pub fn written_bytes(&self) -> u64 {
        self.state().length().bytes
    }

    pub fn close(&self) {
        _ = self.sync();
        self.state().restart(Base::Unknown);
    }

    pub fn stats(&self) -> Option<LogStats> {
        let (LogOptions { sync, .. }, state) = (self.options?, self.state());
        let LogLength { bytes, mutations, .. } = state.unsaved();
        let unsynced_seconds = state.writer.as_ref().map_or(0.0, |it| it.unsynced_time().as_secs_f64());
        let (saves, replay_seconds) = (state.saves, state.replay_time.as_secs_f64());
        Some(LogStats { sync, bytes, mutations, unsynced_seconds, saves, replay_seconds })
    }
}

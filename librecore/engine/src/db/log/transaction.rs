//! Writing mutations to the log, in the order in which they are applied, and committing them.

use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, contain_panic, error};

use super::{Entry, Log, SyncMode};
use crate::storage::{FrameKind, LogWriter, SpaceUse};

/// Taken with a transaction's first mutation, for its commit and any small mutations that come with it.
const COMMIT_BYTES: u64 = 32 << 10;

/// A call waits for the disk if a change has been unsynced for this long.
const MAX_UNSYNCED: Duration = Duration::from_secs(1);

/// While it lasts, no other mutation is applied.
pub struct Recorder<'a> {
    log: &'a Log,
    _turn: MutexGuard<'a, ()>,
}

fn unlogged(cause: Error) -> Error {
    error!(Incomplete, "the change was applied, but a crash could undo it until the store is saved: {cause}")
}

impl Recorder<'_> {
    /// Runs a mutation, and writes its entry if it has changed the store.
    pub fn record<R>(
        &self,
        entry: Entry,
        run: impl FnOnce() -> Result<R>,
        has_changed: impl FnOnce(&Result<R>) -> bool,
    ) -> Result<R> {
        let (log, first) = (self.log, entry.operation.to_bytes());
        let body = [&[&first[..]], &entry.arrays[..]].concat();
        let mut state = log.state();
        let (writer, is_first) = (log.writer(&mut state)?, state.uncommitted == 0);
        drop(state);
        let bytes = body.iter().map(|piece| piece.len() as u64).sum::<u64>();
        let borrows = entry.operation.frees_space().then_some(SpaceUse::Rows);
        writer
            .reserve(bytes + if is_first { COMMIT_BYTES } else { COMMIT_BYTES / 8 }, borrows)
            .inspect_err(|_| log.state().was_refused = true)?;

        let began = Instant::now();
        let result = run();
        if !has_changed(&result) {
            is_first.then(|| writer.release());
            return result;
        }
        let written = writer.append_reserved(FrameKind::Mutation, &body);
        let mut state = log.state();
        (state.uncommitted, state.length.mutations) = (state.uncommitted + 1, state.length.mutations + 1);
        state.length.work += began.elapsed();
        state.has_diverged |= matches!(result, Err(Error { status: Status::Incomplete, .. }));
        drop(state);
        let committed = if log.owner.is_none() { log.commit(&[]) } else { Ok(()) };
        written.map_err(unlogged).and(committed).and(result)
    }
}

impl Log {
    /// `None` if mutations are not logged. The caller is within the barrier, or has paused it.
    pub fn recorder(&self) -> Option<Recorder<'_>> {
        let turn = || self.mutations.lock().unwrap_or_else(PoisonError::into_inner);
        (self.is_on() && !self.state().is_replaying).then(|| Recorder { log: self, _turn: turn() })
    }

    fn commit(&self, note: &[u8]) -> Result<()> {
        let mut state = self.state();
        let count = std::mem::take(&mut state.uncommitted);
        let body = [&count.to_le_bytes()[..], note];
        state.committed = match state.writer.clone().filter(|_| count > 0) {
            Some(writer) => {
                let lsn = writer.append_reserved(FrameKind::Commit, &body);
                writer.release();
                lsn.map_err(unlogged)?
            }
            None if note.is_empty() => return Ok(()),
            None => self.writer(&mut state)?.append(FrameKind::Commit, &body, None)?,
        };
        Ok(())
    }

    /// As `Engine::transact`.
    pub fn transact<T>(
        &self,
        run: impl FnOnce() -> Result<T>,
        note: impl FnOnce(&Result<T>) -> Vec<u8>,
    ) -> Result<T> {
        let turn = self.transactions.lock().unwrap();
        let result = contain_panic(run);
        let has_changed = self.state().uncommitted > 0;
        self.commit(&note(&result))?;
        drop(turn);
        // One that was refused must not pass for applied.
        let waited = self.wait_for_disk();
        if has_changed { waited.and(result) } else { result }
    }

    /// Comes before a call returns, and outside every lock, so that one sync serves many calls.
    pub fn wait_for_disk(&self) -> Result<()> {
        let Some(options) = self.options else { return Ok(()) };
        let state = self.state();
        let (writer, lsn) = (state.writer.clone(), state.committed);
        drop(state);
        let must =
            |it: &Arc<LogWriter>| options.sync == SyncMode::Always || it.unsynced_time() > MAX_UNSYNCED;
        writer.filter(must).map_or(Ok(()), |writer| writer.sync_before(lsn).map_err(unlogged))
    }
}

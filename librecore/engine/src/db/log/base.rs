//! Moving the log's base: to each new save, which is due before the log gets long, and at a rollback.

use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::Result;

use super::{Base, Log, LogLength};
use crate::storage::{Catalog, Checkpoint, LogFile, LogMeta, LogPosition, LogWriter};

/// A save is due when a replay would take this long, or about as long as loading the rows at this rate.
const REPLAY_TIME: Duration = Duration::from_secs(5);
const LOADED_BYTES_A_SECOND: f64 = 1e9;

/// Or when the log is this large, or as large as the rows. On a small disk it is due at this part of the free space.
const LOG_BYTES: u64 = 4 << 30;
const FREE_SHARE: u64 = 8;

/// A file goes only when all its frames are saved, so a save begins a new one unless the old is smaller than this.
const SMALL_FILE_BYTES: u64 = 64 << 10;

/// The log at a save's snapshot.
pub struct Cut<'a> {
    log: &'a Log,
    /// `None` if no log leads on from the snapshot.
    start: Option<(Arc<LogWriter>, LogPosition)>,
    length: LogLength,
    had_diverged: bool,
    began: Instant,
}

impl Log {
    /// `table_bytes` is the size of all the rows. If the store `is_followed`, its saves are how changes get there.
    pub fn is_save_due(&self, table_bytes: u64, is_followed: impl FnOnce() -> bool) -> bool {
        let (Some(options), state) = (self.options, self.state()) else { return false };
        let Some(writer) = &state.writer else { return false };
        let LogLength { bytes, mutations, work } = state.unsaved();
        let share = (self.versions.files().disk().free_bytes() / FREE_SHARE).max(SMALL_FILE_BYTES);
        let load_time = Duration::from_secs_f64(table_bytes as f64 / LOADED_BYTES_A_SECOND);
        // So that at most half of the time goes on saves for followers.
        let has_rested = state.last_save.is_none_or(|(ended, took)| ended.elapsed() >= took);
        writer.check().is_err()
            || state.has_diverged
            || state.was_refused && bytes > SMALL_FILE_BYTES
            || bytes > options.max_bytes.unwrap_or(LOG_BYTES.max(table_bytes)).min(share)
            || options.max_bytes.is_none() && work > REPLAY_TIME.max(load_time)
            || mutations > 0 && has_rested && is_followed()
    }

    /// Does what would make `cut` wait for the disk. The caller holds the maintenance lock.
    pub fn prepare_cut(&self) {
        let writer = self.is_on().then(|| self.writer(&mut self.state()).ok()).flatten();
        let needs_file = |it: &Arc<LogWriter>| it.end().offset > SMALL_FILE_BYTES && !it.has_spare();
        let Some(writer) = writer.filter(|it| it.check().is_ok()).filter(needs_file) else { return };
        let listed = self.versions.change(|catalog| {
            let file = LogFile::create(self.versions.files())?;
            catalog.log.iter_mut().for_each(|log| log.files.push(file.number));
            Ok(file)
        });
        listed.into_iter().for_each(|file| writer.set_spare(file));
    }

    /// At the snapshot of the save with that uid. No mutation is running, and no transaction is open.
    pub fn cut(&self, uid: &str) -> Cut<'_> {
        let mut state = self.state();
        let start = state.writer.clone().and_then(|writer| {
            writer.rotate();
            let start = writer.end();
            self.write_base(&writer, Some(uid)).ok().map(|()| (writer, start))
        });
        state.is_held = start.is_none() && self.is_on();
        let had_diverged = std::mem::take(&mut state.has_diverged);
        Cut { log: self, start, length: state.length(), had_diverged, began: Instant::now() }
    }

    /// Ends the log, in one change of the catalog with `edit`. The store is then equal to `base`.
    pub fn discard(&self, base: Base, edit: impl FnOnce(&mut Catalog)) -> Result<()> {
        let mut state = self.state();
        self.versions.change(|catalog| {
            catalog.log = None;
            edit(catalog);
            Ok(())
        })?;
        state.restart(base);
        Ok(())
    }

    /// Whether the catalog has a log, and the store is what that leads to.
    pub fn is_adopted(&self) -> bool {
        self.state().is_adopted && self.versions.catalog().log.is_some()
    }

    pub fn count_save(&self) {
        self.state().saves += 1;
    }
}

impl Cut<'_> {
    /// Comes before the catalog is changed, which may name only what is synced.
    pub fn sync(&self) -> Result<()> {
        self.start.as_ref().map_or(Ok(()), |(writer, _)| writer.sync())
    }

    pub fn make_base(&self, catalog: &mut Catalog, new: Checkpoint) {
        catalog.log = match &self.start {
            Some((_, start)) => catalog.log.take().map(|log| log.starting_at(*start, Some(new))),
            None => self.log.is_on().then(|| LogMeta { base: Some(new), ..LogMeta::default() }),
        };
    }

    /// The catalog has been changed.
    pub fn finish(mut self, uid: &str) {
        self.had_diverged = false;
        let mut state = self.log.state();
        match self.start {
            Some(_) => state.saved = self.length,
            None => state.restart(Base::Save(uid.into())),
        }
        (state.last_save, state.was_refused) = (Some((Instant::now(), self.began.elapsed())), false);
    }
}

impl Drop for Cut<'_> {
    fn drop(&mut self) {
        let mut state = self.log.state();
        (state.is_held, state.has_diverged) = (false, state.has_diverged || self.had_diverged);
    }
}

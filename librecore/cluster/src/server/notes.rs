//! What a shard keeps in its log besides mutations, so that after a crash it still recognizes every retry.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, TryLockError};

use recore_common::{Result, error};
use recore_engine::{LogOwner, is_default};
use serde::{Deserialize, Serialize};

use super::sequencer::{Sequencer, SessionTable};
use super::writers::{WriterChange, Writers};
use crate::wire::{LastWrites, Outcome, PartitionResults, to_json};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    /// It replaces all earlier notes.
    Snapshot {
        sessions: BTreeMap<u64, Option<Outcome>>,
        digest: u64,
        writers: LastWrites,
        #[serde(default, skip_serializing_if = "is_default")]
        lsn: u64,
    },
    /// As in the session's `Hello`.
    Connected {
        session: u64,
        finished: u64,
    },
    Ended {
        session: u64,
    },
    /// One mutation's: a session, a sequence number and an attempt for each of its ranks.
    Finished {
        requests: Vec<(u64, u64, u32)>,
        result: Result<u64>,
        writers: Vec<WriterChange>,
        #[serde(default, skip_serializing_if = "is_default")]
        lsn: Option<u64>,
        #[serde(default, skip_serializing_if = "is_default")]
        partitions: PartitionResults,
    },
}

/// The parts of a shard that notes describe.
pub struct Bookkeeping {
    pub sequencer: Arc<Sequencer>,
    pub writers: Arc<Writers>,
    pub catalog_lock: Arc<Mutex<()>>,
}

impl Note {
    pub fn snapshot(sequencer: &Sequencer, writers: &Writers) -> Self {
        let (sessions, digest, lsn) = sequencer.sessions(|it| (it.saved(), it.digest(), it.lsn()));
        Self::Snapshot { sessions, digest, lsn, writers: writers.saved() }
    }
}

impl LogOwner for Bookkeeping {
    fn snapshot(&self) -> Vec<u8> {
        to_json(&Note::snapshot(&self.sequencer, &self.writers))
    }

    fn replay(&self, note: &[u8]) -> Result<()> {
        match serde_json::from_slice(note).map_err(|cause| error!(InvalidArgument, "{cause}"))? {
            Note::Snapshot { sessions, digest, writers, lsn } => {
                self.sequencer.sessions(|it| *it = SessionTable::new(sessions, digest, lsn));
                self.writers.restore(writers);
            }
            Note::Connected { session, finished } => {
                self.sequencer.sessions(|it| it.replay_hello(session, finished))
            }
            Note::Ended { session } => _ = self.sequencer.sessions(|it| it.forget(session)),
            Note::Finished { requests, result, writers, lsn, partitions } => {
                lsn.inspect(|&lsn| self.sequencer.sessions(|it| it.set_lsn(lsn)));
                for (session, sequence, attempt) in requests {
                    let outcome =
                        Outcome { sequence, attempt, result: result.clone(), partitions: partitions.clone() };
                    self.sequencer.sessions(|it| it.replay_outcome(session, outcome));
                }
                writers.into_iter().for_each(|change| self.writers.replay(change));
            }
        }
        Ok(())
    }

    /// Only the holder of the catalog lock may pause mutations.
    fn between_transactions(&self, save: &mut dyn FnMut(&dyn Fn()) -> Result<()>) -> Result<()> {
        let _lock = match self.catalog_lock.try_lock() {
            Ok(lock) => lock,
            Err(TryLockError::Poisoned(lock)) => lock.into_inner(),
            Err(_) => return Ok(()),
        };
        self.sequencer.pause();
        let _resume = scopeguard::guard((), |()| self.sequencer.resume());
        save(&|| self.sequencer.resume())
    }
}

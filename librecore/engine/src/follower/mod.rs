//! A follower: a read-only store that a thread keeps equal to another, row by row, while it is read.

mod backend;
mod copy;
mod directory;
mod spill;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::{Result, Workers, contain_panic, require, spawn};
use serde::Deserialize;
use serde_json::Value;

use crate::db::IndexPlace;
use crate::util::DType;

pub use copy::LocalCopy;
pub use directory::DirectorySource;

const INTERVAL: Duration = Duration::from_millis(100);

/// How long a new follower waits for changes that are only in a directory's log, before it serves without them.
const FIRST_PATIENCE: Duration = Duration::from_secs(3);

/// What a follower follows.
pub trait Source: Send {
    /// Brings the copy nearer to the source, and says whether there is more to do at once.
    fn pull(&mut self, copy: &LocalCopy) -> Result<bool>;

    /// The pause between two pulls, unless the first left work. Rows that change again meanwhile are read only once.
    fn interval(&self) -> Duration {
        INTERVAL
    }

    /// How long a caller waits for it while it is away or silent.
    fn timeout(&self) -> Duration {
        Duration::from_secs(30)
    }
}

/// As `recore_store_follow` describes them.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FollowerOptions {
    tables: Option<BTreeSet<String>>,
    dtype: Option<DType>,
    memory: Option<Value>,
    spill: Option<PathBuf>,
    index: IndexPlace,
    threads: Option<usize>,
}

impl FollowerOptions {
    pub const NAMES: [&str; 6] = ["tables", "dtype", "memory", "spill", "index", "threads"];

    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(recore_common::cores)
    }
}

pub struct Follower(Arc<LocalCopy>);

impl Follower {
    /// Returns once it has all the rows that the source has now.
    pub fn start(
        options: FollowerOptions,
        workers: Arc<Workers>,
        mut source: impl Source + 'static,
    ) -> Result<Self> {
        let spills = options.spill.is_some() || options.index == IndexPlace::Ssd;
        require!(
            options.memory.is_some() || !spills,
            "spill and index are for a follower with a memory budget"
        );
        let (follower, began) =
            (Self(Arc::new(LocalCopy::new(options, source.timeout(), workers)?)), Instant::now());
        let copy = follower.0.clone();
        // Nobody joins it, since it may be waiting for a server. It ends at the first call after closing.
        spawn("recore-follow", move || {
            loop {
                let pulled = contain_panic(|| source.pull(&copy));
                let pause = if pulled == Ok(true) { Duration::ZERO } else { source.interval() };
                if !copy.end_pull(pulled.err(), pause) {
                    return;
                }
            }
        })?;
        follower.0.wait_until_current(began, FIRST_PATIENCE)?;
        follower.0.take_has_changed();
        Ok(follower)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.0.close();
    }
}

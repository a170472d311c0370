//! The list of a store's checkpoints.

use std::collections::HashSet;
use std::time::{SystemTime, UNIX_EPOCH};

use recore_common::{Result, bail, error, random, require};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::schema::{PARTITIONS, ShardId};
use crate::util::is_default;

const MAX_NAME_BYTES: usize = 255;
const MAX_METADATA_BYTES: usize = 64 << 10;
const DEFAULT_KEEP: u32 = 2;

/// What a user attaches to a checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Label {
    /// A named checkpoint is kept until it is dropped, or a later one takes its name.
    pub name: Option<String>,
    /// Any JSON, kept as it was written.
    pub metadata: Option<Box<RawValue>>,
}

impl Label {
    /// `metadata` is JSON text.
    pub fn new(name: Option<&str>, metadata: Option<&str>) -> Result<Self> {
        if let Some(name) = name {
            require!(
                name.len() <= MAX_NAME_BYTES && !name.bytes().all(|byte| byte.is_ascii_digit()),
                "a checkpoint's name must be 1 to {MAX_NAME_BYTES} bytes long and not all digits, which would \
                 read as a number"
            );
        }
        let parse = |text: &str| {
            let bytes = text.len();
            require!(
                bytes <= MAX_METADATA_BYTES,
                "metadata takes at most {MAX_METADATA_BYTES} bytes; got {bytes}"
            );
            serde_json::from_str(text)
                .map_err(|cause| error!(InvalidArgument, "metadata is not JSON: {cause}"))
        };
        Ok(Self { name: name.map(Into::into), metadata: metadata.map(parse).transpose()?.flatten() })
    }
}

/// One complete checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Rises with each checkpoint of the store.
    pub id: u64,
    /// Tells it from every other checkpoint of any store, and stays with its copies.
    pub uid: String,
    /// Seconds since 1970.
    pub time: f64,
    pub label: Label,
    /// It stands in for a head that was dropped on a full disk, and lacks the rows that had changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_partial: bool,
    /// The store has gone on from an earlier one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_undone: bool,
    /// On servers: the id of an earlier one, if nothing has changed since that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub same_as: Option<u64>,
    pub(crate) manifest: u32,
    pub(crate) checksum: u32,
}

impl Checkpoint {
    /// The id of the first that is known to hold the same.
    pub fn first_id(&self) -> u64 {
        self.same_as.unwrap_or(self.id)
    }

    /// One that is taken now.
    pub fn new(id: u64, label: Label) -> Self {
        Self {
            id,
            uid: fresh_uid(),
            time: unix_time(),
            label,
            is_partial: false,
            is_undone: false,
            same_as: None,
            manifest: 0,
            checksum: 0,
        }
    }
}

/// A checkpoint as callers see it.
#[derive(Serialize)]
pub struct CheckpointInfo {
    id: u64,
    uid: String,
    name: Option<String>,
    time: f64,
    metadata: Option<Box<RawValue>>,
}

impl From<Checkpoint> for CheckpointInfo {
    fn from(Checkpoint { id, uid, time, label: Label { name, metadata }, .. }: Checkpoint) -> Self {
        Self { id, uid, name, time, metadata }
    }
}

/// What the catalog of a server's directory has besides checkpoints.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardEntry {
    /// Which keys it has.
    #[serde(flatten)]
    pub id: ShardId,
    /// Whether it is a cluster's server. Its keys are then those that the cluster's map gives it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_cluster: bool,
    /// The server's own, which changes atomically with the checkpoints.
    #[serde(rename = "notes")]
    pub metadata: serde_json::Value,
}

/// Where a frame is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogPosition {
    pub file: u32,
    pub offset: u64,
    pub lsn: u64,
}

/// A log, which a writer replays as it opens the store.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogMeta {
    /// What it starts from, if not from an empty store. It stays even if no list has it.
    pub base: Option<Checkpoint>,
    /// When it was started, in seconds since 1970.
    #[serde(default)]
    pub(crate) time: f64,
    pub(crate) salt: u32,
    /// In order. There may be none yet.
    pub(crate) files: Vec<u32>,
    /// Of its first frame, which is in the first file.
    pub(crate) offset: u64,
    pub(crate) lsn: u64,
}

impl LogMeta {
    /// One that starts now, with the first frame of a file.
    pub(crate) fn new(base: Option<Checkpoint>, salt: u32, start: LogPosition) -> Self {
        Self { base, time: unix_time(), salt, files: vec![start.file], offset: start.offset, lsn: start.lsn }
    }

    /// None of its mutations is older.
    pub(crate) fn earliest_time(&self) -> f64 {
        self.base.as_ref().map_or(self.time, |base| base.time.max(self.time))
    }

    pub(crate) fn start(&self) -> LogPosition {
        LogPosition { file: self.files.first().copied().unwrap_or(0), offset: self.offset, lsn: self.lsn }
    }

    pub(crate) fn starting_at(mut self, start: LogPosition, base: Option<Checkpoint>) -> Self {
        self.files.retain(|&file| file >= start.file);
        Self { base, offset: start.offset, lsn: start.lsn, ..self }
    }

    fn is_consistent(&self) -> bool {
        self.files.is_sorted_by(|one, next| one < next) && self.offset.max(self.lsn) < 1 << 62
    }
}

/// A store's checkpoints, oldest first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Catalog {
    /// Tells the store from others, and stays with its copies.
    pub store: String,
    /// How many of the newest are kept, besides the named ones and the head.
    pub keep: u32,
    /// The checkpoint that the store opens at: the newest, unless it was rolled back.
    pub head: Option<u64>,
    /// Those that are kept.
    pub checkpoints: Vec<Checkpoint>,
    /// A shard's part of a two-phase commit that is not decided yet, or was aborted. They open only by uid.
    #[serde(rename = "aside", default, skip_serializing_if = "Vec::is_empty")]
    pub prepared: Vec<Checkpoint>,
    /// Set once a server has had the directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<ShardEntry>,
    /// Set if the store has one, or had when its writer was killed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<LogMeta>,
    /// No checkpoint has had this id, or a higher one.
    pub next_id: u64,
    pub(crate) next_file: u64,
}

fn unix_time() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn fresh_uid() -> String {
    format!("{:016x}{:016x}", random(), random())
}

impl Catalog {
    pub(crate) fn new() -> Self {
        Self {
            store: fresh_uid(),
            keep: DEFAULT_KEEP,
            head: None,
            checkpoints: vec![],
            prepared: vec![],
            shard: None,
            log: None,
            next_id: 1,
            next_file: 1,
        }
    }

    pub(crate) fn is_consistent(&self) -> bool {
        let ids = self.checkpoints.iter().map(|checkpoint| checkpoint.id);
        ids.chain([self.next_id, 1 << 63]).is_sorted_by(|one, next| one < next)
            && (self.head().is_some() || (self.head.is_none() && self.checkpoints.is_empty()))
            && self.shard.iter().all(|it| it.id.index < it.id.count && it.id.count <= PARTITIONS)
            && self.log.iter().all(LogMeta::is_consistent)
            && self.keep > 0
            && self.next_file <= 1 << 40
    }

    /// That of a store of its own, with this one's identity and settings.
    pub(crate) fn with_only(&self, checkpoint: Checkpoint) -> Self {
        Self {
            store: self.store.clone(),
            keep: self.keep,
            head: Some(checkpoint.id),
            next_id: checkpoint.id.saturating_add(1),
            next_file: u64::from(checkpoint.manifest) + 1,
            checkpoints: vec![Checkpoint { is_undone: false, ..checkpoint }],
            prepared: Vec::new(),
            shard: None,
            log: None,
        }
    }

    /// Those that are listed, then those prepared, and then the log's base if it is neither.
    pub fn all(&self) -> impl Iterator<Item = &Checkpoint> {
        let known = || self.checkpoints.iter().chain(&self.prepared);
        known().chain(self.log_base().filter(|base| known().all(|it| it.uid != base.uid)))
    }

    pub fn log_base(&self) -> Option<&Checkpoint> {
        self.log.as_ref()?.base.as_ref()
    }

    /// The head, unless there is no checkpoint yet.
    pub fn head(&self) -> Option<&Checkpoint> {
        self.checkpoints.iter().find(|checkpoint| Some(checkpoint.id) == self.head)
    }

    /// The checkpoint with that id, in decimal, or that name or uid.
    pub fn find(&self, which: &str) -> Result<&Checkpoint> {
        let is_it = |it: &&Checkpoint| {
            it.id.to_string() == which || it.uid == which || it.label.name.as_deref() == Some(which)
        };
        self.checkpoints.iter().find(is_it).ok_or_else(|| {
            let describe = |it: &Checkpoint| match &it.label.name {
                Some(name) => format!("{} ({name:?})", it.id),
                None => it.id.to_string(),
            };
            let kept: Vec<_> = self.checkpoints.iter().map(describe).collect();
            error!(NotFound, "there is no checkpoint {which:?}; the store has [{}]", kept.join(", "))
        })
    }

    /// Makes it the head, as the successor of the one that is.
    pub fn put(&mut self, new: Checkpoint) {
        self.branch(new, self.head);
    }

    /// Makes it the head, as the successor of `base`. A head that this displaces stays until the next.
    pub(crate) fn branch(&mut self, new: Checkpoint, base: Option<u64>) {
        for old in self.checkpoints.iter_mut().filter(|old| Some(old.id) >= base) {
            old.is_undone = Some(old.id) > base;
        }
        let displaced = self.head.filter(|_| self.head != base);
        self.insert(new);
        self.trim(displaced);
    }

    /// Makes it the head, in place of any with its id, and of a partial one.
    pub(crate) fn insert(&mut self, new: Checkpoint) {
        self.checkpoints.retain(|old| old.id != new.id && !old.is_partial);
        for old in self.checkpoints.iter_mut().filter(|old| old.label.name == new.label.name) {
            old.label.name = None;
        }
        (self.head, self.next_id) = (Some(new.id), self.next_id.max(new.id.saturating_add(1)));
        self.checkpoints.insert(self.checkpoints.partition_point(|old| old.id < new.id), new);
    }

    /// Puts it in place of the one with its uid, if there still is one.
    pub(crate) fn repoint(&mut self, new: &Checkpoint) {
        let base = self.log.iter_mut().flat_map(|log| &mut log.base);
        let all = self.checkpoints.iter_mut().chain(&mut self.prepared).chain(base);
        for old in all.filter(|old| old.uid == new.uid) {
            (old.manifest, old.checksum) = (new.manifest, new.checksum);
        }
    }

    /// Keeps the named ones, the head, `also`, and the newest `keep`, among which the undone come last.
    pub(crate) fn trim(&mut self, also: Option<u64>) {
        let mut newest: Vec<_> = self.checkpoints.iter().rev().collect();
        newest.sort_by_key(|checkpoint| checkpoint.is_undone);
        let newest = newest.into_iter().take(self.keep as usize).map(|checkpoint| checkpoint.id);
        let kept: HashSet<u64> = newest.chain(self.head).chain(also).collect();
        self.checkpoints
            .retain(|checkpoint| kept.contains(&checkpoint.id) || checkpoint.label.name.is_some());
    }

    /// Fails if the store has only some of the keys. Errors call it `path`.
    pub fn check_unsharded(&self, path: impl std::fmt::Display) -> Result<()> {
        require!(
            !self.shard.as_ref().is_some_and(|shard| shard.in_cluster),
            "{path} has only one server's part of a cluster; give the cluster's URL"
        );
        match self.shard.as_ref().map(|shard| shard.id) {
            Some(ShardId { index, count: count @ 2.. }) => Err(error!(
                InvalidArgument,
                "{path} is only shard {index} of {count}; serve it with the others, or join them with \
                 `recore reshard`"
            )),
            _ => Ok(()),
        }
    }

    /// Lists one that is prepared, as the newest. It ends no other, and becomes the head only if there is none.
    pub fn list_prepared(&mut self, uid: &str) -> Result<()> {
        let Some(at) = self.prepared.iter().position(|it| it.uid == uid) else {
            return self.find(uid).map(drop);
        };
        let new = self.prepared.remove(at);
        (self.head, self.next_id) = (self.head.or(Some(new.id)), self.next_id.max(new.id.saturating_add(1)));
        self.checkpoints.push(new);
        Ok(())
    }

    /// Makes the list of checkpoints that of another shard, taking them from those listed or prepared here.
    pub fn follow(&mut self, leader: &Self) -> Result<()> {
        let own = |theirs: &Checkpoint| {
            let found = self.all().find(|own| own.uid == theirs.uid)?;
            Some(Checkpoint { manifest: found.manifest, checksum: found.checksum, ..theirs.clone() })
        };
        if let Some(head) = leader.head().filter(|head| own(head).is_none()) {
            bail!(Damaged, "its directory lacks checkpoint {}, the store's head", head.id);
        }
        self.checkpoints = leader.checkpoints.iter().filter_map(own).collect();
        self.prepared.retain(|it| self.checkpoints.iter().all(|listed| listed.uid != it.uid));
        (self.head, self.keep, self.next_id) = (leader.head, leader.keep, leader.next_id);
        Ok(())
    }
}

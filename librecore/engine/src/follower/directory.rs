//! A directory as a follower's source: its newest save, of which only the new records are read.
//!
//! That is its head or, if it has a log, the log's base. A writer with a log saves often while it has followers.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use foldhash::HashSet;
use recore_common::{Error, Result, Status};
use roaring::RoaringBitmap;

use super::{INTERVAL, LocalCopy, Source};
use crate::batch::TableHandle;
use crate::storage::{
    Disk, FOLLOWERS_FILE, Lease, Lock, LogMeta, LogReader, OpenCheckpoint, SavedTable, SegmentId,
    SegmentMeta, VersionSet, is_url,
};
use crate::util::try_filled;

pub struct DirectorySource {
    versions: VersionSet,
    /// By which the writer knows that it has a follower.
    presence: Option<Lease>,
    /// The uid of the save that the copy is equal to, which is empty if there was none.
    current: Option<String>,
    /// Whether the writer removed files before the last pull had read them. Only then does the next hold a lease,
    /// so that a follower which freezes seldom keeps any.
    was_overtaken: bool,
    tables: BTreeMap<String, FollowedTable>,
}

struct FollowedTable {
    local: Arc<TableHandle>,
    segments: BTreeMap<SegmentId, ReadSegment>,
    /// The keys whose records have died, and for which no other has been read yet.
    outdated: HashSet<u64>,
}

/// A deletion only marks a record as dead, and its file may then go at once. So the keys are kept here.
struct ReadSegment {
    keys: Vec<u64>,
    /// The records that the copy has.
    applied: RoaringBitmap,
}

impl DirectorySource {
    pub fn open(disk: Arc<dyn Disk>) -> Result<Self> {
        let versions = VersionSet::open_to_read(disk)?;
        versions.catalog().check_unsharded(versions.files().disk().path().display())?;
        Ok(Self { versions, presence: None, current: None, was_overtaken: false, tables: BTreeMap::new() })
    }

    fn apply(&mut self, copy: &LocalCopy, mut saved: Vec<SavedTable>) -> Result<()> {
        saved.retain(|it| copy.only().is_none_or(|only| only.contains(&it.description.name)));
        let locals = copy.adopt(&Vec::from_iter(saved.iter().map(|it| it.description.clone())))?;
        self.tables.retain(|_, table| locals.iter().any(|local| Arc::ptr_eq(local, &table.local)));
        let mut result = Ok(());
        for (saved, local) in saved.iter().zip(locals) {
            let table = self.tables.entry(local.name().into()).or_insert_with(|| {
                copy.count_snapshot();
                FollowedTable { local, segments: BTreeMap::new(), outdated: HashSet::default() }
            });
            result = result.and(table.apply(copy, saved));
        }
        result
    }
}

impl Source for DirectorySource {
    /// Each request to an object store is paid for.
    fn interval(&self) -> Duration {
        if is_url(self.versions.files().disk().path()) { Duration::from_secs(1) } else { INTERVAL }
    }

    fn pull(&mut self, copy: &LocalCopy) -> Result<bool> {
        let (began, catalog) = (Instant::now(), self.versions.reread()?);
        let disk = self.versions.files().disk();
        catalog.check_unsharded(disk.path().display())?;
        // Anew, since the writer replaces the file at each save.
        self.presence = disk.lock(FOLLOWERS_FILE, Lock::Shared).ok().flatten().or(self.presence.take());
        let (base, head) = (catalog.log_base(), catalog.head());
        let newest = base.or(head);
        let uid = newest.map_or_else(String::new, |it| it.uid.clone());
        if self.current.as_ref() != Some(&uid) {
            self.current = None;
            let applied = self.versions.load(base.map(|it| it.uid.as_str())).and_then(|loaded| {
                let (saved, _lease) = match loaded {
                    Some(OpenCheckpoint { manifest, lease, .. }) => {
                        (manifest.tables, self.was_overtaken.then_some(lease))
                    }
                    None => (Vec::new(), None),
                };
                self.apply(copy, saved)
            });
            let is_missing = matches!(applied, Err(Error { status: Status::Damaged | Status::NotFound, .. }));
            self.was_overtaken = is_missing && newest.is_some_and(|it| self.versions.has_moved_on(it));
            if self.was_overtaken {
                return Ok(true);
            }
            applied?;
            self.current = Some(uid);
        }
        copy.set_checkpoint(head.cloned());
        let is_ahead = |log: &&LogMeta| {
            LogReader::new(self.versions.files(), log).and_then(LogReader::finds_mutation) != Ok(false)
        };
        let unsaved_since = catalog.log.as_ref().filter(is_ahead).map(LogMeta::earliest_time);
        copy.set_current_as_of(unsaved_since.and_then(instant_of).unwrap_or(began));
        Ok(false)
    }
}

/// From seconds since 1970.
fn instant_of(time: f64) -> Option<Instant> {
    let then = UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(time).ok()?)?;
    Instant::now().checked_sub(then.elapsed().unwrap_or_default())
}

impl FollowedTable {
    /// What it has read before a failure need not be read again.
    fn apply(&mut self, copy: &LocalCopy, saved: &SavedTable) -> Result<()> {
        self.segments.retain(|id, ReadSegment { keys, applied }| {
            let same = |it: &&SegmentMeta| it.segment.id() == *id && it.records as usize == keys.len();
            let meta = saved.rows.segment(id.0).filter(same);
            let dead = meta.map_or_else(|| applied.clone(), |meta| &*applied & &meta.dead);
            self.outdated.extend(dead.iter().map(|record| keys[record as usize]));
            *applied -= dead;
            meta.is_some()
        });
        let results = saved.rows.segments().map(|meta| self.read_new(copy, saved, meta));
        results.fold(Ok(()), Result::and)?;
        copy.delete(&self.local, &Vec::from_iter(self.outdated.iter().copied()))?;
        self.outdated = HashSet::default();
        copy.publish(&self.local);
        Ok(())
    }

    fn read_new(&mut self, copy: &LocalCopy, saved: &SavedTable, meta: &SegmentMeta) -> Result<()> {
        let segment = match self.segments.entry(meta.segment.id()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                meta.segment.check_size(meta.records)?;
                new.insert(ReadSegment {
                    keys: try_filled(0, meta.records as usize)?,
                    applied: RoaringBitmap::new(),
                })
            }
        };
        let layout = saved.description.layout();
        if segment.applied.len() == meta.live_count() {
            return Ok(());
        }
        let (mut new, width) = (meta.live(), layout.format.width);
        new.records -= &segment.applied;
        let (mut keys, mut rows) = (Vec::new(), Vec::new());
        new.read_all(|records| {
            keys.clear();
            rows.resize(records.len() * width, 0.0);
            for ((_, content), row) in records.iter().zip(rows.chunks_mut(width)) {
                let record = layout.parse(content);
                layout.format.decode(record.values, row);
                keys.push(record.key);
            }
            copy.write(&self.local, &keys, &rows)?;
            for ((address, _), &key) in records.iter().zip(&keys) {
                segment.keys[address.record() as usize] = key;
                segment.applied.insert(address.record());
                self.outdated.remove(&key);
            }
            Ok(())
        })
    }
}

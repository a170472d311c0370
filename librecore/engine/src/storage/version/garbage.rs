//! Removing the files that nothing needs, and keeping count of what the rest take.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;

use super::{Catalog, Summary};
use crate::storage::{Files, Lock, Numbered};

/// Segments that stay whatever the catalog says.
#[derive(Clone, Default)]
pub struct PinnedSegments {
    /// By readers of manifests that are no longer listed.
    by_readers: HashSet<u32>,
    /// A manifest that cannot be read may need any segment that is older than itself.
    all_below: u32,
}

impl PinnedSegments {
    pub fn contains(&self, segment: u32) -> bool {
        self.is_unreadable(segment) || self.by_readers.contains(&segment)
    }

    /// Whether a manifest that cannot be read may need it.
    pub fn is_unreadable(&self, segment: u32) -> bool {
        segment <= self.all_below
    }

    pub fn has_readers(&self) -> bool {
        !self.by_readers.is_empty()
    }
}

#[derive(Default)]
pub struct Collector {
    /// By manifest.
    summaries: HashMap<u32, Summary>,
    /// As it last found them.
    pub(super) pinned: PinnedSegments,
}

impl Collector {
    /// Removes the files that no checkpoint, reader or table needs. What cannot go now goes next time.
    pub fn remove_obsolete_files(&mut self, files: &Files, catalog: &Catalog) {
        // Listed before those in use are, since a segment is in use before it has a file.
        files.may_have_garbage.store(false, Relaxed);
        let Ok(present) = files.numbered() else { return };
        let in_use = files.segments_in_use();
        let mut manifests: HashMap<u32, Option<u32>> =
            catalog.all().map(|it| (it.manifest, Some(it.checksum))).collect();
        for &file in &present {
            let remove = || {
                let _lock = files.disk.lock(&file.name(), Lock::Exclusive).ok()??;
                files.disk.remove(&file.name()).ok()
            };
            if matches!(file, Numbered::Manifest(number) if !manifests.contains_key(&number))
                && remove().is_none()
            {
                manifests.insert(file.number(), None);
                files.may_have_garbage.store(true, Relaxed);
            }
        }

        self.summaries.retain(|manifest, _| manifests.contains_key(manifest));
        let (mut pinned, mut needed) =
            (PinnedSegments::default(), HashSet::from_iter(in_use.keys().copied()));
        for (&manifest, &checksum) in &manifests {
            let known = self.summaries.remove(&manifest);
            match known.map_or_else(|| Summary::read(files, manifest, checksum), Ok) {
                Ok(summary) => {
                    if checksum.is_some() { &mut needed } else { &mut pinned.by_readers }
                        .extend(&summary.segments);
                    self.summaries.insert(manifest, summary);
                }
                Err(_) => pinned.all_below = pinned.all_below.max(manifest),
            }
        }
        for file in present {
            let is_obsolete = match file {
                Numbered::Segment(it) => !pinned.contains(it) && !needed.contains(&it),
                Numbered::Log(it) => catalog.log.as_ref().is_none_or(|log| !log.files.contains(&it)),
                Numbered::Manifest(_) => false,
            };
            if is_obsolete {
                _ = files.disk.remove(&file.name());
            }
        }
        self.pinned = pinned;

        let listed = || catalog.all().filter_map(|it| self.summaries.get(&it.manifest));
        files.reserve.stored_bytes.store(in_use.values().sum(), Relaxed);
        let largest = listed().map(|it| it.largest_segment).chain(in_use.into_values()).max();
        files.reserve.segment_bytes.store(largest.unwrap_or(0), Relaxed);
        files.reserve.manifest_bytes.store(listed().map(|it| it.file_bytes).sum(), Relaxed);
        files.reserve.fill();
    }
}

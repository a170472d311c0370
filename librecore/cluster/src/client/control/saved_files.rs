//! Reading a checkpoint's files from the shards, as if they were one store's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use recore_common::Result;
use recore_engine::{CheckpointReader, PartitionSet, RemoteDirectory, RemoteDisk, SavedFile};

use crate::client::connection::{Cluster, Session, View};
use crate::metadata::merge_descriptions;
use crate::wire::{ControlRequest, MAX_SAVED_BYTES, malformed};

/// One shard's part. The shard keeps the files for as long as the session's connection lasts.
struct ShardDirectory {
    cluster: Arc<Cluster>,
    shard: usize,
    uid: String,
    path: PathBuf,
    sizes: BTreeMap<String, u64>,
    session: Mutex<Session>,
}

pub fn open(cluster: &Arc<Cluster>, uid: &str) -> Result<CheckpointReader> {
    let open_all = |session: &mut Session| {
        let open_part = |(shard, only)| {
            CheckpointReader::open(
                RemoteDisk::of(ShardDirectory::open(cluster, &session.view, shard, uid, only)?),
                None,
            )
        };
        parts(&session.view).into_iter().map(open_part).collect::<Result<Vec<_>>>()
    };
    let shards =
        cluster.on_latest_map(&mut cluster.session(), || PartitionSet::ALL, cluster.deadline(), open_all)?;
    let tables = merge_descriptions(shards.iter().map(CheckpointReader::descriptions).collect())?;
    CheckpointReader::join(shards, tables, "the servers".into())
}

/// The shards to read, and in a cluster their partitions. Those are from as few as will do, and from the same each time,
/// since a file is read whole.
fn parts(view: &View) -> Vec<(usize, Option<PartitionSet>)> {
    let Some(map) = view.map() else { return view.shards().map(|shard| (shard, None)).collect() };
    let (mut shards, mut rest) = (Vec::from_iter(view.shards()), PartitionSet::ALL);
    shards.sort_by_key(|&shard| map.members[shard].id);
    let part = |shard| {
        let own = map.held_by(shard).intersection(rest);
        rest = rest.without(own);
        (!own.is_empty()).then_some((shard, Some(own)))
    };
    shards.into_iter().filter_map(part).collect()
}

impl ShardDirectory {
    fn open(
        cluster: &Arc<Cluster>,
        view: &Arc<View>,
        shard: usize,
        uid: &str,
        only: Option<PartitionSet>,
    ) -> Result<Self> {
        let mut this = Self {
            cluster: cluster.clone(),
            shard,
            uid: uid.into(),
            path: format!("shard {shard}").into(),
            sizes: BTreeMap::new(),
            session: Session::new(view.clone()).into(),
        };
        let (session, request) =
            (this.session.get_mut().unwrap(), ControlRequest::ListSaved { uid: uid.into(), only });
        let files: Vec<SavedFile> = cluster.request_on(session, shard..shard + 1, &request, true)?.remove(0);
        this.sizes = files.into_iter().map(|it| (it.name, it.bytes)).collect();
        Ok(this)
    }
}

impl RemoteDirectory for ShardDirectory {
    fn path(&self) -> &Path {
        &self.path
    }

    fn names(&self) -> Result<Vec<String>> {
        Ok(self.sizes.keys().cloned().collect())
    }

    fn size(&self, name: &str) -> Result<Option<u64>> {
        Ok(self.sizes.get(name).copied())
    }

    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut session = self.session.lock().unwrap();
        for (part, offset) in buffer.chunks_mut(MAX_SAVED_BYTES).zip((offset..).step_by(MAX_SAVED_BYTES)) {
            let request = ControlRequest::ReadSaved {
                uid: self.uid.clone(),
                name: name.into(),
                offset,
                len: part.len(),
            };
            let bytes = self.cluster.request_bytes_on(&mut session, self.shard, &request)?;
            if bytes.len() != part.len() {
                return Err(session.view.blame(self.shard, malformed("length")));
            }
            part.copy_from_slice(&bytes);
        }
        Ok(())
    }
}

impl Drop for ShardDirectory {
    fn drop(&mut self) {
        _ = self.session.get_mut().map(|session| std::mem::take(session).end());
    }
}

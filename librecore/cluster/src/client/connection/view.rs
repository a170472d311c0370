//! Which servers there are, and where each key goes: for a fixed list always, and for a cluster during one epoch.

use std::ops::Range;

use recore_common::{Error, Result, error};
use recore_engine::{PARTITIONS, PartitionSet};
use recore_replication::Map;

#[derive(Default)]
pub struct View {
    addresses: Vec<String>,
    map: Option<Map>,
    /// For reads.
    pub primaries: Targets,
    /// For mutations.
    pub holders: Targets,
    lost: PartitionSet,
}

/// The shards that get each partition's keys.
#[derive(Default)]
pub struct Targets {
    shards: Vec<u16>,
    /// Where each partition's begin, and then where the last end.
    starts: Vec<u32>,
    count: usize,
}

impl Targets {
    fn new<I: IntoIterator<Item = u16>>(count: usize, of: impl Fn(usize) -> I) -> Self {
        let mut new = Self { shards: Vec::new(), starts: vec![0], count };
        for partition in 0..PARTITIONS {
            new.shards.extend(of(partition));
            new.starts.push(new.shards.len() as u32);
        }
        new
    }

    /// For a fixed list of that many.
    pub fn fixed(count: usize) -> Self {
        Self::new(count, |partition| [(partition * count / PARTITIONS) as u16])
    }

    /// How many shards there are.
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn of(&self, partition: usize) -> &[u16] {
        &self.shards[self.starts[partition] as usize..self.starts[partition + 1] as usize]
    }
}

impl View {
    pub fn fixed(addresses: Vec<String>) -> Self {
        let (primaries, holders) = (Targets::fixed(addresses.len()), Targets::fixed(addresses.len()));
        Self { addresses, primaries, holders, ..Self::default() }
    }

    pub fn of(map: Map) -> Self {
        let targets = |most| Targets::new(map.members.len(), |it| map.holders[it].iter().copied().take(most));
        Self {
            addresses: map.members.iter().map(|it| it.address.clone()).collect(),
            primaries: targets(1),
            holders: targets(usize::MAX),
            lost: map.lost(),
            map: Some(map),
        }
    }

    /// `None` for a fixed list.
    pub fn map(&self) -> Option<&Map> {
        self.map.as_ref()
    }

    pub fn shards(&self) -> Range<usize> {
        0..self.addresses.len()
    }

    pub fn address(&self, shard: usize) -> &str {
        &self.addresses[shard]
    }

    /// Whether any server holds a partition that it did not then.
    pub fn has_new_copies_since(&self, earlier: &Self) -> bool {
        let Some((now, then)) = self.map().zip(earlier.map()) else { return false };
        let held_then = |id| then.position(id).map(|it| then.held_by(it)).unwrap_or_default();
        now.members.iter().enumerate().any(|(at, it)| !now.held_by(at).without(held_then(it.id)).is_empty())
    }

    /// Names the shard in an error. That is done once, where the error arises.
    pub fn blame(&self, shard: usize, cause: Error) -> Error {
        cause.within(&format!("shard {shard} at {}", self.addresses[shard]))
    }

    /// Fails if any partition that `needed` gives is lost.
    pub fn check_has(&self, needed: impl FnOnce() -> PartitionSet) -> Result<()> {
        let Some(map) = self.map().filter(|_| !self.lost.is_empty()) else { return Ok(()) };
        let missing = needed().intersection(self.lost);
        if missing.is_empty() { Ok(()) } else { Err(lost_partitions(map, missing)) }
    }
}

pub fn lost_partitions(map: &Map, lost: PartitionSet) -> Error {
    let last = map.absent.iter().filter(|it| !it.held.intersection(lost).is_empty());
    error!(
        Unavailable,
        "all copies of {} of the {PARTITIONS} partitions are gone; start any of the servers that had them ({}) with \
         its directory, until none is missing, or else restore a copy into a new cluster",
        map.lost().len(),
        Vec::from_iter(last.map(|it| it.node.address.as_str())).join(", ")
    )
}

//! Listing a table's keys.

use recore_common::Result;
use recore_engine::{Cursor, PARTITIONS, PartitionSet, TableStats};

use crate::client::connection::{Cluster, Session};
use crate::wire::{ControlRequest, KeyPage};

/// A cluster's page is a sixteenth of the table, within these bounds. Each costs its servers a pass over their keys.
const PAGES: u64 = 16;
const LEAST_KEYS: u64 = 4 << 20;
const MOST_KEYS: u64 = 64 << 20;

/// As `Backend::list_keys`.
pub fn list_keys(
    cluster: &Cluster,
    table: &str,
    from: Cursor,
    keys: &mut Vec<u64>,
) -> Result<Option<Cursor>> {
    if cluster.registry().is_some() {
        let before = keys.len();
        return list_partitions(cluster, table, from.shard, keys).inspect_err(|_| keys.truncate(before));
    }
    let mut session = cluster.session();
    let next = fetch(cluster, &mut session, table, from, None, keys)?;
    Ok(next.or(session.view.shards().nth(from.shard + 1).map(Cursor::of_shard)))
}

fn fetch(
    cluster: &Cluster,
    session: &mut Session,
    table: &str,
    from: Cursor,
    only: Option<PartitionSet>,
    keys: &mut Vec<u64>,
) -> Result<Option<Cursor>> {
    let request = ControlRequest::List { table: table.into(), from, only };
    let page: KeyPage = cluster.request_on(session, from.shard..from.shard + 1, &request, true)?.remove(0);
    keys.try_reserve(page.keys.len())?;
    keys.extend(page.keys);
    Ok(page.next.filter(|next| next.shard == from.shard))
}

/// A page is a run of whole partitions, so the cursor means the same under any map.
fn list_partitions(
    cluster: &Cluster,
    table: &str,
    first: usize,
    keys: &mut Vec<u64>,
) -> Result<Option<Cursor>> {
    let shards: Vec<TableStats> = cluster.request_all(&ControlRequest::TableStats { table: table.into() })?;
    let rows = shards.iter().map(|it| it.rows).fold(1, u64::saturating_add);
    let count =
        (PARTITIONS as u64 * (rows / PAGES).clamp(LEAST_KEYS, MOST_KEYS) / rows).clamp(1, PARTITIONS as u64);
    let end = PARTITIONS.min(first + count as usize);
    let (mut rest, mut session) = (PartitionSet::from_iter(first..end), cluster.session());
    while !rest.is_empty() {
        let (before, wanted) = (keys.len(), rest);
        let listed = cluster.on_latest_map(
            &mut session,
            || wanted,
            cluster.deadline(),
            |session| {
                let map = session.view.map().expect("it is a cluster's");
                let shard = map.holders[wanted.iter().next().expect("some are left")][0].into();
                let (only, mut next) =
                    (map.primaries_of(shard).intersection(wanted), Some(Cursor::of_shard(shard)));
                keys.truncate(before);
                while let Some(from) = next {
                    next = fetch(cluster, session, table, from, Some(only), keys)?;
                }
                Ok(only)
            },
        );
        rest = rest.without(listed?);
    }
    Ok((end < PARTITIONS).then(|| Cursor::of_shard(end)))
}

//! A member's counts without the copies that others are the primaries of, so that a client can add them up.

use std::collections::BTreeMap;

use recore_common::Result;
use recore_engine::{
    Backend, ChangePosition, Changes, DropCounts, JsonObject, PartitionSet, TableHandle, TableStats,
};
use serde_json::json;

use crate::server::shard::Shard;

pub struct Share<'a> {
    pub shard: &'a Shard,
    pub primaries: PartitionSet,
    pub held: PartitionSet,
}

impl Share<'_> {
    /// `rows` is exact, and `bytes` is all that the server uses. The other counts are shared out in proportion.
    pub fn table_stats(&self, table: &TableHandle) -> Result<TableStats> {
        let (all, rows) =
            (self.shard.store.table_stats(table)?, self.shard.store.rows_in(table, self.primaries)?);
        let part = |count: u64, own: u64, of: u64| {
            (u128::from(count) * u128::from(own) / u128::from(of.max(own).max(1))) as u64
        };
        let DropCounts { expired_rows, evicted_rows, unadmitted_keys } = all.dropped;
        let [expired_rows, evicted_rows, unadmitted_keys] = [expired_rows, evicted_rows, unadmitted_keys]
            .map(|count| part(count, self.primaries.len() as u64, self.held.len() as u64));
        Ok(TableStats {
            rows,
            rows_in_memory: part(all.rows_in_memory, rows, all.rows),
            cold_bytes: part(all.cold_bytes, rows, all.rows),
            dropped: DropCounts { expired_rows, evicted_rows, unadmitted_keys },
            ..all
        })
    }

    pub fn restrict_stats(&self, stats: &mut JsonObject) {
        let all = self.shard.store.tables().all();
        let tables =
            BTreeMap::from_iter(all.iter().filter_map(|it| Some((it.name(), self.table_stats(it).ok()?))));
        stats.insert("rows".into(), tables.values().map(|it| it.rows).sum::<u64>().into());
        stats.insert("tables".into(), json!(tables));
    }

    /// It must list the keys in order to count them.
    pub fn changes(&self, asked: &[(String, Vec<ChangePosition>)], lists_keys: bool) -> Result<Vec<Changes>> {
        let mut all = self.shard.changes(asked, true)?;
        for Changes { count, keys, .. } in &mut all {
            keys.iter_mut().for_each(|keys| keys.retain(|&key| self.primaries.has_key(key)));
            *count = keys.as_ref().map(|keys| keys.len() as u64);
            keys.take_if(|_| !lists_keys);
        }
        Ok(all)
    }
}

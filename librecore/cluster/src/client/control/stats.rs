//! The stats of the whole store, from its shards'.

use std::collections::BTreeMap;

use recore_common::Result;
use recore_engine::{JsonObject, TableMap, TableStats};
use serde_json::{Value, json};

use crate::client::connection::Cluster;
use crate::wire::{self, ControlRequest};

/// Stats that mean nothing for the whole store.
const OF_ONE_SERVER: [&str; 13] = [
    "hit_curves",
    "cluster",
    "log",
    "followers",
    "store",
    "shard",
    "version",
    "connections",
    "head",
    "checkpoint_time",
    "disk_free_bytes",
    "refused_logins",
    "credentials_error",
];

/// `shards` must not be empty.
pub fn of_table(tables: &TableMap, name: &str, mut shards: Vec<TableStats>) -> TableStats {
    let mut total = shards.remove(0);
    shards.iter().for_each(|shard| total.merge(shard));
    total.pending_keys = tables.get(name).map_or(0, |table| table.pending_keys() as u64);
    total
}

/// Shard 0's, with all the shards' counts added up, and each one's own under "shards".
pub fn of_store(cluster: &Cluster, handles: &TableMap) -> Result<JsonObject> {
    cluster.pool().clear_confirmed();
    let (membership, mut session) = (cluster.membership(), cluster.session());
    let mut shards: Vec<JsonObject> = cluster.request_all_on(&mut session, &ControlRequest::Stats)?;
    let tables = shards.iter_mut().map(|stats| wire::from_json(&wire::to_json(&stats.remove("tables"))));
    let tables: Vec<BTreeMap<String, TableStats>> = tables.collect::<Result<_>>()?;
    let table = |name: &String| {
        let shards = tables.iter().filter_map(|it| it.get(name).cloned()).collect();
        (name.clone(), json!(of_table(handles, name, shards)))
    };
    let mut total = shards[0].clone();
    total.retain(|field, _| !OF_ONE_SERVER.contains(&field.as_str()));
    total.insert("tables".into(), tables[0].keys().map(table).collect::<JsonObject>().into());
    let each = |field| shards.iter().map(move |stats| stats.get::<str>(field).unwrap_or(&Value::Null));
    for field in ["memory", "rows", "bytes", "disk_bytes", "written_bytes", "hits", "misses"] {
        let sum = each(field).try_fold(0, |sum: u64, value| sum.checked_add(value.as_u64()?));
        total.entry(field).and_modify(|value| *value = sum.into());
    }
    total.entry("changed").and_modify(|value| *value = each("changed").any(|it| it == true).into());
    total.insert("background_error".into(), json!(each("background_error").find(|it| !it.is_null())));
    total.insert("read_only".into(), membership.check_writable().is_err().into());
    if cluster.check_directories().is_err() {
        total.remove("path");
    }
    for (shard, (stats, channel)) in shards.iter_mut().zip(&session.channels).enumerate() {
        stats.insert("address".into(), session.view.address(shard).into());
        stats.insert("transport".into(), json!(channel.as_ref().map(|channel| channel.transport())));
    }
    total.extend([("shards".into(), json!(shards)), ("ranks".into(), json!(cluster.rank()))]);
    total.extend(cluster.registry().map(|it| ("url".into(), it.url().into())));
    Ok(total)
}

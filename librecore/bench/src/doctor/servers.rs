//! Whether a store's servers can be reached, are well, and agree with each other.

use std::collections::{BTreeMap, BTreeSet};

use recore_cluster::{Client, Health, ShardHealth};
use recore_common::{Error, Result, Status};
use recore_engine::JsonObject;

use super::check::{Check, size};

const LEAST_FREE: u64 = 1 << 30;

/// `options` are a client's.
pub fn server_checks(options: JsonObject) -> Result<Vec<Check>> {
    let health = match Client::health(options) {
        Err(cause @ Error { status: Status::InvalidArgument, .. }) => return Err(cause),
        Err(cause) => return Ok(vec![Check::bad("store", cause, "check the URL, and that etcd is running")]),
        Ok(health) => health,
    };
    let shards = health.shards.iter().map(shard);
    Ok(shards.chain(versions(&health.shards)).chain(store(&health)).collect())
}

fn shard(shard: &ShardHealth) -> Check {
    let (name, problem) = (format!("server:{}", shard.address), shard.problem.as_deref());
    let Some(stats) = &shard.stats else {
        let remedy = match shard.has_refused {
            true => "give its token in RECORE_TOKEN or --token-file, and its TLS settings",
            false => "start it, and let this host reach that port",
        };
        return Check::bad(&name, problem.unwrap_or("it did not answer"), remedy);
    };
    let number = |field| stats.get::<str>(field).and_then(|it| it.as_u64());
    let is_member = shard.member.as_ref().is_none_or(|it| matches!(it.state, "member" | "draining"));
    match (problem.filter(|_| is_member), number("disk_free_bytes")) {
        (Some(problem), _) => Check::bad(&name, problem, "see its log, and `recore status`"),
        // A checkpoint may have to write every row that is in memory.
        (_, Some(free)) if free < number("bytes").unwrap_or(0).max(LEAST_FREE) => Check::bad(
            &name,
            format!("its disk has only {} free, which a checkpoint may need", size(free)),
            "free some space there, or add a server",
        ),
        _ => Check::good(&name, format!("it answers, and holds {} rows", number("rows").unwrap_or(0))),
    }
}

/// None if no server answered.
fn versions(shards: &[ShardHealth]) -> Option<Check> {
    let mut addresses = BTreeMap::<&str, BTreeSet<&str>>::new();
    for shard in shards {
        if let Some(version) = shard.stats.as_ref().and_then(|stats| stats.get("version")?.as_str()) {
            addresses.entry(version).or_default().insert(&shard.address);
        }
    }
    if addresses.len() < 2 {
        return addresses.keys().next().map(|version| Check::good("versions", format!("all run {version}")));
    }
    let group =
        |(version, all): (&str, BTreeSet<&str>)| format!("{version} on {}", Vec::from_iter(all).join(", "));
    let detail = Vec::from_iter(addresses.into_iter().map(group)).join("; ");
    Some(Check::bad("versions", detail, "finish the upgrade, so that all run one version"))
}

fn store(health: &Health) -> Option<Check> {
    if let Some(problem) = &health.problem {
        return Some(Check::bad("store", problem, "see `recore status`"));
    }
    let exposed = health.cluster.as_ref().map(|it| it.single_host_partitions).filter(|&count| count > 0)?;
    let detail = format!("{exposed} partitions have all their copies on one host");
    Some(Check::bad("store", detail, "add a server on another host"))
}

#[test]
fn shards_of_different_versions_are_named() {
    let shard = |(address, version): (&str, &str)| ShardHealth {
        address: address.into(),
        healthy: true,
        problem: None,
        has_refused: false,
        stats: Some(JsonObject::from_iter([("version".into(), version.into())])),
        member: None,
    };
    let shards = [("a:1", "0.1.0"), ("b:1", "0.1.0"), ("c:1", "0.2.0")].map(shard);
    assert!(!versions(&shards[..2]).unwrap().hurts && versions(&[]).is_none());
    let check = versions(&shards).unwrap();
    assert!(check.hurts && check.detail == "0.1.0 on a:1, b:1; 0.2.0 on c:1");
}

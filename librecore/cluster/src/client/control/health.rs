//! Whether each shard is well, and whether together they are one store. Asking changes nothing.

use std::collections::BTreeSet;

use recore_common::{Error, Result, Status};
use recore_engine::JsonObject;
use recore_replication::{Map, Node};
use serde::Serialize;

use crate::client::connection::{Cluster, lost_partitions};
use crate::registry::Registry;
use crate::threads::for_each_at_once;
use crate::wire::{ControlRequest, HelloReply, lost_updates};

#[derive(Serialize)]
pub struct Health {
    pub healthy: bool,
    /// What is wrong between shards that are each well.
    pub problem: Option<String>,
    pub shards: Vec<ShardHealth>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterHealth>,
}

#[derive(Serialize)]
pub struct ShardHealth {
    pub address: String,
    pub healthy: bool,
    pub problem: Option<String>,
    #[serde(skip)]
    pub has_refused: bool,
    /// `None` if it did not answer, or refused the client.
    pub stats: Option<JsonObject>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<MemberHealth>,
}

/// A server's place in its cluster.
#[derive(Serialize)]
pub struct MemberHealth {
    /// "member", "draining", "joining", "failed" or "removed".
    pub state: &'static str,
    pub host: String,
    pub zone: String,
    pub partitions: usize,
    pub primaries: usize,
}

#[derive(Default, Serialize)]
pub struct ClusterHealth {
    /// Zero until it has formed.
    pub epoch: u64,
    pub replicas: usize,
    /// Whether no partition is to move.
    pub settled: bool,
    /// Those with no copy, with too few, and with all their copies on one host.
    pub lost_partitions: usize,
    pub under_replicated_partitions: usize,
    pub single_host_partitions: usize,
}

/// Also says whether the servers that answered are all new.
fn probe(cluster: &Cluster, addresses: &[&str]) -> (Vec<ShardHealth>, bool) {
    let answers = for_each_at_once(addresses, |address| cluster.probe(address, &ControlRequest::Stats));
    let are_new =
        answers.iter().flatten().all(|(hello, _)| hello.members.is_empty() && hello.cluster.is_none());
    let shard = |(&address, answer): (&&str, Result<(HelloReply, JsonObject)>)| {
        let has_refused = matches!(answer, Err(Error { status: Status::Denied, .. }));
        let (problem, stats) = match answer {
            Ok((hello, stats)) => (problem(&hello, &stats), Some(stats)),
            Err(cause) => (Some(cause.message), None),
        };
        ShardHealth {
            address: address.into(),
            healthy: problem.is_none(),
            problem,
            has_refused,
            stats,
            member: None,
        }
    };
    (addresses.iter().zip(answers).map(shard).collect(), are_new)
}

pub fn check(cluster: &Cluster) -> Result<Health> {
    if let Some(registry) = cluster.registry() {
        return check_cluster(cluster, registry);
    }
    let view = cluster.view();
    let (shards, are_new) = probe(cluster, &Vec::from_iter(view.shards().map(|shard| view.address(shard))));
    let are_well = shards.iter().all(|it| it.healthy);
    let together = are_well.then(|| cluster.establish(false).and_then(|()| cluster.check_no_loss()));
    let is_only_new = |cause: &Error| are_new && cause.status == Status::Unavailable;
    let problem = together.and_then(Result::err).filter(|it| !is_only_new(it)).map(|cause| cause.message);
    Ok(Health { healthy: are_well && problem.is_none(), problem, shards, cluster: None })
}

/// Only its members must be well.
fn check_cluster(cluster: &Cluster, registry: &Registry) -> Result<Health> {
    let listing = registry.list()?;
    let (map, replicas) = (listing.map.as_ref(), listing.settings.replicas);
    let position = |node: &Node| map.and_then(|map| Some((map, map.position(node.id)?)));
    let latest = |node: &'_ Node| listing.servers.iter().find(|it| it.id == node.id).unwrap_or(node).clone();
    let others = listing.servers.iter().filter(|it| position(it).is_none());
    let nodes = Vec::from_iter(map.iter().flat_map(|map| &map.members).chain(others).map(latest));
    let (mut shards, _) = probe(cluster, &Vec::from_iter(nodes.iter().map(|it| it.address.as_str())));
    let mut are_well = true;
    for (shard, node) in shards.iter_mut().zip(nodes) {
        let (partitions, primaries) =
            position(&node).map_or((0, 0), |(map, at)| (map.held_by(at).len(), map.primaries_of(at).len()));
        let state = [["joining", "removed"], ["member", "draining"]][usize::from(position(&node).is_some())]
            [usize::from(node.is_draining)];
        // Its registration outlasts it by a moment.
        let state =
            if state == "joining" && shard.stats.is_none() && !shard.has_refused { "failed" } else { state };
        are_well &= shard.healthy || position(&node).is_none();
        shard.member = Some(MemberHealth { state, host: node.host, zone: node.zone, partitions, primaries });
    }
    let summary = map.map_or(ClusterHealth { replicas, ..ClusterHealth::default() }, summarize);
    let problem = match map {
        None if listing.servers.len() < replicas => {
            Some(format!("the cluster has not formed yet; it needs at least {replicas} servers"))
        }
        None => Some("the cluster has not formed yet; each server says what it waits for".into()),
        Some(map) if summary.lost_partitions > 0 => Some(lost_partitions(map, map.lost()).message),
        Some(map) => (summary.under_replicated_partitions > 0).then(|| {
            let remedy = if map.members.len() < replicas { "add a server" } else { "they are being rebuilt" };
            format!(
                "{} partitions have fewer than {replicas} copies; {remedy}",
                summary.under_replicated_partitions
            )
        }),
    };
    Ok(Health { healthy: are_well && problem.is_none(), problem, shards, cluster: Some(summary) })
}

fn summarize(map: &Map) -> ClusterHealth {
    let hosts = |holders: &[u16]| {
        BTreeSet::from_iter(holders.iter().map(|&it| &map.members[usize::from(it)].host)).len()
    };
    ClusterHealth {
        epoch: map.epoch,
        replicas: map.replicas,
        settled: map.is_settled,
        lost_partitions: map.lost().len(),
        under_replicated_partitions: map.partitions_where(|it| it.len() < map.replicas).len(),
        single_host_partitions: map.partitions_where(|it| it.len() > 1 && hosts(it) == 1).len(),
    }
}

fn problem(hello: &HelloReply, stats: &JsonObject) -> Option<String> {
    let failing = |field, what| Some(format!("{what}: {}", stats.get::<str>(field)?.as_str()?));
    (hello.damage.clone())
        .or_else(|| hello.has_lost_updates.then(|| lost_updates().message))
        .or_else(|| Some(stats.get("cluster")?["problem"].as_str()?.into()))
        .or_else(|| failing("background_error", "saving or compaction is failing"))
        .or_else(|| failing("credentials_error", "it cannot reload its tokens or certificates"))
}

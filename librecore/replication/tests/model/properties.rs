//! What must always hold, and what must happen at least once for a search to mean anything.

use stateright::Property;

use crate::cluster::{Cluster, Epoch};
use crate::compact::{Sequence, Set};
use crate::coordinator::Phase;
use crate::scenario::{ById, MAX_MUTATIONS, PARTITIONS, SERVERS, Scenario};

pub const REPLICATED: &str = "an acknowledged mutation is in every holder's copy";
pub const DURABLE: &str = "no epoch begins without a mutation that an earlier one acknowledged";
pub const ONE_ORDER: &str = "mutations are applied once, and in one order";
pub const FRESH_READS: &str = "a read has every acknowledged mutation";
pub const LOST_IS_NOT_SERVED: &str = "a lost partition is not served, and only a whole copy is";
pub const HELD_IS_WHOLE: &str = "a server reports as held only the partitions that it has whole";
pub const NO_FALSE_LOSS: &str = "no server with its disk is found to have lost updates";

pub const ACKNOWLEDGED: &str = "every mutation is acknowledged";
pub const FAILOVER: &str = "a backup serves a mutation that was acknowledged before its primary left";
pub const RETRY: &str = "a failover finishes a mutation, and its retry is acknowledged";
pub const DEPOSED: &str = "a deposed server still has its lease";
pub const OVERTAKEN: &str = "a coordinator has sealed a server, and another has changed the map";
pub const RECOVERED: &str = "a server restarts with an intent that another has applied";
pub const MOVED: &str = "a partition is served with a new copy, and a mutation from before its move";
pub const HEALED: &str = "a lost partition is served again";
pub const REJOINED: &str = "a server joins again with no partition";

pub fn all() -> Vec<Property<Scenario>> {
    vec![
        Property::always(REPLICATED, is_replicated),
        Property::always(DURABLE, is_durable),
        Property::always(ONE_ORDER, has_one_order),
        Property::always(FRESH_READS, has_fresh_reads),
        Property::always(LOST_IS_NOT_SERVED, serves_only_whole_copies),
        Property::always(HELD_IS_WHOLE, |_, it: &Cluster| {
            it.servers.iter().all(|it| it.disk.held.iter().all(|held| it.disk.rows[held] == it.disk.log))
        }),
        Property::always(NO_FALSE_LOSS, |_, it: &Cluster| {
            it.servers.iter().all(|it| !it.disk.has_lost_updates)
        }),
        Property::sometimes(ACKNOWLEDGED, |scenario: &Scenario, it: &Cluster| {
            it.acknowledged[..scenario.mutations].iter().all(Option::is_some)
        }),
        Property::sometimes(FAILOVER, |_, it: &Cluster| {
            let is_without_0 = |now: &Epoch| now.is_whole() && !now.map.servers().contains(0);
            it.acknowledged[0] == Some(1) && it.serving(1).is_some_and(is_without_0)
        }),
        Property::sometimes(RETRY, |_, it: &Cluster| {
            it.acknowledged[0] > Some(it.etcd.cut.epoch) && it.etcd.cut.tail.contains(&0)
        }),
        Property::sometimes(DEPOSED, |_, it: &Cluster| {
            (0..SERVERS).any(|server| it.serving(server).is_some() && !it.etcd.servers().contains(server))
        }),
        Property::sometimes(OVERTAKEN, |_, it: &Cluster| {
            let mut sealing = it.attempts.iter().flatten().filter(|it| it.phase == Phase::Seal);
            sealing.any(|attempt| attempt.map.epoch < it.etcd.epoch && !attempt.answered().is_empty())
        }),
        Property::sometimes(RECOVERED, |_, it: &Cluster| {
            it.order.to_set().contains(0)
                && it.servers.iter().any(|it| it.map.is_none() && it.disk.intents[0].is_some())
        }),
        Property::sometimes(MOVED, |_, it: &Cluster| {
            let has_new_copy = |server| {
                let first = it.epochs[0].map.share_of(server);
                it.serving(server).is_some_and(|now| !now.map.share_of(server).is_subset(first))
            };
            it.acknowledged[0] == Some(1) && (0..SERVERS).any(has_new_copy)
        }),
        Property::sometimes(HEALED, |_, it: &Cluster| {
            it.serving(0).is_some_and(|now| now.is_whole() && earlier(it, now).any(|it| !it.is_whole()))
        }),
        Property::sometimes(REJOINED, |_, it: &Cluster| {
            it.serving(0).is_some_and(|now| {
                now.map.share_of(0).is_empty() && earlier(it, now).any(|it| !it.map.servers().contains(0))
            })
        }),
    ]
}

fn earlier<'a>(cluster: &'a Cluster, now: &'a Epoch) -> impl Iterator<Item = &'a Epoch> {
    cluster.epochs.iter().filter(|it| it.map.epoch < now.map.epoch)
}

fn acknowledged_before(cluster: &Cluster, epoch: u64) -> Set {
    (0..MAX_MUTATIONS).filter(|&it| cluster.acknowledged[it].is_some_and(|it| it < epoch)).collect()
}

fn has_acknowledged(cluster: &Cluster, server: usize, partition: usize) -> bool {
    acknowledged_before(cluster, u64::MAX).is_subset(cluster.servers[server].disk.rows[partition].to_set())
}

/// Whether it holds for each read that would be served now, given its server, its partition and its server's
/// epoch.
fn all_reads(scenario: &Scenario, cluster: &Cluster, holds: impl Fn(usize, usize, &Epoch) -> bool) -> bool {
    (0..SERVERS).all(|server| {
        let Some(own) = cluster.serving(server) else { return true };
        cluster.admitted(own, scenario.bug).all(|view| {
            let is_primary = |&partition: &usize| view.map.holders_of(partition).next() == Some(server);
            (0..PARTITIONS).filter(is_primary).all(|partition| holds(server, partition, own))
        })
    })
}

/// A deposed leader can reset a server that is being readmitted. That one then holds nothing, and cannot
/// start.
fn is_replicated(_: &Scenario, cluster: &Cluster) -> bool {
    (0..PARTITIONS).all(|partition| {
        let has_it = |server: usize| has_acknowledged(cluster, server, partition);
        let held = |server: usize| cluster.servers[server].disk.held;
        cluster.etcd.holders_of(partition).all(|server| has_it(server) || held(server).is_empty())
            && (0..SERVERS).any(|server| has_it(server) && held(server).contains(partition))
    })
}

fn is_durable(_: &Scenario, cluster: &Cluster) -> bool {
    cluster.servers.iter().all(|server| {
        let Some(map) = server.running() else { return true };
        let due = acknowledged_before(cluster, map.epoch);
        map.share_of(server.id).iter().all(|partition| due.is_subset(server.disk.rows[partition].to_set()))
    })
}

fn has_one_order(_: &Scenario, cluster: &Cluster) -> bool {
    let order = cluster.order;
    let is_in_order = |rows: &Sequence| order.iter().filter(|&it| rows.to_set().contains(it)).eq(rows.iter());
    order.to_set().iter().count() == order.len()
        && cluster
            .servers
            .iter()
            .all(|it| it.disk.log.is_prefix_of(order) && it.disk.rows.iter().all(is_in_order))
}

fn has_fresh_reads(scenario: &Scenario, cluster: &Cluster) -> bool {
    all_reads(scenario, cluster, |server, partition, _| has_acknowledged(cluster, server, partition))
}

fn serves_only_whole_copies(scenario: &Scenario, cluster: &Cluster) -> bool {
    all_reads(scenario, cluster, |server, partition, own| {
        let is_lost = |it: &Epoch| it.map.epoch >= own.map.epoch && it.map.holders[partition].is_empty();
        let disk = &cluster.servers[server].disk;
        disk.held.contains(partition)
            && disk.rows[partition] == disk.log
            && !(0..SERVERS).filter_map(|it| cluster.serving(it)).any(is_lost)
    })
}

//! `recore status`.

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::HumanBytes;
use recore_cluster::{Client, ClusterHealth, Health, ShardHealth};
use serde_json::Value;

use crate::servers::Servers;
use crate::terminal::{columns, date, say};

const DEFAULT_TIMEOUT: f64 = 5.0;

#[derive(Args)]
pub struct Status {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    servers: Servers,
}

impl Status {
    pub fn run(mut self) -> Result<()> {
        self.servers.access.timeout.get_or_insert(DEFAULT_TIMEOUT);
        let health = Client::health(self.servers.options()?)?;
        if self.json { say(serde_json::to_string(&health)?) } else { print(&health) }?;
        let (unwell, all) = (health.shards.iter().filter(|it| !it.healthy).count(), health.shards.len());
        ensure!(health.cluster.is_none() || health.healthy, "the cluster is unwell");
        ensure!(health.cluster.is_some() || unwell == 0, "unwell: {unwell} of {all} shards");
        ensure!(health.healthy, "the servers do not make up one store");
        Ok(())
    }
}

fn print(health: &Health) -> Result<()> {
    let titles = [
        "SHARD",
        "ADDRESS",
        "HEALTH",
        "ROWS",
        "MEMORY",
        "BUDGET",
        "DISK",
        "FREE",
        "LOG",
        "CONNECTIONS",
        "FOLLOWERS",
        "CHECKPOINT",
    ];
    columns(titles, health.shards.iter().enumerate().map(row))?;
    health.cluster.iter().try_for_each(|cluster| print_cluster(cluster, &health.shards))?;
    for (shard, ShardHealth { address, problem, .. }) in health.shards.iter().enumerate() {
        problem.iter().try_for_each(|problem| say(format!("Shard {shard} at {address}: {problem}")))?;
    }
    health.problem.iter().try_for_each(say)
}

fn print_cluster(cluster: &ClusterHealth, shards: &[ShardHealth]) -> Result<()> {
    let place = |(shard, it): (usize, &ShardHealth)| {
        let it = it.member.as_ref()?;
        let zone = if it.zone.is_empty() { "-" } else { &it.zone };
        Some(
            [
                &shard.to_string(),
                it.state,
                &it.host,
                zone,
                &it.partitions.to_string(),
                &it.primaries.to_string(),
            ]
            .map(String::from),
        )
    };
    say("")?;
    columns(
        ["SHARD", "STATE", "HOST", "ZONE", "PARTITIONS", "PRIMARY OF"],
        shards.iter().enumerate().filter_map(place),
    )?;
    let ClusterHealth { epoch, replicas, settled, single_host_partitions, .. } = *cluster;
    let moving =
        if settled || epoch == 0 || cluster.lost_partitions > 0 { "" } else { " Partitions are moving." };
    say("")?;
    say(format!("Epoch {epoch}, with {replicas} replicas.{moving}"))?;
    if single_host_partitions > 0 {
        say(format!("{single_host_partitions} partitions have all their copies on one host."))?;
    }
    Ok(())
}

fn row((shard, it): (usize, &ShardHealth)) -> [String; 12] {
    let stats = Value::from(it.stats.clone());
    let cell = |field: &str, show: fn(u64) -> String| stats[field].as_u64().map_or("-".into(), show);
    let (number, size) = (|it: u64| it.to_string(), |it| HumanBytes(it).to_string());
    let health = match (it.healthy, &it.stats) {
        (false, Some(_))
            if it.member.as_ref().is_some_and(|it| matches!(it.state, "joining" | "removed")) =>
        {
            "waiting"
        }
        (true, _) if stats["shard"].is_null() && it.member.is_none() => "new",
        (true, _) => "ok",
        (false, Some(_)) => "unwell",
        (false, None) if it.has_refused => "refused",
        (false, None) => "unreachable",
    };
    let time = stats["checkpoint_time"].as_f64().map(|time| format!(" at {}", date(time)));
    let changed = match (stats["changed"] == true, stats["log"].is_null()) {
        (false, _) => "",
        (true, true) => ", with unsaved changes",
        (true, false) => ", with logged changes",
    };
    [
        shard.to_string(),
        it.address.clone(),
        health.into(),
        cell("rows", number),
        cell("bytes", size),
        cell("memory", size),
        cell("disk_bytes", size),
        cell("disk_free_bytes", size),
        stats["log"]["bytes"].as_u64().map_or("-".into(), size),
        cell("connections", number),
        stats["followers"].as_array().map_or("-".into(), |it| describe_followers(it)),
        format!("{}{}{changed}", cell("head", number), time.unwrap_or_default()),
    ]
}

fn describe_followers(followers: &[Value]) -> String {
    let lags: Option<Vec<f64>> = followers.iter().map(|it| it["lag"].as_f64()).collect();
    match lags.map(|lags| lags.into_iter().reduce(f64::max)) {
        Some(None) => "0".into(),
        Some(Some(lag)) => format!("{} (lag {lag:.1} s)", followers.len()),
        None => format!("{} (loading)", followers.len()),
    }
}

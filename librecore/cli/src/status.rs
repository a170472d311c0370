//! `recore status`.

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::HumanBytes;
use recore_cluster::{Client, Health, ShardHealth};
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
        ensure!(unwell == 0, "unwell: {unwell} of {all} shards");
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
    for (shard, ShardHealth { address, problem, .. }) in health.shards.iter().enumerate() {
        problem.iter().try_for_each(|problem| say(format!("Shard {shard} at {address}: {problem}")))?;
    }
    health.problem.iter().try_for_each(say)
}

fn row((shard, it): (usize, &ShardHealth)) -> [String; 12] {
    let stats = Value::from(it.stats.clone());
    let cell = |field: &str, show: fn(u64) -> String| stats[field].as_u64().map_or("-".into(), show);
    let (number, size) = (|it: u64| it.to_string(), |it| HumanBytes(it).to_string());
    let health = match (it.healthy, &it.stats) {
        (true, _) if stats["shard"].is_null() => "new",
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
        format!("{}{}{changed}", cell("checkpoint", number), time.unwrap_or_default()),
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

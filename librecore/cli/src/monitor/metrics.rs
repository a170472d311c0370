//! Prometheus metrics. `docs/guides/monitoring.md` lists them.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, TEXT_FORMAT,
    TextEncoder, exponential_buckets,
};
use recore_cluster::{Served, Server};
use serde_json::{Value, json};

use super::http::{Response, response};

/// Those that stats give: each one's name, help, and labels besides the server.
const READINGS: [(&str, &str, &[&str]); 23] = [
    ("healthy", "Whether it would serve rows now.", &[]),
    ("connections", "Clients' connections.", &[]),
    ("rows", "Rows, by where they are.", &["table", "tier"]),
    ("table_bytes", "What rows take, with their state, and in memory with the index.", &["table", "tier"]),
    ("budget_bytes", "The memory budget.", &[]),
    ("disk_bytes", "The size of the files, with checkpoints and dead records.", &[]),
    ("disk_free_bytes", "The room that is left on its disk.", &[]),
    ("checkpoint_age_seconds", "The time since the checkpoint that it would open at.", &[]),
    ("background_failing", "Whether the last attempt to save or compact failed.", &[]),
    ("log_bytes", "The size of the log since the last save, which a restart would replay.", &[]),
    ("log_unsynced_seconds", "How long the oldest change has waited to reach the disk.", &[]),
    ("log_saves_total", "Saves that the shard has made by itself.", &[]),
    ("followers", "Followers that are connected.", &[]),
    ("follower_lag_seconds", "How far behind the slowest of those is that have loaded.", &[]),
    ("map_epoch", "In a cluster: the epoch of the map that it is serving.", &[]),
    ("partitions", "In a cluster: the partitions that it has a copy of.", &[]),
    ("under_replicated_partitions", "The cluster's partitions that have too few copies.", &[]),
    ("lost_partitions", "The cluster's partitions that have no copy.", &[]),
    ("credentials_failing", "Whether its files of tokens or certificates have become unusable.", &[]),
    ("refused_logins_total", "Log-ins that failed.", &[]),
    ("found_keys_total", "With a budget: keys that calls found, by where their rows were.", &["tier"]),
    ("steps_total", "Steps taken.", &["table"]),
    ("skipped_steps_total", "Steps left out for a gradient that was not finite.", &["table"]),
];

/// Those that count requests.
pub struct Metrics(Registry);

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("recore")
}

impl Metrics {
    pub fn new(servers: &[Server]) -> Result<Self> {
        let times = HistogramOpts::from(options("request_duration_seconds", "The time to serve a request."));
        let times =
            HistogramVec::new(times.buckets(exponential_buckets(4e-6, 2.0, 23)?), &["server", "operation"])?;
        let keys = IntCounterVec::new(options("keys_total", "Keys in requests."), &["server", "operation"])?;
        let errors = IntCounterVec::new(
            options("errors_total", "Requests that failed."),
            &["server", "operation", "status"],
        )?;
        let registry = Registry::new();
        registry.register(Box::new(times.clone()))?;
        registry.register(Box::new(keys.clone()))?;
        registry.register(Box::new(errors.clone()))?;
        for server in servers {
            let (address, times, keys, errors) =
                (server.address().to_string(), times.clone(), keys.clone(), errors.clone());
            server.set_observer(Box::new(move |Served { operation, keys: count, time, failure }| {
                times.with_label_values(&[&address, operation]).observe(time.as_secs_f64());
                keys.with_label_values(&[&address, operation]).inc_by(count as u64);
                // An error's JSON has one field, named for its status.
                for status in failure.iter().flat_map(|cause| json!(cause).as_object().cloned()).flatten() {
                    errors.with_label_values(&[&address, operation, &status.0]).inc();
                }
            }));
        }
        Ok(Self(registry))
    }

    /// The readings are made afresh, so a table that was dropped leaves none.
    pub fn respond(&self, servers: &[Server]) -> Result<Response> {
        let (registry, mut readings) = (Registry::new(), HashMap::<&str, Vec<(Vec<String>, f64)>>::new());
        for server in servers {
            read(server, |name, labels, value| {
                let labels =
                    [server.address().to_string()].into_iter().chain(labels.iter().map(|&it| it.into()));
                readings.entry(name).or_default().extend(value.map(|value| (labels.collect(), value)));
            })?;
        }
        for (name, help, labels) in READINGS {
            let (labels, values) =
                ([&["server"], labels].concat(), readings.remove(name).unwrap_or_default());
            if name.ends_with("_total") {
                let counters = CounterVec::new(options(name, help), &labels)?;
                values.iter().for_each(|(labels, value)| counters.with_label_values(labels).inc_by(*value));
                registry.register(Box::new(counters))?;
            } else {
                let gauges = GaugeVec::new(options(name, help), &labels)?;
                values.iter().for_each(|(labels, value)| gauges.with_label_values(labels).set(*value));
                registry.register(Box::new(gauges))?;
            }
        }
        let text = TextEncoder::new().encode_to_string(&[self.0.gather(), registry.gather()].concat())?;
        Ok(response(200, TEXT_FORMAT, text))
    }
}

fn read(server: &Server, mut put: impl FnMut(&'static str, &[&str], Option<f64>)) -> Result<()> {
    let (stats, now) =
        (Value::from(server.stats()?), SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64());
    let flag = |is_set: bool| Some(f64::from(u8::from(is_set)));
    put("healthy", &[], flag(server.check_health().is_ok()));
    put("connections", &[], stats["connections"].as_f64());
    put("budget_bytes", &[], stats["memory"].as_f64());
    put("disk_bytes", &[], stats["disk_bytes"].as_f64());
    put("checkpoint_age_seconds", &[], stats["checkpoint_time"].as_f64().map(|time| (now - time).max(0.0)));
    put("background_failing", &[], flag(!stats["background_error"].is_null()));
    put("disk_free_bytes", &[], stats["disk_free_bytes"].as_f64());
    put("credentials_failing", &[], flag(!stats["credentials_error"].is_null()));
    put("refused_logins_total", &[], stats["refused_logins"].as_f64());
    put("log_bytes", &[], stats["log"]["bytes"].as_f64());
    put("log_unsynced_seconds", &[], stats["log"]["unsynced_seconds"].as_f64());
    put("log_saves_total", &[], stats["log"]["saves"].as_f64());
    put("map_epoch", &[], stats["cluster"]["epoch"].as_f64());
    for name in ["partitions", "under_replicated_partitions", "lost_partitions"] {
        put(name, &[], stats["cluster"][name].as_f64());
    }
    let followers = stats["followers"].as_array().map_or(&[][..], Vec::as_slice);
    put("followers", &[], Some(followers.len() as f64));
    put(
        "follower_lag_seconds",
        &[],
        Some(followers.iter().filter_map(|it| it["lag"].as_f64()).fold(0.0, f64::max)),
    );
    for (tier, field) in [("memory", "hits"), ("ssd", "misses")] {
        put("found_keys_total", &[tier], stats["memory"].as_f64().and(stats[field].as_f64()));
    }
    for (name, table) in stats["tables"].as_object().into_iter().flatten() {
        let field = |field: &str| table[field].as_f64();
        put("rows", &[name, "memory"], field("rows_in_memory"));
        put(
            "rows",
            &[name, "ssd"],
            field("rows").zip(field("rows_in_memory")).map(|(all, some)| (all - some).max(0.0)),
        );
        put("table_bytes", &[name, "memory"], field("bytes"));
        put("table_bytes", &[name, "ssd"], field("cold_bytes"));
        put("steps_total", &[name], field("steps"));
        put("skipped_steps_total", &[name], field("skipped_steps"));
    }
    Ok(())
}

//! `recore doctor`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use recore_bench::doctor::{
    Check, Shortfall, Verdict, directory_checks, feature_checks, judge, limit_checks, server_checks,
};
use serde_json::json;

use crate::servers::AccessArgs;
use crate::terminal::{Usage, columns, count, figure, say, spinner, warn};

const DEFAULT_TIMEOUT: f64 = 5.0;

#[derive(Args)]
pub struct Doctor {
    /// Files from `recore bench --json`, each of one or more nodes. Without any, it examines this machine
    #[arg(requires_all = ["baseline", "rules"], conflicts_with_all = ["path", "servers", "memory"])]
    results: Vec<PathBuf>,
    /// Such a file, from one or more good nodes
    #[arg(long, value_name = "FILE", requires = "results")]
    baseline: Option<PathBuf>,
    /// Lines such as "memory/*/triad 10%": which metrics count, and how much worse they may be
    #[arg(long, value_name = "FILE", requires = "results")]
    rules: Option<PathBuf>,
    /// Also examine the disk of this directory, where a store is or will be
    #[arg(long, value_name = "DIR")]
    path: Option<PathBuf>,
    /// Also examine these servers, in the order of their shards, or a cluster's URL
    #[arg(long, value_name = "ADDRESS,...")]
    servers: Option<String>,
    /// The memory that a store here is to have
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = recore_bench::parse_size)]
    memory: usize,
    /// Exit with 1 if anything will hurt
    #[arg(long)]
    strict: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: AccessArgs,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let Some((baseline, rules)) = self.baseline.as_ref().zip(self.rules.as_ref()) else {
            return self.examine();
        };
        // Its status then tells bad files from bad nodes.
        let verdict = judge(&self.results, baseline, rules).context(Usage("cannot judge"))?;
        if self.json { say(serde_json::to_string(&verdict)?) } else { print_verdict(&verdict) }?;
        let shortfalls = verdict.shortfalls.len() as u64;
        ensure!(shortfalls == 0, "{} fell short", count(shortfalls, "figure"));
        Ok(())
    }

    fn examine(mut self) -> Result<()> {
        self.access.timeout.get_or_insert(DEFAULT_TIMEOUT);
        let checks = self.checks().context(Usage("cannot examine"))?;
        let problems = checks.iter().filter(|it| it.hurts).count() as u64;
        let json = json!({"ready": problems == 0, "checks": checks});
        if self.json { say(json.to_string()) } else { print_checks(&checks) }?;
        ensure!(!self.strict || problems == 0, "not ready: {}", count(problems, "problem"));
        Ok(())
    }

    fn checks(&self) -> Result<Vec<Check>> {
        let _spinner = spinner("examining");
        let mut checks = feature_checks()?;
        checks.extend(limit_checks(self.memory as u64));
        if let Some(path) = &self.path {
            checks.extend(directory_checks(path)?);
        }
        if let Some(servers) = &self.servers {
            checks.extend(server_checks(self.access.options(servers)?)?);
        }
        Ok(checks)
    }
}

/// The remedies of what hurts come last, where they are seen.
fn print_checks(checks: &[Check]) -> Result<()> {
    let lines = checks.iter().flat_map(|Check { name, usable, hurts, detail, remedy }| {
        let found = [name.clone(), if *usable { "yes" } else { "no" }.into(), detail.clone()];
        let hint =
            remedy.as_ref().filter(|_| !hurts).map(|it| [String::new(), String::new(), format!("Fix: {it}")]);
        [found].into_iter().chain(hint)
    });
    columns(["CHECK", "USABLE", "DETAIL"], lines)?;
    say("")?;
    let problems = Vec::from_iter(checks.iter().filter(|it| it.hurts));
    if problems.is_empty() {
        return say("ready");
    }
    say(format!("not ready: {}", count(problems.len() as u64, "problem")))?;
    problems.into_iter().try_for_each(|Check { name, detail, remedy, .. }| {
        say(format!("* {name}: {detail}"))?;
        remedy.iter().try_for_each(|remedy| say(format!("  Fix: {remedy}")))
    })
}

fn print_verdict(Verdict { nodes, metrics, shortfalls, warnings }: &Verdict) -> Result<()> {
    warnings.iter().for_each(warn);
    if shortfalls.is_empty() {
        let (nodes, metrics) = (count(*nodes as u64, "node"), count(*metrics as u64, "metric"));
        return say(format!("All pass: {nodes}, {metrics}"));
    }
    let line = |Shortfall { node, file, metric, value, baseline, unit, reason }: &Shortfall| {
        let value = value.map_or("-".into(), |value| figure(value, unit));
        [node.clone(), file.clone(), metric.clone(), value, figure(*baseline, unit), reason.clone()]
    };
    columns(["NODE", "FILE", "METRIC", "VALUE", "BASELINE", "WHY"], shortfalls.iter().map(line))
}

//! `recore doctor`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use recore_bench::doctor::{Check, Shortfall, Verdict, checks, judge};
use serde_json::json;

use crate::terminal::{Usage, columns, count, figure, say, warn};

#[derive(Args)]
pub struct Doctor {
    /// Files from `recore bench --json`, each of one or more nodes. Without any, it examines this machine
    #[arg(requires_all = ["baseline", "rules"])]
    results: Vec<PathBuf>,
    /// Such a file, from one or more good nodes
    #[arg(long, value_name = "FILE", requires = "results")]
    baseline: Option<PathBuf>,
    /// Lines such as "memory/*/triad 10%": which metrics count, and how much worse they may be
    #[arg(long, value_name = "FILE", requires = "results")]
    rules: Option<PathBuf>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let Some((baseline, rules)) = self.baseline.zip(self.rules) else {
            let checks = checks()?;
            let json = json!({"checks": checks});
            return if self.json { say(json.to_string()) } else { print_checks(&checks) };
        };
        // Its status then tells bad files from bad nodes.
        let verdict = judge(&self.results, &baseline, &rules).context(Usage("cannot judge"))?;
        if self.json { say(serde_json::to_string(&verdict)?) } else { print_verdict(&verdict) }?;
        let shortfalls = verdict.shortfalls.len() as u64;
        ensure!(shortfalls == 0, "{} fell short", count(shortfalls, "figure"));
        Ok(())
    }
}

fn print_checks(checks: &[Check]) -> Result<()> {
    let lines = checks.iter().flat_map(|Check { name, usable, detail, remedy }| {
        let found = [name.clone(), if *usable { "yes" } else { "no" }.into(), detail.clone()];
        let fix = remedy.as_ref().map(|remedy| [String::new(), String::new(), format!("Fix: {remedy}")]);
        [found].into_iter().chain(fix)
    });
    columns(["CHECK", "USABLE", "DETAIL"], lines)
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

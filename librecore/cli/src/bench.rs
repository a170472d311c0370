//! `recore bench`.

use anyhow::{Result, ensure};
use clap::Args;
use recore_bench::{Listener, Plan, Results, Row, Spread};
use signal_hook::flag;

use crate::terminal::{aligned, count, ending_signals, figure, say, spinner};

#[derive(Args)]
pub struct Bench {
    /// Print a line of JSON for this host or for each link, for programs and for `recore doctor`
    #[arg(long)]
    json: bool,
    /// Measure nothing, but wait at HOST:PORT for another's --links
    #[arg(long, value_name = "ADDRESS", exclusive = true)]
    listen: Option<String>,
    #[command(flatten)]
    plan: Plan,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        if let Some(address) = &self.listen {
            let listener = Listener::start(address)?;
            say(format!("Listening at {}", listener.address()))?;
            return Ok(listener.run()?);
        }
        let plan = self.plan;
        // Only on servers is there anything to clear up. A second signal does not wait for that.
        if !plan.servers.is_empty() {
            for signal in ending_signals() {
                flag::register_conditional_default(signal, plan.stop.clone())?;
                flag::register(signal, plan.stop.clone())?;
            }
        }
        let progress = spinner("");
        let subjects = recore_bench::run(&plan, |case| progress.set_message(case.to_owned()))?;
        drop(progress);
        for (number, subject @ (name, rows)) in subjects.iter().enumerate() {
            if self.json {
                say(serde_json::to_string(&Results::new(&plan, subject))?)?;
                continue;
            }
            if number > 0 {
                say("")?;
            }
            if !plan.links.is_empty() {
                say(name)?;
            }
            print(rows)?;
        }
        let failed: Vec<_> =
            subjects.iter().flat_map(|(_, rows)| rows).filter(|row| row.has_failed()).collect();
        ensure!(
            failed.is_empty(),
            "{} failed, the first being {}: {}",
            count(failed.len() as u64, "case"),
            failed[0].name,
            failed[0].error().expect("it failed")
        );
        Ok(())
    }
}

/// Neighbours share a table if their columns are the same, or a line if they lack figures for one reason.
fn print(rows: &[Row]) -> Result<()> {
    let are_alike = |a: &Row, b: &Row| a.columns == b.columns && a.error() == b.error();
    for (number, rows) in rows.chunk_by(are_alike).enumerate() {
        let (first, last) = (&rows[0], &rows[rows.len() - 1]);
        if number > 0 {
            say("")?;
        }
        if let Some(cause) = first.error() {
            let shared = first.name.split('/').zip(last.name.split('/')).take_while(|(a, b)| a == b);
            let name = Vec::from_iter(shared.map(|(part, _)| part)).join("/");
            say(format!("{name}: {}: {cause}", if first.has_failed() { "failed" } else { "not available" }))?;
            continue;
        }
        let titles = ["CASE".into()].into_iter().chain(first.columns.iter().map(|it| it.0.into())).collect();
        let cells = |row: &Row| {
            [row.name.clone()].into_iter().chain((0..row.columns.len()).map(|at| cell(row, at))).collect()
        };
        aligned([titles].into_iter().chain(rows.iter().map(cells)).collect())?;
    }
    Ok(())
}

/// As in "4.21 GB/s ±3%", which is half of the rounds' range.
fn cell(row: &Row, column: usize) -> String {
    let Some(Spread { low, median, high }) = row.spread(column) else { return "not available".into() };
    let spread = if low < high { format!(" ±{:.0}%", 50.0 * (high - low) / median) } else { String::new() };
    figure(median, row.columns[column].1) + &spread
}

//! `recore bench`.

use anyhow::{Result, ensure};
use clap::Args;
use recore_bench::{Plan, Results, Row};
use signal_hook::flag;

use crate::terminal::{aligned, count, ending_signals, figure, say, spinner};

#[derive(Args)]
pub struct Bench {
    /// Print one line of JSON, for programs and for `recore doctor`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    plan: Plan,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let plan = self.plan;
        // Only on servers is there anything to clear up. A second signal does not wait for that.
        if !plan.servers.is_empty() {
            for signal in ending_signals() {
                flag::register_conditional_default(signal, plan.stop.clone())?;
                flag::register(signal, plan.stop.clone())?;
            }
        }
        let progress = spinner("");
        let rows = recore_bench::run(&plan, |case| progress.set_message(case.to_owned()))?;
        drop(progress);
        if self.json { say(serde_json::to_string(&Results::new(&plan, &rows))?) } else { print(&rows) }?;
        let failed: Vec<_> = rows.iter().filter(|row| row.has_failed()).collect();
        ensure!(
            failed.is_empty(),
            "{} failed, the first being {}: {}",
            count(failed.len() as u64, "case"),
            failed[0].name,
            failed[0].figures.as_ref().expect_err("it failed")
        );
        Ok(())
    }
}

/// Neighbours share a table if their columns are the same, or a line if they lack figures for one reason.
fn print(rows: &[Row]) -> Result<()> {
    let are_alike =
        |a: &Row, b: &Row| a.columns == b.columns && a.figures.as_ref().err() == b.figures.as_ref().err();
    for (number, rows) in rows.chunk_by(are_alike).enumerate() {
        let (first, last) = (&rows[0], &rows[rows.len() - 1]);
        if number > 0 {
            say("")?;
        }
        if let Err(cause) = &first.figures {
            let shared = first.name.split('/').zip(last.name.split('/')).take_while(|(a, b)| a == b);
            let name = Vec::from_iter(shared.map(|(part, _)| part)).join("/");
            say(format!("{name}: {}: {cause}", if first.has_failed() { "failed" } else { "not available" }))?;
            continue;
        }
        let titles = ["CASE".into()].into_iter().chain(first.columns.iter().map(|it| it.0.into())).collect();
        let cells = |row: &Row| {
            let figures =
                row.figures.iter().flatten().zip(row.columns).map(|(&value, it)| figure(value, it.1));
            [row.name.clone()].into_iter().chain(figures).collect()
        };
        aligned([titles].into_iter().chain(rows.iter().map(cells)).collect())?;
    }
    Ok(())
}

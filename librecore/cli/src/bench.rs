//! `recore bench`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use recore_bench::{Pattern, Plan, Results, Row};
use recore_engine::JsonObject;
use signal_hook::flag;

use crate::terminal::{aligned, count, ending_signals, figure, say, spinner};

#[derive(Args)]
pub struct Bench {
    /// memory, copy, disk, transport or store, or some of their rows, as in transport/tcp [default: all]
    #[arg(value_name = "CASE")]
    only: Vec<Pattern>,
    /// Print one line of JSON, for programs and for `recore doctor`
    #[arg(long)]
    json: bool,
    /// A directory on the disk to measure, or a file there to only read
    #[arg(long, value_name = "PATH")]
    disk: Option<PathBuf>,
    /// Measure the store on these servers, all its shards in order, in a table of its own
    #[arg(long, value_name = "ADDRESS,...", value_delimiter = ',')]
    servers: Vec<String>,
    /// The client's transport, timeout, tls or rdma, such as '{"transport": "tcp"}'
    #[arg(long, value_name = "JSON", requires = "servers")]
    #[arg(value_parser = |json: &str| serde_json::from_str::<JsonObject>(json))]
    connect: Option<JsonObject>,
    /// How long each case is timed
    #[arg(long, default_value = "0.5", value_parser = seconds)]
    seconds: Duration,
    /// Of each array, region or file [default: 4 times the caches; 1GiB of disk; 1MiB for transports]
    #[arg(long, value_parser = size)]
    size: Option<usize>,
    /// The rows in the store's table
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    #[arg(value_parser = value_parser!(u64).range(1..=1 << 40))]
    rows: u64,
    /// The floats in a row
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u32).range(1..=65_536))]
    width: u32,
    /// The keys in a call to the store, and the blocks in a batch of copies
    #[arg(long, value_name = "N", default_value_t = 500)]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 24))]
    batch: u32,
    /// The most that a call or a batch of copies uses [default: the cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    threads: Option<u32>,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let plan = Plan {
            only: self.only,
            time: self.seconds,
            size: self.size,
            rows: self.rows,
            width: self.width as usize,
            batch: self.batch as usize,
            threads: self.threads.map_or_else(recore_common::cores, |threads| threads as usize),
            disk: self.disk,
            servers: self.servers,
            connect: self.connect.unwrap_or_default(),
            stop: <_>::default(),
        };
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

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be from 0.001 to 3600")
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::parse_size(text.trim()).ok().filter(|bytes| (4096..=1 << 44).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or("it must be a size from 4KiB to 16TiB")
}

//! What to measure, and how.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clap::builder::RangedI64ValueParser;
use clap::{Args, value_parser};
use recore_common::{Result, cores, error};
use recore_engine::JsonObject;

use crate::pattern::Pattern;

/// The flags of `recore bench`. No number is zero.
#[derive(Args, Default)]
pub struct Plan {
    /// memory, compute, copy, disk, transport or store, or some of their rows, as in transport/tcp [default: all]
    #[arg(value_name = "CASE")]
    pub(crate) only: Vec<Pattern>,
    /// A directory on the disk to measure, or a file there to only read
    #[arg(long, value_name = "PATH")]
    pub(crate) disk: Option<PathBuf>,
    /// Measure the store on these servers, all its shards in order, in a table of its own
    #[arg(long, value_name = "ADDRESS,...", value_delimiter = ',')]
    pub servers: Vec<String>,
    /// The client's transport, timeout, tls or rdma, such as '{"transport": "tcp"}'
    #[arg(long, value_name = "JSON", requires = "servers")]
    #[arg(value_parser = |json: &str| serde_json::from_str::<JsonObject>(json))]
    pub(crate) connect: Option<JsonObject>,
    /// Measure the transports between every two of these listeners, or from this host to one
    #[arg(long, value_name = "ADDRESS,...", value_delimiter = ',', conflicts_with_all = ["servers", "disk"])]
    pub links: Vec<String>,
    /// How many times each case is measured. A figure is their median
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = within(1..=1000))]
    pub(crate) rounds: usize,
    /// How long each case is timed, over all its rounds
    #[arg(long, default_value = "0.5", value_parser = seconds)]
    pub(crate) seconds: Duration,
    /// The size of each array, region or file [default: 4 times the caches; 1GiB of disk; 1MiB for transports]
    #[arg(long, value_parser = parse_size)]
    pub(crate) size: Option<usize>,
    /// The rows in the store's table
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    #[arg(value_parser = value_parser!(u64).range(1..=1 << 40))]
    pub(crate) rows: u64,
    /// The floats in a row
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = within(1..=65_536))]
    pub(crate) width: usize,
    /// The keys in a call to the store, and the blocks in a batch of copies
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = within(1..=1 << 24))]
    pub(crate) batch: usize,
    /// The most threads that a call or a batch of copies uses [default: the cores]
    #[arg(long, value_name = "N", value_parser = within(1..=1024))]
    pub(crate) threads: Option<usize>,
    /// Setting it ends the run, once its table has been dropped.
    #[arg(skip)]
    pub stop: Arc<AtomicBool>,
}

impl Plan {
    pub(crate) fn threads(&self) -> usize {
        self.threads.unwrap_or_else(cores)
    }

    pub(crate) fn chooses(&self, case: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|pattern| pattern.matches(case))
    }

    pub(crate) fn check_going(&self) -> Result<()> {
        if self.stop.load(Relaxed) { Err(error!(Interrupted, "interrupted")) } else { Ok(()) }
    }

    pub(crate) fn round_time(&self) -> Duration {
        self.seconds / self.rounds as u32
    }

    /// Tells whether one of `parts` equal parts of a round's time, from now, is over.
    pub(crate) fn timer(&self, parts: usize) -> impl Fn() -> bool + Sync {
        let end = Instant::now() + self.round_time() / parts as u32;
        move || Instant::now() >= end || self.stop.load(Relaxed)
    }

    /// Does `work` for such a part, and at least once.
    pub(crate) fn repeat(&self, parts: usize, mut work: impl FnMut() -> Result<()>) -> Result<()> {
        let is_over = self.timer(parts);
        loop {
            work()?;
            if is_over() {
                return Ok(());
            }
        }
    }
}

fn within(range: RangeInclusive<i64>) -> RangedI64ValueParser<usize> {
    RangedI64ValueParser::new().range(range)
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be from 0.001 to 3600")
}

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = ::parse_size::parse_size(text.trim()).ok().filter(|bytes| (4096..=1 << 44).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or("it must be a size from 4KiB to 16TiB")
}

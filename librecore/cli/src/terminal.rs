//! All that the command prints, and the signals that end it. Names and metadata come from files, so every line is escaped here.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// Arguments that do not go together, in a way that clap cannot see. The exit status is then 2.
#[derive(Debug, derive_more::Display, derive_more::Error)]
pub struct Usage(#[error(not(source))] pub &'static str);

/// Without SIGHUP if that is ignored, as it is under `nohup`.
pub fn ending_signals() -> impl Iterator<Item = i32> {
    let ignored = recore_common::proc_field("/proc/self/status", "SigIgn:");
    let ignored = ignored.and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(u64::MAX);
    [SIGINT, SIGTERM].into_iter().chain((ignored >> (SIGHUP - 1) & 1 == 0).then_some(SIGHUP))
}

/// Spells control characters, and those that reorder text, as JSON does. JSON on one line stays valid.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for it in text.chars() {
        if it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            escaped += &format!("\\u{:04x}", u32::from(it));
        } else {
            escaped.push(it);
        }
    }
    escaped
}

/// Prints a line. A reader that has gone away is no failure, so the exit status still tells the outcome.
pub fn say(line: impl AsRef<str>) -> Result<()> {
    match writeln!(io::stdout(), "{}", escape(line.as_ref())) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints a line on standard error.
pub fn warn(line: impl AsRef<str>) {
    _ = writeln!(io::stderr(), "recore: {}", escape(line.as_ref()));
}

/// Prints aligned columns.
pub fn columns<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    aligned([titles.map(String::from)].into_iter().chain(rows).map(Vec::from).collect())
}

/// As `columns`, for a number of them that varies. The first row has the titles.
pub fn aligned(mut rows: Vec<Vec<String>>) -> Result<()> {
    rows.iter_mut().flatten().for_each(|cell| *cell = escape(cell));
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    rows.iter().try_for_each(|row| {
        let pad =
            |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count());
        say(row.iter().zip(&widths).map(pad).collect::<String>().trim_end())
    })
}

/// As in "1 row" and "2 rows".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// In UTC, from seconds since 1970.
pub fn date(seconds: f64) -> String {
    const YEAR_10000: f64 = 253_402_300_800.0;
    if !(0.0..YEAR_10000).contains(&seconds) {
        return format!("{seconds:e}");
    }
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds as u64)).to_string()
}

/// To three digits, as in "1.25 GB/s" and "118k ops/s".
pub fn figure(value: f64, unit: impl Display) -> String {
    let (value, prefix) = match value {
        1e6.. => (value / 1e6, "M"),
        1e4.. => (value / 1e3, "k"),
        ..1e4 => (value, ""),
        _ => return "not available".into(),
    };
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}{prefix} {unit}")
}

/// A bar on standard error, if that is a terminal. It is erased when dropped.
pub fn progress(verb: &'static str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left");
    let style = style.expect("the template is well formed");
    ProgressBar::new(total).with_style(style).with_message(verb).with_finish(ProgressFinish::AndClear)
}

/// What moves a bar to so much of so much.
pub fn report_to(bar: &ProgressBar) -> impl Fn(u64, u64) {
    |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}

/// As `progress`, for work whose length is not known.
pub fn spinner(verb: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(verb).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

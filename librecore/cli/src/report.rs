//! `recore report`.

use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Args;
use recore_report::{Run, Trace, compare, json, page, write_chrome};

use crate::output::Output;
use crate::terminal::{Usage, say, spinner};

#[derive(Args)]
#[command(override_usage = "recore report <TRACE>... [OPTIONS]")]
pub struct Report {
    /// The traces of one run: its clients' and its servers'
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// Those of a second run, to show beside it
    #[arg(long, num_args = 1.., value_name = "TRACE")]
    against: Vec<PathBuf>,
    /// The page to write [default: recore-report.html, or none with --json]
    #[arg(short, long, value_name = "PAGE.html")]
    output: Option<PathBuf>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Open the page in a browser
    #[arg(long)]
    open: bool,
    /// Also write the first run's spans for Perfetto or chrome://tracing
    #[arg(long, value_name = "FILE.json")]
    chrome: Option<PathBuf>,
}

impl Report {
    pub fn run(self) -> Result<()> {
        let default = (!self.json || self.open).then_some(Path::new("recore-report.html"));
        let html = self.output.as_deref().or(default).map(|path| self.create(path)).transpose()?;
        let chrome = self.chrome.as_deref().map(|path| self.create(path)).transpose()?;
        let path = html.as_ref().map(|html| html.path.clone());
        if chrome.as_ref().is_some_and(|chrome| Some(&chrome.path) == path.as_ref()) {
            return Err(Usage("--output and --chrome name the same file").into());
        }

        let spinner = spinner("reading");
        let trace = Trace::read(&self.traces)?;
        let mut runs = vec![Run::of(&trace)];
        if let Some(chrome) = &chrome {
            chrome.stream(|file| write_chrome(&trace, BufWriter::new(file)))?;
        }
        drop(trace);
        if !self.against.is_empty() {
            runs.push(Run::of(&Trace::read(&self.against)?));
        }
        if let Some(html) = &html {
            html.write_at(page(&runs).as_bytes(), 0)?;
        }
        Output::finish(html.into_iter().chain(chrome).collect())?;
        drop(spinner);

        if self.json { say(json(&runs).to_string()) } else { self.print(&runs, path.as_deref()) }?;
        path.filter(|_| self.open).map_or(Ok(()), |path| open(&path))
    }

    fn print(&self, runs: &[Run], page: Option<&Path>) -> Result<()> {
        match runs {
            [first, second] => print_comparison(first, second),
            _ => runs.iter().try_for_each(print_advice),
        }?;
        if let Some(chrome) = &self.chrome {
            say(format!("Wrote {}, which ui.perfetto.dev opens.", chrome.display()))?;
        }
        page.map_or(Ok(()), |page| say(format!("The report is at {}", page.display())))
    }

    /// Replaces an older report, but no trace: `--chrome *.jsonl` would name one that is not an input.
    fn create(&self, path: &Path) -> Result<Output> {
        let is_same =
            |input: &PathBuf| input.canonicalize().is_ok_and(|it| path.canonicalize().ok() == Some(it));
        let is_trace = self.traces.iter().chain(&self.against).any(is_same) || Trace::is_at(path);
        ensure!(!is_trace, "cannot write {}: that would overwrite a trace", path.display());
        Output::create(path, true)
    }
}

fn print_advice(run: &Run) -> Result<()> {
    say(&run.summary)?;
    for advice in &run.advice {
        say(format!("* {}. {}", advice.title, advice.evidence))?;
        say(format!("  {}", advice.remedy))?;
    }
    run.notes.iter().try_for_each(say)
}

fn print_comparison(first: &Run, second: &Run) -> Result<()> {
    for (title, run) in [("Run A", first), ("Run B", second)] {
        say(title)?;
        print_advice(run)?;
        say("")?;
    }
    let changes = compare(first, second);
    if changes.is_empty() {
        say("No call that both runs make differs in time by more than noise.")?;
    }
    changes.iter().try_for_each(|change| say(change.to_string()))
}

fn open(page: &Path) -> Result<()> {
    // It may become the browser and last as long, so it is neither waited for nor given our pipes.
    let mut opener = Command::new("xdg-open");
    opener.arg(page).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    opener.spawn().map(drop).context("cannot run xdg-open; open the page in a browser yourself")
}

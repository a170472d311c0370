//! `recore report`.

use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Args;
use recore_report::{Run, Trace, page, write_chrome};

use crate::output::Output;
use crate::terminal::{Usage, say, spinner};

#[derive(Args)]
pub struct Report {
    /// The traces of one run: its clients' and its servers'
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// Those of a second run, to show beside it
    #[arg(long, num_args = 1.., value_name = "TRACE")]
    against: Vec<PathBuf>,
    /// The page to write
    #[arg(short, long, value_name = "PAGE.html", default_value = "recore-report.html")]
    output: PathBuf,
    /// Open the page in a browser
    #[arg(long)]
    open: bool,
    /// Also write the first run's spans for Perfetto or chrome://tracing
    #[arg(long, value_name = "FILE.json")]
    chrome: Option<PathBuf>,
}

impl Report {
    pub fn run(self) -> Result<()> {
        let html = self.create(&self.output)?;
        let chrome = self.chrome.as_deref().map(|path| self.create(path)).transpose()?;
        if chrome.as_ref().is_some_and(|chrome| chrome.path == html.path) {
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
        html.write_at(page(&runs).as_bytes(), 0)?;
        let path = html.path.clone();
        Output::finish([html].into_iter().chain(chrome).collect())?;
        drop(spinner);

        print_advice(&runs[0])?;
        if let Some(chrome) = &self.chrome {
            say(format!("Wrote {}, which ui.perfetto.dev opens.", chrome.display()))?;
        }
        say(format!("The report is at {}", path.display()))?;
        if self.open { open(&path) } else { Ok(()) }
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

fn open(page: &Path) -> Result<()> {
    // It may become the browser and last as long, so it is neither waited for nor given our pipes.
    let mut opener = Command::new("xdg-open");
    opener.arg(page).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    opener.spawn().map(drop).context("cannot run xdg-open; open the page in a browser yourself")
}

//! Starting and stopping, and the threads that write.

use std::env;
use std::io::{self};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock, Weak};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::file::TraceFile;
use super::gauges::{self, Gauge};
use super::span::Record;
use super::{Id, microseconds, random, sampling};
use crate::{Error, Result, Sink, Status, bail, error, require};

const DEFAULT_RATE: f64 = 500.0;
const WAITING_CALLS: usize = 8192;

/// So that a trace that was left on does not fill the disk.
const MAX_BYTES: usize = 4 << 30;

/// Counting huge pages may take at most one part in this many of the time.
const HUGE_PAGE_THRIFT: u32 = 500;

/// As `recore_trace_start` describes them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    path: PathBuf,
    rate: Option<f64>,
}

enum Entry {
    Spans(Vec<Record>),
    Lines(Vec<Value>),
}

struct Recording {
    writer: Arc<Sink<Entry>>,
    /// It may wait for a server, so it has a thread of its own.
    watcher: Sink<()>,
}

/// What started the process's last trace.
#[derive(PartialEq)]
enum Starter {
    None,
    Environment,
    Call,
}

pub struct Process {
    /// Held to start or stop.
    switching: Mutex<Starter>,
    recording: RwLock<Option<Recording>>,
    pub gauges: Mutex<Vec<Weak<Gauge>>>,
}

/// By the number of forks since the first. Any deeper child records nothing.
static PROCESSES: [Process; 8] = [const {
    Process {
        switching: Mutex::new(Starter::None),
        recording: RwLock::new(None),
        gauges: Mutex::new(Vec::new()),
    }
}; 8];
static FORKS: AtomicUsize = AtomicUsize::new(0);
static PROCESS_ID: AtomicU64 = AtomicU64::new(0);

pub fn process() -> Option<&'static Process> {
    PROCESSES.get(FORKS.load(Relaxed))
}

pub fn process_id() -> u64 {
    PROCESS_ID.load(Relaxed)
}

/// For a child. It only changes atomics.
pub fn after_fork() {
    sampling::switch_off();
    FORKS.fetch_add(1, Relaxed);
}

fn send(entry: Entry) {
    let recording = process().and_then(|process| process.recording.try_read().ok());
    if let Some(Some(recording)) = recording.as_deref() {
        recording.writer.send(entry);
    }
}

pub fn submit(spans: Vec<Record>) {
    send(Entry::Spans(spans));
}

pub fn submit_lines(lines: Vec<Value>) {
    send(Entry::Lines(lines));
}

pub fn stamped(mut line: Value) -> Value {
    (line["process"], line["time"]) = (json!(Id(process_id())), microseconds(SystemTime::now()).into());
    line
}

/// As RECORE_TRACE says, once for the process.
pub fn start_from_environment() -> Result<()> {
    let Some((process, path)) = process().zip(env::var_os("RECORE_TRACE").filter(|path| !path.is_empty()))
    else {
        return Ok(());
    };
    let mut starter = process.switching.lock().unwrap();
    if *starter != Starter::None {
        return Ok(());
    }
    let rate = env::var("RECORE_TRACE_RATE").ok().filter(|rate| !rate.is_empty());
    let rate = rate.map(|rate| rate.trim().parse().unwrap_or(f64::NAN));
    process.start(Options { path: path.into(), rate }).map_err(|cause| cause.within("RECORE_TRACE"))?;
    *starter = Starter::Environment;
    Ok(())
}

/// It takes the place of RECORE_TRACE's.
pub fn start(options: Options) -> Result<()> {
    let process = process().ok_or_else(|| error!(Forked, "a process this many forks deep cannot trace"))?;
    let mut starter = process.switching.lock().unwrap();
    if *starter == Starter::Environment {
        process.stop()?;
    }
    process.start(options).map(|()| *starter = Starter::Call)
}

/// Writes what is left. It fails if any of the trace could not be written.
pub fn stop() -> Result<()> {
    let Some(process) = process() else { return Ok(()) };
    let _alone = process.switching.lock().unwrap();
    process.stop()
}

impl Process {
    fn stop(&self) -> Result<()> {
        sampling::switch_off();
        let Some(Recording { writer, watcher }) = self.recording.write().unwrap().take() else {
            return Ok(());
        };
        _ = watcher.finish();
        writer.finish().map_err(|cause| match cause {
            Error { status: Status::Pending, .. } => error!(Disk, "the trace's file takes no more bytes"),
            other => other,
        })
    }

    fn start(&'static self, Options { path, rate }: Options) -> Result<()> {
        let rate = rate.unwrap_or(DEFAULT_RATE);
        require!(rate > 0.0, "a trace's rate is a positive number of calls a second");
        if self.recording.read().unwrap().is_some() {
            bail!(AlreadyExists, "this process is already recording a trace");
        }
        let name = path.display().to_string();
        let failed = move |cause: io::Error| error!(Disk, "cannot write a trace to {name}: {cause}");
        let (file, mut written) = (TraceFile::open(&path).map_err(&failed)?, 0);
        PROCESS_ID.store(random() ^ u64::from(std::process::id()), Relaxed);
        file.add(&encode(vec![Entry::Lines(vec![stamped(gauges::process())])])).map_err(&failed)?;
        let writer = Arc::new(Sink::start("recore-trace", WAITING_CALLS, move |entries| {
            sampling::tick();
            let bytes = encode(entries);
            written += bytes.len();
            let result = if written > MAX_BYTES {
                Err(io::Error::other("it has reached 4 GiB"))
            } else {
                file.add(&bytes)
            };
            result.map_err(&failed).inspect_err(|_| sampling::switch_off())
        })?);
        let watcher = self.watch(writer.clone()).inspect_err(|_| _ = writer.finish())?;
        *self.recording.write().unwrap() = Some(Recording { writer, watcher });
        sampling::switch_on(rate);
        Ok(())
    }

    fn watch(&'static self, writer: Arc<Sink<Entry>>) -> Result<Sink<()>> {
        let (mut due, mut huge, mut recount) = (Instant::now(), 0, Instant::now());
        Sink::start("recore-gauges", 1, move |_| {
            let (now, is_last) = (Instant::now(), !sampling::is_on());
            if now < due && !is_last {
                return Ok(());
            }
            due = now + Duration::from_millis(150);
            if now >= recount {
                huge = gauges::huge_bytes();
                recount = now + now.elapsed() * HUGE_PAGE_THRIFT;
            }
            let usage = json!({"kind": "usage", "resident": gauges::resident_bytes(), "huge": huge, "dropped": writer.dropped()});
            writer.send(Entry::Lines(vec![stamped(usage)]));
            gauges::stores(&self.gauges).for_each(|lines| _ = writer.send(Entry::Lines(lines)));
            Ok(())
        })
    }
}

fn encode(entries: Vec<Entry>) -> Vec<u8> {
    #[derive(Serialize)]
    struct Line {
        kind: &'static str,
        process: Id,
        #[serde(flatten)]
        span: Record,
    }
    fn add(bytes: &mut Vec<u8>, line: impl Serialize) {
        serde_json::to_writer(&mut *bytes, &line).expect("its keys are text");
        bytes.push(b'\n');
    }
    let (mut bytes, process) = (Vec::new(), Id(process_id()));
    for entry in entries {
        match entry {
            Entry::Spans(spans) => {
                spans.into_iter().for_each(|span| add(&mut bytes, Line { kind: "span", process, span }))
            }
            Entry::Lines(lines) => lines.into_iter().for_each(|line| add(&mut bytes, line)),
        }
    }
    bytes
}

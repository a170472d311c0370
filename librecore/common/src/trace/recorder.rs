//! Starts and stops a recording, and runs its threads.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock, Weak};
use std::time::{Duration, Instant};
use std::{env, io};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::file::TraceFile;
use super::format::{self, Line};
use super::{id, sampling};
use crate::error::Result;
use crate::sink::Sink;
use crate::status::Status;
use crate::{bail, error, require};

const DEFAULT_RATE: f64 = 500.0;
const WAITING_CALLS: usize = 8192;

/// Counting huge pages may take at most one part in this many of the time.
const HUGE_PAGE_BACKOFF: u32 = 500;

/// As `recore_trace_start` describes them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    path: PathBuf,
    rate: Option<f64>,
}

/// Gives the stats of a store, or of each of its shards. Its gauge empties it when it is dropped.
type StatsSource = Mutex<Option<Box<dyn Fn() -> Result<Vec<Map<String, Value>>> + Send>>>;

struct Recording {
    writer: Arc<Sink<Vec<Line>>>,
    /// It may wait for a server, so it has a thread of its own.
    poller: Sink<()>,
}

#[derive(PartialEq)]
enum StartedBy {
    Environment,
    Call,
}

/// One process's state.
struct Recorder {
    /// Of the last recording. Held to start or stop.
    started_by: Mutex<Option<StartedBy>>,
    recording: RwLock<Option<Recording>>,
    sources: Mutex<Vec<Weak<StatsSource>>>,
}

/// Indexed by `FORKS`, so that a child has locks of its own. Any deeper child records nothing.
static RECORDERS: [Recorder; 8] = [const {
    Recorder { started_by: Mutex::new(None), recording: RwLock::new(None), sources: Mutex::new(Vec::new()) }
}; 8];
static FORKS: AtomicUsize = AtomicUsize::new(0);

fn recorder() -> Option<&'static Recorder> {
    RECORDERS.get(FORKS.load(Relaxed))
}

/// For a child. It only changes atomics.
pub fn after_fork() {
    sampling::switch_off();
    FORKS.fetch_add(1, Relaxed);
}

pub fn submit(lines: Vec<Line>) {
    let recording = recorder().and_then(|it| it.recording.try_read().ok());
    if let Some(Some(recording)) = recording.as_deref() {
        recording.writer.send(lines);
    }
}

/// As RECORE_TRACE says, once for the process.
pub fn start_from_environment() -> Result<()> {
    let Some((recorder, path)) = recorder().zip(env::var_os("RECORE_TRACE").filter(|path| !path.is_empty()))
    else {
        return Ok(());
    };
    let mut started_by = recorder.started_by.lock().unwrap();
    if started_by.is_some() {
        return Ok(());
    }
    let rate = env::var("RECORE_TRACE_RATE").ok().filter(|rate| !rate.is_empty());
    let rate = rate.map(|rate| rate.trim().parse().unwrap_or(f64::NAN));
    recorder.start(Options { path: path.into(), rate }).map_err(|cause| cause.within("RECORE_TRACE"))?;
    *started_by = Some(StartedBy::Environment);
    Ok(())
}

/// It replaces RECORE_TRACE's.
pub fn start(options: Options) -> Result<()> {
    let recorder = recorder().ok_or_else(|| error!(Forked, "a process this many forks deep cannot trace"))?;
    let mut started_by = recorder.started_by.lock().unwrap();
    if *started_by == Some(StartedBy::Environment) {
        recorder.stop()?;
    }
    recorder.start(options).map(|()| *started_by = Some(StartedBy::Call))
}

/// Writes what is left. It fails if any of the trace could not be written.
pub fn stop() -> Result<()> {
    let Some(recorder) = recorder() else { return Ok(()) };
    let _lock = recorder.started_by.lock().unwrap();
    recorder.stop()
}

impl Recorder {
    fn stop(&self) -> Result<()> {
        sampling::switch_off();
        let Some(Recording { writer, poller }) = self.recording.write().unwrap().take() else {
            return Ok(());
        };
        _ = poller.finish();
        writer.finish().map_err(|cause| match cause.status {
            Status::Pending => error!(Disk, "the trace's file takes no more bytes"),
            _ => cause,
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
        let mut file = TraceFile::open(&path).map_err(&failed)?;
        id::renew_process();
        file.append([format::process_line()]).map_err(&failed)?;
        let writer = Arc::new(Sink::start("recore-trace", WAITING_CALLS, move |calls| {
            sampling::tick();
            file.append(calls.into_iter().flatten()).map_err(&failed).inspect_err(|_| sampling::switch_off())
        })?);
        let poller = self.start_poller(writer.clone()).inspect_err(|_| _ = writer.finish())?;
        *self.recording.write().unwrap() = Some(Recording { writer, poller });
        sampling::switch_on(rate);
        Ok(())
    }

    fn start_poller(&'static self, writer: Arc<Sink<Vec<Line>>>) -> Result<Sink<()>> {
        let (mut due, mut huge, mut recount) = (Instant::now(), 0, Instant::now());
        Sink::start("recore-gauges", 1, move |_| {
            let (now, is_last) = (Instant::now(), !sampling::is_on());
            if now < due && !is_last {
                return Ok(());
            }
            due = now + Duration::from_millis(150);
            if now >= recount {
                // It walks the process's page tables, which is slow.
                huge = proc_bytes("/proc/self/smaps_rollup", "AnonHugePages:");
                recount = now + now.elapsed() * HUGE_PAGE_BACKOFF;
            }
            let resident = proc_bytes("/proc/self/status", "VmRSS:");
            writer.send(vec![format::usage_line(resident, huge, writer.dropped())]);
            let sources = self.sources.lock().unwrap().clone();
            sources
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|source| _ = writer.send(memory_lines(&source)));
            Ok(())
        })
    }
}

fn proc_bytes(file: &str, field: &str) -> u64 {
    crate::proc_field(file, field).and_then(|kibibytes| kibibytes.parse().ok()).unwrap_or(0) << 10
}

fn memory_lines(source: &StatsSource) -> Vec<Line> {
    let shards = source.lock().unwrap().as_ref().and_then(|read| read().ok());
    shards.into_iter().flatten().map(format::memory_line).collect()
}

/// Has a store's memory recorded for as long as it lasts.
pub struct MemoryGauge(Arc<StatsSource>);

impl MemoryGauge {
    /// `read` must not take long.
    pub fn new(read: impl Fn() -> Result<Vec<Map<String, Value>>> + Send + 'static) -> Self {
        let source: Arc<StatsSource> = Arc::new(Mutex::new(Some(Box::new(read))));
        if let Some(mut sources) = recorder().map(|it| it.sources.lock().unwrap()) {
            sources.retain(|source| source.strong_count() > 0);
            sources.push(Arc::downgrade(&source));
        }
        Self(source)
    }

    /// So that a store which is about to close is in the trace, however short its life.
    pub fn record_now(&self) {
        if sampling::is_on() {
            submit(memory_lines(&self.0));
        }
    }
}

impl Drop for MemoryGauge {
    fn drop(&mut self) {
        self.record_now();
        // A reading that is under way would keep the store's directory locked.
        _ = self.0.lock().map(|mut read| read.take());
    }
}

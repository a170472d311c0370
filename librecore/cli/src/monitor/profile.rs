//! A CPU profile of this process, as a flame graph.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::http::{Response, response, text};

const DEFAULT_SECONDS: f64 = 10.0;
const MAX_SECONDS: f64 = 300.0;

/// A prime, so that it falls into step with nothing.
const SAMPLES_A_SECOND: i32 = 199;

static PROFILING: Mutex<()> = Mutex::new(());

pub fn respond(query: &str) -> Result<Response> {
    let seconds = if query.is_empty() {
        Some(DEFAULT_SECONDS)
    } else {
        query.strip_prefix("seconds=").and_then(|it| it.parse().ok())
    };
    let Some(seconds) = seconds.filter(|&seconds| seconds > 0.0 && seconds <= MAX_SECONDS) else {
        return Ok(text(400, format!("give ?seconds=N, above 0 and at most {MAX_SECONDS}")));
    };
    let Ok(_exclusive) = PROFILING.try_lock() else {
        return Ok(text(409, "another profile is being taken"));
    };
    let profiler = pprof::ProfilerGuard::new(SAMPLES_A_SECOND)?;
    thread::sleep(Duration::from_secs_f64(seconds));
    let (report, mut body) = (profiler.report().build()?, Vec::new());
    drop(profiler);
    if report.data.is_empty() {
        return Ok(text(200, "the server was idle"));
    }
    report.flamegraph(&mut body)?;
    Ok(response(200, "image/svg+xml", String::from_utf8(body)?))
}

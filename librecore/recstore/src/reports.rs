//! RecStore's report events. There are none unless a RECSTORE_REPORT_* variable is set.

use std::env;
use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

use hyper::Uri;
use recore_common::trace::microseconds;
use recore_common::{Error, Result, Sink, error, require};
use serde_json::json;

use crate::config::file;

const DEFAULT_URL: &str = "http://127.0.0.1:8081/report";
const DEFAULT_PATH: &str = "recstore_report_events.jsonl";
const WAITING_EVENTS: usize = 16 * 1024;
const POST_TIMEOUT: Duration = Duration::from_secs(2);

struct Reports {
    /// A forked child has none of the threads.
    process: u32,
    sinks: Vec<Sink<String>>,
}

static REPORTS: OnceLock<Result<Reports>> = OnceLock::new();

/// Reads the variables, once. `config` has the address to post to, if it is not the file that clients find.
pub fn start_reports(config: Option<&Path>) -> Result<()> {
    let start = || Ok(Reports { process: std::process::id(), sinks: sinks(config)? });
    REPORTS.get_or_init(start).as_ref().map(drop).map_err(Error::clone)
}

fn running() -> &'static [Sink<String>] {
    match REPORTS.get() {
        Some(Ok(Reports { process, sinks })) if !sinks.is_empty() && *process == std::process::id() => sinks,
        _ => &[],
    }
}

/// Waits a little for the events so far to go.
pub fn finish_reports() {
    running().iter().for_each(|sink| _ = sink.finish());
}

/// It never waits, and drops the event if too many others are waiting.
pub fn report(table: &str, id: &str, metric: &str, value: f64) -> Result<()> {
    start_reports(None)?;
    if !running().is_empty() {
        let event = json!({
            "table_name": table,
            "unique_id": id,
            "metric_name": metric,
            "metric_value": value,
            "timestamp_us": microseconds(SystemTime::now()) as u64,
            "source": "report",
        });
        running().iter().for_each(|sink| _ = sink.send(event.to_string()));
    }
    Ok(())
}

fn sinks(config: Option<&Path>) -> Result<Vec<Sink<String>>> {
    let variable = |name| env::var_os(format!("RECSTORE_REPORT_{name}")).filter(|it| !it.is_empty());
    let word = |name| variable(name).map(|it| it.to_string_lossy().trim().to_lowercase());
    let (mode, local, path) = (word("MODE"), word("LOCAL_SINK"), variable("JSONL_PATH"));
    let posts = matches!(mode.as_deref(), Some("remote" | "grafana" | "on" | "true" | "1"));
    let is_local =
        matches!(mode.as_deref(), None | Some("local" | "off" | "disable" | "disabled" | "false" | "0"));
    require!(
        posts || is_local,
        "RECSTORE_REPORT_MODE must be local, off or remote, not {:?}",
        mode.unwrap_or_default()
    );
    let mut sinks = Vec::new();
    if matches!(local.as_deref(), Some("jsonl" | "both")) {
        let path = path.as_deref().unwrap_or(DEFAULT_PATH.as_ref());
        let file = OpenOptions::new().create(true).append(true).open(path);
        let file = file.map_err(|cause| error!(Disk, "cannot add reports to {}: {cause}", path.display()))?;
        sinks.push(lines("", file)?);
    }
    if local.as_deref() != Some("jsonl") && (mode.is_some() || local.is_some() || path.is_some()) {
        sinks.push(lines("REPORT_LOCAL_EVENT ", io::stderr())?);
    }
    if posts {
        let url = url(config)?;
        // A collector that is unreachable loses this tick's events, and no more.
        let post_all = move |events: Vec<String>| {
            _ = events.iter().try_for_each(|event| post(&url, event));
            Ok(())
        };
        sinks.push(Sink::start("recore-report", WAITING_EVENTS, post_all)?);
    }
    Ok(sinks)
}

fn lines(prefix: &'static str, mut out: impl Write + Send + 'static) -> Result<Sink<String>> {
    Sink::start("recore-report", WAITING_EVENTS, move |events: Vec<String>| {
        let text: String = events.iter().flat_map(|event| [prefix, event, "\n"]).collect();
        out.write_all(text.as_bytes()).map_err(|cause| error!(Disk, "{cause}"))
    })
}

fn url(config: Option<&Path>) -> Result<Uri> {
    let path = config.map_or_else(file::find, |path| Ok(Some(path.into())))?;
    let given = path.map(|path| file::read(&path, |file| Ok(file["report_API"].as_str().map(String::from))));
    let text = given.transpose()?.flatten().unwrap_or(DEFAULT_URL.into());
    let url = text.parse().ok().filter(|url: &Uri| url.scheme_str() == Some("http") && url.host().is_some());
    url.ok_or_else(|| error!(InvalidArgument, "report_API must be an http:// URL, not {text:?}"))
}

fn post(url: &Uri, event: &str) -> io::Result<()> {
    let host = format!("{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(80));
    let socket =
        host.to_socket_addrs()?.find_map(|address| TcpStream::connect_timeout(&address, POST_TIMEOUT).ok());
    let mut socket = socket.ok_or(io::ErrorKind::NotConnected)?;
    socket.set_write_timeout(Some(POST_TIMEOUT))?;
    socket.set_read_timeout(Some(POST_TIMEOUT))?;
    let (path, length) = (url.path_and_query().map_or("/", |it| it.as_str()), event.len());
    let headers = format!(
        "Host: {host}\r\nContent-Type: application/json\r\nContent-Length: {length}\r\nConnection: close"
    );
    socket.write_all(format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{event}").as_bytes())?;
    BufReader::new(socket.take(1024)).skip_until(b'\n').map(drop)
}

/// One of RecStore's operations, as its events name it.
#[derive(Clone, Copy)]
pub enum Operation {
    Read,
    Write,
    Update,
    Init,
}

/// Reports how long `work` takes. `side` is "op" in a client, and in a server "grpc_server" or "brpc_server".
pub fn timed<T>(side: &str, operation: Operation, work: impl FnOnce(&mut usize) -> Result<T>) -> Result<T> {
    let (began, mut keys) = ((!running().is_empty()).then(|| (Instant::now(), SystemTime::now())), 0);
    let result = work(&mut keys);
    let Some((began, start)) = began else { return result };
    let (time, start, is_client) =
        (began.elapsed().as_nanos() as f64 / 1e3, microseconds(start) as u64, side == "op");
    let stage = |table, stage: &str, metrics: &[(&str, f64)]| {
        let id = format!("{stage}|{start}");
        metrics.iter().for_each(|&(metric, value)| _ = report(table, &id, metric, value));
    };
    let name = ["EmbRead", "EmbWrite", "EmbUpdate", "InitEmbeddingTable"][operation as usize];
    stage("op_latency", name, &[(if is_client { "recstore_us" } else { "recserver_us" }, time)]);
    match operation {
        Operation::Read => {
            let label = format!("{side}::{}", if is_client { name } else { "GetParameter" });
            stage("embread_stages", &label, &[("duration_us", time), ("request_size", keys as f64)]);
            let (level, of_day) = (f64::from(u8::from(!is_client)), (start % 86_400_000_000) as f64);
            for (metric, value) in [("level", level), ("value", time), ("self", time), ("start", of_day)] {
                _ = report("emb_read_flame_map", &format!("embread_debug|{start}|{label}"), metric, value);
            }
        }
        Operation::Update if is_client => {
            stage("embupdate_stages", "op_client::EmbUpdate", &[("op_total_us", time)])
        }
        Operation::Update => {
            stage("embupdate_stages", &format!("{side}::{name}"), &[("server_total_us", time)])
        }
        Operation::Write | Operation::Init => {}
    }
    result
}

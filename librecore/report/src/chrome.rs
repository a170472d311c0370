//! The Trace Event format, which Perfetto and chrome://tracing open.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};

use crate::stats::group_by;
use crate::trace::{Id, Span, Trace};

/// Times in a trace are rounded, so spans may seem to overlap by up to so many nanoseconds.
const ROUNDING: u64 = 1000;

/// Writes every span, with arrows from clients to servers, and memory as counters.
pub fn write_chrome(trace: &Trace, out: impl Write) -> io::Result<()> {
    let mut events = Events { out, separator: "", origin: trace.start() };
    events.out.write_all(b"{\"displayTimeUnit\":\"ns\",\"traceEvents\":[")?;

    // Processes on different hosts may have the same pid, so they are numbered afresh.
    let ids = trace.spans.iter().map(|it| it.process).chain(trace.memory.iter().map(|it| it.process));
    let ids: BTreeSet<Id> = ids.chain(trace.usage.iter().map(|it| it.process)).collect();
    let pids: BTreeMap<Id, usize> = ids.into_iter().zip(1..).collect();
    for (process, pid) in pids.iter().filter_map(|(id, pid)| Some((trace.processes.get(id)?, pid))) {
        let name = format!("{} ({} on {})", process.program, process.pid, process.host);
        events.add(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
    }

    let tracks: Vec<_> = group_by(&trace.spans, |span| track(span)).collect();
    let tids: BTreeMap<_, _> = tracks.iter().map(|spans| track(spans[0])).zip(pids.len() + 1..).collect();
    let place = |span: &Span| (pids[&span.process], tids[&track(span)]);
    for spans in tracks {
        let ((pid, tid), (_, thread, shard)) = (place(spans[0]), track(spans[0]));
        let name = format!("thread {thread}{}", shard.map_or(String::new(), |it| format!(", to shard {it}")));
        events
            .add(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}))?;
        for (span, start, end) in nested(spans, events.origin) {
            let (ts, dur) = (start as f64 / 1e3, (end - start) as f64 / 1e3);
            let (name, cat, args) = (span.name.as_str(), span.layer.as_str(), arguments(span));
            events.add(Slice { ph: "X", name, cat, pid, tid, ts, dur, args })?;
        }
    }

    for (id, span) in trace.spans.iter().enumerate().filter(|(_, span)| span.layer == "server") {
        let find = |id| trace.spans.binary_search_by_key(&(span.trace, id), |it| (it.trace, it.id)).ok();
        let Some(parent) = span.parent.and_then(find) else { continue };
        for (ph, end) in [("s", &trace.spans[parent]), ("f", span)] {
            // An arrow's end belongs to the innermost span at its moment.
            let ((pid, tid), ts) = (place(end), end.start - events.origin + end.duration.min(0.002) / 2.0);
            events.add(json!({
                "ph": ph, "bp": "e", "name": "request", "cat": "request", "id": id, "pid": pid, "tid": tid, "ts": ts
            }))?;
        }
    }

    for sample in &trace.memory {
        let name =
            format!("store {}{}", sample.store, sample.shard.map_or(String::new(), |it| format!("/{it}")));
        let bytes = json!({"memory": sample.bytes(), "ssd": sample.cold_bytes()});
        events.count(&name, pids[&sample.process], sample.time, bytes)?;
    }
    for sample in &trace.usage {
        let bytes = json!({"resident": sample.resident, "huge": sample.huge});
        events.count("process", pids[&sample.process], sample.time, bytes)?;
    }
    events.out.write_all(b"\n]}\n")?;
    events.out.flush()
}

struct Events<W> {
    out: W,
    separator: &'static str,
    origin: f64,
}

impl<W: Write> Events<W> {
    fn add(&mut self, event: impl Serialize) -> io::Result<()> {
        writeln!(self.out, "{}", std::mem::replace(&mut self.separator, ","))?;
        Ok(serde_json::to_writer(&mut self.out, &event)?)
    }

    fn count(&mut self, name: &str, pid: usize, time: f64, args: Value) -> io::Result<()> {
        self.add(json!({"ph": "C", "name": name, "pid": pid, "ts": time - self.origin, "args": args}))
    }
}

#[derive(Serialize)]
struct Slice<'a> {
    ph: &'a str,
    name: &'a str,
    cat: &'a str,
    pid: usize,
    tid: usize,
    ts: f64,
    dur: f64,
    args: Value,
}

/// A track's spans must nest. A thread's requests to shards overlap, so each shard gets a track.
fn track(span: &Span) -> (Id, u64, Option<u32>) {
    (span.process, span.thread, span.shard.filter(|_| span.layer == "transport"))
}

/// Gives each span's start and end in nanoseconds, trimmed where it would straddle the end of another.
fn nested(mut spans: Vec<&Span>, origin: f64) -> impl Iterator<Item = (&Span, u64, u64)> {
    spans.sort_by(|a, b| a.start.total_cmp(&b.start).then(b.duration.total_cmp(&a.duration)));
    let (mut open, mut start) = (Vec::<u64>::new(), 0);
    spans.into_iter().map(move |span| {
        let own_start = ((span.start - origin) * 1e3) as u64;
        let end = own_start.saturating_add((span.duration * 1e3) as u64);
        start = own_start.max(start);
        while let Some(before) = open.pop_if(|last| *last < end && last.saturating_sub(start) < ROUNDING) {
            start = start.max(before);
        }
        let end = open.last().map_or(end, |outer| end.min(*outer)).max(start);
        open.push(end);
        (span, start, end)
    })
}

fn arguments(span: &Span) -> Value {
    let tables = Vec::from_iter(span.tables.iter().map(|it| it.table));
    let mut arguments = json!({
        "trace": format!("{:016x}", span.trace.0),
        "weight": span.weight,
        "tables": Some(tables).filter(|tables| !tables.is_empty()),
        "keys": Some(span.key_count()).filter(|keys| *keys > 0.0),
        "bytes": span.bytes,
        "shard": span.shard,
        "address": span.address,
        "error": span.error,
    });
    if let Value::Object(fields) = &mut arguments {
        fields.retain(|_, value| !value.is_null());
    }
    arguments
}

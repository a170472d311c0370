//! Reads the files of `docs/internals/trace-format.md`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Deserializer, Serialize, de};
use ustr::Ustr;

use crate::gzip::decompressed;

const VERSION: u64 = 1;
/// Far above any real line, so that a file with no line ends cannot fill memory.
const MAX_LINE_BYTES: u64 = 16 << 20;
/// A file that has shown no record in so many lines is no trace.
const MAX_LEADING_JUNK_LINES: u64 = 100;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u64);

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        u64::from_str_radix(<&str>::deserialize(from)?, 16).map(Id).map_err(de::Error::custom)
    }
}

/// A number that is not negative, and small enough that no sum of its products is infinite.
fn measure<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    let number = f64::deserialize(from)?;
    (0.0..1e18).contains(&number).then_some(number).ok_or_else(|| de::Error::custom("out of range"))
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

#[derive(Deserialize)]
pub struct Process {
    pub process: Id,
    pub pid: u64,
    pub host: String,
    pub program: String,
    pub huge_pages: Option<String>,
}

#[derive(Deserialize)]
pub struct Span {
    kind: Ustr,
    pub process: Id,
    pub trace: Id,
    pub id: Id,
    pub parent: Option<Id>,
    pub thread: u64,
    pub layer: Ustr,
    pub name: Ustr,
    #[serde(deserialize_with = "measure")]
    pub start: f64,
    #[serde(deserialize_with = "measure")]
    pub duration: f64,
    #[serde(deserialize_with = "measure")]
    pub weight: f64,
    #[serde(default, deserialize_with = "or_default")]
    pub tables: Box<[TableAccess]>,
    pub shard: Option<u32>,
    pub address: Option<Ustr>,
    pub keys: Option<u64>,
    pub bytes: Option<u64>,
    pub error: Option<Box<str>>,
    #[serde(default, deserialize_with = "or_default")]
    pub unsampled: bool,
}

impl Span {
    pub fn end(&self) -> f64 {
        self.start + self.duration
    }

    pub fn key_count(&self) -> f64 {
        self.keys.map_or_else(|| self.tables.iter().map(|it| it.keys as f64).sum(), |keys| keys as f64)
    }
}

/// What a call did with one table.
#[derive(Deserialize)]
pub struct TableAccess {
    pub table: Ustr,
    pub keys: u64,
    pub rows: u64,
    pub width: u64,
    pub dtype: Ustr,
    #[serde(default, deserialize_with = "or_default")]
    pub sample: Box<[u64]>,
}

#[derive(Deserialize)]
pub struct Memory {
    pub process: Id,
    #[serde(deserialize_with = "measure")]
    pub time: f64,
    pub store: Ustr,
    pub shard: Option<u32>,
    pub budget: Option<u64>,
    pub disk_bytes: Option<u64>,
    pub hits: Option<u64>,
    pub misses: Option<u64>,
    pub tables: BTreeMap<Ustr, TableMemory>,
    #[serde(default, deserialize_with = "or_default")]
    pub hit_curves: BTreeMap<Ustr, HitCounts>,
    pub gpu_cache: Option<GpuCache<u64>>,
}

/// A table's uses so far, and the misses that they would have had with each factor of the budget.
#[derive(Deserialize)]
pub struct HitCounts {
    pub uses: u64,
    pub unknown: u64,
    pub misses: Vec<(f64, u64)>,
}

/// The counters of a store's caches. `wait` is in microseconds.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct GpuCache<T> {
    pub hits: T,
    pub misses: T,
    pub fetched_bytes: T,
    pub written_bytes: T,
    pub wait: T,
}

impl Memory {
    pub fn bytes(&self) -> f64 {
        self.tables.values().map(|table| table.bytes as f64).sum()
    }

    pub fn cold_bytes(&self) -> f64 {
        self.tables.values().map(|table| table.cold_bytes as f64).sum()
    }
}

#[derive(Deserialize)]
pub struct TableMemory {
    pub bytes: u64,
    pub cold_bytes: u64,
}

#[derive(Deserialize)]
pub struct Usage {
    pub process: Id,
    #[serde(deserialize_with = "measure")]
    pub time: f64,
    pub resident: u64,
    pub huge: u64,
    pub dropped: u64,
}

/// What every line has. `process` tells a trace from other JSON Lines.
#[derive(Deserialize)]
struct CommonFields {
    kind: Ustr,
    #[serde(rename = "process")]
    _process: Id,
    version: Option<serde_json::Value>,
}

/// One run: the records of any number of processes.
#[derive(Default)]
pub struct Trace {
    pub(crate) files: Vec<String>,
    pub(crate) processes: BTreeMap<Id, Process>,
    pub(crate) spans: Vec<Span>,
    pub(crate) memory: Vec<Memory>,
    pub(crate) usage: Vec<Usage>,
    /// Lines that were cut short or are otherwise unreadable.
    pub(crate) damaged: u64,
}

impl Trace {
    /// Reads the files as one run.
    pub fn read(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut trace = Self::default();
        for path in paths.iter().map(AsRef::as_ref) {
            let mut read = || trace.add(decompressed(File::open(path)?)?);
            read().with_context(|| format!("cannot read {}", path.display()))?;
            trace.files.push(path.display().to_string());
        }
        Ok(trace)
    }

    /// Whether this is a file that begins as a trace does.
    pub fn is_at(path: &Path) -> bool {
        let read = || Self::default().add(decompressed(File::open(path)?)?.take(1 << 16));
        path.is_file() && read().is_ok()
    }

    pub(crate) fn add(&mut self, mut file: impl BufRead) -> Result<()> {
        let (mut line, mut records, mut damaged) = (Vec::new(), 0, 0);
        while (records > 0 || damaged < MAX_LEADING_JUNK_LINES)
            && file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0
        {
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            if !text.is_empty() {
                *if self.add_line(text)? { &mut records } else { &mut damaged } += 1;
            }
            line.clear();
        }
        ensure!(records + damaged > 0, "it is empty");
        ensure!(
            records > 0,
            "it is not a trace: RECORE_TRACE=FILE writes one, as JSON Lines in UTF-8, which may be gzipped"
        );
        self.damaged += damaged;
        // A file may be named twice, or hold a copy of another.
        self.spans.sort_unstable_by_key(|span| (span.trace, span.id));
        self.spans.dedup_by_key(|span| (span.trace, span.id));
        // A call is known to be slow only at its end, when its servers have already been told another weight.
        for spans in self.spans.chunk_by_mut(|a, b| a.trace == b.trace) {
            if let Some(weight) = spans.iter().find(|span| span.parent.is_none()).map(|root| root.weight) {
                spans.iter_mut().for_each(|span| span.weight = weight);
            }
        }
        self.memory.sort_by(|a, b| a.time.total_cmp(&b.time));
        self.usage.sort_by(|a, b| a.time.total_cmp(&b.time));
        Ok(())
    }

    /// Returns whether the line was valid.
    fn add_line(&mut self, line: &[u8]) -> Result<bool> {
        use serde_json::from_slice as parse;

        // Nearly all lines are spans, and this parses them once.
        if let Some(span) = parse::<Span>(line).ok().filter(|span| span.kind == "span" && span.weight > 0.0) {
            self.spans.push(span);
            return Ok(true);
        }
        let Ok(head) = parse::<CommonFields>(line) else { return Ok(false) };
        Ok(match (head.kind.as_str(), head.version) {
            ("process", Some(version)) if version != VERSION => {
                bail!("its format is version {version}, and this recore reads version {VERSION}")
            }
            ("process", _) => parse(line).map(|it: Process| self.processes.insert(it.process, it)).is_ok(),
            ("memory", _) => parse(line).map(|it| self.memory.push(it)).is_ok(),
            ("usage", _) => parse(line).map(|it| self.usage.push(it)).is_ok(),
            (kind, _) => kind != "span",
        })
    }

    /// The earliest moment in it, from which the report counts time.
    pub(crate) fn start(&self) -> f64 {
        let samples = [self.memory.first().map(|it| it.time), self.usage.first().map(|it| it.time)];
        let times = self.spans.iter().map(|span| span.start).chain(samples.into_iter().flatten());
        times.reduce(f64::min).unwrap_or(0.0)
    }
}

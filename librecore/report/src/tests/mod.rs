//! Small traces whose answers are known.

mod advice;
mod reading;
mod sums;

use serde_json::{Value, json};

use crate::run::Run;
use crate::trace::Trace;

const PROCESS: &str = "00000000000000aa";

/// The lines of a trace, with a clock that each call moves on.
#[derive(Default)]
struct Lines {
    lines: Vec<Value>,
    now: f64,
}

impl Lines {
    /// `fields` are added to `line`, and replace its own.
    fn add(&mut self, mut line: Value, fields: Value) -> Value {
        line["process"] = PROCESS.into();
        fields.as_object().unwrap().iter().for_each(|(name, value)| line[name] = value.clone());
        self.lines.push(line.clone());
        line
    }

    /// `what` is its layer and name, as in "binding read". A parent of null makes a root.
    fn span(&mut self, parent: &Value, what: &str, duration: f64, fields: Value) -> Value {
        let (id, (layer, name)) =
            (json!(format!("{:016x}", self.lines.len())), what.split_once(' ').unwrap());
        let inherited = |field: &str, own: Value| parent.get(field).cloned().unwrap_or(own);
        let line = json!({
            "kind": "span", "trace": inherited("trace", id.clone()), "id": id, "parent": parent["id"], "thread": 1,
            "layer": layer, "name": name, "start": inherited("start", self.now.into()), "duration": duration,
            "weight": inherited("weight", 1.into()),
        });
        if parent.is_null() {
            self.now += duration;
        }
        self.add(line, fields)
    }

    fn call(&mut self, name: &str, tables: &[&str], keys: u64, duration: f64, weight: u64) -> Value {
        let part = |table| json!({"table": table, "keys": keys, "rows": keys, "width": 8, "dtype": "f32"});
        let fields = json!({"tables": Vec::from_iter(tables.iter().map(part)), "weight": weight});
        self.span(&Value::Null, &format!("binding {name}"), duration, fields)
    }

    fn memory(&mut self, seconds: f64, store: &str, bytes: u64, cold: u64, fields: Value) {
        let tables = json!({"t": {"rows": 1, "rows_in_memory": 1, "bytes": bytes, "cold_bytes": cold}});
        self.add(json!({"kind": "memory", "time": seconds * 1e6, "store": store, "tables": tables}), fields);
    }

    fn process(&mut self, fields: Value) {
        let line = json!({"kind": "process", "version": 1, "time": 0, "pid": 1, "host": "h", "program": "p"});
        self.add(line, fields);
    }

    fn text(&self) -> String {
        self.lines.iter().map(|line| format!("{line}\n")).collect()
    }

    fn run(&self) -> Run {
        Run::of(&read(self.text()).unwrap())
    }
}

fn read(bytes: impl AsRef<[u8]>) -> anyhow::Result<Trace> {
    let mut trace = Trace::default();
    trace.add(bytes.as_ref()).map(|()| trace)
}

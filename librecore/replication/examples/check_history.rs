//! Reads calls on a table of counters, as JSON lines, and fails unless each key's are linearizable.
//! `tests/cluster/replicated/faults.py` records them.

use std::collections::BTreeMap;
use std::io::stdin;
use std::process::ExitCode;
use std::time::Duration;

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};
use serde::Deserialize;

#[derive(Deserialize)]
struct Call {
    key: u64,
    began: i64,
    ended: i64,
    #[serde(flatten)]
    action: Action,
}

/// Each with its argument or its result.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Read(Option<i64>),
    Write(i64),
    Add(i64),
    Delete(bool),
}

#[derive(Clone)]
struct Row;

impl Model for Row {
    type State = Option<i64>;
    type Op = Action;
    type Metadata = ();

    fn init() -> Self::State {
        None
    }

    fn step(&row: &Self::State, action: &Action) -> (bool, Self::State) {
        match *action {
            Action::Read(seen) => (seen == row, row),
            Action::Write(value) => (true, Some(value)),
            Action::Add(amount) => (true, Some(row.unwrap_or(0) + amount)),
            Action::Delete(existed) => (existed == row.is_some(), None),
        }
    }
}

fn main() -> serde_json::Result<ExitCode> {
    let mut by_key = BTreeMap::<u64, Vec<Operation<Row>>>::new();
    for call in serde_json::Deserializer::from_reader(stdin().lock()).into_iter() {
        let Call { key, began: call_time, ended: return_time, action: op } = call?;
        by_key.entry(key).or_default().push(Operation {
            client_id: None,
            call_time,
            return_time,
            op,
            metadata: None,
        });
    }
    for (key, history) in &by_key {
        let verdict = match check_operations_timeout(history, Duration::from_secs(60)) {
            CheckResult::Ok => continue,
            CheckResult::Illegal => "are not linearizable",
            CheckResult::Unknown => "took too long to check",
        };
        println!("the calls on key {key} {verdict}");
        return Ok(ExitCode::FAILURE);
    }
    println!("{} calls are linearizable", by_key.values().map(Vec::len).sum::<usize>());
    Ok(ExitCode::SUCCESS)
}

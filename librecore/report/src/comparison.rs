//! What differs between two runs: the mean time of a call, for each operation and set of tables.

use std::fmt;

use serde::Serialize;

use crate::group::Group;
use crate::run::Run;
use crate::stats::ratio;
use crate::units::{digits, time};

/// A change counts if it is this share of the mean,
const LEAST_SHARE: f64 = 0.1;
/// and so many standard errors, which calls that come in runs make look smaller than they are.
const LEAST_ERRORS: f64 = 5.0;
const LEAST_SAMPLED: usize = 10;

/// Times are those of a mean call, in microseconds.
#[derive(Serialize)]
pub struct Change {
    calls: String,
    first: Mean,
    second: Mean,
}

#[derive(Serialize)]
struct Mean {
    time: f64,
    keys: f64,
}

/// The changes that are more than noise, the costliest to the first run first.
pub fn compare(first: &Run, second: &Run) -> Vec<Change> {
    let tables = |group: &Group| Vec::from_iter(group.tables.iter().map(|it| it.table));
    let mean =
        |group: &Group| Mean { time: ratio(group.time, group.calls), keys: ratio(group.keys, group.calls) };
    let change = |own: &Group| {
        let other =
            second.groups.iter().find(|it| it.operation == own.operation && tables(it) == tables(own))?;
        let (first, second) = (mean(own), mean(other));
        let noise = LEAST_ERRORS * own.standard_error.hypot(other.standard_error);
        let is_real = own.sampled.min(other.sampled) >= LEAST_SAMPLED
            && (first.time - second.time).abs() > noise.max(LEAST_SHARE * first.time.min(second.time));
        let cost = (first.time - second.time).abs() * own.calls;
        is_real.then(|| (cost, Change { calls: own.title(), first, second }))
    };
    let mut changes = Vec::from_iter(first.groups.iter().filter_map(change));
    changes.sort_by(|a, b| b.0.total_cmp(&a.0));
    changes.into_iter().map(|(_, change)| change).collect()
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { calls, first, second } = self;
        write!(out, "Each {calls} takes {} in A, and {} in B", time(first.time), time(second.time))?;
        if (first.keys - second.keys).abs() > LEAST_SHARE * first.keys.min(second.keys) {
            write!(out, ", but has {} keys in A and {} in B", digits(first.keys), digits(second.keys))?;
        }
        write!(out, ".")
    }
}

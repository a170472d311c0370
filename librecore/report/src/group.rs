//! A row of the operations table, with its share of each chart. The page adds up those that pass its filter.

use std::collections::BTreeMap;

use serde::Serialize;
use ustr::Ustr;

use crate::calls::Node;
use crate::flame::{self, FlameNode};
use crate::latency::{Point, Timeline};
use crate::shards::{self, Load};
use crate::stats::{Samples, ratio};

/// The calls of one operation on one set of tables. Counts and times are totals, scaled up by weight.
#[derive(Serialize)]
pub struct Group {
    pub operation: Ustr,
    pub tables: Vec<TableUsage>,
    pub calls: f64,
    pub sampled: usize,
    pub keys: f64,
    pub time: f64,
    /// Of a call's mean time.
    #[serde(skip)]
    pub standard_error: f64,
    pub p50: f64,
    pub p99: f64,
    pub failed: f64,
    /// The message of the first failure.
    pub error: Option<String>,
    pub latency: Vec<Point>,
    pub flame: Vec<FlameNode>,
    pub shards: Vec<Load>,
}

/// What the calls did with one table.
#[derive(Serialize, Default)]
pub struct TableUsage {
    pub table: Ustr,
    pub dtype: Ustr,
    pub width: u64,
    /// In the mean call of the group.
    pub rows: f64,
}

impl Group {
    /// There must be a call.
    pub fn of(calls: &[Node], timeline: Timeline) -> Self {
        let times: Samples = calls.iter().map(|call| (call.time(), call.span.weight)).collect();
        let failed = calls.iter().map(|call| call.span).filter(|span| span.error.is_some());
        let first_failure = failed.clone().min_by(|a, b| a.start.total_cmp(&b.start));
        Self {
            operation: calls[0].span.name,
            tables: table_usage(calls, times.count()),
            calls: times.count(),
            sampled: calls.len(),
            keys: calls.iter().map(|call| call.span.key_count() * call.span.weight).sum(),
            time: calls.iter().map(|call| call.total()).sum(),
            standard_error: times.standard_error(),
            p50: times.percentile(0.5),
            p99: times.percentile(0.99),
            failed: failed.fold(0.0, |sum, span| sum + span.weight),
            error: first_failure.and_then(|span| span.error.as_deref()).map(String::from),
            latency: timeline.latency(calls),
            flame: flame::merge(calls),
            shards: shards::loads(calls),
        }
    }

    /// As in "read of users" and "step of 26 tables".
    pub fn title(&self) -> String {
        match self.tables.as_slice() {
            [] => self.operation.to_string(),
            [only] => format!("{} of \"{}\"", self.operation, only.table),
            all => format!("{} of {} tables", self.operation, all.len()),
        }
    }
}

fn table_usage(calls: &[Node], count: f64) -> Vec<TableUsage> {
    let mut table_usage: BTreeMap<Ustr, TableUsage> = BTreeMap::new();
    for span in calls.iter().map(|call| call.span) {
        for access in &span.tables {
            let new = TableUsage { table: access.table, dtype: access.dtype, width: access.width, rows: 0.0 };
            table_usage.entry(access.table).or_insert(new).rows +=
                ratio(access.rows as f64 * span.weight, count);
        }
    }
    table_usage.into_values().collect()
}

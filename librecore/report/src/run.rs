//! All that the page shows of one run. Its size does not grow with the number of spans.

use std::collections::BTreeMap;

use serde::Serialize;
use ustr::Ustr;

use crate::advice::{self, Advice};
use crate::calls::{self, Calls, Node};
use crate::flame::{self, FlameNode};
use crate::group::Group;
use crate::hit_curves::HitCurve;
use crate::keys::{self, HotKey};
use crate::latency::{Point, Timeline};
use crate::memory::MemoryHistory;
use crate::stalls;
use crate::stats::{Period, group_by, ratio};
use crate::step::Step;
use crate::trace::Trace;

/// The summary of a trace. Times are in microseconds.
#[derive(Serialize)]
pub struct Run {
    pub(crate) files: Vec<String>,
    /// The most pressing first.
    pub advice: Vec<Advice>,
    /// What the trace lacks.
    pub notes: Vec<String>,
    /// Where the time went, in a sentence.
    pub summary: String,
    pub(crate) processes: usize,
    pub(crate) spans: usize,
    /// From the first call to the end of the last.
    pub(crate) duration: f64,
    /// The share of that which the busiest thread spent in calls.
    pub(crate) busy: f64,
    pub(crate) groups: Vec<Group>,
    pub(crate) operations: Vec<Operation>,
    pub(crate) keys: Vec<HotKey>,
    pub(crate) background: Vec<FlameNode>,
    pub(crate) memory: MemoryHistory,
    pub(crate) hit_curves: Vec<HitCurve>,
    pub(crate) step: Option<Step>,
}

/// What the page cannot add up from an operation's groups.
#[derive(Serialize)]
pub struct Operation {
    pub operation: Ustr,
    pub latency: Vec<Point>,
    pub keys: Vec<HotKey>,
}

impl Run {
    /// Sums up a trace, and draws advice from it.
    pub fn of(trace: &Trace) -> Self {
        let spans = calls::by_parent(trace);
        let all = Calls::of(&spans);
        let timeline = Timeline { origin: trace.start(), period: period(&all.calls) };
        let groups: Vec<_> = all.groups().iter().map(|calls| Group::of(calls, timeline)).collect();
        let operation = |calls: &Vec<Node>| Operation {
            operation: calls[0].span.name,
            latency: timeline.latency(calls),
            keys: keys::hottest(calls),
        };
        let busiest = group_by(all.calls.iter().copied(), |it| (it.span.process, it.span.thread))
            .map(|it| blocked(&it));
        let outside = group_by(all.calls.iter().copied(), |it| it.span.process)
            .map(|it| period(&it).length - blocked(&it));
        // Between a server's requests lies no model.
        let is_program = all.calls.first().is_some_and(|call| call.span.layer == "binding");
        let (duration, memory) = (timeline.period.length, MemoryHistory::of(trace, timeline.origin));
        let busy = ratio(busiest.fold(0.0, f64::max), duration).min(1.0);
        let (hit_curves, unreliable): (Vec<_>, Vec<_>) =
            HitCurve::all_of(trace).into_iter().partition(HitCurve::is_reliable);
        let of_all = hit_curves.first().filter(|it| it.table.is_none());
        Self {
            files: trace.files.clone(),
            advice: advice::apply_rules(&groups, &stalls::find(&all), (&memory, of_all), duration, trace),
            notes: notes(trace, unreliable.iter().filter(|it| it.table.is_some()).count() as u64),
            summary: advice::summary(&groups, busy, duration),
            processes: trace.processes.len(),
            spans: trace.spans.len(),
            duration,
            busy,
            operations: all.operations().iter().map(operation).collect(),
            keys: keys::hottest(&all.calls),
            background: flame::merge(&all.background),
            memory,
            hit_curves,
            step: Step::of(&groups, outside.sum::<f64>().max(0.0)).filter(|_| is_program),
            groups,
        }
    }
}

fn period(calls: &[Node]) -> Period {
    Period::over(calls.iter().flat_map(|call| [call.span.start, call.span.end()]))
}

/// The time for which calls held their threads.
fn blocked(calls: &[Node]) -> f64 {
    calls.iter().map(|call| call.span.duration * call.span.weight).sum()
}

fn notes(trace: &Trace, tables_without_curve: u64) -> Vec<String> {
    let latest: BTreeMap<_, _> = trace.usage.iter().map(|it| (it.process, it.dropped)).collect();
    let dropped = latest.into_values().fold(0, u64::saturating_add);
    let damaged = trace.damaged;
    let notes = [
        (damaged, format!("Lines left out as cut short or damaged: {damaged}.")),
        (dropped, format!("Sampled calls that the writer had no room for: {dropped}. Totals are too low.")),
        (
            tables_without_curve,
            format!(
                "Tables whose hit rates under other budgets are unknown: {tables_without_curve}. Trace for longer, \
                 or from the opening of the store."
            ),
        ),
    ];
    notes.into_iter().filter(|(count, _)| *count > 0).map(|(_, note)| note).collect()
}

//! Joins spans into calls, across processes.

use ustr::Ustr;

use crate::stats::group_by;
use crate::trace::{Id, Span, Trace};

/// Calls with other sets of tables than the costliest so many share a group, which keeps the page small.
pub const MAX_GROUPS: usize = 200;

/// A span, among those of its trace.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub span: &'a Span,
    /// All of the trace's, in the order of their parents.
    spans_of_trace: &'a [&'a Span],
}

impl<'a> Node<'a> {
    pub fn children(self) -> impl Iterator<Item = Self> {
        let parent = Some(self.span.id);
        let rest = &self.spans_of_trace[self.spans_of_trace.partition_point(|span| span.parent < parent)..];
        rest.iter().take_while(move |span| span.parent == parent).map(move |span| Self { span, ..self })
    }

    /// Visits it and all below it. The depth is bounded, for the stack's sake.
    pub fn walk(self, visit: &mut impl FnMut(Self, usize)) {
        fn descend<'a>(node: Node<'a>, depth: usize, visit: &mut impl FnMut(Node<'a>, usize)) {
            visit(node, depth);
            if depth < 24 {
                node.children().for_each(|child| descend(child, depth + 1, visit));
            }
        }
        descend(self, 0, visit);
    }

    /// Its duration, with that of the work that it left to run in the background.
    pub fn time(self) -> f64 {
        let queued = self.children().filter(|child| child.span.name == "queue");
        let later = |queue: Self| (queue.span.end() - self.span.end()).clamp(0.0, queue.span.duration);
        self.span.duration + queued.map(later).sum::<f64>()
    }

    /// The time of all the calls that it stands for.
    pub fn total(self) -> f64 {
        self.time() * self.span.weight
    }
}

/// The order that `Calls::of` needs.
pub fn by_parent(trace: &Trace) -> Vec<&Span> {
    let mut spans: Vec<_> = trace.spans.iter().collect();
    spans.sort_by(|a, b| (a.trace, a.parent).cmp(&(b.trace, b.parent)).then(a.start.total_cmp(&b.start)));
    spans
}

pub struct Calls<'a> {
    /// What the program called, or failing that, what servers were asked.
    pub calls: Vec<Node<'a>>,
    /// Work that no call waited for.
    pub background: Vec<Node<'a>>,
    /// The slow work of asynchronous calls that were not sampled. The sampled ones stand for its time.
    pub deferred: Vec<Node<'a>>,
}

impl<'a> Calls<'a> {
    pub fn of(spans: &'a [&'a Span]) -> Self {
        let [mut bindings, mut requests, mut background, mut deferred] = [const { Vec::new() }; 4];
        for spans_of_trace in spans.chunk_by(|a, b| a.trace == b.trace) {
            let mut ids: Vec<Id> = spans_of_trace.iter().map(|span| span.id).collect();
            ids.sort_unstable();
            for &span in spans_of_trace {
                let roots = match (span.layer.as_str(), span.parent) {
                    ("binding", None) => &mut bindings,
                    ("server", None) => &mut requests,
                    // Its client's trace is not among the files.
                    ("server", Some(parent)) if ids.binary_search(&parent).is_err() => &mut requests,
                    ("client", None) => &mut deferred,
                    (_, None) => &mut background,
                    _ => continue,
                };
                roots.push(Node { span, spans_of_trace });
            }
        }
        Self { calls: if bindings.is_empty() { requests } else { bindings }, background, deferred }
    }

    /// The calls by operation and set of tables, the costliest first.
    pub fn groups(&self) -> Vec<Vec<Node<'a>>> {
        let signature = |call: &Node| {
            let mut tables: Vec<Ustr> = call.span.tables.iter().map(|it| it.table).collect();
            tables.sort_unstable();
            tables.dedup();
            (call.span.name, tables)
        };
        let mut groups = costliest_first(self.calls.iter().copied(), signature);
        let rest = groups.split_off(groups.len().min(MAX_GROUPS));
        groups.extend(costliest_first(rest.into_iter().flatten(), |call| call.span.name));
        groups
    }

    /// The calls by operation, the costliest first.
    pub fn operations(&self) -> Vec<Vec<Node<'a>>> {
        costliest_first(self.calls.iter().copied(), |call| call.span.name)
    }
}

fn costliest_first<'a, K: Ord>(
    calls: impl Iterator<Item = Node<'a>>,
    key: impl Fn(&Node<'a>) -> K,
) -> Vec<Vec<Node<'a>>> {
    let with_time = |group: Vec<Node<'a>>| (group.iter().map(|call| call.total()).sum::<f64>(), group);
    let mut groups: Vec<_> = group_by(calls, key).map(with_time).collect();
    groups.sort_by(|a, b| b.0.total_cmp(&a.0));
    groups.into_iter().map(|(_, group)| group).collect()
}

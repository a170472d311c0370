//! Spans: each times one stretch of a call.

use std::cell::RefCell;
use std::time::{Instant, SystemTime};

use super::format::{Attributes, Layer, Line, SpanLine, microseconds};
use super::id::{self, Id};
use super::{recorder, sampling};
use crate::error::Result;

/// Lets another thread or process continue a trace. A `parent` of zero begins one.
#[derive(Clone, Copy)]
pub struct Context {
    pub trace: u64,
    pub parent: u64,
    pub weight: u32,
}

/// The part of a trace that one thread records.
struct LocalTrace {
    /// Its parent is the innermost open span.
    context: Context,
    thread: i32,
    /// One reading of the wall clock serves all, so a child never seems to start before its parent.
    began: (Instant, f64),
    ended: Vec<Line>,
}

thread_local!(static LOCAL_TRACE: RefCell<Option<LocalTrace>> = const { RefCell::new(None) });

fn with_local_trace<T>(use_it: impl FnOnce(&mut Option<LocalTrace>) -> Option<T>) -> Option<T> {
    // A thread that is exiting may have none.
    LOCAL_TRACE.try_with(|it| use_it(&mut it.borrow_mut())).ok().flatten()
}

/// That of this thread's current span, if it is being recorded.
#[inline]
pub fn context() -> Option<Context> {
    if sampling::is_on() { with_local_trace(|it| it.as_ref().map(|it| it.context)) } else { None }
}

#[derive(Clone, Copy, PartialEq)]
enum Nesting {
    Outermost,
    Nested,
    Concurrent,
}

struct OpenSpan {
    line: SpanLine,
    began: Instant,
    nesting: Nesting,
}

/// It ends when it is dropped, on the thread that made it.
#[derive(Default)]
#[must_use]
pub struct Span(Option<Box<OpenSpan>>);

impl Span {
    /// Begins a trace, if the call is sampled.
    #[inline]
    pub fn call(layer: Layer, name: &'static str) -> Self {
        match if sampling::is_on() { sampling::sample() } else { 0 } {
            0 => Self(None),
            weight => Self::open(Some(Context { trace: 0, parent: 0, weight }), Nesting::Nested, layer, name),
        }
    }

    /// For work that is too rare to leave out.
    pub fn always(layer: Layer, name: &'static str) -> Self {
        Self::resume(Some(Context { trace: 0, parent: 0, weight: 1 }), layer, name)
    }

    /// Continues a trace from another thread or process.
    #[inline]
    pub fn resume(context: Option<Context>, layer: Layer, name: &'static str) -> Self {
        if sampling::is_on() { Self::open(context, Nesting::Nested, layer, name) } else { Self(None) }
    }

    /// A child of this thread's current span, if there is one.
    #[inline]
    pub fn child(layer: Layer, name: &'static str) -> Self {
        Self::resume(None, layer, name)
    }

    /// A child that may overlap its siblings, and so does not become the current span.
    #[inline]
    pub fn concurrent(layer: Layer, name: &'static str) -> Self {
        if sampling::is_on() { Self::open(None, Nesting::Concurrent, layer, name) } else { Self(None) }
    }

    #[inline(never)]
    fn open(outer: Option<Context>, nesting: Nesting, layer: Layer, name: &'static str) -> Self {
        Self(with_local_trace(|slot| {
            let nesting = if slot.is_some() { nesting } else { Nesting::Outermost };
            let LocalTrace { context, thread, began, .. } = match slot {
                Some(local) => local,
                None => slot.insert(LocalTrace {
                    context: outer?,
                    thread: rustix::thread::gettid().as_raw_nonzero().get(),
                    began: (Instant::now(), microseconds(SystemTime::now())),
                    ended: Vec::new(),
                }),
            };
            let (id, now, parent) =
                (id::fast_random(), Instant::now(), (context.parent != 0).then_some(Id(context.parent)));
            context.trace = if parent.is_some() { context.trace } else { id };
            context.parent = if nesting == Nesting::Concurrent { context.parent } else { id };
            let line = SpanLine {
                process: id::process(),
                trace: Id(context.trace),
                id: Id(id),
                parent,
                thread: *thread,
                layer,
                name,
                start: began.1 + (now - began.0).as_nanos() as f64 / 1e3,
                duration: 0.0,
                weight: context.weight,
                attributes: Attributes::default(),
            };
            Some(Box::new(OpenSpan { line, began: now, nesting }))
        }))
    }

    /// `describe` runs only if the span is being recorded.
    #[inline]
    pub fn describe(&mut self, describe: impl FnOnce(&mut Attributes)) {
        if let Some(open) = &mut self.0 {
            describe(&mut open.line.attributes);
        }
    }

    /// As `describe`.
    #[inline]
    pub fn with(mut self, describe: impl FnOnce(&mut Attributes)) -> Self {
        self.describe(describe);
        self
    }

    /// For its children in other threads or processes.
    pub fn context(&self) -> Option<Context> {
        let SpanLine { trace, id, weight, .. } = self.0.as_ref()?.line;
        Some(Context { trace: trace.0, parent: id.0, weight })
    }

    /// Runs `work` within it, and records its error.
    #[inline]
    pub fn around<T>(mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().inspect_err(|cause| self.describe(|it| it.error = Some(cause.to_string())))
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        if let Some(open) = self.0.take() {
            open.end();
        }
    }
}

impl OpenSpan {
    #[inline(never)]
    fn end(mut self: Box<Self>) {
        self.line.duration = self.began.elapsed().as_nanos() as f64 / 1e3;
        let finished = with_local_trace(|slot| {
            let local = slot.as_mut()?;
            if self.nesting == Nesting::Nested {
                local.context.parent = self.line.parent.map_or(0, |parent| parent.0);
            }
            local.ended.push(Line::Span(self.line));
            slot.take_if(|_| self.nesting == Nesting::Outermost)
        });
        finished.into_iter().for_each(|local| recorder::submit(local.ended));
    }
}

//! Spans: each times one stretch of a call.

use std::cell::RefCell;
use std::time::{Duration, Instant, SystemTime};

use super::format::{Attributes, Layer, Line, SpanLine, TableAccess, microseconds};
use super::id::{self, Id};
use super::slow::THRESHOLD;
use super::unsampled::{self, PastSpan};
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
    ended: Vec<SpanLine>,
}

impl LocalTrace {
    fn new(context: Context, at: Option<Instant>) -> Self {
        let (now, clock) = (Instant::now(), SystemTime::now());
        let at = at.unwrap_or(now);
        let thread = rustix::thread::gettid().as_raw_nonzero().get();
        Self { context, thread, began: (at, microseconds(clock - (now - at))), ended: Vec::new() }
    }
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

#[derive(Default)]
enum State {
    #[default]
    Off,
    /// It will be opened if it turns out to be slow.
    Timed(Layer, &'static str, Vec<TableAccess>),
    Open(Box<OpenSpan>),
}

/// It ends when it is dropped, on the thread that made it.
#[derive(Default)]
#[must_use]
pub struct Span(State);

impl Span {
    /// Begins a trace, if the call is sampled or slow.
    #[inline]
    pub fn call(layer: Layer, name: &'static str) -> Self {
        match sampling::is_on().then(sampling::sample) {
            None => Self::default(),
            Some(0) => Self::timed(layer, name),
            Some(weight) => {
                Self::open(Some(Context { trace: 0, parent: 0, weight }), Nesting::Nested, layer, name)
            }
        }
    }

    /// The work that a call has left to another thread. If the call was not sampled, it is a root if it is slow.
    pub fn deferred(context: Option<Context>, layer: Layer, name: &'static str) -> Self {
        if context.is_none() && sampling::is_on() {
            Self::timed(layer, name)
        } else {
            Self::resume(context, layer, name)
        }
    }

    fn timed(layer: Layer, name: &'static str) -> Self {
        Self(if unsampled::begin() { State::Timed(layer, name, Vec::new()) } else { State::Off })
    }

    /// For work that is too rare to leave out.
    pub fn always(layer: Layer, name: &'static str) -> Self {
        Self::resume(Some(Context { trace: 0, parent: 0, weight: 1 }), layer, name)
    }

    /// Continues a trace from another thread or process.
    #[inline]
    pub fn resume(context: Option<Context>, layer: Layer, name: &'static str) -> Self {
        if sampling::is_on() { Self::open(context, Nesting::Nested, layer, name) } else { Self::default() }
    }

    /// A child of this thread's current span, if there is one.
    #[inline]
    pub fn child(layer: Layer, name: &'static str) -> Self {
        Self::resume(None, layer, name)
    }

    /// A child that may overlap its siblings, and so does not become the current span.
    #[inline]
    pub fn concurrent(layer: Layer, name: &'static str) -> Self {
        if sampling::is_on() { Self::open(None, Nesting::Concurrent, layer, name) } else { Self::default() }
    }

    #[inline(never)]
    fn open(outer: Option<Context>, nesting: Nesting, layer: Layer, name: &'static str) -> Self {
        Self(OpenSpan::begin(outer, nesting, layer, name, None).map_or(State::Off, State::Open))
    }

    #[inline(never)]
    fn open_if_slow(&mut self) {
        let State::Timed(layer, name, tables) = &mut self.0 else { return };
        let Some((began, parts)) = unsampled::take_if_slow() else { return };
        let context = Some(Context { trace: 0, parent: 0, weight: 1 });
        let open = OpenSpan::begin(context, Nesting::Nested, *layer, name, Some(began));
        let attributes =
            Attributes { tables: std::mem::take(tables), unsampled: true, ..Attributes::default() };
        self.0 = open.map_or(State::Off, State::Open);
        self.describe(|it| *it = attributes);
        for PastSpan { layer, name, period, attributes } in parts {
            if let Some(mut part) =
                OpenSpan::begin(None, Nesting::Concurrent, layer, name, Some(period.start))
            {
                part.line.attributes = attributes;
                part.end(period.end - period.start);
            }
        }
    }

    /// For a call that cannot be described at its end. `tables` runs if the span is being recorded, or may yet be.
    #[inline]
    pub fn add_tables<T: IntoIterator<Item = TableAccess>>(&mut self, tables: impl FnOnce() -> T) {
        match &mut self.0 {
            State::Off => {}
            State::Timed(.., all) => all.extend(tables()),
            State::Open(open) => open.line.attributes.tables.extend(tables()),
        }
    }

    /// Leaves out of it some time in which its thread was kept from it.
    pub fn postpone(&mut self, time: Duration) {
        if let State::Open(open) = &mut self.0 {
            open.began += time;
            open.line.start += time.as_nanos() as f64 / 1e3;
        }
    }

    /// `describe` runs only if the span is being recorded. A call is best described at its end, when it may be slow.
    #[inline]
    pub fn describe(&mut self, describe: impl FnOnce(&mut Attributes)) {
        if let State::Timed(..) = self.0 {
            self.open_if_slow();
        }
        if let State::Open(open) = &mut self.0 {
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
        let State::Open(open) = &self.0 else { return None };
        let SpanLine { trace, id, weight, .. } = open.line;
        Some(Context { trace: trace.0, parent: id.0, weight })
    }

    /// Runs `work` within it, and records its error.
    #[inline]
    pub fn around<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.around_described(|_| (), work)
    }

    /// As `around`, and then as `describe`.
    #[inline]
    pub fn around_described<T>(
        mut self,
        describe: impl FnOnce(&mut Attributes),
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let result = work();
        self.describe(|it| {
            it.error = result.as_ref().err().map(ToString::to_string);
            describe(it);
        });
        self.end();
        result
    }

    #[inline]
    fn end(&mut self) {
        match std::mem::take(&mut self.0) {
            State::Off => {}
            State::Timed(..) => unsampled::end(),
            State::Open(open) => {
                let duration = open.began.elapsed();
                open.end(duration);
            }
        }
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        self.describe(|_| ());
        self.end();
    }
}

impl OpenSpan {
    /// Now, unless it began `at` an earlier time.
    fn begin(
        outer: Option<Context>,
        nesting: Nesting,
        layer: Layer,
        name: &'static str,
        at: Option<Instant>,
    ) -> Option<Box<Self>> {
        with_local_trace(|slot| {
            let nesting = if slot.is_some() { nesting } else { Nesting::Outermost };
            let LocalTrace { context, thread, began, .. } = match slot {
                Some(local) => local,
                None => slot.insert(LocalTrace::new(outer?, at)),
            };
            let (id, now) = (id::fast_random(), at.unwrap_or_else(Instant::now));
            let parent = (context.parent != 0).then_some(Id(context.parent));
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
            Some(Box::new(Self { line, began: now, nesting }))
        })
    }

    #[inline(never)]
    fn end(mut self: Box<Self>, duration: Duration) {
        self.line.duration = duration.as_nanos() as f64 / 1e3;
        let is_slow_root = self.line.parent.is_none() && THRESHOLD.is_slow(duration);
        if self.line.parent.is_none() && !self.line.attributes.unsampled {
            THRESHOLD.count(duration);
        }
        let finished = with_local_trace(|slot| {
            let local = slot.as_mut()?;
            if self.nesting == Nesting::Nested {
                local.context.parent = self.line.parent.map_or(0, |parent| parent.0);
            }
            local.ended.push(self.line);
            slot.take_if(|_| self.nesting == Nesting::Outermost)
        });
        if let Some(LocalTrace { ended, .. }) = finished {
            let weigh =
                |line: SpanLine| Line::Span(if is_slow_root { SpanLine { weight: 1, ..line } } else { line });
            recorder::submit(ended.into_iter().map(weigh).collect());
        }
    }
}

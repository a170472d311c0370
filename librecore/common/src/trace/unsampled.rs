//! Calls that were not sampled are only timed, in case they turn out to be slow.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::Instant;

use super::format::{Attributes, Layer};
use super::sampling;
use super::slow::THRESHOLD;

/// A part of a slow call, noted after it had ended.
pub struct PastSpan {
    pub layer: Layer,
    pub name: &'static str,
    pub period: Range<Instant>,
    pub attributes: Attributes,
}

thread_local! {
    static BEGAN: Cell<Option<Instant>> = const { Cell::new(None) };
    static PARTS: RefCell<Vec<PastSpan>> = const { RefCell::new(Vec::new()) };
}

/// False if this thread is within such a call already.
pub fn begin() -> bool {
    BEGAN.get().is_none() && BEGAN.replace(Some(Instant::now())).is_none()
}

pub fn end() {
    BEGAN.set(None);
}

/// Whether this thread is within such a call.
#[inline]
pub fn is_timed() -> bool {
    sampling::is_on() && BEGAN.get().is_some()
}

fn began_if_slow() -> Option<Instant> {
    BEGAN.get().filter(|began| THRESHOLD.is_slow(began.elapsed()))
}

/// Ends the timing of a call that has become slow. Gives when it began, and its parts.
pub fn take_if_slow() -> Option<(Instant, Vec<PastSpan>)> {
    let began = began_if_slow()?;
    end();
    Some((began, PARTS.try_with(RefCell::take).unwrap_or_default()))
}

/// Gives this thread's call some parts, if it was not sampled and has become slow.
pub fn add_if_slow(layer: Layer, parts: impl Iterator<Item = (&'static str, Range<Instant>, Attributes)>) {
    if began_if_slow().is_some() {
        let parts = parts.map(|(name, period, attributes)| PastSpan { layer, name, period, attributes });
        _ = PARTS.try_with(|all| all.borrow_mut().extend(parts));
    }
}

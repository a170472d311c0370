//! Latency over time.

use crate::calls::Node;
use crate::stats::{Period, Samples};

const MAX_POINTS: usize = 60;
/// With fewer calls to a point, the line shows only noise.
const CALLS_PER_POINT: usize = 5;

/// A moment, and the p50 and p99 of the calls around it.
pub type Point = [f32; 3];

#[derive(Clone, Copy)]
pub struct Timeline {
    /// The moment that is shown as zero.
    pub origin: f64,
    /// From the first call to the end of the last.
    pub period: Period,
}

impl Timeline {
    pub fn latency(self, calls: &[Node]) -> Vec<Point> {
        let count = (calls.len() / CALLS_PER_POINT).clamp(MAX_POINTS / 3, MAX_POINTS);
        let mut bins = vec![Vec::new(); count];
        for call in calls {
            bins[self.period.bin(call.span.start, count)].push((call.time(), call.span.weight));
        }
        let point = |(bin, times): (usize, Vec<_>)| {
            let (time, times) = (self.period.middle(bin, count) - self.origin, Samples::from_iter(times));
            [time, times.percentile(0.5), times.percentile(0.99)].map(|value| value as f32)
        };
        bins.into_iter().enumerate().filter(|(_, times)| !times.is_empty()).map(point).collect()
    }
}

//! Lists by key, percentiles of sampled values, and stretches of time.

use std::collections::BTreeMap;

/// A list for each key, with the items in their order.
pub fn group_by<T, K: Ord>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> impl Iterator<Item = Vec<T>> {
    let mut lists: BTreeMap<K, Vec<T>> = BTreeMap::new();
    items.into_iter().for_each(|item| lists.entry(key(&item)).or_default().push(item));
    lists.into_values()
}

/// Values, each with the number of calls that it stands for.
#[derive(Default)]
pub struct Samples(Vec<(f64, f64)>);

impl FromIterator<(f64, f64)> for Samples {
    fn from_iter<T: IntoIterator<Item = (f64, f64)>>(samples: T) -> Self {
        let mut samples = Vec::from_iter(samples);
        samples.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        Self(samples)
    }
}

impl Samples {
    pub fn count(&self) -> f64 {
        self.0.iter().map(|(_, weight)| weight).sum()
    }

    /// Of the mean.
    pub fn standard_error(&self) -> f64 {
        let count = self.count();
        let mean = ratio(self.0.iter().map(|(value, weight)| value * weight).sum(), count);
        ratio(
            self.0.iter().map(|(value, weight)| (weight * (value - mean)).powi(2)).sum::<f64>().sqrt(),
            count,
        )
    }

    /// The least value that this share of the calls do not exceed.
    pub fn percentile(&self, share: f64) -> f64 {
        let mut left = self.count() * share;
        let found = self.0.iter().find(|(_, weight)| {
            left -= weight;
            left <= 0.0
        });
        found.or(self.0.last()).map_or(0.0, |(value, _)| *value)
    }
}

/// The middle value, or the lower of two.
pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| (value, 1.0)).collect::<Samples>().percentile(0.5)
}

/// `part / whole`, or zero for a whole of nothing.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// From the first of some moments to the last.
#[derive(Clone, Copy)]
pub struct Period {
    pub start: f64,
    pub length: f64,
}

impl Period {
    pub fn over(times: impl Iterator<Item = f64>) -> Self {
        let ends = times.map(|time| (time, time)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let (start, end) = ends.unwrap_or_default();
        Self { start, length: end - start }
    }

    /// Which of so many equal parts a moment falls in.
    pub fn bin(self, time: f64, bins: usize) -> usize {
        ((ratio(time - self.start, self.length) * bins as f64) as usize).min(bins - 1)
    }

    /// The middle of such a part.
    pub fn middle(self, bin: usize, bins: usize) -> f64 {
        self.start + self.length * (bin as f64 + 0.5) / bins as f64
    }
}

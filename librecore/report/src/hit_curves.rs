//! Each table's hit rate as a function of the budget, from what the stores have simulated.

use std::collections::BTreeMap;

use serde::Serialize;
use ustr::Ustr;

use crate::stats::{group_by, ratio};
use crate::trace::{HitCounts, Memory, Trace};

/// More than any store simulates.
const MAX_FACTORS: usize = 32;

/// Of all the stores and shards that have a table of that name.
#[derive(Serialize)]
pub struct HitCurve {
    /// `None` for all tables together.
    pub table: Option<Ustr>,
    pub uses: f64,
    /// The share of those whose rows the simulation knew nothing of.
    #[serde(skip)]
    unknown: f64,
    /// The stores and shards that it is of.
    #[serde(skip)]
    pub stores: usize,
    pub points: Vec<HitPoint>,
}

#[derive(Serialize)]
pub struct HitPoint {
    /// Of each store's budget.
    pub factor: f64,
    pub memory: f64,
    pub hit_rate: f64,
}

/// One table of one store or shard, in the second half of its uses. The first may only have warmed the store up.
struct Part {
    table: Ustr,
    /// The store's number among those of the trace, and its budget.
    store: (usize, u64),
    uses: f64,
    unknown: f64,
    misses: Vec<(f64, f64)>,
}

impl Part {
    /// Counts that `were_running` at the store's first sample began before the trace.
    fn of(table: Ustr, store: usize, samples: &[&Memory], were_running: bool) -> Option<Self> {
        let counts = Vec::from_iter(samples.iter().filter_map(|it| it.hit_curves.get(&table)));
        // The counts start anew when the table is cleared, rolled back or opened again.
        let before = |at: usize| {
            Some(counts[at.saturating_sub(1)])
                .filter(|it| (at > 0 || were_running) && it.uses <= counts[at].uses)
        };
        let growth = |at: usize, count: &dyn Fn(&HitCounts) -> Option<u64>| {
            count(counts[at]).unwrap_or(0).saturating_sub(before(at).and_then(count).unwrap_or(0)) as f64
        };
        let uses_at = |at| growth(at, &|it| Some(it.uses));
        let (all, mut uses, mut first) = ((0..counts.len()).map(uses_at).sum::<f64>(), 0.0, counts.len());
        while first > 0 && uses < all / 2.0 {
            first -= 1;
            uses += uses_at(first);
        }
        let misses = |&(factor, _): &(f64, u64)| {
            let count = |it: &HitCounts| it.misses.iter().find(|it| it.0 == factor).map(|it| it.1);
            (factor, (first..counts.len()).map(|at| growth(at, &count)).sum::<f64>().min(uses))
        };
        if uses == 0.0 {
            return None;
        }
        let unknown = (first..counts.len()).map(|at| growth(at, &|it| Some(it.unknown))).sum();
        let listed = counts.last()?.misses.iter().take(MAX_FACTORS).filter(|it| (1e-3..1e3).contains(&it.0));
        Some(Self {
            table,
            store: (store, samples.last()?.budget?),
            uses,
            unknown,
            misses: listed.map(misses).collect(),
        })
    }
}

impl HitCurve {
    /// The curve of all tables together comes first, and then the most used.
    pub fn all_of(trace: &Trace) -> Vec<Self> {
        let mut parts = Vec::new();
        for (store, samples) in
            group_by(&trace.memory, |it| (it.store, it.shard.ok_or(it.process))).enumerate()
        {
            // A shard's server and its clients all report it, and it must count once.
            let samples = group_by(samples, |it| it.process).max_by_key(Vec::len).unwrap_or_default();
            let named = samples
                .iter()
                .flat_map(|&sample| sample.hit_curves.keys().map(move |&table| (table, sample)));
            for own in group_by(named, |it| it.0) {
                let (table, own) = (own[0].0, Vec::from_iter(own.iter().map(|it| it.1)));
                let were_running = samples.len() > 1 && samples[0].hit_curves.contains_key(&table);
                parts.extend(Part::of(table, store, &own, were_running));
            }
        }
        let tables = group_by(&parts, |it| it.table).map(|own| Self::of(Some(own[0].table), &own));
        let mut curves = Vec::from_iter((!parts.is_empty()).then(|| Self::of(None, &Vec::from_iter(&parts))));
        curves.extend(tables);
        curves.sort_by(|a, b| b.uses.total_cmp(&a.uses));
        curves
    }

    fn of(table: Option<Ustr>, parts: &[&Part]) -> Self {
        let uses = parts.iter().map(|it| it.uses).sum();
        let budgets = BTreeMap::from_iter(parts.iter().map(|it| it.store));
        let budget: f64 = budgets.values().map(|&it| it as f64).sum();
        let point = |&(factor, _): &(f64, f64)| {
            let misses = parts.iter().map(|part| part.misses.iter().find(|it| it.0 == factor).map(|it| it.1));
            let hit_rate = 1.0 - ratio(misses.sum::<Option<f64>>()?, uses);
            Some(HitPoint { factor, memory: factor * budget, hit_rate })
        };
        let unknown = ratio(parts.iter().map(|it| it.unknown).sum(), uses);
        Self {
            table,
            uses,
            unknown,
            stores: budgets.len(),
            points: parts[0].misses.iter().filter_map(point).collect(),
        }
    }

    /// Whether the trace is long enough, or began with the store.
    pub fn is_reliable(&self) -> bool {
        self.unknown <= 0.1
    }

    /// The least larger budget that reaches the rate, or else that comes within a point of the best. It must gain two.
    pub fn enough_for(&self, hit_rate: f64) -> Option<&HitPoint> {
        let own = self.points.iter().find(|it| it.factor == 1.0)?.hit_rate;
        let larger = || self.points.iter().filter(|it| it.factor > 1.0 && it.hit_rate >= own + 0.02);
        let best = larger().map(|it| it.hit_rate).reduce(f64::max)?;
        larger().find(|it| it.hit_rate >= hit_rate.min(best - 0.01))
    }
}

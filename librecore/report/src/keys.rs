//! The hottest keys, estimated from the few that each sampled call gives.

use std::collections::BTreeMap;

use serde::Serialize;
use ustr::Ustr;

use crate::calls::Node;
use crate::stats::ratio;

const KEYS_PER_TABLE: usize = 10;
/// A key that was drawn less often may have been drawn by chance.
const MIN_SAMPLES: usize = 3;

#[derive(Serialize)]
pub struct HotKey {
    pub table: Ustr,
    /// In decimal, as JavaScript's numbers would round it.
    pub key: String,
    pub uses: f32,
    /// Of all uses of its table.
    pub share: f32,
}

pub fn hottest(calls: &[Node]) -> Vec<HotKey> {
    let mut tables: BTreeMap<Ustr, Vec<(u64, f64)>> = BTreeMap::new();
    for span in calls.iter().map(|call| call.span) {
        for access in &span.tables {
            let uses = ratio(access.keys as f64 * span.weight, access.sample.len() as f64);
            tables.entry(access.table).or_default().extend(access.sample.iter().map(|&key| (key, uses)));
        }
    }
    let uses = |samples: &[(u64, f64)]| samples.iter().map(|(_, uses)| uses).sum::<f64>();
    let of_table = |(table, mut samples): (Ustr, Vec<(u64, f64)>)| {
        samples.sort_unstable_by_key(|(key, _)| *key);
        let often = samples.chunk_by(|a, b| a.0 == b.0).filter(|same| same.len() >= MIN_SAMPLES);
        let mut keys: Vec<_> = often.map(|same| (same[0].0, uses(same))).collect();
        keys.sort_by(|a, b| b.1.total_cmp(&a.1));
        let all = uses(&samples);
        keys.into_iter().take(KEYS_PER_TABLE).map(move |(key, uses)| HotKey {
            table,
            key: key.to_string(),
            uses: uses as f32,
            share: ratio(uses, all) as f32,
        })
    };
    tables.into_iter().flat_map(of_table).collect()
}

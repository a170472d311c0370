//! Which keys a workload reads and writes.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;
use recore_engine::mix;

/// YCSB's.
const ZIPF_EXPONENT: f64 = 0.99;

/// A prime beyond any number of rows, so multiplying by it permutes them.
const SCRAMBLE: u128 = 11_400_714_819_323_198_549;

/// YCSB's mixes have the share of their operations that are not plain reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    Updates(f64),
    ReadModifyWrites(f64),
    /// Its reads favour the newest rows.
    Inserts(f64),
    Read,
    Pool,
    Train,
    /// As `Train`, with gradients from a dense model.
    Step,
}

pub const WORKLOADS: [(&str, Workload); 9] = [
    ("read", Workload::Read),
    ("pool", Workload::Pool),
    ("train", Workload::Train),
    ("step", Workload::Step),
    ("ycsb_a", Workload::Updates(0.5)),
    ("ycsb_b", Workload::Updates(0.05)),
    ("ycsb_c", Workload::Updates(0.0)),
    ("ycsb_f", Workload::ReadModifyWrites(0.5)),
    ("ycsb_d", Workload::Inserts(0.05)),
];

/// Distinct rows have distinct keys, all over the 64 bits.
pub fn key_of(row: u64) -> u64 {
    mix(row)
}

/// Draws batches of operations.
pub struct Generator {
    random: SmallRng,
    /// Rows 0 up to this exist, once the last batch is written.
    pub rows: u64,
    pub reads: Vec<u64>,
    pub writes: Vec<u64>,
    /// How many of the first reads are also the writes.
    pub modified: usize,
}

impl Generator {
    pub fn new(rows: u64, seed: u64) -> Self {
        let random = SmallRng::seed_from_u64(seed);
        Self { random, rows, reads: Vec::new(), writes: Vec::new(), modified: 0 }
    }

    pub fn draw(&mut self, workload: Workload, operations: usize) {
        let Self { random, rows, reads, writes, modified } = self;
        let (old_rows, zipf) = (*rows, Zipf::new(*rows as f64, ZIPF_EXPONENT).expect("there is a row"));
        let rank = |random: &mut SmallRng| (random.sample(zipf) as u64).clamp(1, old_rows) - 1;
        // Popular rows must not be neighbours in memory.
        let popular = |random: &mut SmallRng| {
            key_of((u128::from(rank(random)) * SCRAMBLE % u128::from(old_rows)) as u64)
        };
        reads.clear();
        writes.clear();
        for _ in 0..operations {
            match workload {
                Workload::Updates(share) | Workload::ReadModifyWrites(share) => {
                    if random.random_bool(share) { &mut *writes } else { &mut *reads }.push(popular(random));
                }
                Workload::Inserts(share) if random.random_bool(share) => {
                    writes.push(key_of(*rows));
                    *rows += 1;
                }
                Workload::Inserts(_) => reads.push(key_of(old_rows - 1 - rank(random))),
                Workload::Read | Workload::Pool | Workload::Train | Workload::Step => {
                    reads.push(key_of(random.random_range(0..old_rows)))
                }
            }
        }
        *modified = if matches!(workload, Workload::ReadModifyWrites(_)) { writes.len() } else { 0 };
        reads.splice(..0, writes[..*modified].iter().copied());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    const ROWS: u64 = 1000;
    const DRAWS: usize = 200_000;

    fn drawn(name: &str) -> Generator {
        let mut generator = Generator::new(ROWS, 0);
        generator.draw(WORKLOADS.iter().find(|it| it.0 == name).unwrap().1, DRAWS);
        generator
    }

    /// Each row's share of the keys, which must all be of rows that exist.
    fn shares(keys: &[u64]) -> Vec<f64> {
        let rows: HashMap<_, _> = (0..ROWS).map(|row| (key_of(row), row as usize)).collect();
        let mut shares = vec![0.0; ROWS as usize];
        keys.iter().for_each(|key| shares[rows[key]] += 1.0 / keys.len() as f64);
        shares
    }

    fn assert_zipfian(by_rank: &[f64]) {
        let weights: Vec<_> = (1..=ROWS).map(|rank| (rank as f64).powf(-0.99)).collect();
        for top in [1, 2, 10, 100] {
            let expected = weights[..top].iter().sum::<f64>() / weights.iter().sum::<f64>();
            assert!((by_rank[..top].iter().sum::<f64>() - expected).abs() < 0.005, "the first {top}");
        }
    }

    #[test]
    fn the_mixes_are_ycsbs() {
        let mixes = [("a", 0.5, 0.5), ("b", 0.95, 0.05), ("c", 1.0, 0.0), ("d", 0.95, 0.05), ("f", 1.0, 0.5)];
        for (letter, reads, writes) in mixes {
            let drawn = drawn(&format!("ycsb_{letter}"));
            for (keys, share) in [(drawn.reads, reads), (drawn.writes, writes)] {
                assert!((keys.len() as f64 / DRAWS as f64 - share).abs() < 0.005, "{letter}");
            }
        }
    }

    #[test]
    fn popular_rows_are_zipfian_and_scattered() {
        let shares = shares(&drawn("ycsb_c").reads);
        let mut rows: Vec<_> = (0..shares.len()).collect();
        rows.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
        assert_zipfian(&Vec::from_iter(rows.iter().map(|&row| shares[row])));
        assert!(rows[..10].windows(2).all(|pair| pair[0].abs_diff(pair[1]) > 10));
        assert!(shares.iter().all(|&share| share > 0.0));
    }

    #[test]
    fn d_inserts_new_rows_and_reads_the_newest() {
        let drawn = drawn("ycsb_d");
        assert_eq!(drawn.writes, Vec::from_iter((ROWS..drawn.rows).map(key_of)));
        assert_zipfian(&Vec::from_iter(shares(&drawn.reads).into_iter().rev()));
    }

    #[test]
    fn f_writes_what_it_has_read() {
        let drawn = drawn("ycsb_f");
        assert_eq!(drawn.reads[..drawn.modified], drawn.writes);
    }

    #[test]
    fn embedding_keys_are_uniform() {
        assert!(shares(&drawn("train").reads).iter().all(|share| (share * ROWS as f64 - 1.0).abs() < 0.35));
    }
}

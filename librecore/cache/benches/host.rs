//! The host's side of a cache, on one thread. `make bench-cache` runs it on the stand-in for a GPU.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Instant;

use recore_cache::{Buffers, Cache, CachedBackend, Directory, KeyRun, Part};
use recore_common::{Result, Workers};
use recore_copy::Stream;
use recore_engine::{
    Backend, Bags, Engine, Exec, Keys, Lookup, Matrix, MatrixMut, Missing, Mutation, Pooling, Settings,
    TableHandle, Write, mix,
};
use serde_json::json;

const ROWS: usize = 10_000_000;
const SLOTS: usize = ROWS / 5;
const IDS: usize = 1 << 20;
const WIDTH: usize = 128;
const ZIPF: f64 = 1.05;

/// Hit rates are of these batches of the trace. The optimal policy can see beyond them.
const MEASURED: std::ops::Range<usize> = 40..70;
const BATCHES: usize = 100;

/// Of ranks, from 0.
fn trace() -> Vec<Vec<u32>> {
    let mut total = 0.0;
    let shares = Vec::from_iter((1..=ROWS).map(|rank| (total += (rank as f64).powf(-ZIPF), total).1));
    let draw = |number: usize| {
        let share = (mix(number as u64) >> 11) as f64 / (1u64 << 53) as f64 * total;
        shares.partition_point(|&it| it < share) as u32
    };
    (0..BATCHES).map(|batch| (batch * IDS..(batch + 1) * IDS).map(draw).collect()).collect()
}

fn keys_of(ranks: impl IntoIterator<Item = u32>) -> Vec<u64> {
    ranks.into_iter().map(|rank| mix(rank.into())).collect()
}

fn seconds<R>(body: impl FnOnce() -> R) -> f64 {
    let start = Instant::now();
    std::hint::black_box(body());
    start.elapsed().as_secs_f64()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Gives the ids that missed, and the rows that they fetched.
fn plan(directory: &mut Directory, workers: &Workers, keys: &[u64], in_flight: u64) -> [usize; 2] {
    let (run, slots) =
        (KeyRun { table: 0, keys, padding: None, first: 0 }, keys.iter().map(|_| AtomicU32::new(0)));
    let slots = Vec::from_iter(slots);
    let probed = directory.probe(workers, &[run], &slots, |_| ()).0;
    let assignment = directory.assign(workers, &probed, probed.number.saturating_sub(in_flight - 1), &slots);
    [probed.miss_count(), assignment.expect("it fits").added_count()]
}

/// Likewise for each batch, in a cache that keeps the rows to which `worth` last gave most, by batch and position.
fn simulate(trace: &[Vec<u32>], worth: impl Fn(usize, usize) -> u8) -> Vec<[usize; 2]> {
    let (mut worths, mut held) = (vec![None; ROWS], Vec::new());
    let batch = |(number, ranks): (usize, &Vec<u32>)| {
        let (missed, before) =
            (ranks.iter().filter(|&&rank| worths[rank as usize].is_none()).count(), held.len());
        for &rank in ranks {
            held.extend(worths[rank as usize].replace(u8::MAX).is_none().then_some(rank));
        }
        let fetched = held.len() - before;
        if held.len() > SLOTS {
            held.select_nth_unstable_by_key(SLOTS, |&rank| std::cmp::Reverse(worths[rank as usize]));
            held.drain(SLOTS..).for_each(|rank| worths[rank as usize] = None);
        }
        ranks.iter().enumerate().for_each(|(at, &rank)| worths[rank as usize] = Some(worth(number, at)));
        [missed, fetched]
    };
    trace.iter().enumerate().map(batch).collect()
}

fn hit_rates(trace: &[Vec<u32>], workers: &Workers) -> Result<()> {
    let (mut next, mut nexts) = (vec![BATCHES as u8; ROWS], vec![Vec::new(); BATCHES]);
    for (number, ranks) in trace.iter().enumerate().rev() {
        nexts[number] = ranks.iter().map(|&rank| next[rank as usize]).collect();
        ranks.iter().for_each(|&rank| next[rank as usize] = number as u8);
    }
    let ours = |in_flight| -> Result<Vec<_>> {
        let mut directory = Directory::new(SLOTS, 0)?;
        Ok(trace
            .iter()
            .map(|it| plan(&mut directory, workers, &keys_of(it.iter().copied()), in_flight))
            .collect())
    };
    println!("| Policy | Hit rate | Rows fetched a step |\n| --- | --- | --- |");
    for (name, batches) in [
        ("recore", ours(1)?),
        ("recore, two batches ahead", ours(3)?),
        ("LRU", simulate(trace, |batch, _| batch as u8)),
        ("Optimal", simulate(trace, |batch, at| BATCHES as u8 - nexts[batch][at])),
    ] {
        let [missed, fetched] =
            [0, 1].map(|at| batches[MEASURED].iter().map(|it| it[at]).sum::<usize>() / MEASURED.len());
        println!("| {name} | {:.2}% | {fetched} |", 100.0 - 100.0 * missed as f64 / IDS as f64);
    }
    Ok(())
}

struct Bench {
    backend: CachedBackend,
    table: Arc<TableHandle>,
    rows: Vec<f32>,
}

impl Bench {
    fn cache(&self, slots: usize) -> Result<Arc<Cache>> {
        let options = json!({"device": "cuda:0", "size": slots * (16 + 4 * WIDTH)});
        self.backend.add_cache(vec![self.table.clone()], &serde_json::from_value(options).unwrap())
    }

    fn part<'a>(&'a self, keys: &'a [u64]) -> Result<Part<'a>> {
        Ok(Part::of_keys(&self.table, Keys::new(keys, None, None)?))
    }

    fn read(&mut self, keys: &[u64]) -> Result<()> {
        let out = MatrixMut::new("rows", &mut self.rows[..keys.len() * WIDTH], (keys.len(), WIDTH))?;
        let lookup = Lookup::new(self.table.clone(), Keys::new(keys, None, None)?, Missing::Initial, out)?;
        self.backend.inner().lookup(vec![lookup])
    }

    fn write(&self, keys: &[u64]) -> Result<()> {
        let rows = Matrix::new("rows", &self.rows[..keys.len() * WIDTH], None, (keys.len(), WIDTH))?;
        let write = Write::new(self.table.clone(), Keys::new(keys, None, None)?, rows, None)?;
        self.backend.inner().apply(Mutation::Write(vec![write])).map(drop)
    }

    /// A read's planning, beside a loop that only finds slots in a map of the same keys.
    #[allow(unsafe_code)]
    fn planning(&self, trace: &[Vec<u32>], workers: &Workers) -> Result<()> {
        let (cache, mut directory, mut slots) = (self.cache(SLOTS)?, Directory::new(SLOTS, 0)?, vec![0; IDS]);
        let batches = Vec::from_iter(trace[..12].iter().map(|ranks| keys_of(ranks.iter().copied())));
        for keys in &batches {
            cache.prefetch(&[self.part(keys)?])?;
            plan(&mut directory, workers, keys, 1);
        }
        let (before, mut times, out) = (cache.stats(), Vec::new(), cache.device().allocate(4 * WIDTH)?);
        for keys in batches.iter().cycle().take(60) {
            // One bag, to keep the output small. Reading drops the earlier plans, as training does.
            let offsets = vec![0, IDS as i64].into();
            let keys_in_bag =
                Keys::new(keys, Some(Bags { offsets, weights: None, pooling: Pooling::Sum }), None)?;
            let buffers = Buffers { rows: (out.address(), WIDTH, None), weights: None };
            // SAFETY: the allocation is that long, and freeing it waits for the device.
            let part = unsafe {
                Part::of_keys(&self.table, keys_in_bag).with_buffers("out", buffers, Missing::Zeros)
            }?;
            let planned = cache.stats().plan_seconds;
            cache.read(&[part], Stream::default())?;
            let planned = cache.stats().plan_seconds - planned;
            times.push([planned, seconds(|| directory.find(0, keys, &mut slots))]);
        }
        assert_eq!(cache.stats().fetched_bytes, before.fetched_bytes);
        let [planned, probed] =
            [0, 1].map(|at| 1e3 * median(times.iter().skip(24).map(|it| it[at]).collect()));
        println!(
            "\nPlanning a batch that all hits: {:.2}x a bare probe loop ({planned:.2} / {probed:.2} ms)",
            planned / probed
        );
        self.backend.remove_cache(&cache, false)
    }

    /// Every key of a batch misses, and evicts a dirty row.
    #[allow(unsafe_code)]
    fn moving(&mut self) -> Result<()> {
        const COUNT: usize = 100_000;
        let (cache, mut ratios) = (self.cache(COUNT * 11 / 10)?, Vec::new());
        let grads = cache.device().allocate(4 * COUNT * WIDTH)?;
        let batch = |number: usize| keys_of((0..COUNT).map(|at| (at * (ROWS / COUNT) + number) as u32));
        for round in 0..14 {
            let ([keys, to_read, to_write], before) =
                ([0, 1, 2].map(|it| batch(3 * round + it)), cache.stats());
            let buffers = Buffers { rows: (grads.address(), COUNT * WIDTH, None), weights: None };
            // SAFETY: the allocation is that long, and freeing it waits for the device.
            let part = unsafe { self.part(&keys)?.with_buffers("grads", buffers, Missing::Initial) }?;
            assert!(cache.update(&[part], Stream::default())?);
            let now = cache.stats();
            let read = seconds(|| self.read(&to_read).unwrap());
            let written = seconds(|| self.write(&to_write).unwrap());
            let share = (now.written_bytes - before.written_bytes) as f64 / (4 * COUNT * WIDTH) as f64;
            let (fetch, write_back) =
                (now.fetch_seconds - before.fetch_seconds, now.write_seconds - before.write_seconds);
            ratios.extend((round > 4).then_some([read / fetch, written * share / write_back, read, written]));
        }
        let [fetch, write_back, read, written] =
            [0, 1, 2, 3].map(|at| median(ratios.iter().map(|it| it[at]).collect()));
        println!("Fetching: {fetch:.2}x the table's read, which takes {:.1} ms", 1e3 * read);
        println!("Writing back: {write_back:.2}x the table's write, which takes {:.1} ms", 1e3 * written);
        self.backend.remove_cache(&cache, false)
    }
}

fn main() -> Result<()> {
    let (workers, trace) = (Arc::new(Workers::new(1)?), trace());
    hit_rates(&trace, &workers)?;
    let backend = CachedBackend::new(Arc::new(Engine::new(Exec::new(workers.clone())?, None, None)?));
    let table = backend.create_table("table", WIDTH, Settings::default().into(), false)?;
    let mut bench = Bench { backend, table, rows: vec![1.0; IDS / 8 * WIDTH] };
    keys_of(0..ROWS as u32).chunks(IDS / 8).try_for_each(|keys| bench.write(keys))?;
    bench.planning(&trace, &workers)?;
    bench.moving()
}

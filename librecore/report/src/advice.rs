//! What to change, going by the data.
//!
//! A rule applies only if its fault is large and the evidence is more than chance would give.
//! `docs/guides/report.md` lists the thresholds.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::group::Group;
use crate::hit_curves::HitCurve;
use crate::memory::MemoryHistory;
use crate::shards::{Load, Shard};
use crate::stalls::Stalls;
use crate::stats::{group_by, median, ratio};
use crate::trace::Trace;
use crate::units::{MIB, bytes, digits, percent, time};

/// One fault.
#[derive(Serialize)]
pub struct Advice {
    /// What is wrong.
    pub title: String,
    /// The figures that show it.
    pub evidence: String,
    /// What to do.
    pub remedy: String,
    /// The shard to blame, which the charts mark.
    pub(crate) shard: Option<Shard>,
}

impl Advice {
    fn new(title: impl Into<String>, evidence: String, remedy: impl Into<String>) -> Self {
        Self { title: title.into(), evidence, remedy: remedy.into(), shard: None }
    }
}

fn total_time(groups: &[Group]) -> f64 {
    groups.iter().map(|group| group.time).sum()
}

pub fn summary(groups: &[Group], busy: f64, duration: f64) -> String {
    let Some(costliest) = groups.first() else { return "The trace has no calls.".into() };
    format!(
        "Calls took {} of {} on the busiest thread. The costliest is {}, with {} of their time.",
        percent(busy),
        time(duration),
        costliest.title(),
        percent(ratio(costliest.time, total_time(groups)))
    )
}

pub fn apply_rules(
    groups: &[Group],
    stalls: &[Stalls],
    (memory, hit_curve): (&MemoryHistory, Option<&HitCurve>),
    duration: f64,
    trace: &Trace,
) -> Vec<Advice> {
    let mut advice = Vec::from_iter(failures(groups));
    // Calls without keys, such as checkpoints, wait for the disk or for other clients.
    let loads = groups.iter().filter(|group| group.keys > 0.0).flat_map(|group| &group.shards);
    let loads: Vec<Load> = group_by(loads.copied(), |load| load.shard).map(Load::total).collect();
    for load in loads.iter().filter(|_| loads.len() > 1) {
        let others: Vec<_> = loads.iter().filter(|other| other.shard != load.shard).collect();
        let found = slow_shard(load, &others).into_iter().chain(hot_shard(load, &others));
        advice.extend(found.map(|advice| Advice { shard: Some(load.shard), ..advice }));
    }
    let is_new = |stalls: &&Stalls| advice.iter().all(|it| it.shard != Some(stalls.shard));
    advice.extend(Vec::from_iter(stalls.iter().filter(is_new).map(|it| stalled_shard(it, trace.start()))));
    let rest = [
        low_hit_rate(memory, hit_curve, trace),
        small_batches(groups),
        checkpoints(groups, duration),
        huge_pages(trace),
    ];
    advice.extend(rest.into_iter().flatten());
    advice
}

fn failures(groups: &[Group]) -> Option<Advice> {
    let worst = groups.iter().max_by(|a, b| a.failed.total_cmp(&b.failed))?;
    let (failed, calls) = groups.iter().fold((0.0, 0.0), |sum, it| (sum.0 + it.failed, sum.1 + it.calls));
    let evidence = format!("{failed:.0} of {calls:.0} did, most often {}.", worst.title());
    Some(Advice::new("Calls failed", evidence, format!("The first of those said: {}", worst.error.as_ref()?)))
}

/// The median of a measure over the other shards.
fn usual(others: &[&Load], measure: impl Fn(&Load) -> f64) -> f64 {
    median(others.iter().map(|load| measure(load)))
}

fn slow_shard(load: &Load, others: &[&Load]) -> Option<Advice> {
    let (late, mean) = (load.late, |load: &Load| ratio(load.time, load.requests));
    // A busy machine makes a few requests late, and does so on every shard.
    let is_slow = late.sampled >= 10
        && late.requests >= 0.2 * load.requests
        && late.time >= 0.3 * load.time
        && late.time >= 4.0 * usual(others, |load| load.late.time)
        && mean(load) >= 1.5 * usual(others, mean);
    if !is_slow {
        return None;
    }
    let served = |load: &Load| ratio(load.served, load.requests);
    let remedy = if load.served == 0.0 {
        "Start its server with RECORE_TRACE too, to tell a slow server from a slow network.".into()
    } else if served(load) - usual(others, served) >= 0.5 * (mean(load) - usual(others, mean)) {
        let within = time(served(load));
        format!(
            "The server itself takes {within}: look at its share of the keys, its processors and its disk."
        )
    } else {
        let within = time(served(load));
        format!("The server itself takes only {within}: look at the network to it, and at its host's load.")
    };
    let evidence = format!(
        "It answers in {} on average, where other shards take {}. A call waits for its slowest shard.",
        time(mean(load)),
        time(usual(others, mean))
    );
    Some(Advice::new(format!("{} is slow", load.shard), evidence, remedy))
}

fn stalled_shard(&Stalls { shard, count, longest, start, served }: &Stalls, origin: f64) -> Advice {
    let how_often =
        if count == 1 { "Once it".into() } else { format!("It did so {count} times. At worst it") };
    let evidence = format!(
        "{how_often} took {} to answer, {} into the run, while other shards answered at once.",
        time(longest),
        time(start - origin)
    );
    let remedy = match served {
        Some(served) if served >= longest / 2.0 => {
            "The server was at work on it: look at its disk at that time."
        }
        _ => "Look at its host at that time, for a restart, swapping, a CPU quota or lost packets.",
    };
    Advice { shard: Some(shard), ..Advice::new(format!("{shard} stalled"), evidence, remedy) }
}

fn hot_shard(load: &Load, others: &[&Load]) -> Option<Advice> {
    let usual = usual(others, |load| load.keys);
    let all = load.keys + others.iter().map(|other| other.keys).sum::<f64>();
    // A shard whose server was not traced may have no count.
    (usual > 0.0 && load.requests >= 100.0 && load.keys >= 10_000.0 && load.keys >= 1.5 * usual).then(|| {
        let [its, theirs] = [load.keys, usual].map(|keys| percent(keys / all));
        Advice::new(
            format!("{} is hot", load.shard),
            format!("It gets {its} of the keys, where other shards get {theirs} each."),
            "Keys are spread by hash, so a few must be very common. See the hottest keys: if one stands for a \
             missing value, pass it as `padding`.",
        )
    })
}

fn low_hit_rate(memory: &MemoryHistory, curve: Option<&HitCurve>, trace: &Trace) -> Option<Advice> {
    // The first half of the lookups may only have warmed the store up.
    let points = || memory.hits.iter().zip(&memory.misses).map(|(a, b)| (f64::from(*a), f64::from(*b)));
    let all: f64 = points().map(|(hits, misses)| hits + misses).sum();
    let add = |sum: (f64, f64), it: (f64, f64)| {
        if sum.0 + sum.1 < all / 2.0 { (sum.0 + it.0, sum.1 + it.1) } else { sum }
    };
    let (hits, misses) = points().rev().fold((0.0, 0.0), add);
    let rate = ratio(hits, hits + misses);
    let coldest = trace.memory.iter().max_by(|a, b| a.cold_bytes().total_cmp(&b.cold_bytes()))?;
    (misses >= 1000.0 && rate < 0.8 && coldest.cold_bytes() > 0.0).then(|| {
        let evidence = format!(
            "In the second half of the run, {} of keys were found in memory. A store has {} on SSD, and {} in \
             memory.",
            percent(rate),
            bytes(coldest.cold_bytes()),
            bytes(coldest.bytes())
        );
        let remedy = "Raise `memory`, store rows as f16 or bf16, or `prefetch` the next batch's keys.";
        let is_untraced = coldest.shard.is_some() && trace.memory.iter().all(|it| it.hit_curves.is_empty());
        let forecast = match curve.and_then(|it| Some((it.stores, it.enough_for(0.9)?))) {
            Some((stores, point)) => {
                let size = if stores == 1 { format!(", {}", bytes(point.memory)) } else { " on each shard".into() };
                let (factor, rate) = (digits(point.factor), percent(point.hit_rate));
                format!(" With {factor} times the memory{size}, the rate would be about {rate}.")
            }
            None if is_untraced => " To see what more memory would buy, start the servers with RECORE_TRACE too.".into(),
            None => String::new(),
        };
        Advice::new("The hit rate is low", evidence, format!("{remedy}{forecast}"))
    })
}

fn small_batches(groups: &[Group]) -> Option<Advice> {
    let is_small = |group: &&Group| group.keys > 0.0 && group.keys < 32.0 * group.calls;
    let small = || groups.iter().filter(is_small);
    let (calls, spent) = small().fold((0.0, 0.0), |sum, it| (sum.0 + it.calls, sum.1 + it.time));
    let (worst, share) = (small().next()?, ratio(spent, total_time(groups)));
    (calls >= 1000.0 && share >= 0.25).then(|| {
        let evidence = format!(
            "Calls of under 32 keys take {} of the time in calls. The mean for {} is {}.",
            percent(share),
            worst.title(),
            digits(worst.keys / worst.calls)
        );
        let remedy = "Each call has a fixed cost. Pass hundreds of keys at once, and put the tables of a batch \
                      in one `Call`.";
        Advice::new("Batches are too small", evidence, remedy)
    })
}

fn checkpoints(groups: &[Group], duration: f64) -> Option<Advice> {
    let group = groups.iter().find(|group| group.operation == "checkpoint")?;
    let share = ratio(group.time, duration).min(1.0);
    (group.calls >= 3.0 && share >= 0.25).then(|| {
        let evidence = format!("{:.0} of them took {} of the run.", group.calls, percent(share));
        Advice::new(
            "Checkpoints take much of the time",
            evidence,
            "Take them less often, or in the background.",
        )
    })
}

fn huge_pages(trace: &Trace) -> Option<Advice> {
    // A client reports its servers' tables too, but only those who hold rows gain from huge pages.
    let indexing = trace.spans.iter().filter(|span| span.layer == "index");
    let holders: BTreeSet<_> = indexing.map(|span| span.process).collect();
    let hosts = holders.iter().filter_map(|id| trace.processes.get(id)).filter(|process| {
        let mut stores = trace.memory.iter().filter(|it| it.process == process.process);
        let mut usage = trace.usage.iter().filter(|it| it.process == process.process).peekable();
        let has_none = usage.peek().is_some() && usage.all(|it| it.huge == 0);
        (has_none || process.huge_pages.as_deref() == Some("never"))
            && stores.any(|it| it.bytes() >= 64.0 * MIB)
    });
    let hosts = Vec::from_iter(BTreeSet::from_iter(hosts.map(|process| process.host.as_str())));
    (!hosts.is_empty()).then(|| {
        Advice::new(
            "Huge pages are off",
            format!("On {}, tables lie in small pages, so more lookups miss the TLB.", hosts.join(", ")),
            "As root: echo madvise > /sys/kernel/mm/transparent_hugepage/enabled",
        )
    })
}

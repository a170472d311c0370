//! What each shard was asked, and how long it took.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use ustr::Ustr;

use crate::calls::Node;
use crate::stats::{Samples, median, ratio};
use crate::trace::Span;

/// A request is late if it takes this many times what the other shards usually do,
const LATE_FACTOR: f64 = 2.0;
/// and this many microseconds more, which is above the cost of waking a thread.
const LATE_MARGIN: f64 = 250.0;

#[derive(Serialize, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shard {
    pub number: u32,
    pub address: Option<Ustr>,
}

impl fmt::Display for Shard {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Shard {}", self.number)?;
        self.address.map_or(Ok(()), |address| write!(out, " ({address})"))
    }
}

/// A shard's totals, scaled up by weight.
#[derive(Serialize, Clone, Copy, Default)]
pub struct Load {
    pub shard: Shard,
    pub requests: f64,
    pub keys: f64,
    /// As clients saw it.
    pub time: f64,
    /// The part of that which the server's own spans account for.
    pub served: f64,
    #[serde(skip)]
    pub late: Lateness,
}

#[derive(Clone, Copy, Default)]
pub struct Lateness {
    pub sampled: usize,
    pub requests: f64,
    /// What they took beyond the other shards' usual time.
    pub time: f64,
}

impl Load {
    pub fn total(loads: impl IntoIterator<Item = Self>) -> Self {
        let mut total = Self::default();
        for load in loads {
            total.shard = load.shard;
            total.requests += load.requests;
            total.keys += load.keys;
            total.time += load.time;
            total.served += load.served;
            total.late.sampled += load.late.sampled;
            total.late.requests += load.late.requests;
            total.late.time += load.late.time;
        }
        total
    }
}

/// The calls must be alike, for their requests' times to be comparable.
pub fn loads(calls: &[Node]) -> Vec<Load> {
    let mut requests: BTreeMap<Shard, Vec<Node>> = BTreeMap::new();
    for call in calls {
        call.walk(&mut |node, depth| {
            let Span { layer, shard, address, .. } = *node.span;
            if let Some(number) = shard.filter(|_| layer == "transport" || layer == "server" && depth == 0) {
                requests.entry(Shard { number, address }).or_default().push(node);
            }
        });
    }
    let usual = |nodes: &Vec<Node>| {
        nodes.iter().map(|it| (it.span.duration, it.span.weight)).collect::<Samples>().percentile(0.5)
    };
    let usual: Vec<f64> = requests.values().map(usual).collect();
    let load = |(at, (shard, nodes)): (usize, (Shard, Vec<Node>))| {
        let others = usual.iter().enumerate().filter(|(other, _)| *other != at).map(|(_, time)| *time);
        let others = if usual.len() > 1 { median(others) } else { f64::INFINITY };
        let requests = Vec::from_iter(nodes.into_iter().map(|node| request(shard, node, others)));
        // A request that was kept only for being slow has no server's span, so the others give that share.
        let (all, traced) =
            (Load::total(requests.clone()), requests.into_iter().filter(|it| it.served > 0.0));
        Load { served: all.time * ratio(all.served, Load::total(traced).time), ..all }
    };
    requests.into_iter().enumerate().map(load).collect()
}

fn request(shard: Shard, node: Node, others: f64) -> Load {
    let Span { layer, duration, weight, .. } = *node.span;
    let answers = || node.children().map(|child| child.span).filter(|span| span.layer == "server");
    let keys = node.span.keys.map_or_else(|| answers().map(Span::key_count).sum(), |keys| keys as f64);
    let served = answers().map(|span| span.duration).sum();
    let served = if layer == "server" { duration } else { duration.min(served) };
    let is_late = duration > (others * LATE_FACTOR).max(others + LATE_MARGIN);
    let late = Lateness { sampled: 1, requests: weight, time: (duration - others) * weight };
    Load {
        shard,
        requests: weight,
        keys: keys * weight,
        time: duration * weight,
        served: served * weight,
        late: if is_late { late } else { Lateness::default() },
    }
}

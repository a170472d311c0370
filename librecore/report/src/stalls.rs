//! Requests that one shard left unanswered for long, while the others answered.

use std::collections::BTreeMap;

use crate::calls::{Calls, Node};
use crate::shards::Shard;
use crate::stats::median;

/// In microseconds. A busy or throttled client is itself kept waiting for less than this.
const LEAST: f64 = 200e3;
/// How many times the other shards' time in the same call, and the shard's own usual time.
const FACTOR: f64 = 5.0;

pub struct Stalls {
    pub shard: Shard,
    pub count: usize,
    pub longest: f64,
    /// When the longest began.
    pub start: f64,
    /// The part of it that the server's own spans account for, if it has any.
    pub served: Option<f64>,
}

/// The worst first.
pub fn find(all: &Calls) -> Vec<Stalls> {
    // Calls without keys, such as checkpoints, wait for the disk or for other clients.
    let calls = all.calls.iter().filter(|call| call.span.key_count() > 0.0);
    let mut requests = BTreeMap::<Shard, Vec<(Node, f64)>>::new();
    for call in calls.chain(&all.deferred) {
        call.walk(&mut |parent, _| {
            let mut sent = Vec::from_iter(parent.children().filter(|it| it.span.layer == "transport"));
            sent.sort_by(|a, b| a.span.duration.total_cmp(&b.span.duration));
            for &request in &sent {
                let Some(number) = request.span.shard else { continue };
                let shard = Shard { number, address: request.span.address };
                requests.entry(shard).or_default().push((request, sent[(sent.len() - 1) / 2].span.duration));
            }
        });
    }
    let mut stalls = Vec::from_iter(requests.into_iter().filter_map(|(shard, all)| of_shard(shard, &all)));
    stalls.sort_by(|a, b| b.longest.total_cmp(&a.longest));
    stalls
}

/// Each request comes with the median time of its call's shards.
fn of_shard(shard: Shard, requests: &[(Node, f64)]) -> Option<Stalls> {
    let usual = median(requests.iter().map(|(request, _)| request.span.duration));
    let stalled =
        requests.iter().filter(|(it, others)| it.span.duration >= LEAST.max(FACTOR * usual.max(*others)));
    let (longest, _) = stalled.clone().max_by(|a, b| a.0.span.duration.total_cmp(&b.0.span.duration))?;
    let answers = longest.children().filter(|child| child.span.layer == "server");
    Some(Stalls {
        shard,
        count: stalled.count(),
        longest: longest.span.duration,
        start: longest.span.start,
        served: answers.map(|child| child.span.duration).reduce(|a, b| a + b),
    })
}

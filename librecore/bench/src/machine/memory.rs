//! Memory's bandwidth and latency, by NUMA node. A page lies on the node of the CPU that first touches it.

use recore_common::{Result, bail};

use super::{latency, stream};
use crate::case::{Case, Column, Unit};
use crate::plan::Plan;
use crate::system::{self, Affinity};

/// Every CPU, each on the memory of its own node.
pub const ALL_MEMORY: &str = "memory/all";

const COLUMNS: &[Column] = &[
    ("copy", Unit::Bandwidth),
    ("scale", Unit::Bandwidth),
    ("add", Unit::Bandwidth),
    ("triad", Unit::Bandwidth),
    ("latency", Unit::Nanoseconds),
];

pub fn cases(plan: &Plan) -> Vec<Case<'_>> {
    let case = |name: String, cpus: &[usize], touchers: &[usize]| {
        let pairs = cpus.iter().zip(touchers.iter().cycle());
        let threads: Vec<_> = pairs.map(|(&cpu, &first_touch)| Affinity { cpu, first_touch }).collect();
        Case::new(name, COLUMNS, move |_| measure(plan, &threads))
    };
    let (all, nodes) = (system::cpus(), system::nodes());
    let mut cases = vec![case(ALL_MEMORY.into(), &all, &all)];
    cases.extend(nodes.iter().map(|(node, cpus)| case(format!("memory/node{node}"), cpus, cpus)));
    // One row of the matrix shows each distance. All of it would take minutes on a machine of many nodes.
    if let Some((first, cpus)) = nodes.iter().find(|(_, cpus)| !cpus.is_empty()) {
        let others = nodes.iter().filter(|(node, _)| *node != first);
        cases.extend(
            others.map(|(node, touchers)| case(format!("memory/node{first}_to_node{node}"), cpus, touchers)),
        );
    }
    cases
}

fn measure(plan: &Plan, threads: &[Affinity]) -> Result<Vec<f64>> {
    let [first, ..] = *threads else { bail!(Unavailable, "the node has no CPU that this process may use") };
    let cpus: Vec<_> = threads.iter().map(|thread| thread.cpu).collect();
    let bytes = plan.size.unwrap_or_else(|| system::beyond_caches(&cpus));
    system::check_memory(3 * bytes as u64, "--size")?;
    let mut figures = stream::measure(threads, bytes)?.to_vec();
    figures.push(latency::measure(plan, first, bytes)?);
    Ok(figures)
}

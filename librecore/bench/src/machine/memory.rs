//! Memory's bandwidth and latency, by NUMA node. A page lies on the node of the CPU that first touches it.

use recore_common::{Result, error};

use super::{latency, stream};
use crate::case::{Case, Column};
use crate::{Plan, Unit, system};

/// Every CPU, each on the memory of its own node.
pub const ALL_MEMORY: &str = "memory/all";

const COLUMNS: &[Column] = &[
    ("copy", Unit::Bandwidth),
    ("scale", Unit::Bandwidth),
    ("add", Unit::Bandwidth),
    ("triad", Unit::Bandwidth),
    ("latency", Unit::Nanoseconds),
];

/// A thread's CPU, and the one that touches its memory first.
#[derive(Clone, Copy)]
pub struct Seat {
    pub cpu: usize,
    pub home: usize,
}

pub fn cases(plan: &Plan) -> Vec<Case<'_>> {
    let case = |name: String, cpus: &[usize], homes: &[usize]| {
        let seats: Vec<_> =
            cpus.iter().zip(homes.iter().cycle()).map(|(&cpu, &home)| Seat { cpu, home }).collect();
        Case::new(name, COLUMNS, move |_| measure(plan, &seats))
    };
    let (all, nodes) = (system::cpus(), system::nodes());
    let mut cases = vec![case(ALL_MEMORY.into(), &all, &all)];
    cases.extend(nodes.iter().map(|(node, cpus)| case(format!("memory/node{node}"), cpus, cpus)));
    // One row of the matrix shows each distance. All of it would take minutes on a machine of many nodes.
    if let Some((first, cpus)) = nodes.iter().find(|(_, cpus)| !cpus.is_empty()) {
        let others = nodes.iter().filter(|(node, _)| *node != first);
        cases.extend(
            others.map(|(node, homes)| case(format!("memory/node{first}_to_node{node}"), cpus, homes)),
        );
    }
    cases
}

fn measure(plan: &Plan, seats: &[Seat]) -> Result<Vec<f64>> {
    let first =
        *seats.first().ok_or_else(|| error!(Unavailable, "the node has no CPU that this process may use"))?;
    let cpus: Vec<_> = seats.iter().map(|seat| seat.cpu).collect();
    let bytes = plan.size.unwrap_or_else(|| system::beyond_caches(&cpus));
    system::check_room(3 * bytes as u64, "--size")?;
    let mut figures = stream::measure(seats, bytes)?.to_vec();
    figures.push(latency::measure(plan, first, bytes)?);
    Ok(figures)
}

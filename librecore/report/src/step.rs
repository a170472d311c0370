//! The call graph of a training step.
//!
//! Sampling leaves gaps in any one step, so the graph is the mean of all: calls are ordered by what they do,
//! and joined where they share a table.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::group::Group;

/// The operations of a step in their order. The model runs at the stage that has none.
const STAGES: [&[&str]; 6] =
    [&["prefetch"], &["read", "pool"], &[], &["accumulate"], &["norm"], &["step", "update"]];
const MODEL: usize = 2;
const MAX_PER_STAGE: usize = 5;

#[derive(Serialize)]
pub struct Step {
    /// How many were taken.
    pub count: f64,
    pub nodes: Vec<StepNode>,
    /// From and to, as places in `nodes`.
    pub edges: Vec<[usize; 2]>,
    /// Cheap groups that there is no room for.
    pub left_out: usize,
}

#[derive(Serialize)]
pub struct StepNode {
    pub stage: usize,
    /// Its place in the run's groups. The model has none.
    pub group: Option<usize>,
    /// In one step.
    pub time: f64,
}

impl Step {
    /// `outside` is the time that the program spent between calls. A run with no updates has no step.
    pub fn of(groups: &[Group], outside: f64) -> Option<Self> {
        let at_stage = |stage: usize| {
            groups.iter().enumerate().filter(move |(_, it)| STAGES[stage].contains(&it.operation.as_str()))
        };
        let mut updates = BTreeMap::new();
        for (_, group) in at_stage(STAGES.len() - 1) {
            group.tables.iter().for_each(|usage| *updates.entry(usage.table).or_default() += group.calls);
        }
        let count = updates.into_values().reduce(f64::max)?;

        let mut nodes = vec![StepNode { stage: MODEL, group: None, time: outside / count }];
        let mut left_out = 0;
        for stage in 0..STAGES.len() {
            let node = |(at, it): (usize, &Group)| StepNode { stage, group: Some(at), time: it.time / count };
            nodes.extend(at_stage(stage).take(MAX_PER_STAGE).map(node));
            left_out += at_stage(stage).skip(MAX_PER_STAGE).count();
        }
        Some(Self { count, edges: edges(&nodes, groups), nodes, left_out })
    }
}

/// Joins each call to the nearest that share a table with it, on the way to the model, or else to the model.
fn edges(nodes: &[StepNode], groups: &[Group]) -> Vec<[usize; 2]> {
    let tables =
        |node: &StepNode| node.group.into_iter().flat_map(|at| &groups[at].tables).map(|it| it.table);
    let mut edges = Vec::new();
    for (at, node) in nodes.iter().enumerate().skip(1) {
        let way = node.stage.min(MODEL) + 1..node.stage.max(MODEL);
        let is_related = |other: &StepNode| tables(other).any(|table| tables(node).any(|it| it == table));
        let related = (0..nodes.len()).filter(|&it| way.contains(&nodes[it].stage) && is_related(&nodes[it]));
        let distance = |other: usize| nodes[other].stage.abs_diff(node.stage);
        let nearest = related.clone().map(distance).min();
        let next =
            related.filter(|&other| Some(distance(other)) == nearest).chain(nearest.is_none().then_some(0));
        edges.extend(next.map(|other| if node.stage < MODEL { [at, other] } else { [other, at] }));
    }
    edges
}

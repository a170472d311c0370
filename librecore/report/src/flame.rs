//! Merges calls into one tree of where their time went.

use serde::Serialize;
use ustr::Ustr;

use crate::calls::Node;

/// All spans with the same path from their roots.
#[derive(Serialize)]
pub struct FlameNode {
    pub layer: Ustr,
    pub name: Ustr,
    pub shard: Option<u32>,
    pub time: f64,
    pub count: f64,
    /// In the order in which they begin.
    pub children: Vec<FlameNode>,
}

pub fn merge(calls: &[Node]) -> Vec<FlameNode> {
    let mut roots = Vec::new();
    let mut path = Vec::new();
    for call in calls {
        call.walk(&mut |node, depth| {
            path.truncate(depth);
            let siblings = path
                .iter()
                .fold(&mut roots, |frames: &mut Vec<FlameNode>, &at: &usize| &mut frames[at].children);
            let (layer, name, shard) = (node.span.layer, node.span.name, node.span.shard);
            let found = siblings.iter().position(|it| (it.layer, it.name, it.shard) == (layer, name, shard));
            let at = found.unwrap_or_else(|| {
                siblings.push(FlameNode { layer, name, shard, time: 0.0, count: 0.0, children: Vec::new() });
                siblings.len() - 1
            });
            siblings[at].time += node.total();
            siblings[at].count += node.span.weight;
            path.push(at);
        });
    }
    roots
}

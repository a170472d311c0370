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

type Label = (Ustr, Ustr, Option<u32>);

/// Adds the span to the frame with that label below `path`, and extends the path to it.
fn enter(roots: &mut Vec<FlameNode>, path: &mut Vec<usize>, label @ (layer, name, shard): Label, node: Node) {
    let siblings = path.iter().fold(roots, |frames, &at| &mut frames[at].children);
    let at = siblings.iter().position(|it| (it.layer, it.name, it.shard) == label).unwrap_or_else(|| {
        siblings.push(FlameNode { layer, name, shard, time: 0.0, count: 0.0, children: Vec::new() });
        siblings.len() - 1
    });
    siblings[at].time += node.total();
    siblings[at].count += node.span.weight;
    path.push(at);
}

pub fn merge(calls: &[Node]) -> Vec<FlameNode> {
    let (mut roots, mut path) = (Vec::new(), Vec::new());
    for call in calls {
        // Its parts are missing, and their time must not pass for its own.
        let extra = usize::from(call.span.unsampled);
        call.walk(&mut |node, depth| {
            path.truncate(if depth == 0 { 0 } else { depth + extra });
            enter(&mut roots, &mut path, (node.span.layer, node.span.name, node.span.shard), node);
            if depth == 0 && call.span.unsampled {
                enter(&mut roots, &mut path, (node.span.layer, "slow, not sampled".into(), None), node);
            }
        });
    }
    roots
}

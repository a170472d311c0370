//! A follower's request for the keys that have changed, and its reply: JSON, and then the keys as they lie in memory.

use std::collections::{BTreeMap, BTreeSet};

use recore_common::Result;
use recore_engine::{ChangePosition, Description};
use serde::{Deserialize, Serialize};

use super::frame::{join_body, malformed, split_body};

/// In one reply.
pub const MAX_POLLED_KEYS: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Poll {
    /// The tables that it follows, if not all.
    pub only: Option<BTreeSet<String>>,
    /// For each table that it has heard of, where each shard's last reply ended.
    pub positions: BTreeMap<String, Vec<ChangePosition>>,
    /// In seconds. It has none until its first snapshot is whole.
    pub lag: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct PolledTable {
    pub description: Description,
    pub end: ChangePosition,
    /// How many of the reply's keys are this table's. `None` if any row may have changed.
    pub count: Option<usize>,
    /// Whether the reply had no room for them all.
    pub has_more: bool,
}

#[derive(Default)]
pub struct PollReply {
    pub tables: Vec<PolledTable>,
    pub keys: Vec<u64>,
}

impl PollReply {
    pub fn to_bytes(&self) -> Vec<u8> {
        join_body(&self.tables, bytemuck::cast_slice(&self.keys))
    }

    pub fn parse(body: &[u8]) -> Result<Self> {
        let (tables, keys): (Vec<PolledTable>, _) = split_body(body)?;
        let (keys, rest) = keys.as_chunks();
        let count = tables.iter().filter_map(|it| it.count).try_fold(0, usize::checked_add);
        if count != Some(keys.len()) || !rest.is_empty() {
            return Err(malformed("length"));
        }
        Ok(Self { tables, keys: keys.iter().copied().map(u64::from_le_bytes).collect() })
    }
}

#[test]
fn a_reply_whose_lengths_disagree_is_malformed() {
    let end = serde_json::from_str(r#"{"epoch": 1, "keys": 2}"#).unwrap();
    let description = Description::new("t", 1, recore_engine::Settings::default());
    let tables = vec![PolledTable { description, end, count: Some(2), has_more: false }];
    let mut bytes = PollReply { tables, keys: vec![7, 8] }.to_bytes();
    assert_eq!(PollReply::parse(&bytes).unwrap().keys, [7, 8]);
    assert!((0..bytes.len()).all(|end| PollReply::parse(&bytes[..end]).is_err()));
    assert!(PollReply::parse(&[&bytes[..], &[0; 8]].concat()).is_err());
    bytes[..8].fill(0xff);
    assert!(PollReply::parse(&bytes).is_err());
}

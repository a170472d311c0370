//! What our client asks of a key space beyond RecStore's five methods.
//!
//! A request travels in a field of a get that upstream skips. So the lack of an answer tells the two servers
//! apart, and harms neither.

use std::collections::BTreeMap;

use recore_engine::{Cursor, Optimizer};
use serde::{Deserialize, Serialize};

/// Metadata is 64-bit numbers that clients agree on, under keys of their own. Zero means none. As a row, a
/// number is two floats.
pub const METADATA_WIDTH: usize = 2;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum ExtRequest {
    /// Gives a `ShardInfo`.
    #[serde(rename = "survey")]
    Info,
    /// Gives a `KeyPage` of the rows of that width, or with none, of the metadata.
    #[serde(rename = "list")]
    ListKeys { width: Option<usize>, from: Cursor },
    #[serde(rename = "note")]
    GetMetadata { key: u64 },
    /// Sets the number unless the key has one, and gives the one that it has then.
    #[serde(rename = "claim")]
    InitMetadata { key: u64, value: u64 },
    /// Gives zero.
    #[serde(rename = "forget")]
    DeleteMetadata { key: u64 },
}

#[derive(Serialize, Deserialize)]
pub struct ShardInfo {
    pub optimizer: Optimizer,
    /// How many there are of each width.
    pub rows: BTreeMap<usize, u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct KeyPage {
    pub keys: Vec<u64>,
    pub next: Option<Cursor>,
}

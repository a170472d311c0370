//! How a table holds, trains and drops its rows.

use recore_common::{Result, require};
use serde::{Deserialize, Serialize};

use super::{Init, Optimizer};
use crate::util::DType;

pub const MAX_WIDTH: usize = 65_536;

/// A table's settings, besides its name and width.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub optimizer: Optimizer,
    /// What a key reads as before it has a row.
    pub init: Init,
    /// What a NaN or infinite gradient does.
    pub nonfinite: NonFinite,
    /// How values are held. Optimizer state is always float32.
    pub dtype: DType,
    /// A step gives a key a row once the key has occurred this often in steps.
    pub admit_after: u32,
    /// About how many of the latest keys without a row have their occurrences remembered, at least.
    pub admit_keys: u64,
    /// A row is deleted once this many steps have gone by since it was written or trained.
    pub ttl_steps: Option<u64>,
    /// Rows beyond this many are deleted.
    pub max_rows: Option<u64>,
    pub evict: Evict,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            optimizer: Optimizer::default(),
            init: Init::default(),
            nonfinite: NonFinite::default(),
            dtype: DType::default(),
            admit_after: 1,
            admit_keys: 500_000,
            ttl_steps: None,
            max_rows: None,
            evict: Evict::default(),
        }
    }
}

impl Settings {
    /// Whether a step needs each occurrence of a key, so that a client must not sum their gradients.
    pub fn needs_each_occurrence(&self) -> bool {
        let counts_them = self.admit_after > 1 || self.max_rows.is_some() && self.evict == Evict::Lfu;
        counts_them || self.optimizer.squares_each_occurrence()
    }

    /// Whether every key that a step names gets a row, and keeps it.
    pub fn keeps_every_row(&self) -> bool {
        self.admit_after == 1 && self.ttl_steps.is_none() && self.max_rows.is_none()
    }

    /// Clients and servers of all releases must agree on it, so a later setting may count only when it is used.
    pub(crate) fn tag(&self) -> u32 {
        crc32c::crc32c(&serde_json::to_vec(self).expect("settings have only text keys")).max(1)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let counts = [
            ("admit_after", Some(self.admit_after.into()), u16::MAX.into()),
            ("admit_keys", Some(self.admit_keys), 1 << 40),
            ("ttl_steps", self.ttl_steps, i64::MAX as u64),
            ("max_rows", self.max_rows, i64::MAX as u64),
        ];
        for (name, count, most) in counts {
            let count = count.unwrap_or(1);
            require!((1..=most).contains(&count), "{name} must be from 1 to {most}, not {count}");
        }
        require!(
            self.dtype != DType::Int8 || self.optimizer.state_width(1) == 0,
            "an int8 table is for serving, and cannot be trained: leave its optimizer unset"
        );
        self.optimizer.check()
    }
}

/// What a NaN or infinite gradient does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NonFinite {
    /// The call fails and changes nothing.
    #[default]
    Refuse,
    /// The table leaves out that whole step.
    Skip,
    /// It is applied like any other.
    Allow,
}

/// Which rows go first when a table has more than `max_rows`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Evict {
    /// Those that were written or trained longest ago.
    #[default]
    Lru,
    /// Those that have occurred least often in writes and steps; of equals, the least recent.
    Lfu,
}

#[test]
fn tags_never_change() {
    assert_eq!(Settings::default().tag(), 0xb8a3bdd3);
}

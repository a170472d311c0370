//! What is fixed when a table is made.

use serde::{Deserialize, Serialize};

use crate::{Init, Optimizer};

/// The widest row.
pub const MAX_WIDTH: usize = 65_536;

/// A table's settings, besides its name and width.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// How a step moves a row.
    pub optimizer: Optimizer,
    /// What a key reads as before it has a row.
    pub init: Init,
    /// What a NaN or infinite gradient does.
    pub nonfinite: NonFinite,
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

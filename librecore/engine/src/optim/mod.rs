//! The optimizers' arithmetic on one row.

mod flat;
mod keras;
mod overflow;
mod rule;

pub use flat::FlatRule;
pub use keras::KerasRule;
pub use overflow::{apply_clipped, safe_gradient};
pub use rule::{Arithmetic, Light, Rule};

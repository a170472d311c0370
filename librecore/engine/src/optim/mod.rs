//! The optimizers' arithmetic on one row.

mod keras;
mod overflow;
mod rule;

pub use keras::KerasRule;
pub use overflow::{apply_clipped, safe_gradient};
pub use rule::{Arithmetic, Light, Rule};

//! Whether a machine is fit for a store, and which nodes' results fall short of a baseline.

mod check;
mod directory;
mod features;
mod files;
mod judge;
mod limits;
mod rules;
mod servers;

pub use check::Check;
pub use directory::directory_checks;
pub use features::feature_checks;
pub use judge::{Shortfall, Verdict, judge};
pub use limits::limit_checks;
pub use servers::server_checks;

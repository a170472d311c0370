//! Sampled spans and memory use, written to a file. `docs/internals/trace-format.md` gives the lines.
//!
//! Invariants:
//! - While nothing is recorded, a span costs one load and a branch.
//! - A call's spans are buffered in its thread, and sent together, without waiting, when the outermost ends.
//! - A slow call is kept whether or not it was sampled, and stands only for itself. So the weights stay unbiased.
//! - A forked child touches none of its parent's locks.

mod file;
mod format;
mod id;
mod recorder;
mod sampling;
mod slow;
mod span;
mod unsampled;

pub use format::{Attributes, Layer, TableAccess, microseconds};
pub use recorder::{MemoryGauge, Options, after_fork, start, start_from_environment, stop};
pub use sampling::is_on;
pub use span::{Context, Span, context};
pub use unsampled::{add_if_slow, is_timed};

//! Callers' keys and gradients, the requests that carry them, and arithmetic on them. Clients use it too.

mod bounds;
mod dedup;
mod exec;
mod gradients;
mod handle;
mod keys;
mod matrix;
mod mutation;
mod pending;
mod radix;
mod request;
mod step;
mod table_map;

pub use bounds::{bounds_and_copies, bounds_of};
pub use dedup::{Coalesced, Dedup, Term, terms_of};
pub use exec::Exec;
pub use gradients::{Batch, PendingGradients};
pub use handle::{TableHandle, by_table};
pub use keys::{Bags, Keys, MAX_KEYS, Pooling, check_mask, count_keys};
pub use matrix::{Matrix, MatrixMut, Outputs, checked_stride};
pub use mutation::{Applied, Import, Mutation};
pub use pending::{accumulate, discard_pending, pending_norm, read_pending, scale_pending, use_pending};
pub use radix::{NO_SLOT, Occurrence, Part, RadixPartitions};
pub use request::{Gradients, Lookup, Missing, Write, check_fits};
pub use step::{Step, check_norm_order};
pub use table_map::{TableMap, check_matches};

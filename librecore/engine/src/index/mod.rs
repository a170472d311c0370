//! The map from keys to slots.

mod bucket;
mod map;
mod probe;
mod stripe;

pub use bucket::{Bucket, BucketGuard, ENTRIES};
pub use map::Index;
pub use probe::{AHEAD, BLOCK, find_all};
pub use stripe::{SEGMENT_BUCKETS, STRIPE_BITS, STRIPES, StripeState, entry_for};

//! The map from keys to slots, and the locks on rows.

mod bucket;
mod map;
mod probe;
mod seqlock;
mod stripe;

pub use bucket::{Bucket, BucketGuard, ENTRIES, OptimisticRead, SlotGuard};
pub use map::Index;
pub use probe::{AHEAD, BLOCK, BURST, find_block, resolve_block};
pub use seqlock::{SeqLock, SeqVersion, SeqWriteGuard};
pub use stripe::{SEGMENT_BUCKETS, STRIPE_BITS, STRIPES, StripeState, entry_for};

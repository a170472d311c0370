//! Decides which keys are dense: their own slots, with no entry in the index.
//!
//! The dense keys are those below a bound, and each takes a slot whether or not it has a row. So the bound rises only
//! as far as the vacant slots cost less than the index would. Lua splits its tables by the same kind of rule.

/// Each power of two is cut into 2^4 bins.
const FINE_BITS: u32 = 4;

/// Dense keys leave as many slots again for the others.
pub const MAX_DENSE: u32 = 1 << 31;
const BINS: usize = bin_of(MAX_DENSE);

/// What a dense key saves: a little less than its average share of the index.
const SAVED_BYTES: u64 = 24;

/// A change moves every hashed row, so it waits until it concerns at least this share of that many slots.
const GAINED_SHARE: u64 = 4;

const fn bin_of(key: u32) -> usize {
    let shift = (key | 1 << FINE_BITS).ilog2() - FINE_BITS;
    ((shift << FINE_BITS) + (key >> shift)) as usize
}

/// The least key of a bin.
fn start_of(bin: usize) -> u32 {
    let shift = (bin as u32 >> FINE_BITS).saturating_sub(1);
    (bin as u32 - (shift << FINE_BITS)) << shift
}

/// A histogram of the keys that have a row, of those that could be dense.
pub struct KeyCounts {
    bins: [u32; BINS],
    /// The key after the highest that has ever been dense. The slots from there up to the bound are untouched.
    pub touched: u32,
    /// The bound and the limit at which `next_bound` last changed nothing, unless a count has changed since.
    settled: Option<(u32, u32)>,
    /// After a change has failed: how many keys must come or go before the next is tried.
    pub backoff: u64,
}

impl KeyCounts {
    pub fn new() -> Self {
        Self { bins: [0; BINS], touched: 0, settled: None, backoff: 0 }
    }

    pub fn count(&mut self, key: u64, change: i32) {
        if key < MAX_DENSE.into() {
            let count = &mut self.bins[bin_of(key as u32)];
            *count = count.wrapping_add_signed(change);
            (self.settled, self.backoff) = (None, self.backoff.saturating_sub(1));
        }
    }

    /// The bound that should follow `dense`, given the rows of each kind. It is at most `limit`.
    pub fn next_bound(
        &mut self,
        dense: u32,
        limit: u32,
        [dense_rows, hashed_rows]: [u64; 2],
        slot_bytes: u64,
    ) -> u32 {
        if self.settled == Some((dense, limit)) || self.backoff > 0 {
            return dense;
        }
        let (mut rows, mut best) = (0, (0, 0));
        for bin in (0..BINS).take_while(|&bin| start_of(bin) < limit) {
            rows += u64::from(self.bins[bin]);
            let bound = start_of(bin + 1).min(limit);
            if pays(rows, bound, slot_bytes) {
                best = (bound, rows);
            }
        }
        let should_change = match best {
            (bound, rows) if bound > dense => rows.saturating_sub(dense_rows) * GAINED_SHARE >= hashed_rows,
            _ if dense > limit => true,
            // A quarter of the rows must go first, which pays for moving the rest.
            _ => {
                !pays(dense_rows + dense_rows / 3, dense, slot_bytes)
                    && (u64::from(dense) - dense_rows) * GAINED_SHARE >= hashed_rows
            }
        };
        self.settled = Some((dense, limit)).filter(|_| !should_change || best.0 == dense);
        if should_change { best.0 } else { dense }
    }
}

/// Whether that many rows take no more memory in `bound` slots than with an index.
pub fn pays(rows: u64, bound: u32, slot_bytes: u64) -> bool {
    rows * (slot_bytes + SAVED_BYTES) >= u64::from(bound) * slot_bytes
}

#[test]
fn bins_are_in_order_and_leave_no_key_out() {
    assert_eq!((start_of(0), start_of(BINS)), (0, MAX_DENSE));
    for bin in 0..BINS {
        assert_eq!([start_of(bin), start_of(bin + 1) - 1].map(bin_of), [bin; 2]);
    }
}

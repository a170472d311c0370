//! Whether the arrays of a call share memory. Its parts run in parallel, and would race on it.

/// The bytes of an array: `rows` runs of `row_bytes`, `stride` apart.
pub struct Footprint {
    pub start: usize,
    pub rows: usize,
    pub row_bytes: usize,
    pub stride: usize,
    pub is_written: bool,
}

impl Footprint {
    /// `later` starts no sooner than this does. Column blocks of one array interleave, yet share nothing.
    fn meets(&self, later: &Self) -> bool {
        // With equal strides, every row lies among this one's as the first does.
        (0..if self.stride == later.stride { 1 } else { later.rows }).any(|row| {
            let offset = later.start + row * later.stride - self.start;
            let own = (offset + self.stride).saturating_sub(self.row_bytes) / self.stride;
            own < self.rows && own * self.stride < offset + later.row_bytes
        })
    }
}

/// Whether one that is written shares a byte with another. None is empty.
pub fn any_overlap(all: &mut [Footprint]) -> bool {
    all.sort_unstable_by_key(|it| it.start);
    all.iter().enumerate().any(|(at, one)| {
        let end = one.start + (one.rows - 1) * one.stride + one.row_bytes;
        let mut within = all[at + 1..].iter().take_while(|other| other.start < end);
        within.any(|other| (one.is_written || other.is_written) && one.meets(other))
    })
}

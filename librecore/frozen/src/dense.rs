//! The index of dense keys, whose rows are in the order of the keys: a word for each 32 keys, with a bit for each
//! that has a row, and the number of rows before them.

pub const WORD_BYTES: usize = 8;
pub const KEYS_PER_WORD: u64 = 32;
pub const MAX_DENSE_KEYS: u64 = 1 << 32;

/// Keys are dense while one in this many has a row. Their words then take at most 8 bytes for each row.
const SPARSEST: u64 = 32;

#[derive(Clone, Copy, Default)]
pub struct Word {
    present: u32,
    rows_before: u32,
}

impl Word {
    #[inline(always)]
    pub fn from_bytes(bytes: [u8; WORD_BYTES]) -> Self {
        let word = u64::from_le_bytes(bytes);
        Self { present: word as u32, rows_before: (word >> 32) as u32 }
    }

    pub fn to_bytes(self) -> [u8; WORD_BYTES] {
        (u64::from(self.rows_before) << 32 | u64::from(self.present)).to_le_bytes()
    }

    /// Of one of its keys.
    #[inline(always)]
    pub fn slot(self, key: u64) -> Option<u64> {
        let bit = 1 << (key % KEYS_PER_WORD);
        let earlier = (self.present & (bit - 1)).count_ones();
        (self.present & bit != 0).then_some(u64::from(self.rows_before) + u64::from(earlier))
    }

    /// Keys are added in order.
    pub fn add(&mut self, key: u64, slot: u64) {
        if self.present == 0 {
            self.rows_before = slot as u32;
        }
        self.present |= 1 << (key % KEYS_PER_WORD);
    }
}

/// For each length in bits: how many keys have it, and the greatest of them.
pub struct Histogram([(u64, u64); 33]);

impl Histogram {
    pub fn new() -> Self {
        Self([(0, 0); 33])
    }

    /// Of a key below `MAX_DENSE_KEYS`.
    pub fn add(&mut self, key: u64) {
        let (count, greatest) = &mut self.0[(u64::BITS - key.leading_zeros()) as usize];
        (*count, *greatest) = (*count + 1, key.max(*greatest));
    }

    /// The highest bound below which keys are dense, and how many of them have rows.
    pub fn bound(&self) -> (u64, u64) {
        let (mut best, mut rows) = ((0, 0), 0);
        for &(count, greatest) in self.0.iter().filter(|it| it.0 > 0) {
            rows += count;
            if rows * SPARSEST > greatest {
                best = (greatest + 1, rows);
            }
        }
        best
    }
}

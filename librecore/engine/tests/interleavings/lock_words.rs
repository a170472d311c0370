//! Stands in for the column of row locks under loom, whose atomics cannot live in a mapping.

use loom::sync::atomic::AtomicU64;
use recore_common::Result;

pub struct LockWords([AtomicU64; 2]);

impl LockWords {
    pub fn new(_each: usize) -> Self {
        Self(Default::default())
    }

    pub fn grow_to(&self, _words: u64) -> Result<()> {
        Ok(())
    }

    pub fn address_of(&self, _word: u32) -> *const AtomicU64 {
        self.0.as_ptr()
    }

    pub fn first_of(&self, word: u32) -> &AtomicU64 {
        &self.0[word as usize]
    }
}

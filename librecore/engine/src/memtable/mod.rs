//! Rows in memory. All unsafe access to them is here.

mod dense;
mod frequency;
mod gather;
mod guard;
mod listing;
#[cfg_attr(all(test, not(miri)), path = "../../tests/interleavings/lock_words.rs")]
mod lock_words;
mod locks;
mod moving;
mod reader;
mod resolved;
mod row_meta;
mod rows;
mod seqlock;
mod slots;
mod writer;

pub use dense::KeyCounts;
pub use frequency::Frequency;
pub use gather::ReadTask;
pub use guard::{RowGuard, RowPlace};
pub use lock_words::LockWords;
pub use locks::{LockGuard, RowLock, RowLocks, RowVersion};
pub use reader::{RowAddresses, RowReader, RowSlots};
pub use resolved::ResolvedReads;
pub use row_meta::{RowMeta, RowState, SlotState};
pub use rows::MemTable;
pub use seqlock::{SeqLock, SeqWriteGuard};
pub use slots::Slots;
pub use writer::{MemWriter, Reservation, WRITES_AHEAD};

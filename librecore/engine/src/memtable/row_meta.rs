//! What is kept beside a row in memory, when its table is saved or drops rows: its key, state and stamps.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::schema::{Address, Stamps};

/// Whether the disk has a slot's row as it is now.
///
/// The two dirty states swap roles at each checkpoint. Rows that change get the current one, so those that
/// still have the other are exactly the rows that the checkpoint under way has yet to save.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SlotState {
    Vacant,
    Clean,
    DirtyEven,
    DirtyOdd,
}

impl SlotState {
    /// Of a dirty state: the other one.
    pub fn other(self) -> Self {
        if self == Self::DirtyEven { Self::DirtyOdd } else { Self::DirtyEven }
    }
}

/// A state, and the address of the row's live record. A dirty row keeps its old record, if it has one,
/// until it is saved or deleted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RowState(u64);

impl RowState {
    pub const VACANT: Self = Self(0);

    #[inline(always)]
    pub fn new(state: SlotState, address: Address) -> Self {
        Self((state as u64) << Address::BITS | address.word())
    }

    #[inline(always)]
    pub fn slot_state(self) -> SlotState {
        [SlotState::Vacant, SlotState::Clean, SlotState::DirtyEven, SlotState::DirtyOdd]
            [(self.0 >> Address::BITS) as usize % 4]
    }

    #[inline(always)]
    pub fn address(self) -> Address {
        Address::from_word(self.0)
    }
}

#[derive(Clone, Copy)]
pub struct RowMeta<'a>(pub(super) &'a [AtomicU64]);

impl RowMeta<'_> {
    pub const fn words(stamps: usize) -> usize {
        2 + stamps
    }

    #[inline(always)]
    pub fn state(self) -> RowState {
        RowState(self.0[0].load(Acquire))
    }

    #[inline(always)]
    pub fn key(self) -> u64 {
        self.0[1].load(Relaxed)
    }

    #[inline(always)]
    pub fn stamps(self) -> Stamps {
        std::array::from_fn(|at| self.0.get(2 + at).map_or(0, |age| age.load(Relaxed)))
    }

    pub fn set_stamps(self, stamps: Stamps) {
        self.0[2..].iter().zip(stamps).for_each(|(kept, age)| kept.store(age, Relaxed));
    }

    #[inline(always)]
    pub fn set_state(self, state: RowState) {
        self.0[0].store(state.0, Release);
    }

    pub fn set(self, key: u64, state: RowState, stamps: Stamps) {
        self.0[1].store(key, Relaxed);
        self.set_stamps(stamps);
        self.set_state(state);
    }

    /// A checkpoint copies a row and then calls this; a writer calls it and then changes the row. Whichever
    /// succeeds is the one that saves the row, and if that is the checkpoint, its copy was not torn.
    #[inline(always)]
    pub fn replace_state(self, old: RowState, new: RowState) -> bool {
        self.0[0].compare_exchange(old.0, new.0, AcqRel, Acquire).is_ok()
    }
}

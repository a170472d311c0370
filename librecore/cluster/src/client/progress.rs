//! Whether the shards, while they are held, have had the same changes, or soon will have.

use crate::wire::{Held, LastChange, Numbers, Presence, last_changes, mark};

pub struct Progress {
    tallies: Vec<u64>,
    changes: Vec<LastChange>,
}

impl Progress {
    pub fn new(shards: Vec<Held>) -> Self {
        Self { tallies: shards.iter().map(|shard| shard.tally).collect(), changes: last_changes(&shards) }
    }

    pub fn numbers(&self) -> Numbers {
        self.changes.iter().map(|it| (it.session, it.number)).collect()
    }

    /// The changes that only some shards have, and whose clients may yet finish them.
    pub fn on_the_way(&self) -> impl Iterator<Item = &LastChange> {
        self.changes.iter().filter(|it| !it.lagging.is_empty() && it.presence != Presence::Gone)
    }

    /// The sessions of those whose clients will not.
    pub fn abandoned(&self) -> Vec<u64> {
        let abandoned =
            self.changes.iter().filter(|it| !it.lagging.is_empty() && it.presence == Presence::Gone);
        abandoned.map(|it| it.session).collect()
    }

    /// What the changes on the way will add to each shard's tally.
    pub fn owed(&self) -> Vec<u64> {
        self.marks_of(self.on_the_way())
    }

    fn marks_of<'a>(&self, changes: impl Iterator<Item = &'a LastChange>) -> Vec<u64> {
        let mut owed = vec![0u64; self.tallies.len()];
        for LastChange { session, number, lagging, .. } in changes {
            lagging.iter().for_each(|&shard| owed[shard] = owed[shard].wrapping_add(mark(*session, *number)));
        }
        owed
    }

    /// Whether they would differ even after those.
    pub fn is_torn(&self) -> bool {
        self.differ_after(self.owed())
    }

    /// Whether they would differ even after every session's last change, abandoned or not.
    pub fn have_diverged(&self) -> bool {
        self.differ_after(self.marks_of(self.changes.iter()))
    }

    fn differ_after(&self, owed: Vec<u64>) -> bool {
        let ends: Vec<u64> =
            self.tallies.iter().zip(owed).map(|(tally, owed)| tally.wrapping_add(owed)).collect();
        ends.iter().any(|&end| end != ends[0])
    }
}

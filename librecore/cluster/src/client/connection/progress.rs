//! Whether the shards, while they are paused, have applied the same mutations, or soon will have.

use crate::wire::{Presence, Sequences, ShardProgress, digest_term};

pub struct ClusterProgress {
    digests: Vec<u64>,
    mutations: Vec<LastMutation>,
    /// In a cluster: the furthest that any has got. The others are sure to get there.
    pub lsn: u64,
}

/// A session's last mutation that some shard has applied.
pub struct LastMutation {
    pub session: u64,
    pub sequence: u64,
    pub presence: Presence,
    /// The shards that know the session, and have yet to apply it.
    lagging: Vec<usize>,
}

impl ClusterProgress {
    pub fn new(shards: &[ShardProgress]) -> Self {
        let mut highest = Sequences::new();
        for (&session, state) in
            shards.iter().flat_map(|shard| &shard.sessions).filter(|(_, it)| it.is_applied)
        {
            let sequence = highest.entry(session).or_default();
            *sequence = state.reached.max(*sequence);
        }
        let last = |(session, sequence)| {
            let known = || (0..shards.len()).filter_map(|at| Some((at, shards[at].sessions.get(&session)?)));
            let presence = known().map(|(_, it)| it.presence).max().unwrap_or(Presence::Gone);
            let lagging = known().filter(|(_, it)| it.reached < sequence).map(|(at, _)| at).collect();
            LastMutation { session, sequence, presence, lagging }
        };
        let digests = shards.iter().map(|shard| shard.digest).collect();
        Self {
            digests,
            mutations: highest.into_iter().map(last).collect(),
            lsn: shards.iter().map(|it| it.lsn).max().unwrap_or(0),
        }
    }

    pub fn sequences(&self) -> Sequences {
        self.mutations.iter().map(|it| (it.session, it.sequence)).collect()
    }

    /// The mutations that only some shards have, and whose clients may yet finish them.
    pub fn in_flight(&self) -> impl Iterator<Item = &LastMutation> {
        self.mutations.iter().filter(|it| !it.lagging.is_empty() && it.presence != Presence::Gone)
    }

    /// The sessions of those whose clients will not.
    pub fn abandoned(&self) -> Vec<u64> {
        let abandoned =
            self.mutations.iter().filter(|it| !it.lagging.is_empty() && it.presence == Presence::Gone);
        abandoned.map(|it| it.session).collect()
    }

    /// What the mutations in flight will add to each shard's digest.
    pub fn pending_terms(&self) -> Vec<u64> {
        add_terms(vec![0; self.digests.len()], self.in_flight())
    }

    /// Whether the digests would differ even after those.
    pub fn is_torn(&self) -> bool {
        self.differ_after(self.in_flight())
    }

    /// Whether they would differ even after every session's last mutation, abandoned or not.
    pub fn have_diverged(&self) -> bool {
        self.differ_after(self.mutations.iter())
    }

    fn differ_after<'a>(&self, mutations: impl Iterator<Item = &'a LastMutation>) -> bool {
        add_terms(self.digests.clone(), mutations).windows(2).any(|pair| pair[0] != pair[1])
    }
}

fn add_terms<'a>(mut sums: Vec<u64>, mutations: impl Iterator<Item = &'a LastMutation>) -> Vec<u64> {
    for LastMutation { session, sequence, lagging, .. } in mutations {
        lagging.iter().for_each(|&at| sums[at] = sums[at].wrapping_add(digest_term(*session, *sequence)));
    }
    sums
}

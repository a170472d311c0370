//! The keys whose rows have lately changed, for those who keep copies of rows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use recore_common::random;

use crate::backend::{ChangePosition, ChangedKeys, Changes};

/// It remembers at least this many mutations and this many keys, and all that have not been listed yet.
const LEAST_MUTATIONS: usize = 64;
const LEAST_KEYS: u64 = 64 << 10;
/// But never more than this.
pub const MAX_CHANGED_KEYS: usize = 2 << 20;

/// It keeps keys for this many followers, each until it has been silent for so long.
const MAX_FOLLOWERS: usize = 4096;
const FOLLOWER_PATIENCE: Duration = Duration::from_secs(60);

/// It costs nothing until it is first read, and holds no keys while nobody reads it.
#[derive(Default)]
pub struct RecentChanges(Mutex<Option<Window>>);

struct Window {
    end: ChangePosition,
    /// The latest mutations' keys, which go from `start` to there.
    start: u64,
    mutations: VecDeque<Vec<u64>>,
    /// Where the keys ended when they were last listed. Once the window has passed that, it stays empty.
    listed: Option<u64>,
    followers: Vec<Follower>,
    /// The most keys that it holds for them. Past as many as there are rows, a snapshot is quicker.
    most_for_followers: u64,
}

struct Follower {
    id: u64,
    /// It may ask for the keys from here on.
    needs: u64,
    polled: Instant,
}

impl Window {
    fn new() -> Self {
        let end = ChangePosition { epoch: random(), keys: 0 };
        Self {
            end,
            start: 0,
            mutations: VecDeque::new(),
            listed: None,
            followers: Vec::new(),
            most_for_followers: 0,
        }
    }

    /// Whichever of the positions is its own.
    fn find(&self, positions: &[ChangePosition]) -> Option<u64> {
        positions.iter().find(|it| it.epoch == self.end.epoch && it.keys <= self.end.keys).map(|it| it.keys)
    }

    fn trim(&mut self) {
        let least = self.end.keys.saturating_sub(self.most_for_followers);
        self.followers.retain(|it| it.needs >= least && it.polled.elapsed() < FOLLOWER_PATIENCE);
        let needed = self.followers.iter().map(|it| it.needs).min().unwrap_or(u64::MAX);
        while let Some(oldest) = self.mutations.front().map(|keys| keys.len() as u64) {
            let held = self.end.keys - self.start;
            let is_spare = self.mutations.len() > LEAST_MUTATIONS && held - oldest >= LEAST_KEYS;
            let is_for_listing = |listed| {
                let is_unlisted = self.start + oldest > listed;
                held <= MAX_CHANGED_KEYS as u64 && self.start <= listed && (is_unlisted || !is_spare)
            };
            if self.start + oldest > needed || self.listed.is_some_and(is_for_listing) {
                break;
            }
            self.start += oldest;
            self.mutations.pop_front();
        }
    }

    /// The window has them.
    fn keys(&self, wanted: Range<u64>) -> Vec<u64> {
        // From the end, since a reader is seldom far behind.
        let (mut end, mut runs) = (self.end.keys, Vec::new());
        for mutation in self.mutations.iter().rev() {
            if end <= wanted.start {
                break;
            }
            let start = end - mutation.len() as u64;
            let [from, to] = [wanted.start, wanted.end].map(|it| (it.clamp(start, end) - start) as usize);
            runs.push(&mutation[from..to]);
            end = start;
        }
        runs.reverse();
        runs.concat()
    }
}

impl RecentChanges {
    /// Comes after the rows have changed, so that whoever hears of a key then reads its new row.
    pub fn record(&self, keys: impl FnOnce() -> Vec<u64>) {
        let mut guard = self.0.lock().unwrap();
        let Some(window) = &mut *guard else { return };
        let keys = keys();
        window.end.keys += keys.len() as u64;
        window.mutations.extend(Some(keys).filter(|keys| !keys.is_empty()));
        window.trim();
        guard.take_if(|window| window.listed.is_none() && window.followers.is_empty());
    }

    /// For when any row may have changed.
    pub fn restart(&self) {
        *self.0.lock().unwrap() = None;
    }

    /// Since whichever of the positions is its own. It lists the keys only if there are at most `most`.
    pub fn since(&self, positions: &[ChangePosition], most: usize) -> Changes {
        let mut window = self.0.lock().unwrap();
        let window = window.get_or_insert_with(Window::new);
        let (from, end) = (window.find(positions), window.end);
        let listable = from.filter(|&from| from >= window.start && end.keys - from <= most as u64);
        let keys = listable.map(|from| window.keys(from..end.keys));
        window.listed = window.listed.filter(|_| most == 0).or(Some(end.keys));
        Changes { end: vec![end], count: from.map(|from| end.keys - from), keys }
    }

    /// As `Engine::changed_keys`, for a table with that many rows in memory.
    pub fn follow(&self, id: u64, positions: &[ChangePosition], most: usize, rows: u64) -> ChangedKeys {
        let mut window = self.0.lock().unwrap();
        let window = window.get_or_insert_with(Window::new);
        let (from, last) = (window.find(positions).filter(|&from| from >= window.start), window.end);
        let to = from.map_or(last.keys, |from| last.keys.min(from + most as u64));
        let keys = from.map(|from| window.keys(from..to));
        window.followers.retain(|it| it.id != id);
        window.followers.drain(..window.followers.len().saturating_sub(MAX_FOLLOWERS - 1));
        // Not `to`, since the reply may be lost.
        window.followers.push(Follower { id, needs: from.unwrap_or(to), polled: Instant::now() });
        window.most_for_followers = rows.max(MAX_CHANGED_KEYS as u64);
        window.trim();
        ChangedKeys { keys, end: ChangePosition { keys: to, ..last }, has_more: to < last.keys }
    }
}

#[test]
fn keys_are_kept_for_the_slowest_follower_until_it_is_too_far_behind() {
    let recent = RecentChanges::default();
    let held = || recent.0.lock().unwrap().as_ref().map(|it| it.end.keys - it.start);
    let (fast, slow) = (recent.follow(1, &[], 9, 0), recent.follow(2, &[], 9, 0));
    assert_eq!((&fast.keys, &slow.keys), (&None, &None));
    (0..200).for_each(|at| recent.record(|| (1000 * at..1000 * (at + 1)).collect()));
    let fast = recent.follow(1, &[fast.end], usize::MAX / 2, 0);
    assert_eq!(recent.follow(1, &[fast.end], 9, 0).keys, Some(vec![]));
    let part = recent.follow(2, &[slow.end], 1500, 0);
    assert_eq!((part.keys, part.has_more), (Some((0..1500).collect()), true));
    let rest = recent.follow(2, &[part.end], usize::MAX / 2, 0);
    assert_eq!((rest.keys, rest.has_more), (Some((1500..200_000).collect()), false));
    recent.follow(2, &[rest.end], 9, 0);
    assert_eq!(held(), Some(0));
    recent.record(|| vec![7; MAX_CHANGED_KEYS + 1]);
    assert_eq!(held(), None);
    assert_eq!(recent.follow(1, &[fast.end], 9, 0).keys, None);
}

#[test]
fn a_reader_gets_the_keys_or_is_told_that_it_cannot() {
    let (recent, all) = (RecentChanges::default(), MAX_CHANGED_KEYS);
    recent.record(|| unreachable!("nobody reads it yet"));
    let first = recent.since(&[], all);
    assert_eq!((first.count, &first.keys), (None, &None));
    recent.record(|| vec![1, 2]);
    let second = recent.since(&first.end, all);
    recent.record(|| vec![3]);
    assert_eq!(recent.since(&first.end, all).keys, Some(vec![1, 2, 3]));
    assert_eq!(recent.since(&second.end, all).keys, Some(vec![3]));
    assert_eq!(recent.since(&first.end, 2).keys, None);

    let listed = recent.since(&second.end, all);
    (0..1000).for_each(|_| recent.record(|| vec![4; 1000]));
    let next = recent.since(&listed.end, all);
    assert_eq!(next.keys, Some(vec![4; 1_000_000]));
    recent.record(|| vec![4]);
    assert_eq!(recent.since(&listed.end, all).keys, None, "what has been listed is soon forgotten");
    recent.record(|| vec![4; all + 1]);
    let late = recent.since(&next.end, all);
    assert_eq!((late.count, &late.keys), (Some(all as u64 + 2), &None));
    recent.record(|| vec![5]);
    assert_eq!(recent.since(&late.end, all).keys, Some(vec![5]));
    recent.restart();
    assert_eq!(recent.since(&late.end, all).count, None);
}

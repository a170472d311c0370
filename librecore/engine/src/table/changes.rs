//! The keys whose rows have lately changed, for those who keep copies of rows.

use std::collections::VecDeque;
use std::sync::Mutex;

use recore_common::random;

use crate::backend::{ChangePosition, Changes};

/// It remembers at least this many mutations and this many keys, and all that have not been listed yet.
const LEAST_MUTATIONS: usize = 64;
const LEAST_KEYS: u64 = 64 << 10;
/// But never more than this.
pub const MAX_CHANGED_KEYS: usize = 2 << 20;

/// It costs nothing until it is first read, and holds no keys while nobody reads it.
#[derive(Default)]
pub struct RecentChanges(Mutex<Option<Window>>);

struct Window {
    end: ChangePosition,
    /// The latest mutations' keys, which go from `start` to there.
    start: u64,
    mutations: VecDeque<Vec<u64>>,
    /// Where the keys ended when they were last listed. Once the window has passed that, it stays empty.
    listed: u64,
}

impl RecentChanges {
    /// Comes after the rows have changed, so that whoever hears of a key then reads its new row.
    pub fn record(&self, keys: impl FnOnce() -> Vec<u64>) {
        let Some(window) = &mut *self.0.lock().unwrap() else { return };
        let keys = keys();
        window.end.keys += keys.len() as u64;
        window.mutations.extend(Some(keys).filter(|keys| !keys.is_empty()));
        while let Some(oldest) = window.mutations.front().map(|keys| keys.len() as u64) {
            let held = window.end.keys - window.start;
            let is_spare = window.mutations.len() > LEAST_MUTATIONS && held - oldest >= LEAST_KEYS;
            let is_unlisted = window.start + oldest > window.listed;
            if held <= MAX_CHANGED_KEYS as u64 && window.start <= window.listed && (is_unlisted || !is_spare)
            {
                break;
            }
            window.start += oldest;
            window.mutations.pop_front();
        }
    }

    /// For when any row may have changed.
    pub fn restart(&self) {
        *self.0.lock().unwrap() = None;
    }

    /// Since whichever of the positions is its own. It lists the keys only if there are at most `most`.
    pub fn since(&self, positions: &[ChangePosition], most: usize) -> Changes {
        let mut window = self.0.lock().unwrap();
        let window = window.get_or_insert_with(|| Window {
            end: ChangePosition { epoch: random(), keys: 0 },
            mutations: VecDeque::new(),
            start: 0,
            listed: 0,
        });
        let (start, end) = (window.start, window.end);
        let from = positions.iter().find(|it| it.epoch == end.epoch && it.keys <= end.keys);
        let keys =
            from.filter(|from| from.keys >= start && end.keys - from.keys <= most as u64).map(|from| {
                // From the end, since a reader is seldom far behind.
                let (mut wanted, mut runs) = ((end.keys - from.keys) as usize, Vec::new());
                for mutation in window.mutations.iter().rev() {
                    if wanted == 0 {
                        break;
                    }
                    runs.push(&mutation[mutation.len().saturating_sub(wanted)..]);
                    wanted = wanted.saturating_sub(mutation.len());
                }
                runs.reverse();
                runs.concat()
            });
        if most > 0 {
            window.listed = end.keys;
        }
        Changes { end: vec![end], count: from.map(|from| end.keys - from.keys), keys }
    }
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

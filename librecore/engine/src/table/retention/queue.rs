//! The rows that are next to be dropped, in order.
//!
//! Keeping all rows in order would cost every change a heap's work. Instead one pass over the table finds
//! the first sixteenth, and later changes matter only if they put a row among those.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use recore_common::Result;

use crate::schema::shard_of;
use crate::table::{RowInfo, SharedData, TableData, delete_rows};

const SHARE: u64 = 16;
/// The least that a pass finds: in all, and for each group.
const LEAST: u64 = 1024;
const LEAST_A_GROUP: u64 = 64;

/// A stamp, and the key that breaks ties.
type Priority = (u64, u64);
const LAST: Priority = (u64::MAX, u64::MAX);

pub struct EvictionQueue {
    /// Which of a row's `Stamps` orders it.
    word: usize,
    /// One for all the keys, or one for each partition.
    groups: Vec<Group>,
    /// After this many more priorities, starting again is cheaper than keeping them.
    room: usize,
}

#[derive(Clone, Default)]
struct Group {
    /// Every row whose priority is up to here has it in `priorities`, among others that are out of date.
    horizon: Option<Priority>,
    priorities: BinaryHeap<Reverse<Priority>>,
}

impl Group {
    fn pop_if(&mut self, is_due: impl Fn(u64) -> bool) -> Option<Priority> {
        let &Reverse(priority) = self.priorities.peek().filter(|Reverse((stamp, _))| is_due(*stamp))?;
        self.priorities.pop().map(|_| priority)
    }
}

impl EvictionQueue {
    pub fn new(word: usize, groups: usize) -> Self {
        Self { word, groups: vec![Group::default(); groups], room: 0 }
    }

    pub fn word(&self) -> usize {
        self.word
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.word, self.groups.len());
    }

    #[inline]
    fn group_of(groups: usize, key: u64) -> usize {
        if groups == 1 { 0 } else { shard_of(key, groups) }
    }

    pub fn push(&mut self, stamp: u64, key: u64) {
        let group = Self::group_of(self.groups.len(), key);
        if Some((stamp, key)) <= self.groups[group].horizon {
            self.groups[group].priorities.push(Reverse((stamp, key)));
            match self.room.checked_sub(1) {
                Some(room) => self.room = room,
                None => self.reset(),
            }
        }
    }

    fn pop_if(&mut self, group: usize, is_due: impl Fn(u64) -> bool) -> Option<Priority> {
        self.groups[group].pop_if(is_due).inspect(|_| self.room += 1)
    }

    /// Moves each of these groups' horizons on by at least that many rows. The same pass tops up the other groups.
    fn extend(&mut self, data: &SharedData, wanted: &BTreeMap<usize, u64>) -> Result<()> {
        let (rows, word, groups) = (data.read().unwrap(), self.word, &self.groups);
        let usual = ((rows.len() / SHARE).max(LEAST) / groups.len() as u64).max(LEAST_A_GROUP);
        let count = |(at, group): (usize, &Group)| match wanted.get(&at) {
            Some(wanted) => (wanted + usual) as usize,
            None => (usual as usize).saturating_sub(group.priorities.len()),
        };
        let counts = Vec::from_iter(groups.iter().enumerate().map(count));
        let place = |row: &RowInfo| (Self::group_of(groups.len(), row.key), (row.stamps[word], row.key));
        let mut found = vec![(Vec::new(), LAST); groups.len()];
        rows.for_each(
            |row| {
                let (group, priority) = place(row);
                counts[group] > 0 && Some(priority) > groups[group].horizon
            },
            |row| {
                let (group, priority) = place(&row);
                let ((first, last), count) = (&mut found[group], counts[group]);
                if priority <= *last {
                    first.push(priority);
                }
                if first.len() == 2 * count {
                    *last = *first.select_nth_unstable(count - 1).1;
                    first.truncate(count);
                }
            },
        )?;
        for ((group, (first, last)), _) in
            self.groups.iter_mut().zip(found).zip(&counts).filter(|it| *it.1 > 0)
        {
            group.priorities.extend(first.into_iter().map(Reverse));
            group.horizon = Some(last);
        }
        self.room = 4 * counts.iter().sum::<usize>();
        Ok(())
    }

    /// Deletes the rows that still have these priorities.
    fn delete(&self, data: &SharedData, priorities: &[Priority], deleted: &mut u64) -> Result<()> {
        let (keys, word): (Vec<u64>, _) = (priorities.iter().map(|priority| priority.1).collect(), self.word);
        if keys.is_empty() {
            Ok(())
        } else {
            delete_rows(data, &keys, |at, stamps| stamps[word] == priorities[at].0, deleted)
        }
    }

    /// Deletes every row whose stamp is at most `deadline`. It has one group.
    pub fn delete_through(&mut self, data: &SharedData, deadline: u64, deleted: &mut u64) -> Result<()> {
        let before = *deleted;
        loop {
            let due: Vec<_> = std::iter::from_fn(|| self.pop_if(0, |stamp| stamp <= deadline)).collect();
            self.delete(data, &due, deleted)?;
            if self.groups[0].horizon >= Some((deadline, u64::MAX)) {
                return Ok(());
            }
            self.extend(data, &[(0, *deleted - before)].into())?;
        }
    }

    /// Deletes each of these groups' first rows until it has no `excess`. Those whose stamp `is_spared` go only after
    /// all the group's others.
    pub fn trim(
        &mut self,
        data: &SharedData,
        groups: impl Iterator<Item = usize> + Clone,
        excess: impl Fn(&TableData, usize) -> u64,
        is_spared: impl Fn(u64) -> bool,
        deleted: &mut u64,
    ) -> Result<()> {
        // A group has `None` once it spares no more.
        let mut spared = BTreeMap::<usize, Option<Vec<Priority>>>::new();
        loop {
            let rows = data.read().unwrap();
            let over = Vec::from_iter(groups.clone().map(|it| (it, excess(&rows, it))).filter(|it| it.1 > 0));
            drop(rows);
            if over.is_empty() {
                break;
            }
            let (mut due, mut exhausted) = (Vec::new(), BTreeMap::new());
            for (group, excess) in over {
                let (spared, before) = (spared.entry(group).or_insert(Some(Vec::new())), due.len());
                while let Some(priority) =
                    (due.len() - before < excess as usize).then(|| self.pop_if(group, |_| true)).flatten()
                {
                    spared.as_mut().filter(|_| is_spared(priority.0)).unwrap_or(&mut due).push(priority);
                }
                if due.len() > before {
                    continue;
                }
                if self.groups[group].horizon == Some(LAST) {
                    self.put_back(group, spared.take().expect("every row has a priority"));
                } else {
                    exhausted.insert(group, excess + spared.as_ref().map_or(0, Vec::len) as u64);
                }
            }
            self.delete(data, &due, deleted)?;
            if due.is_empty() && !exhausted.is_empty() {
                self.extend(data, &exhausted)?;
            }
        }
        spared.into_iter().for_each(|(group, spared)| self.put_back(group, spared.unwrap_or_default()));
        Ok(())
    }

    fn put_back(&mut self, group: usize, priorities: Vec<Priority>) {
        self.room = self.room.saturating_sub(priorities.len());
        self.groups[group].priorities.extend(priorities.into_iter().map(Reverse));
    }
}

//! What writes and steps share, and the smaller calls that change a table.

use std::collections::HashSet;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

use recore_common::trace::{Layer, Span};
use recore_common::{Error, Result, require};

use crate::groups::Groups;
use crate::home::share;
use crate::lifetime::Lifetime;
use crate::rows::{Room, Rows, delete};
use crate::tier::{Fetched, Purpose, read_all};
use crate::{Engine, Table};

/// The most keys that one deletion takes while it has a table to itself.
const DELETED_AT_ONCE: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// It replaces rows, so it need not read the cold ones.
    Write,
    Step,
}

impl Engine {
    /// Does all that could refuse a call, then has `apply` change the rows, then drops and evicts what it must.
    /// The tables are distinct, and in the order of `by_table`. The caller has entered.
    pub(crate) fn change(
        &self,
        kind: Kind,
        tables: &[&Table],
        mut groups: Vec<Groups>,
        apply: impl FnOnce(&[Groups], &[Room]) -> Result<()>,
    ) -> Result<()> {
        let mut lifetimes: Vec<_> = tables.iter().map(|table| table.lifetime()).collect();
        let contents = tables.iter().map(|table| table.contents()).collect::<Result<Vec<_>>>()?;
        let retire = |lifetimes: &mut [Option<MutexGuard<Lifetime>>]| -> Result<()> {
            for ((lifetime, table), contents) in lifetimes.iter_mut().zip(tables).zip(&contents) {
                lifetime
                    .as_mut()
                    .map_or(Ok(()), |lifetime| lifetime.retire(contents, table.steps(), self.place()))?;
            }
            Ok(())
        };
        retire(&mut lifetimes).and_then(|()| self.make_room())?;
        let result = share(&contents, |all| {
            let mut cold: Vec<_> = all.iter().map(|&rows| (rows, Fetched::default())).collect();
            if self.home.is_tiered() {
                for ((rows, cold), groups) in cold.iter_mut().zip(&groups) {
                    rows.locate(&groups.keys(), Purpose::Change, cold)?;
                }
                if kind == Kind::Step {
                    read_all(&mut cold, || {})?;
                }
            }
            let screen = |at: usize| {
                let lifetime = lifetimes[at].as_ref().filter(|_| kind == Kind::Step);
                lifetime.map(|lifetime| lifetime.screen(&mut groups[at], all[at], &cold[at].1))
            };
            let screened: Vec<_> = (0..tables.len()).map(screen).collect();
            let rooms = reserve(&groups, &cold)?;

            // Nothing refuses the call from here on.
            let result = Span::part(Layer::Index, "apply").around(|| apply(&groups, &rooms));
            for (at, screened) in screened.into_iter().enumerate() {
                if let Some(lifetime) = &mut lifetimes[at] {
                    lifetime.record(&groups[at], all[at], tables[at].steps(), screened);
                }
                all[at].save_copies_if_many();
            }
            result
        });
        let retired = retire(&mut lifetimes).map_err(Error::part_way);
        // The call has taken effect. If the disk fails now, it fails again at the start of the next.
        _ = self.make_room();
        result.and(retired)
    }

    /// Deletes the keys' rows and state, and returns how many there were. New rows reuse their space.
    pub fn delete(&self, table: &Table, keys: &[u64]) -> Result<u64> {
        let (_pass, _turn) = (self.enter_to_remove()?, table.lifetime());
        let (contents, mut deleted) = (table.contents()?, 0);
        let result = keys.chunks(DELETED_AT_ONCE).try_for_each(|keys| {
            delete(&contents, keys, |_, _| true, &mut deleted)?;
            contents.read().unwrap().save_copies_if_many();
            Ok(())
        });
        if deleted > 0 {
            self.home.set_changed(true);
        }
        result.map(|()| deleted).map_err(|cause: Error| if deleted > 0 { cause.part_way() } else { cause })
    }

    /// Deletes every row, admission count and gathered gradient, and returns their memory. The step count stays.
    pub fn clear(&self, table: &Table) -> Result<()> {
        self.enter_to_change().and_then(|_pass| table.clear())
    }

    /// Sets the step count, as before rows are restored. Moving it on expires rows, as steps would.
    pub fn set_steps(&self, table: &Table, steps: u64) -> Result<()> {
        require!(i64::try_from(steps).is_ok(), "steps must be less than 2^63; got {steps}");
        let (_pass, mut lifetime) = (self.enter_to_change()?, table.lifetime());
        let contents = table.contents()?;
        table.steps.store(steps, Relaxed);
        table.restarted_at.store(0, Relaxed);
        table.forget_optimizers();
        lifetime
            .as_mut()
            .map_or(Ok(()), |it| it.retire(&contents, steps, self.place()))
            .map_err(Error::part_way)
    }
}

/// Secures memory for all the tables' new rows, or for none.
fn reserve<'a>(groups: &[Groups], cold: &'a [(&Rows, Fetched)]) -> Result<Vec<Room<'a>>> {
    let as_if_all_new = |(groups, (rows, cold)): (&Groups, &'a (&Rows, Fetched))| {
        rows.reserve(groups.mentions(), groups.mentions(), cold)
    };
    // Counting costs a second pass over the index, so it is done only when memory is short.
    let counted = |(groups, (rows, cold)): (&Groups, &'a (&Rows, Fetched))| {
        let (mut distinct, mut new, mut keys) = (0, 0, HashSet::new());
        for group in groups.numbers() {
            keys.clear();
            keys.extend(groups.group(group).flat_map(|(_, mentions)| mentions).map(|mention| mention.key));
            distinct += keys.len();
            new += keys.iter().filter(|&&key| rows.index.find(key).is_none()).count();
        }
        rows.reserve(distinct, new, cold)
    };
    let tables = groups.iter().zip(cold);
    tables.clone().map(as_if_all_new).collect::<Result<_>>().or_else(|_| tables.map(counted).collect())
}

//! A store's calls on rows, in terms of RecStore's get, put and update.

use std::collections::HashMap;

use bytemuck::{cast_slice, cast_slice_mut};
use recore_common::{Result, bail, require};
use recore_engine::{Keys, Lookup, Step, Write, add_scaled, with_room};

use super::{Place, cannot};
use crate::payload::Item;

/// Each key once, without the padding, and for each mention the number of its key.
fn distinct<'a>(all: impl Iterator<Item = &'a Keys<'a>>) -> (Vec<u64>, Vec<Option<usize>>) {
    let (mut keys, mut numbers, mut mentions) = (Vec::new(), HashMap::new(), Vec::new());
    for Keys { ids, padding, .. } in all {
        numbers.reserve(ids.len());
        let mut number = |key| {
            *numbers.entry(key).or_insert_with(|| {
                keys.push(key);
                keys.len() - 1
            })
        };
        mentions.extend(ids.iter().map(|&key| (*padding != Some(key)).then(|| number(key))));
    }
    (keys, mentions)
}

fn zeros(count: usize) -> Result<Vec<f32>> {
    let mut zeros = with_room(count)?;
    zeros.resize(count, 0.0);
    Ok(zeros)
}

/// As RecStore's operators do: a row of another width is cut, or padded with zeros.
pub fn read(place: &(impl Place + ?Sized), part: Lookup) -> Result<()> {
    read_if(place, part, |_| true)
}

/// Refuses a row of another width. One that a server may have padded is only cut.
pub fn read_exactly(place: &dyn Place, part: Lookup) -> Result<()> {
    let width = part.table.width();
    read_if(place, part, |actual| actual == width || actual > width && place.pads_rows())
}

fn read_if(
    place: &(impl Place + ?Sized),
    Lookup { table, keys, mut out, .. }: Lookup,
    fits: impl Fn(usize) -> bool,
) -> Result<()> {
    if out.state.is_some() && table.state_width() > 0 {
        return Err(cannot("give optimizer state"));
    }
    let (width, (asked, mentions)) = (table.width(), distinct([&keys].into_iter()));
    let (mut rows, mut found) = (zeros(asked.len() * width)?, vec![false; asked.len()]);
    let mut misfit = None;
    place.get(&asked, width, &mut |at, row| {
        let bytes = row.len().min(4 * width);
        cast_slice_mut(&mut rows[at * width..])[..bytes].copy_from_slice(&row[..bytes]);
        found[at] = bytes > 0;
        misfit = misfit.or((found[at] && !fits(row.len() / 4)).then_some((asked[at], row.len() / 4)));
    })?;
    if let Some((key, actual)) = misfit {
        bail!(
            InvalidArgument,
            "the row of key {key} has width {actual}, not {width}; make the table with that width"
        );
    }
    let row_of = |at: usize| mentions[at].map(|number| &rows[number * width..][..width]);
    for at in 0..keys.rows() {
        let target = out.rows.row(at, width);
        target.fill(0.0);
        match &keys.bags {
            None => row_of(at).into_iter().for_each(|row| target.copy_from_slice(row)),
            Some(bags) => {
                let members = bags.keys_of(at..at + 1);
                for member in members.clone() {
                    row_of(member).inspect(|row| add_scaled(target, bags.weight(member), row));
                }
                let divisor = keys.divisor(bags, members);
                divisor.inspect(|divisor| target.iter_mut().for_each(|value| *value /= divisor));
            }
        }
        out.found
            .iter_mut()
            .for_each(|mask| mask[at] = mentions[at].is_some_and(|number| found[number]).into());
    }
    Ok(())
}

pub fn contains(place: &dyn Place, width: usize, keys: &[u64], found: &mut [u8]) -> Result<()> {
    require!(found.len() == keys.len(), "found has {} entries for {} keys", found.len(), keys.len());
    place.get(keys, width, &mut |at, row| found[at] = (!row.is_empty()).into())
}

pub fn write(place: &dyn Place, parts: &[Write]) -> Result<()> {
    let mut items = Vec::new();
    for Write { table, keys, rows, state, .. } in parts {
        if state.is_some() && table.state_width() > 0 {
            return Err(cannot("set optimizer state"));
        }
        let real = keys.ids.iter().enumerate().filter(|it| keys.padding != Some(*it.1));
        items.extend(real.map(|(at, &key)| Item { key, row: cast_slice(rows.row(at, table.width())) }));
    }
    place.put(&items)
}

pub fn delete(place: &dyn Place, width: usize, keys: &[u64]) -> Result<u64> {
    let ((keys, _), mut count) = (distinct([&Keys::new(keys, None, None)?].into_iter()), 0);
    place.get(&keys, width, &mut |_, row| count += u64::from(!row.is_empty()))?;
    place.put(&keys.iter().map(|&key| Item { key, row: &[] }).collect::<Vec<_>>()).map(|()| count)
}

/// Sums the gradients of equal keys first, as any step does.
pub fn step(place: &dyn Place, name: &str, step: &Step) -> Result<()> {
    let (width, (keys, mentions)) =
        (step.table.width(), distinct(step.batches.iter().map(|batch| &batch.keys)));
    let (mut sums, mut first) = (zeros(keys.len() * width)?, 0);
    for batch in &step.batches {
        batch.keys.for_each_term(0..batch.keys.rows(), batch.scale, |at, row, weight| {
            if let Some(number) = mentions[first + at] {
                add_scaled(&mut sums[number * width..][..width], weight, batch.grads.row(row, width));
            }
        });
        first += batch.keys.ids.len();
    }
    let items =
        keys.iter().zip(sums.chunks_exact(width)).map(|(&key, sum)| Item { key, row: cast_slice(sum) });
    place.update(name, &items.collect::<Vec<_>>(), step.lr)
}

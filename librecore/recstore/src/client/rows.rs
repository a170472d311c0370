//! A store's calls on rows, in terms of RecStore's get, put and update.

use bytemuck::{cast_slice, cast_slice_mut};
use recore_common::{Result, bail, random};
use recore_engine::{Dedup, Kernels, Keys, Lookup, Step, Write, check_mask, terms_of, try_filled};

use super::row_store::{RowStore, cannot};
use crate::protocol::payload::Item;

/// With `resizes`, a row of another width is cut, or padded with zeros, as by RecStore's operators. Otherwise it
/// is refused, unless a server may have padded it.
pub fn read(row_store: &dyn RowStore, mut part: Lookup, kernels: Kernels, resizes: bool) -> Result<()> {
    if let Some((store, table)) = row_store.only_table(part.table.width())? {
        part.table = table;
        return store.lookup(vec![part]);
    }
    let Lookup { table, keys, mut out, .. } = part;
    if out.state.is_some() && table.state_width() > 0 {
        return Err(cannot("give optimizer state"));
    }
    let (width, dedup) = (table.width(), Dedup::of_parts(&[&keys], table.salt())?);
    let asked = dedup.keys();
    let (mut rows, mut found) = (try_filled(0f32, asked.len() * width)?, vec![false; asked.len()]);
    let fits = |actual| resizes || actual == width || actual > width && row_store.pads_rows();
    let mut misfit = None;
    row_store.get(asked, width, &mut |at, row| {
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
    let mut of_keys = try_filled(None, keys.ids.len())?;
    out.found.iter_mut().for_each(|mask| mask.fill(0));
    for (number, row) in rows.chunks_exact(width).enumerate() {
        for at in dedup.starting_at(dedup.first(number)) {
            of_keys[at] = Some(row);
            out.found.iter_mut().for_each(|mask| mask[at] = found[number].into());
        }
    }
    if let Some(bags) = &keys.bags {
        keys.pool_rows(kernels, bags, &of_keys, &mut out.rows);
        return Ok(());
    }
    for (at, row) in of_keys.into_iter().enumerate() {
        match row {
            Some(row) => out.rows.row(at, width).copy_from_slice(row),
            None => out.rows.row(at, width).fill(0.0),
        }
    }
    Ok(())
}

pub fn contains(row_store: &dyn RowStore, width: usize, keys: &[u64], found: &mut [u8]) -> Result<()> {
    check_mask(found, keys.len())?;
    row_store.get(keys, width, &mut |at, row| found[at] = (!row.is_empty()).into())
}

pub fn write(row_store: &dyn RowStore, parts: &[Write]) -> Result<()> {
    let mut items = Vec::new();
    for Write { table, keys, rows, state, .. } in parts {
        if state.is_some() && table.state_width() > 0 {
            return Err(cannot("set optimizer state"));
        }
        let real = keys.ids.iter().enumerate().filter(|it| keys.padding != Some(*it.1));
        items.extend(real.map(|(at, &key)| Item { key, row: cast_slice(rows.row(at, table.width())) }));
    }
    row_store.put(&items)
}

pub fn delete(row_store: &dyn RowStore, width: usize, keys: &[u64]) -> Result<u64> {
    let dedup = Dedup::of_parts(&[&Keys::new(keys, None, None)?], random())?;
    let (keys, mut count) = (dedup.keys(), 0);
    row_store.get(keys, width, &mut |_, row| count += u64::from(!row.is_empty()))?;
    row_store.put(&keys.iter().map(|&key| Item { key, row: &[] }).collect::<Vec<_>>()).map(|()| count)
}

/// Sums the gradients of equal keys first, as any step does.
pub fn step(row_store: &dyn RowStore, name: &str, step: &Step) -> Result<()> {
    let (width, terms) = (step.table.width(), terms_of(&step.batches, 1.0)?);
    let dedup =
        Dedup::of_parts(&Vec::from_iter(step.batches.iter().map(|batch| &batch.keys)), step.table.salt())?;
    let (keys, mut sums) = (dedup.keys(), try_filled(0.0, dedup.keys().len() * width)?);
    sums.chunks_exact_mut(width)
        .enumerate()
        .for_each(|(number, sum)| dedup.sum(dedup.first(number), &terms, sum));
    let items =
        keys.iter().zip(sums.chunks_exact(width)).map(|(&key, sum)| Item { key, row: cast_slice(sum) });
    row_store.update(name, &items.collect::<Vec<_>>(), step.lr)
}

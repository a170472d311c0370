//! Mutations on RecStore's own server, which reports success for some that it drops.
//!
//! A full server drops puts, and the rows that an update would make. Its HYBRID engine, and that with an index on
//! SSD, apply an update to a copy of a row that exists.

use std::collections::HashMap;

use bytemuck::cast_slice;
use recore_common::{Error, Result, Status, bail, require};

use super::session::Connection;
use crate::protocol::payload::Item;

/// The key of a row that only `updates_in_place` changes. An update cannot reach a key's top 8 bits.
const PROBE: u64 = u64::from_be_bytes(*b"\0recore2");

pub fn is_reserved(key: u64) -> bool {
    key >= u64::MAX - 1
}

pub fn check_not_reserved(key: u64) -> Result<()> {
    require!(!is_reserved(key), "RecStore's own server reserves the key {key}");
    Ok(())
}

/// The last of equal keys wins.
pub async fn put(server: &Connection, items: &[Item<'_>]) -> Result<()> {
    let last: HashMap<_, _> = items.iter().map(|item| (item.key, *item)).collect();
    let items: Vec<Item> = last.into_values().collect();
    replace(server, &items, &rows_of(server, &items).await?).await
}

/// One step of SGD. No key comes twice.
pub async fn update(server: &Connection, name: &str, grads: &[Item<'_>], lr: f64) -> Result<()> {
    let before = rows_of(server, grads).await?;
    let mut known = grads.iter().zip(&before).filter(|(_, row)| !row.is_empty());
    let has_rows = known.clone().next().is_some();
    known.try_for_each(|(grad, row)| check_width(grad, row, Status::InvalidArgument))?;
    if has_rows && !updates_in_place(server, name).await? {
        // Such an engine is sound for only one client at a time, so no step can come between.
        let rows: Vec<_> = grads.iter().zip(&before).map(|(it, row)| descend(row, it, lr as f32)).collect();
        return replace(server, &with_rows(grads, &rows), &before).await;
    }
    // The server's rate is fixed.
    let factor = (lr / server.optimizer.lr()) as f32;
    let scaled: Vec<_> = grads.iter().map(|grad| floats(grad.row).map(|it| it * factor).collect()).collect();
    server.update(name, &with_rows(grads, &scaled), None).await?;
    let new: Vec<Item> =
        grads.iter().zip(&before).filter(|(_, row)| row.is_empty()).map(|it| *it.0).collect();
    let after = rows_of(server, &new).await?;
    new.iter().zip(&after).try_for_each(|(item, row)| check_kept(item, row, row.is_empty()))
}

/// A row that is as it was `before`, and not as written, was dropped. One that is neither is another client's.
async fn replace(server: &Connection, items: &[Item<'_>], before: &[Vec<u8>]) -> Result<()> {
    server.put(items).await?;
    let after = rows_of(server, items).await?;
    items.iter().zip(before).zip(&after).try_for_each(|((item, before), after)| {
        check_kept(item, after, after == before && !after.starts_with(item.row))
    })
}

/// No client puts the probe's row, so if it moves at all, an update moved it. Where it stays, the probe
/// still shows that the server knows the name.
async fn updates_in_place(server: &Connection, name: &str) -> Result<bool> {
    if server.updates_in_place.get() {
        return Ok(true);
    }
    let probe = [Item { key: PROBE, row: cast_slice(&[100f32]) }];
    let step = async || {
        server.update(name, &probe, None).await?;
        rows_of(server, &probe).await.map(|rows| floats(&rows[0]).next())
    };
    // The first step may be the one that makes the row.
    let (first, second) = (step().await?, step().await?);
    server.updates_in_place.set(first.zip(second).is_some_and(|(first, second)| second < first));
    Ok(server.updates_in_place.get())
}

fn check_kept(item: &Item, row: &[u8], is_dropped: bool) -> Result<()> {
    if !row.is_empty() {
        check_width(item, row, Status::Incomplete)?;
    }
    if is_dropped {
        bail!(
            Incomplete,
            "it dropped the row of key {}, as RecStore's own server does when it is full; raise its capacity, or \
             run `recore serve` in its place",
            item.key
        );
    }
    Ok(())
}

fn check_width(item: &Item, row: &[u8], status: Status) -> Result<()> {
    let (key, has, needs) = (item.key, row.len() / 4, item.width());
    if has < needs {
        let advice = "use that width, or raise the server's value_size";
        return Err(Error::new(
            status,
            format!("its row of key {key} has only {has} floats, not {needs}; {advice}"),
        ));
    }
    Ok(())
}

async fn rows_of(server: &Connection, items: &[Item<'_>]) -> Result<Vec<Vec<u8>>> {
    let (keys, mut rows) = (Vec::from_iter(items.iter().map(|item| item.key)), Vec::new());
    server.read(&keys, |_, row| rows.push(row.to_vec())).await.map(|()| rows)
}

fn floats(row: &[u8]) -> impl Iterator<Item = f32> {
    row.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

/// A missing row starts from zero, and what a row has beyond its gradient stays.
fn descend(row: &[u8], grad: &Item, lr: f32) -> Vec<f32> {
    let mut row: Vec<f32> = floats(row).collect();
    row.resize(row.len().max(grad.width()), 0.0);
    row.iter_mut().zip(floats(grad.row)).for_each(|(value, grad)| *value -= lr * grad);
    row
}

fn with_rows<'a>(items: &[Item], rows: &'a [Vec<f32>]) -> Vec<Item<'a>> {
    items.iter().zip(rows).map(|(item, row)| Item { key: item.key, row: cast_slice(row) }).collect()
}

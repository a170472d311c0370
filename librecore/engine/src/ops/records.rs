//! Rows as records, with their state and stamps, for copying them from one replica to another.

use recore_common::{Result, require};

use crate::batch::Import;
use crate::index::BLOCK;
use crate::storage::{RecordKind, key_of};
use crate::table::{Access, ColdRows, Evictor, Table, adapt_dense, read_cold};
use crate::util::Kernels;

/// Appends the records of those keys that have a row, in order. Returns the size of one.
pub fn read_records(table: Table, keys: &[u64], records: &mut Vec<u8>) -> Result<usize> {
    let data = table.data()?;
    let rows = data.read().unwrap();
    let (layout, mut cold) = (rows.layout(), [(&*rows, ColdRows::default())]);
    rows.locate(keys, Access::Scan, &mut cold[0].1)?;
    read_cold(&mut cold, || {})?;
    records.try_reserve(keys.len() * layout.content_bytes())?;
    for &key in keys {
        match rows.mem().lock(key) {
            Some(row) => layout.append(&row.record(key, rows.mem().stamps(row.slot())), records),
            None => records.extend_from_slice(cold[0].1.content(key).unwrap_or_default()),
        }
    }
    Ok(layout.content_bytes())
}

pub fn import(evictor: &Evictor, table: Table, import: Import) -> Result<()> {
    let split = |kind: RecordKind, records| {
        let records = <[u8]>::chunks_exact(records, kind.bytes(&table.describe_without_rows()));
        require!(records.remainder().is_empty(), "the records are not those of table {:?}", table.name());
        Ok(Vec::from_iter(records))
    };
    match import {
        Import::Rows(records) => put_rows(evictor, table, &split(RecordKind::Rows, records)?),
        Import::Counters(partitions, records) => {
            let (records, mut retention) = (split(RecordKind::Counters, records)?, table.retention());
            retention
                .iter_mut()
                .flat_map(|it| it.admission())
                .for_each(|it| it.replace(partitions, &records));
            Ok(())
        }
        Import::Counts(counts) => counts.check().map(|()| table.take_counts(counts)),
    }
}

fn put_rows(evictor: &Evictor, table: Table, records: &[&[u8]]) -> Result<()> {
    let (mut retention, data) = (table.retention(), table.data()?);
    evictor.evict_to_budget()?;
    let (rows, mut cold) = (data.read().unwrap(), ColdRows::default());
    let (layout, keys) = (rows.layout(), Vec::from_iter(records.iter().map(|it| key_of(it))));
    rows.locate(&keys, Access::Scan, &mut cold)?;
    let write = rows.prepare_write(keys.len(), keys.len(), &cold)?;
    let mut writer = write.writer();
    for (keys, records) in keys.chunks(BLOCK).zip(records.chunks(BLOCK)) {
        writer.find(Kernels::BASELINE, keys, std::iter::empty());
        for (at, record) in records.iter().map(|it| layout.parse(it)).enumerate() {
            let (mut row, _) = writer.lock(at, record.key, layout.format)?;
            row.set(Kernels::BASELINE, record.values, record.state);
            if layout.stamps > 0 {
                rows.mem().meta(row.slot()).set_stamps(record.stamps);
                retention.iter_mut().for_each(|it| it.enqueue(record.key, record.stamps));
            }
        }
    }
    drop(writer);
    drop(write);
    rows.recent_changes().record(|| keys);
    rows.save_pre_images_if_many();
    drop(rows);
    adapt_dense(&data, table.dense_keys());
    // If the disk fails now, it fails again at the start of the next call.
    _ = evictor.evict_to_budget();
    Ok(())
}

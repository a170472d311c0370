//! What writes and steps share: all that can refuse them comes before any row changes.

use std::collections::HashSet;
use std::sync::MutexGuard;

use recore_common::trace::{Layer, Span};
use recore_common::{Error, Result};

use crate::batch::RadixPartitions;
use crate::table::{
    Access, ColdRows, Evictor, PreparedWrite, Retention, Table, TableData, adapt_dense, read_cold,
    with_read_locks,
};

/// Reads the cold rows and reserves memory, then has `apply` change the rows, then drops and evicts what it must.
/// The tables are distinct, and in the order of `by_table`. Unless it `is_step`, it replaces rows and reads none.
pub fn modify_rows(
    evictor: &Evictor,
    is_step: bool,
    tables: &[Table],
    partition: impl FnOnce(&[&TableData]) -> Result<Vec<RadixPartitions>>,
    apply: impl FnOnce(&[RadixPartitions], &[PreparedWrite]) -> Result<()>,
) -> Result<()> {
    let mut retentions: Vec<_> = tables.iter().map(|table| table.retention()).collect();
    let data = tables.iter().map(|table| table.data()).collect::<Result<Vec<_>>>()?;
    let enforce = |retentions: &mut [Option<MutexGuard<Retention>>]| -> Result<()> {
        for ((retention, table), data) in retentions.iter_mut().zip(tables).zip(&data) {
            retention.as_mut().map_or(Ok(()), |retention| retention.enforce(data, table.steps()))?;
        }
        Ok(())
    };
    enforce(&mut retentions).and_then(|()| evictor.make_room())?;
    let result = with_read_locks(&data, |all| {
        let mut partitions = partition(all)?;
        let mut cold: Vec<_> = all.iter().map(|&rows| (rows, ColdRows::default())).collect();
        if evictor.resources().is_tiered() {
            for ((rows, cold), partitions) in cold.iter_mut().zip(&partitions) {
                rows.locate(&partitions.keys(), Access::Write, cold)?;
            }
            if is_step {
                read_cold(&mut cold, || {})?;
            }
        }
        let filter = |at: usize| {
            let retention = retentions[at].as_ref().filter(|_| is_step);
            retention.map(|retention| retention.filter_admitted(&mut partitions[at], all[at], &cold[at].1))
        };
        let unadmitted: Vec<_> = (0..tables.len()).map(filter).collect();
        let writes = reserve(&partitions, &cold)?;

        // Nothing refuses the call from here on.
        let result = Span::child(Layer::Index, "apply").around(|| apply(&partitions, &writes));
        for (at, unadmitted) in unadmitted.into_iter().enumerate() {
            if let Some(retention) = &mut retentions[at] {
                retention.record(&partitions[at], all[at], tables[at].steps(), unadmitted);
            }
            all[at].recent_changes().record(|| partitions[at].keys());
            all[at].save_pre_images_if_many();
        }
        result
    });
    let enforced = enforce(&mut retentions).map_err(Error::part_way);
    tables.iter().zip(&data).for_each(|(table, data)| adapt_dense(data, table.dense_keys()));
    // The call has taken effect. If the disk fails now, it fails again at the start of the next.
    _ = evictor.evict_to_budget();
    result.and(enforced)
}

/// Secures memory for all the tables' new rows, or for none.
fn reserve<'a>(
    partitions: &[RadixPartitions],
    cold: &'a [(&TableData, ColdRows)],
) -> Result<Vec<PreparedWrite<'a>>> {
    let as_if_all_new = |(partitions, (rows, cold)): (&RadixPartitions, &'a (&TableData, ColdRows))| {
        rows.prepare_write(partitions.len(), partitions.len(), cold)
    };
    // Counting costs a second pass over the index, so it is done only when memory is short.
    let counted = |(partitions, (rows, cold)): (&RadixPartitions, &'a (&TableData, ColdRows))| {
        let (mut distinct, mut new, mut keys) = (0, 0, HashSet::new());
        for partition in partitions.numbers() {
            keys.clear();
            keys.extend(partitions.keys_of(partition));
            distinct += keys.len();
            new += keys.iter().filter(|&&key| rows.mem().slot_of(key).is_none()).count();
        }
        rows.prepare_write(distinct, new, cold)
    };
    let tables = partitions.iter().zip(cold);
    tables.clone().map(as_if_all_new).collect::<Result<_>>().or_else(|_| tables.map(counted).collect())
}

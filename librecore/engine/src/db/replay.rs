//! Applying the log to the store that its base holds.

use std::time::Instant;

use recore_common::{Error, Result, Status, error, require};

use super::{Arrays, Committer, Db, Log, LogLength, Operation, TableStep};
use crate::batch::{Batch, Import, Mutation, Step, Write, by_table};
use crate::ops::take_steps;
use crate::schema::{SchemaEdit, check_rate};
use crate::storage::{Frame, FrameBody, FrameKind, LogMeta, LogReader};

/// Then the log goes on from its end. Nothing else uses the store yet.
pub fn replay(db: &Db, log: &Log, meta: &LogMeta, committer: &Committer) -> Result<()> {
    let (mut reader, began) = (LogReader::new(db.resources().files(), meta)?, Instant::now());
    // Only the last mutation is kept in memory. A transaction seldom has more.
    let (mut body, mut last, mut uncommitted) = (FrameBody::default(), FrameBody::default(), Vec::new());
    let (mut bytes, mut mutations) = (0, 0);
    while let Some(frame) = reader.next(&mut body)? {
        bytes += reader.position().offset - frame.position.offset;
        let blame = |frame: &Frame, cause: Error| match cause.status {
            Status::OutOfMemory | Status::Disk | Status::Damaged | Status::Incomplete => {
                cause.within("cannot replay the log")
            }
            _ => reader.damaged(frame.position, format!("cannot be applied: {cause}")),
        };
        match frame.kind {
            FrameKind::Base | FrameKind::Synced => {}
            FrameKind::Note => log.replay_note(body.bytes()).map_err(|it| blame(&frame, it))?,
            FrameKind::Mutation => {
                uncommitted.push(frame);
                std::mem::swap(&mut body, &mut last);
            }
            FrameKind::Commit => {
                let parsed = body.bytes().split_first_chunk().and_then(|(count, note)| {
                    Some((uncommitted.len().checked_sub(u64::from_le_bytes(*count) as usize)?, note))
                });
                let (first, note) =
                    parsed.ok_or_else(|| reader.damaged(frame.position, "commits nothing"))?;
                let mut earlier = FrameBody::default();
                for (at, frame) in uncommitted.iter().enumerate().skip(first) {
                    let is_last = at + 1 == uncommitted.len();
                    if !is_last {
                        reader.read_again(frame, &mut earlier)?;
                    }
                    let body = if is_last { &last } else { &earlier };
                    apply(db, committer, body.bytes()).map_err(|it| blame(frame, it))?;
                    mutations += 1;
                }
                uncommitted.clear();
                log.replay_note(note).map_err(|it| blame(&frame, it))?;
            }
        }
    }
    log.resume(meta, reader.unsynced(), LogLength { bytes, mutations, work: began.elapsed() })
}

fn apply(db: &Db, committer: &Committer, body: &[u8]) -> Result<()> {
    let (operation, mut arrays) = Arrays::parse(body)?;
    let find =
        |name: &str| db.tables().get(name).ok_or_else(|| error!(NotFound, "there is no table {name:?}"));
    match operation {
        Operation::Write(parts) => {
            let mut writes = Vec::new();
            for part in parts {
                let (table, keys) = (find(&part.table)?, arrays.keys(part.keys)?);
                let rows = arrays.matrix(keys.rows(), table.width())?;
                let state = part.has_state.then(|| arrays.matrix(keys.rows(), table.state_width()));
                writes.push(Write::new(table, keys, rows, state.transpose()?)?);
            }
            committer.apply(Mutation::Write(writes))
        }
        Operation::Steps(steps) => {
            let mut owned = Vec::new();
            for TableStep { table, lr, bound, batches } in steps {
                let table = check_rate("lr", lr).and_then(|()| find(&table))?;
                let batch = |(shape, scale)| {
                    let keys = arrays.keys(shape)?;
                    let grads = arrays.matrix(keys.rows(), table.width())?;
                    Ok(Batch { keys, grads, scale: f32::from_bits(scale) })
                };
                let batches = batches.into_iter().map(batch).collect::<Result<Vec<_>>>()?;
                owned.push((table, lr, f64::from_bits(bound), batches));
            }
            let runs = by_table(&owned, |step| &step.0);
            require!(runs.len() == owned.len(), "it steps a table twice");
            let steps = runs.iter().map(|run| run[0]).map(|(table, lr, bound, batches)| Step {
                table,
                lr: *lr,
                bound: *bound,
                batches: batches.iter().collect(),
            });
            db.set_changed(true);
            take_steps(db.exec(), db.evictor(), steps.collect()).map(Into::into)
        }
        Operation::SkipStep { table } => committer.apply(Mutation::SkipStep(&*find(&table)?)),
        Operation::Delete { table, keys } => {
            committer.apply(Mutation::Delete(&*find(&table)?, arrays.take(keys)?))
        }
        Operation::Clear { table } => committer.apply(Mutation::Clear(&*find(&table)?)),
        Operation::SetSteps { table, steps } => committer.apply(Mutation::SetSteps(&*find(&table)?, steps)),
        Operation::SetRate { table, lr } => committer.apply(Mutation::SetRate(&*find(&table)?, lr)),
        Operation::CreateTable(new) => {
            let (name, width, schema) = (&new.name, new.width, new.schema);
            committer.apply(Mutation::CreateTable { name, width, schema, exist_ok: false })
        }
        Operation::Configure { table, schema } => {
            let edit = SchemaEdit::Revision { schema, is_follower: true };
            committer.apply(Mutation::Configure(&*find(&table)?, edit))
        }
        Operation::DropTable { table } => committer.apply(Mutation::DropTable(&table)),
        Operation::ImportRows { table, bytes } => {
            committer.apply(Mutation::Import(&*find(&table)?, Import::Rows(arrays.take(bytes)?)))
        }
        Operation::ImportCounters { table, partitions, bytes } => {
            let import = Import::Counters(partitions, arrays.take(bytes)?);
            committer.apply(Mutation::Import(&*find(&table)?, import))
        }
        Operation::ImportCounts(counts) => {
            committer.apply(Mutation::Import(&*find(&counts.name)?, Import::Counts(&counts)))
        }
    }?;
    arrays.check_empty()
}

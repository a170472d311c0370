//! Writing records to the ends of new segments.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use recore_common::Result;

use super::{Appended, Segment};
use crate::schema::{CHECKSUM_BYTES, MAX_RECORDS};
use crate::storage::{Files, OpenMode, SpaceUse, batch_records, is_full};
use crate::util::PAGE;

/// Owns at most one segment that is still growing. Dropping it leaves that segment ready to be sealed.
#[derive(Default)]
pub struct Appender {
    open: Option<Open>,
    purpose: SpaceUse,
}

struct Open {
    segment: Arc<Segment>,
    records: u32,
    /// The bytes in the file's last, partial page. Direct writes are of whole pages, so the next repeats them.
    tail: Vec<u8>,
}

impl Appender {
    pub fn new(purpose: SpaceUse) -> Self {
        Self { open: None, purpose }
    }

    pub fn is_writing(&self, segment: &Segment) -> bool {
        self.open.as_ref().is_some_and(|open| open.segment.number == segment.number)
    }

    /// Appends one record for each item, at most `batch_records`. `fill` sets all but the checksum.
    pub fn append<T>(
        &mut self,
        files: &Arc<Files>,
        record_bytes: usize,
        table_bytes: u64,
        items: &[T],
        mut fill: impl FnMut(&T, &mut [u8]),
    ) -> Result<Appended> {
        assert!(items.len() <= batch_records(record_bytes));
        let most = files.segment_bytes(table_bytes) / record_bytes as u64;
        self.open.take_if(|open| {
            u64::from(open.records) >= most
                || u64::from(open.records) + items.len() as u64 > most + most / 2
                || open.records + items.len() as u32 > MAX_RECORDS
                || open.segment.is_poisoned()
        });
        let Open { segment, records, tail } = match &mut self.open {
            Some(open) => open,
            none => none.insert(Open {
                segment: Segment::create(files, record_bytes)?,
                records: 0,
                tail: Vec::new(),
            }),
        };
        // Opened each time, since a store may have more tables than the process may have descriptors.
        let file = files.disk.open(&segment.name(), OpenMode::Amend { direct: true });
        let file = file.map_err(|cause| files.failed("write", &segment.name(), cause))?;
        let run = *records..*records + items.len() as u32;
        let start = u64::from(run.start) * record_bytes as u64 - tail.len() as u64;
        let end = tail.len() + items.len() * record_bytes;
        let permit = files.reserve.permit(self.purpose, start + end as u64, (end - tail.len()) as u64);
        let permit = permit.map_err(|cause| files.failed("write", &segment.name(), cause))?;
        files.with_buffer(|buffer| {
            buffer[..tail.len()].copy_from_slice(tail);
            let targets = buffer[tail.len()..end].chunks_exact_mut(record_bytes);
            for ((target, item), record) in targets.zip(items).zip(run.clone()) {
                let (content, checksum) = target.split_at_mut(record_bytes - CHECKSUM_BYTES);
                fill(item, content);
                checksum.copy_from_slice(&segment.checksum(record, content));
            }
            buffer[end..end.next_multiple_of(PAGE)].fill(0);
            file.write_at(&buffer[..end.next_multiple_of(PAGE)], start).map_err(|cause| {
                match is_full(&cause) {
                    // Gives back the space of the part that was written.
                    true => _ = file.truncate(start + tail.len().next_multiple_of(PAGE) as u64),
                    false => segment.poison(),
                }
                files.failed("write", &segment.name(), cause)
            })?;
            *tail = buffer[end - end % PAGE..end].into();
            Ok(())
        })?;
        permit.succeeded();
        segment.grow_to(run.end);
        *records = run.end;
        files.written_bytes.fetch_add((items.len() * record_bytes) as u64, Relaxed);
        Ok(Appended { segment: segment.clone(), records: run })
    }
}

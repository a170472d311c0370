//! Copying records that several checkpoints share, so that they share the copies too.

use std::collections::BTreeMap;
use std::sync::Arc;

use recore_common::Result;
use roaring::RoaringBitmap;

use super::{Appended, Appender, Segment, SegmentMeta};
use crate::storage::{Files, SpaceUse};

/// Writes new segments for a number of sets, each of which has some of the records.
pub struct SharedAppender {
    appender: Appender,
    written: BTreeMap<u32, Written>,
}

struct Written {
    segment: Arc<Segment>,
    records: u32,
    /// By set.
    live: Vec<RoaringBitmap>,
}

impl SharedAppender {
    pub fn new(purpose: SpaceUse) -> Self {
        Self { appender: Appender::new(purpose), written: BTreeMap::new() }
    }

    /// As `Appender::append`. Layout `n`, of `sets`, has the record at `at` if `has(n, at)`.
    pub fn append(
        &mut self,
        files: &Arc<Files>,
        (record_bytes, table_bytes): (usize, u64),
        contents: &[&[u8]],
        sets: usize,
        has: impl Fn(usize, usize) -> bool,
    ) -> Result<Appended> {
        let fill = |old: &&[u8], new: &mut [u8]| new.copy_from_slice(old);
        let run = self.appender.append(files, record_bytes, table_bytes, contents, fill)?;
        let written = self.written.entry(run.segment.number).or_insert_with(|| Written {
            segment: run.segment.clone(),
            records: 0,
            live: vec![RoaringBitmap::new(); sets],
        });
        written.records = run.records.end;
        for (set, live) in written.live.iter_mut().enumerate() {
            live.extend(run.records.clone().zip(0..).filter(|it| has(set, it.1)).map(|it| it.0));
        }
        Ok(run)
    }

    /// Of all that it has written.
    pub fn records(&self) -> u64 {
        self.written.values().map(|it| u64::from(it.records)).sum()
    }

    /// Makes its segments last. No more may be appended.
    pub fn seal(&self) -> Result<()> {
        self.written.values().try_for_each(|it| it.segment.seal(it.records))
    }

    /// The new segments of one set.
    pub fn segments(&self, set: usize) -> impl Iterator<Item = SegmentMeta> {
        let meta = move |Written { segment, records, live }: &Written| {
            let dead = RoaringBitmap::from_iter(0..*records) - &live[set];
            SegmentMeta { segment: segment.clone(), records: *records, dead, dead_at_checkpoint: None }
        };
        self.written.values().filter(move |it| !it.live[set].is_empty()).map(meta)
    }
}

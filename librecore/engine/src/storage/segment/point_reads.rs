//! Reading many single records, of any segments.
//!
//! A bypass may only succeed. Whatever it fails on is read through the file system, which alone can report damage.

use std::sync::Arc;

use recore_common::Result;

use super::Segment;
use crate::storage::{Bypass, DaxMapping, Extents, Files, ReadRequest, Reads};

/// A record that has been written, and its row's key.
pub struct PointRead {
    pub segment: Arc<Segment>,
    pub record: u32,
    pub key: u64,
}

impl PointRead {
    fn intact<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        self.segment.intact(self.record, bytes).filter(|content| content.starts_with(&self.key.to_le_bytes()))
    }

    fn end(&self) -> u64 {
        self.segment.offset(self.record + 1)
    }

    /// Unchecked.
    fn copy_mapped(&self, target: &mut [u8]) -> Option<()> {
        let (segment, offset) = (&self.segment, self.segment.offset(self.record));
        if let Some(mapping) = segment.mapping.load().as_ref().filter(|it| self.end() <= it.len()) {
            return mapping.copy_to(target, offset);
        }
        let file = segment.request(self.record).ok()?.file;
        let mapping = Arc::new(DaxMapping::new(file.descriptor()?, segment.written_bytes())?);
        segment.mapping.store(Some(mapping.clone()));
        mapping.copy_to(target, offset)
    }

    fn on_device(&self, request: &ReadRequest) -> Option<u64> {
        let (segment, (offset, len)) = (&self.segment, request.widened());
        if let Some((extents, _)) = segment.extents.load().as_deref().filter(|it| self.end() <= it.1) {
            return extents.locate(offset, len);
        }
        let (written, extents) = (segment.written_bytes(), Extents::of(request.file.descriptor()?).ok()?);
        let found = extents.locate(offset, len);
        segment.extents.store(Some(Arc::new((extents, written))));
        found
    }
}

/// Copies each record, checked and without its checksum, to its target. Runs `meanwhile` as the disk works.
pub fn read_points(
    files: &Files,
    reads: &[PointRead],
    targets: &mut [&mut [u8]],
    meanwhile: impl FnOnce(),
) -> Result<()> {
    let longest = reads.iter().map(|it| it.segment.record_bytes).max().unwrap_or(0);
    let left = match files.bypass.get() {
        None => return read_files(files, reads, (reads.len(), |at| at), longest, targets, meanwhile),
        Some(Bypass::Dax) => {
            meanwhile();
            read_mapped(reads, longest, targets)
        }
        Some(Bypass::Nvme(passthrough)) => read_device(passthrough, reads, longest, targets, meanwhile)?,
    };
    // The blocks may have moved, and a mapping that has faulted is all zeros.
    for PointRead { segment, .. } in left.iter().map(|&at| &reads[at]) {
        segment.extents.store(None);
        segment.mapping.store(None);
    }
    read_files(files, reads, (left.len(), |at| left[at]), longest, targets, || {})
}

fn read_files(
    files: &Files,
    reads: &[PointRead],
    (count, position): (usize, impl Fn(usize) -> usize + Sync),
    longest: usize,
    targets: &mut [&mut [u8]],
    meanwhile: impl FnOnce(),
) -> Result<()> {
    let request = |at| reads[position(at)].segment.request(reads[position(at)].record);
    files.reads.run(count, longest, request, meanwhile, |at, bytes| {
        let PointRead { segment, record, key } = &reads[position(at)];
        let bytes = bytes.map_err(|cause| segment.read_failed(cause)).inspect_err(|_| segment.poison())?;
        let content = segment.content(*record, bytes)?;
        if !content.starts_with(&key.to_le_bytes()) {
            return Err(segment.damaged("has changed since it was opened"));
        }
        targets[position(at)].copy_from_slice(content);
        Ok(())
    })
}

/// Gives the positions that it has failed on.
fn read_mapped(reads: &[PointRead], longest: usize, targets: &mut [&mut [u8]]) -> Vec<usize> {
    let mut buffer = vec![0; longest];
    let mut read = |at: usize| {
        let bytes = &mut buffer[..reads[at].segment.record_bytes];
        reads[at].copy_mapped(bytes)?;
        reads[at].intact(bytes).map(|content| targets[at].copy_from_slice(content))
    };
    (0..reads.len()).filter(|&at| read(at).is_none()).collect()
}

/// Likewise.
fn read_device(
    passthrough: &Reads,
    reads: &[PointRead],
    longest: usize,
    targets: &mut [&mut [u8]],
    meanwhile: impl FnOnce(),
) -> Result<Vec<usize>> {
    let mut left = Vec::new();
    let request = |at: usize| {
        let request = reads[at].segment.request(reads[at].record)?;
        let on_device = reads[at].on_device(&request);
        Ok((request, on_device))
    };
    passthrough.run_located(reads.len(), longest, request, meanwhile, |at, bytes| {
        let note = |cause| {
            passthrough.note(format!("an NVMe command failed ({cause}), so the file system was asked"))
        };
        match bytes.map_err(note).ok().and_then(|bytes| reads[at].intact(bytes)) {
            Some(content) => targets[at].copy_from_slice(content),
            None => left.push(at),
        }
        Ok(())
    })?;
    Ok(left)
}

//! A file of records of one size, each ending in its checksum.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;
use recore_common::{Error, Result, Status, random};
use roaring::RoaringBitmap;
use rustix::process::{Resource, getrlimit};

use crate::schema::{Address, CHECKSUM_BYTES};
use crate::storage::{
    DaxMapping, Extents, File, Files, Numbered, OpenMode, ReadRequest, SegmentId, batch_records,
};
use crate::util::PAGE;

/// The most that a manifest takes for a segment besides its bitmap, with a share of its table's settings.
const ENTRY_BYTES: u64 = 512;

/// Segments of all stores that keep their file open.
static KEPT_OPEN: AtomicU64 = AtomicU64::new(0);

pub struct Segment {
    pub(in crate::storage) files: Arc<Files>,
    pub(in crate::storage) number: u32,
    /// Goes into each checksum, so that no other file passes for this one.
    pub(in crate::storage) salt: u32,
    pub(in crate::storage) record_bytes: usize,
    records: AtomicU32,
    is_sealed: AtomicBool,
    reader: OnceLock<Arc<dyn File>>,
    /// For a `Bypass`. The extents come with the bytes that the file had when they were listed.
    pub(super) mapping: ArcSwapOption<DaxMapping>,
    pub(super) extents: ArcSwapOption<(Extents, u64)>,
}

impl Segment {
    fn new(files: &Arc<Files>, number: u32, salt: u32, record_bytes: usize, is_sealed: bool) -> Arc<Self> {
        files.reserve.entry_bytes.fetch_add(ENTRY_BYTES, Relaxed);
        files.retain((number, salt));
        let (files, is_sealed) = (files.clone(), is_sealed.into());
        let (records, reader, mapping, extents) = Default::default();
        Arc::new(Self { files, number, salt, record_bytes, records, is_sealed, reader, mapping, extents })
    }

    pub fn sealed(
        files: &Arc<Files>,
        number: u32,
        salt: u32,
        record_bytes: usize,
        records: u32,
    ) -> Arc<Self> {
        let segment = Self::new(files, number, salt, record_bytes, true);
        segment.grow_to(records);
        segment
    }

    pub(super) fn grow_to(&self, records: u32) {
        let more = records / 8 - self.records.swap(records, Relaxed) / 8;
        self.files.reserve.entry_bytes.fetch_add(more.into(), Relaxed);
        self.files.set_size(self.id(), self.offset(records));
    }

    pub(super) fn create(files: &Arc<Files>, record_bytes: usize) -> Result<Arc<Self>> {
        let segment = Self::new(files, files.take_number()?, random() as u32, record_bytes, false);
        let file = files.disk.open(&segment.name(), OpenMode::Create);
        file.map_err(|cause| files.failed("write", &segment.name(), cause)).map(|_| segment)
    }

    pub fn name(&self) -> String {
        Numbered::Segment(self.number).name()
    }

    pub fn damaged(&self, fault: impl std::fmt::Display) -> Error {
        self.files.damaged(&self.name(), fault)
    }

    pub fn id(&self) -> SegmentId {
        (self.number, self.salt)
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn record_bytes(&self) -> usize {
        self.record_bytes
    }

    /// Whether a write, sync or read has failed, so that the disk may lack what was written. Then no checkpoint
    /// may name it.
    pub fn is_poisoned(&self) -> bool {
        self.files.is_poisoned(self.id())
    }

    pub fn poison(&self) {
        self.files.poison(self.id());
    }

    pub(super) fn offset(&self, record: u32) -> u64 {
        u64::from(record) * self.record_bytes as u64
    }

    /// The bytes of the records that have been written.
    pub(super) fn written_bytes(&self) -> u64 {
        self.offset(self.records.load(Relaxed))
    }

    /// The offsets of the whole pages that hold these records.
    pub(super) fn pages_of(&self, records: Range<u32>) -> Range<u64> {
        let page = PAGE as u64;
        self.offset(records.start) / page * page..self.offset(records.end).next_multiple_of(page)
    }

    /// Makes the file exactly `records` long, and lasting. No more may be appended.
    pub fn seal(&self, records: u32) -> Result<()> {
        if self.is_poisoned() {
            return Err(self.files.failed(
                "trust",
                &self.name(),
                std::io::Error::other("the disk has failed on it"),
            ));
        }
        if !self.is_sealed.load(Relaxed) {
            let seal = || {
                let file = self.files.disk.open(&self.name(), OpenMode::Amend { direct: false })?;
                file.truncate(self.offset(records))?;
                file.sync().inspect_err(|_| self.poison())
            };
            seal().map_err(|cause| self.files.failed("sync", &self.name(), cause))?;
            self.is_sealed.store(true, Relaxed);
        }
        Ok(())
    }

    pub(super) fn open(&self) -> Result<Arc<dyn File>> {
        self.files
            .disk
            .open(&self.name(), OpenMode::Read { direct: true })
            .map_err(|cause| self.read_failed(cause))
    }

    /// Stays open unless segments already hold a quarter of the descriptors that the process may have.
    fn reader(&self) -> Result<Arc<dyn File>> {
        if let Some(file) = self.reader.get() {
            return Ok(file.clone());
        }
        let (file, limit) = (self.open()?, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4);
        if KEPT_OPEN.load(Relaxed) < limit && self.reader.set(file.clone()).is_ok() {
            KEPT_OPEN.fetch_add(1, Relaxed);
        }
        Ok(file)
    }

    /// Also looks whether the file has gone, or changed its size, behind the store's back.
    pub fn needs_rewriting(&self, records: u32) -> bool {
        let is_wrong = |size: u64| {
            size < self.offset(records) || size > self.offset(records) && self.is_sealed.load(Relaxed)
        };
        if self.size().map_or_else(|cause| matches!(cause, Error { status: Status::Damaged, .. }), is_wrong) {
            self.poison();
        }
        self.is_poisoned()
    }

    fn size(&self) -> Result<u64> {
        let size =
            self.files.disk.open(&self.name(), OpenMode::Read { direct: false }).and_then(|file| file.size());
        size.map_err(|cause| self.read_failed(cause))
    }

    pub fn check_size(&self, records: u32) -> Result<()> {
        let size = self.size()?;
        match self.offset(records) {
            needed if size < needed => {
                Err(self.damaged(format!("is cut short: it has {size} of {needed} bytes")))
            }
            needed if size > needed => {
                Err(self
                    .damaged(format!("is damaged, or from another store: it has {size} bytes, not {needed}")))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn checksum(&self, record: u32, content: &[u8]) -> [u8; CHECKSUM_BYTES] {
        (crc32c::crc32c(content) ^ self.salt.wrapping_add(record)).to_le_bytes()
    }

    /// The record without its checksum, if that is right. `bytes` start with it, and may be too few.
    #[inline]
    pub(super) fn intact<'a>(&self, record: u32, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let (content, checksum) = bytes.get(..self.record_bytes)?.split_last_chunk()?;
        (*checksum == self.checksum(record, content)).then_some(content)
    }

    /// As `intact`, for bytes that the file system gave: if they are wrong, the segment is damaged.
    pub fn content<'a>(&self, record: u32, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let fault = match self.intact(record, bytes) {
            Some(content) => return Ok(content),
            None if bytes.len() >= self.record_bytes => format!(
                "is damaged, or from another store: the record at byte {} has the wrong checksum",
                self.offset(record)
            ),
            None => format!("is cut short before byte {}", self.offset(record + 1)),
        };
        self.poison();
        Err(self.damaged(fault))
    }

    /// Gives `body` the bytes of a batch of records, unchecked. They are too few if the file is cut short.
    pub(super) fn read_span<R>(&self, batch: Range<u32>, body: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        let Range { start, end } = self.pages_of(batch.clone());
        self.files.with_buffer(|buffer| {
            let filled = self.open()?.read_at(&mut buffer[..(end - start) as usize], start);
            let filled = filled.inspect_err(|_| self.poison()).map_err(|cause| self.read_failed(cause))?;
            let [first, last] =
                [batch.start, batch.end].map(|it| filled.min((self.offset(it) - start) as usize));
            body(&buffer[first..last])
        })
    }

    /// For reading one record among others of any segments.
    pub(super) fn request(&self, record: u32) -> Result<ReadRequest> {
        Ok(ReadRequest { file: self.reader()?, offset: self.offset(record), len: self.record_bytes })
    }

    pub fn read_failed(&self, cause: std::io::Error) -> Error {
        self.files.failed("read", &self.name(), cause)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        KEPT_OPEN.fetch_sub(self.reader.get().is_some().into(), Relaxed);
        let entry_bytes = ENTRY_BYTES + u64::from(*self.records.get_mut() / 8);
        self.files.reserve.entry_bytes.fetch_sub(entry_bytes, Relaxed);
        self.files.release(self.id());
    }
}

/// Records that were appended together.
pub struct Appended {
    pub segment: Arc<Segment>,
    pub records: Range<u32>,
}

impl Appended {
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.records.clone().map(|record| Address::new(self.segment.number, record))
    }
}

/// Some of a segment's records, to be read in order.
pub struct Selection {
    pub segment: Arc<Segment>,
    pub records: RoaringBitmap,
}

impl Selection {
    /// Spans that each fit a buffer, and start and end with a selected record.
    pub fn batches(&self) -> impl Iterator<Item = Range<u32>> {
        let (most, mut next) = (batch_records(self.segment.record_bytes) as u32, 0);
        std::iter::from_fn(move || {
            let first = self.records.range(next..).next()?;
            next = self.records.range(first..first + most).next_back()? + 1;
            Some(first..next)
        })
    }

    /// Gives `body` the batch's selected records, checked, each with its address.
    pub fn read<R>(
        &self,
        batch: Range<u32>,
        body: impl FnOnce(&[(Address, &[u8])]) -> Result<R>,
    ) -> Result<R> {
        let segment = &*self.segment;
        segment.read_span(batch.clone(), |bytes| {
            let mut records = Vec::with_capacity(batch.len());
            for record in self.records.range(batch.clone()) {
                let bytes = bytes.get(segment.offset(record - batch.start) as usize..).unwrap_or_default();
                records.push((Address::new(segment.number, record), segment.content(record, bytes)?));
            }
            body(&records)
        })
    }

    /// `read`, for each batch in turn.
    pub fn read_all(&self, mut body: impl FnMut(&[(Address, &[u8])]) -> Result<()>) -> Result<()> {
        self.batches().try_for_each(|batch| self.read(batch, &mut body))
    }
}

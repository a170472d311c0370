//! The requests that a member has voted for, in files, so that after a crash it can still apply what the others have.
//!
//! A file holds one mutation at a time, and is reused, so its pages stay in the kernel's cache.
//! `docs/internals/format.md` gives the bytes.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;

use bytemuck::{Pod, Zeroable};
use recore_common::{Error, Result, error};
use recore_transfer::{Frame, MAX_FRAME_BYTES};
use serde::{Deserialize, Serialize};

use crate::server::request::{Body, MutationRequest, RequestBudget};
use crate::wire::{Header, join_body, split_body};

/// A file that has grown past this is emptied after use.
const KEPT_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct FileHeader {
    /// Zero until the mutation has one.
    lsn: u64,
    /// Of what follows. Zero while the file is free.
    bytes: u64,
    checksum: u64,
}

const HEADER_BYTES: u64 = size_of::<FileHeader>() as u64;

/// What a request's frames do not say.
#[derive(Serialize, Deserialize)]
struct Envelope {
    epoch: u64,
    map_epoch: Option<u64>,
    client: u64,
    session: u64,
    frames: Vec<usize>,
}

pub struct Intents {
    directory: PathBuf,
    /// Whether a mutation must outlast a power loss before its LSN is accepted.
    syncs: bool,
    /// Those that are free, and how many there are in all.
    files: Mutex<(Vec<File>, usize)>,
}

pub struct Intent {
    file: File,
    bytes: u64,
}

/// One that was pending when the server stopped.
pub struct Recovered {
    pub intent: Intent,
    pub requests: Vec<MutationRequest>,
    pub lsn: Option<u64>,
}

impl Intents {
    pub fn new(directory: PathBuf, syncs: bool) -> Self {
        Self { directory, syncs, files: Mutex::default() }
    }

    fn failed(&self, cause: io::Error) -> Error {
        error!(Disk, "cannot keep the call in {}: {cause}", self.directory.display())
    }

    fn open(&self, number: usize, creates: bool) -> io::Result<File> {
        let path = self.directory.join(format!("{number}.intent"));
        OpenOptions::new().read(true).write(true).create(creates).truncate(false).open(path)
    }

    /// It comes before any `write`. One that was cut short was never voted for, and is left out.
    pub fn recover(&self) -> Result<Vec<Recovered>> {
        let ((free, count), mut recovered) = (&mut *self.files.lock().unwrap(), Vec::new());
        loop {
            let file = match self.open(*count, false) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(recovered),
                file => file.map_err(|cause| self.failed(cause))?,
            };
            *count += 1;
            match read(&file) {
                Some((FileHeader { lsn, bytes, .. }, requests)) => recovered.push(Recovered {
                    intent: Intent { file, bytes },
                    requests,
                    lsn: (lsn > 0).then_some(lsn),
                }),
                None => free.push(file),
            }
        }
    }

    fn take(&self) -> io::Result<File> {
        let (free, count) = &mut *self.files.lock().unwrap();
        if let Some(file) = free.pop() {
            return Ok(file);
        }
        let file = self.open(*count, true)?;
        if self.syncs {
            File::open(&self.directory)?.sync_all()?;
        }
        *count += 1;
        Ok(file)
    }

    pub fn write(&self, requests: &[MutationRequest]) -> Result<Intent> {
        let bodies = requests.iter().map(|it| it.body.frames()).collect::<Result<Vec<_>>>()?;
        let envelope = |(it, frames): (&MutationRequest, &&[Frame])| {
            let MutationRequest { epoch, map_epoch, client, session, .. } = *it;
            Envelope { epoch, map_epoch, client, session, frames: frames.iter().map(|it| it.len()).collect() }
        };
        let first = join_body(&Vec::from_iter(requests.iter().zip(&bodies).map(envelope)), &[]);
        let mut pieces =
            [&first[..]].into_iter().chain(bodies.iter().copied().flatten().map(|frame| &frame[..]));
        let (file, mut bytes, mut checksum) = (self.take().map_err(|cause| self.failed(cause))?, 0, 0);
        let written = pieces.try_for_each(|piece| {
            file.write_all_at(piece, HEADER_BYTES + bytes)?;
            (bytes, checksum) = (bytes + piece.len() as u64, crc32c::crc32c_append(checksum, piece));
            Ok(())
        });
        let header = FileHeader { lsn: 0, bytes, checksum: checksum.into() };
        let written = written.and_then(|()| file.write_all_at(bytemuck::bytes_of(&header), 0));
        let intent = Intent { file, bytes };
        match written {
            Ok(()) => Ok(intent),
            Err(cause) => {
                self.free(intent);
                Err(self.failed(cause))
            }
        }
    }

    pub fn set_lsn(&self, intent: &Intent, lsn: u64) -> Result<()> {
        let written = intent.file.write_all_at(&lsn.to_le_bytes(), 0);
        written
            .and_then(|()| if self.syncs { intent.file.sync_data() } else { Ok(()) })
            .map_err(|cause| self.failed(cause))
    }

    /// If that fails, the mutation comes back after a restart, and the next map discards it.
    pub fn free(&self, Intent { file, bytes }: Intent) {
        _ = match bytes > KEPT_BYTES {
            true => file.set_len(0),
            false => file.write_all_at(bytemuck::bytes_of(&FileHeader::default()), 0),
        };
        self.files.lock().unwrap().0.push(file);
    }
}

fn read(file: &File) -> Option<(FileHeader, Vec<MutationRequest>)> {
    let mut header = FileHeader::default();
    file.read_exact_at(bytemuck::bytes_of_mut(&mut header), 0).ok()?;
    let mut bytes = vec![0; header.bytes.min(file.metadata().ok()?.len()) as usize];
    file.read_exact_at(&mut bytes, HEADER_BYTES)
        .ok()
        .filter(|()| header.checksum == u64::from(crc32c::crc32c(&bytes)))?;
    let ((envelopes, mut rest), budget): ((Vec<Envelope>, _), _) =
        (split_body(&bytes).ok()?, RequestBudget::new(u64::MAX));
    let request = |Envelope { epoch, map_epoch, client, session, frames }| {
        let (mut body, mut last) = (Body::new(&budget), None);
        for length in frames {
            let bytes = rest.split_off(..length).filter(|it| it.len() <= MAX_FRAME_BYTES)?;
            last = Some(Header::parse(bytes).ok()?);
            let mut frame = Frame::new(length).ok()?;
            frame.copy_from_slice(bytes);
            body.push(frame);
        }
        let (kind, Header { sequence, attempt, .. }) = last?;
        Some(MutationRequest { epoch, map_epoch, client, session, sequence, attempt, kind, body })
    };
    let requests: Vec<_> = envelopes.into_iter().map(request).collect::<Option<_>>()?;
    (!requests.is_empty()).then_some((header, requests))
}

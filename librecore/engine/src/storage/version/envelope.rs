//! What catalogs and manifests are wrapped in: a mark, a version, JSON, attached bytes and a checksum.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use recore_common::{Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::storage::{Files, Flip, OpenMode, SpaceUse, find_flip};
use crate::util::try_with_capacity;

/// The version of the stored format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 2;

const MARK: [u8; 8] = *b"\x89recore\n";
const HEADER_BYTES: usize = 32;
const CHECKSUM: Range<usize> = 12..16;

pub struct Opened<T> {
    pub body: T,
    pub attached: Vec<u8>,
    pub digest: Digest,
    /// If one bit had flipped: the offset of its byte, and what that should be.
    pub correction: Option<(u64, u8)>,
}

#[derive(Clone, Copy)]
pub struct Digest {
    pub checksum: u32,
    pub file_bytes: u64,
}

/// A file's bytes, and their checksum.
pub fn encode_envelope(body: &impl Serialize, attached: &[u8]) -> (Vec<u8>, u32) {
    let json = serde_json::to_vec(body).expect("it has only text keys");
    let lengths = [json.len(), attached.len()].map(|length| (length as u64).to_le_bytes());
    let mut bytes =
        [&MARK[..], &FORMAT_VERSION.to_le_bytes(), &[0; 4], lengths.as_flattened(), &json, attached].concat();
    let checksum = crc32c::crc32c(&bytes);
    bytes[CHECKSUM].copy_from_slice(&checksum.to_le_bytes());
    (bytes, checksum)
}

/// Writes and syncs the file, with the reserve's space for that purpose if it needs it.
pub fn write(files: &Files, purpose: SpaceUse, name: &str, bytes: &[u8]) -> Result<()> {
    files.reserve.retry(purpose, bytes.len() as u64, || files.write_synced(name, bytes))
}

struct Header {
    mark: u64,
    version: u32,
    checksum: u32,
    json_bytes: u64,
    file_bytes: u128,
}

impl Header {
    fn parse(bytes: &[u8]) -> Self {
        let [mark, _, json_bytes, attached]: [u64; 4] = bytemuck::pod_read_unaligned(&bytes[..HEADER_BYTES]);
        let [version, checksum]: [u32; 2] = bytemuck::pod_read_unaligned(&bytes[8..16]);
        let file_bytes = HEADER_BYTES as u128 + u128::from(json_bytes) + u128::from(attached);
        Self { mark, version, checksum, json_bytes, file_bytes }
    }

    /// Fails unless it is that of a file of this size, or would be but for that many flipped bits.
    fn check(&self, files: &Files, name: &str, size: u64, flips: u32) -> Result<()> {
        let Self { version, file_bytes, .. } = *self;
        if (self.mark ^ u64::from_le_bytes(MARK)).count_ones() > flips || version == 0 && flips == 0 {
            return Err(files.damaged(name, "is damaged, or is not recore's: it starts with the wrong bytes"));
        }
        let is_its_size = file_bytes.abs_diff(size.into()).count_ones() <= flips;
        if version > FORMAT_VERSION && (flips == 0 || !is_its_size) {
            bail!(
                NewerFormat,
                "{} has format version {version}, but this release reads only up to {FORMAT_VERSION}; upgrade recore",
                files.disk.path().join(name).display()
            );
        }
        if !is_its_size {
            let fault = format!("is cut short or damaged: it has {size} bytes, not {file_bytes}");
            return Err(files.damaged(name, fault));
        }
        Ok(())
    }
}

/// One flipped bit is corrected. Worse damage that passed for one would still have to parse.
pub fn read<T: DeserializeOwned>(files: &Files, name: &str) -> Result<Opened<T>> {
    let failed = |cause| files.failed("read", name, cause);
    let file = files.disk.open(name, OpenMode::Read { direct: false }).map_err(failed)?;
    let (mut first, mut size) = ([0; HEADER_BYTES], file.size().map_err(failed)?);
    if file.read_at(&mut first, 0).map_err(failed)? < HEADER_BYTES || size < HEADER_BYTES as u64 {
        return Err(files.damaged(name, "is cut short"));
    }
    let stated = u64::try_from(Header::parse(&first).file_bytes).unwrap_or(u64::MAX);
    // One flipped bit in a length leaves a difference that is a power of two.
    if files.is_salvaging.load(Relaxed) && stated < size && !(size - stated).is_power_of_two() {
        size = stated;
    }
    Header::parse(&first).check(files, name, size, 1)?;
    let mut bytes = try_with_capacity(size as usize)?;
    bytes.resize(size as usize, 0);
    file.read_at(&mut bytes, 0).map_err(failed)?;
    let checked = correct(&mut bytes);
    let header = Header::parse(&bytes);
    header.check(files, name, size, 0)?;
    let flipped = checked.ok_or_else(|| files.damaged(name, "is damaged: its checksum is wrong"))?;
    let correction = flipped.map(|at| (at as u64, bytes[at]));
    if correction.is_some() {
        files.corrected.lock().unwrap().insert(name.into());
    }
    let attached = bytes.split_off(HEADER_BYTES + header.json_bytes as usize);
    let body = serde_json::from_slice(&bytes[HEADER_BYTES..])
        .map_err(|cause| files.damaged(name, format!("is malformed: {cause}")))?;
    Ok(Opened { body, attached, digest: Digest { checksum: header.checksum, file_bytes: size }, correction })
}

/// Gives the offset of the byte that it had to change, if any, or `None` if no one bit explains the checksum.
fn correct(bytes: &mut [u8]) -> Option<Option<usize>> {
    let metas = [&bytes[..CHECKSUM.start], &[0; 4], &bytes[CHECKSUM.end..]];
    let syndrome = metas.into_iter().fold(0, crc32c::crc32c_append) ^ Header::parse(bytes).checksum;
    if syndrome == 0 {
        return Some(None);
    }
    let (byte, mask) = match find_flip(bytes.len(), syndrome)? {
        Flip::Checksum => (CHECKSUM.start + syndrome.ilog2() as usize / 8, 1 << (syndrome.ilog2() % 8)),
        Flip::Data { byte, .. } if CHECKSUM.contains(&byte) => return None,
        Flip::Data { byte, mask } => (byte, mask),
    };
    bytes[byte] ^= mask;
    Some(Some(byte))
}

//! What catalogs and manifests are wrapped in: a mark, a version, JSON, attached bytes and a checksum.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Access, Files};
use crate::memory::with_room;
use crate::{Error, Result};

/// The version of the stored format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 2;

const MARK: [u8; 8] = *b"\x89recore\n";
const HEADER_BYTES: usize = 32;

pub struct Opened<T> {
    pub body: T,
    pub attached: Vec<u8>,
    pub checksum: u32,
}

/// Writes and syncs the file, and returns its checksum.
pub fn write(files: &Files, name: &str, body: &impl Serialize, attached: &[u8]) -> Result<u32> {
    let json = serde_json::to_vec(body).expect("it has only text keys");
    let lengths = [json.len(), attached.len()].map(|length| (length as u64).to_le_bytes());
    let mut bytes =
        [&MARK[..], &FORMAT_VERSION.to_le_bytes(), &[0; 4], lengths.as_flattened(), &json, attached].concat();
    let checksum = crc32c::crc32c(&bytes);
    bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    files.write_synced(name, &bytes).map(|()| checksum)
}

pub fn read<T: DeserializeOwned>(files: &Files, name: &str) -> Result<Opened<T>> {
    let failed = |cause| files.failed("read", name, cause);
    let file = files.disk.open(name, Access::Read { direct: false }).map_err(failed)?;
    let mut header = [0; HEADER_BYTES];
    if file.read_at(&mut header, 0).map_err(failed)? < HEADER_BYTES {
        return Err(files.damaged(name, "is cut short"));
    }
    let [version, checksum]: [u32; 2] = bytemuck::pod_read_unaligned(&header[8..16]);
    let [json_bytes, attached_bytes]: [u64; 2] = bytemuck::pod_read_unaligned(&header[16..]);
    if header[..8] != MARK || version == 0 {
        return Err(files.damaged(name, "is damaged, or is not recore's: it starts with the wrong bytes"));
    }
    if version > FORMAT_VERSION {
        return Err(Error::NewerFormat(format!(
            "{} has format version {version}, but this release reads only up to {FORMAT_VERSION}; upgrade recore",
            files.disk.path().join(name).display()
        )));
    }
    let size = file.size().map_err(failed)?;
    let stated = HEADER_BYTES as u128 + u128::from(json_bytes) + u128::from(attached_bytes);
    if stated != size.into() {
        return Err(
            files.damaged(name, format!("is cut short or damaged: it has {size} bytes, not {stated}"))
        );
    }
    let length = (json_bytes + attached_bytes) as usize;
    let mut bytes = with_room(length)?;
    bytes.resize(length, 0);
    file.read_at(&mut bytes, HEADER_BYTES as u64).map_err(failed)?;
    header[12..16].fill(0);
    if crc32c::crc32c_append(crc32c::crc32c(&header), &bytes) != checksum {
        return Err(files.damaged(name, "is damaged: its checksum is wrong"));
    }
    let attached = bytes.split_off(json_bytes as usize);
    let body = serde_json::from_slice(&bytes)
        .map_err(|cause| files.damaged(name, format!("is malformed: {cause}")))?;
    Ok(Opened { body, attached, checksum })
}

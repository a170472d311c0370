//! Records of checkpoints: JSON that says whose they are, and then each after a u64 mask of the checkpoints that have it.

use recore_common::Result;
use recore_engine::{RecordKind, SharedRecord};

use super::frame::{join_body, malformed, split_body};

pub struct Records<'a> {
    pub table: String,
    pub kind: RecordKind,
    /// They are equally long.
    pub records: Vec<SharedRecord<'a>>,
}

impl<'a> Records<'a> {
    pub fn encode(table: &str, kind: RecordKind, records: &[SharedRecord]) -> Vec<u8> {
        let mut body = join_body(&(table, kind, records.first().map_or(8, |it| it.1.len())), &[]);
        for (mask, content) in records {
            body.extend_from_slice(&mask.to_le_bytes());
            body.extend_from_slice(content);
        }
        body
    }

    pub fn parse(body: &'a [u8]) -> Result<Self> {
        let ((table, kind, bytes), rest): ((String, RecordKind, u32), _) = split_body(body)?;
        let records = rest.chunks_exact(8 + bytes as usize);
        if !(8..=1 << 20).contains(&bytes) || !records.remainder().is_empty() {
            return Err(malformed("length"));
        }
        let split = |record: &'a [u8]| (bytemuck::pod_read_unaligned(&record[..8]), &record[8..]);
        Ok(Self { table, kind, records: records.map(split).collect() })
    }
}

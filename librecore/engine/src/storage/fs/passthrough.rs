//! Proving that NVMe commands read what the file system reads.

use std::sync::Arc;

use recore_common::Result;

use super::nvme::{Namespace, refused};
use super::{Extents, File, ReadRequest, Reads};
use crate::util::{AlignedBuffer, PAGE};

/// Reads that go to the file's drive, once they have given the same first bytes of it as an ordinary read.
pub fn passthrough_under(file: Arc<dyn File>) -> Result<Reads> {
    let descriptor = file.descriptor().ok_or_else(|| refused("the store is not on a local disk"))?;
    let reads = Reads::through(Namespace::under(descriptor)?)
        .map_err(|cause| refused(format!("the system refuses io_uring ({cause})")))?;
    if file.alignment() == 1 {
        return Err(refused("the file system refuses O_DIRECT, so the disk may lack what was written"));
    }
    let len = file.size().map_err(refused)?.min(PAGE as u64) as usize;
    let request = || ReadRequest { file: file.clone(), offset: 0, len };
    let (extents, mut buffer) = (Extents::of(descriptor).map_err(refused)?, AlignedBuffer::new(PAGE)?);
    let expected = request().read(buffer.bytes()).map_err(refused)?;
    let on_device = |_| {
        let unknown = || refused("the file system does not keep its files in plain blocks");
        let offset = extents.locate(0, request().widened().1).ok_or_else(unknown)?;
        Ok((request(), Some(offset)))
    };
    reads.run_located(
        1,
        len,
        on_device,
        || {},
        |_, read| match read {
            Ok(bytes) if bytes == expected => Ok(()),
            Ok(_) => Err(refused("a file's blocks are not where its file system says")),
            Err(cause) => Err(refused(format!("a read command failed ({cause})"))),
        },
    )?;
    Ok(reads)
}

//! Reading an object in order, with the next parts on their way.

use std::collections::VecDeque;
use std::env;
use std::fs::File;
use std::io::{Seek, Write};

use bytes::{Buf, Bytes};
use object_store::{GetOptions, ObjectStore};
use recore_common::{Result, bail, error};
use tokio::task::JoinHandle;

use crate::location::{Location, PART_BYTES, PARTS_IN_FLIGHT};

pub struct Download {
    object: Location,
    size: u64,
    /// If there is one, every part is of that version of the object.
    version: Option<String>,
    /// The part that was last read from, and its offset.
    part: (Bytes, u64),
    /// Those that follow it.
    next: VecDeque<JoinHandle<object_store::Result<Bytes>>>,
}

impl Download {
    pub fn new(object: Location, size: u64, version: Option<String>) -> Self {
        Self { object, size, version, part: (Bytes::new(), 0), next: VecDeque::new() }
    }

    /// Some bytes from that offset on, which is within the object.
    pub fn read(&mut self, offset: u64) -> Result<Bytes> {
        let end = self.part.1 + self.part.0.len() as u64;
        if !(self.part.1..end).contains(&offset) {
            let is_next = (end..end + PART_BYTES as u64).contains(&offset);
            if !is_next {
                self.cancel();
            }
            self.fetch(if is_next { end } else { offset }).inspect_err(|_| self.cancel())?;
        }
        let mut bytes = self.part.0.clone();
        bytes.advance((offset - self.part.1) as usize);
        Ok(bytes)
    }

    fn fetch(&mut self, offset: u64) -> Result<()> {
        let Self { object, size, .. } = self;
        let starts = (offset..*size).step_by(PART_BYTES).take(PARTS_IN_FLIGHT);
        for start in starts.skip(self.next.len()) {
            let range = Some((start..(*size).min(start + PART_BYTES as u64)).into());
            let options = GetOptions { range, if_match: self.version.clone(), ..GetOptions::default() };
            let (store, path) = (object.store.clone(), object.path.clone());
            self.next.push_back(
                object.runtime.spawn(async move { store.get_opts(&path, options).await?.bytes().await }),
            );
        }
        let part = object.wait(self.next.pop_front().expect("the offset is within the object"))?;
        let part =
            part.unwrap_or_else(|panic| Err(panic.into())).map_err(|cause| object.failed("read", cause))?;
        if part.len() as u64 != (*size - offset).min(PART_BYTES as u64) {
            bail!(Damaged, "{} is cut short", object.url());
        }
        self.part = (part, offset);
        Ok(())
    }

    fn cancel(&mut self) {
        self.next.drain(..).for_each(|part| part.abort());
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// Gives `take` all of one version of the object, in order.
pub fn download<E: From<recore_common::Error>>(
    object: &Location,
    mut take: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let found = object.find()?.ok_or_else(|| error!(NotFound, "there is no object {}", object.url()))?;
    let mut download = Download::new(object.clone(), found.size, found.e_tag);
    (0..found.size).step_by(PART_BYTES).try_for_each(|offset| take(&download.read(offset)?))
}

/// Downloads it into a temporary file that has no name. `progress` gets the bytes as they come.
pub fn fetch(object: &Location, progress: impl Fn(u64)) -> Result<File> {
    let (url, directory) = (object.url(), env::temp_dir());
    let failed =
        |cause| error!(Disk, "cannot download {url} to {}: {cause}; set TMPDIR", directory.display());
    let mut file = tempfile::tempfile().map_err(failed)?;
    download(object, |bytes| file.write_all(bytes).map(|()| progress(bytes.len() as u64)).map_err(failed))?;
    file.rewind().map(|()| file).map_err(failed)
}

//! A copy in S3, as a store's directory.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Status, bail, error};
use recore_engine::{Disk, LocalDisk, RemoteDirectory, RemoteDisk, is_url};

use crate::download::Download;
use crate::head::{DATA, Head, Object};
use crate::location::Location;

struct Directory {
    place: Location,
    url: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    head: Option<Head>,
    /// Files are read one after another. The last one's stays, so that polling costs only the head's request.
    download: Option<(String, Download)>,
}

/// A store's directory, which may be an `s3://` URL. Then it can only be read.
pub fn disk(path: &Path) -> Result<Arc<dyn Disk>> {
    let Some(url) = path.to_str().filter(|_| is_url(path)) else { return Ok(LocalDisk::new(path)) };
    let place = Location::parse(url)?;
    Ok(RemoteDisk::of(Directory { url: place.url().into(), place, state: Mutex::default() }))
}

impl Directory {
    /// Reads the head anew, and gives the names of its files.
    fn refresh(&self) -> Result<Vec<String>> {
        let Some((head, _)) = Head::read(&self.place)? else {
            let is_object = self.place.size().is_ok_and(|size| size.is_some());
            let what = if is_object { ": that is one object, and a store's copy is a prefix" } else { "" };
            bail!(NotFound, "there is no store at {}{what}", self.url.display())
        };
        if !head.files.contains_key("catalog") {
            bail!(Damaged, "the head of {} lacks its catalog", self.url.display());
        }
        Ok(self.state.lock().unwrap().head.insert(head).files.keys().cloned().collect())
    }
}

impl State {
    fn object(&self, name: &str) -> Option<&Object> {
        self.head.as_ref()?.files.get(name)
    }
}

impl RemoteDirectory for Directory {
    fn path(&self) -> &Path {
        &self.url
    }

    fn names(&self) -> Result<Vec<String>> {
        self.refresh()
    }

    /// Opening the catalog moves to the newest copy.
    fn size(&self, name: &str) -> Result<Option<u64>> {
        if name == "catalog" {
            self.refresh()?;
        }
        Ok(self.state.lock().unwrap().object(name).map(|object| object.bytes))
    }

    fn read(&self, name: &str, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let gone = || {
            error!(
                Damaged,
                "{} lacks {name}: it was deleted, or later copies have replaced it",
                self.url.display()
            )
        };
        let state = &mut *self.state.lock().unwrap();
        let found = state.object(name).filter(|it| offset + buffer.len() as u64 <= it.bytes);
        let Object { key, bytes } = found.ok_or_else(gone)?.clone();
        let download = match state.download.take().filter(|it| it.0 == key) {
            Some((_, download)) => download,
            None => Download::new(self.place.join(&format!("{DATA}/{key}"))?, bytes, None),
        };
        let (_, download) = state.download.insert((key, download));
        while !buffer.is_empty() {
            let bytes = match download.read(offset) {
                Err(Error { status: Status::NotFound, .. }) => return Err(gone()),
                read => read?,
            };
            let filled = buffer.split_off_mut(..bytes.len().min(buffer.len())).expect("it is that long");
            filled.copy_from_slice(&bytes[..filled.len()]);
            offset += filled.len() as u64;
        }
        Ok(())
    }
}

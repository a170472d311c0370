//! Writing objects from start to end, with several parts on their way. An object appears only once it is whole.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use object_store::{MultipartUpload, ObjectStoreExt};
use recore_common::{Error, Result};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::errors::convert;
use crate::location::{Location, PART_BYTES, PARTS_IN_FLIGHT};

/// An object has at most 10,000 parts, and its size is not known. So they double after each so many.
const PARTS_OF_A_SIZE: usize = 1000;

/// How long a failed upload may take to free its parts.
const ABORT_TIMEOUT: Duration = Duration::from_secs(2);

/// Uploads that share one bound on the parts in flight.
pub struct Uploads {
    permits: Arc<Semaphore>,
    /// The first.
    failure: Arc<OnceLock<Error>>,
    /// They end the objects whose parts have all been sent.
    endings: JoinSet<()>,
}

struct Upload<'a> {
    all: &'a mut Uploads,
    object: &'a Location,
    buffer: Vec<u8>,
    /// An object of one part needs none.
    multipart: Option<Box<dyn MultipartUpload>>,
    parts: JoinSet<()>,
}

impl Uploads {
    pub fn new() -> Self {
        Self {
            permits: Semaphore::new(PARTS_IN_FLIGHT).into(),
            failure: Arc::default(),
            endings: JoinSet::new(),
        }
    }

    /// Starts uploading what `write` gives. `size` is a hint.
    pub fn start<T>(
        &mut self,
        object: &Location,
        size: u64,
        write: impl FnOnce(&mut dyn Write) -> Result<T>,
    ) -> Result<T> {
        let buffer = Vec::with_capacity(size.min(PART_BYTES as u64) as usize);
        let mut upload = Upload { all: self, object, buffer, multipart: None, parts: JoinSet::new() };
        write(&mut upload).and_then(|written| upload.end().map(|()| written))
    }

    /// Waits until every object is there.
    pub fn finish(&mut self, place: &Location) -> Result<()> {
        place.wait(std::mem::take(&mut self.endings).join_all())?;
        self.check()
    }

    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Upload<'_> {
    fn part_bytes(&self) -> usize {
        PART_BYTES << (self.parts.len() / PARTS_OF_A_SIZE)
    }

    /// What notes a failure of this object's.
    fn on_failure(&self) -> impl Fn(object_store::Error) + Send + 'static {
        let (failure, action) = (self.all.failure.clone(), format!("write {}", self.object.url()));
        move |cause| _ = failure.set(convert(&action, cause))
    }

    /// Waits for room among the parts in flight.
    fn send(
        &mut self,
        request: impl Future<Output = object_store::Result<()>> + Send + 'static,
    ) -> Result<()> {
        let (permit, on_failure) =
            (self.object.wait(self.all.permits.clone().acquire_owned())?, self.on_failure());
        self.all.check()?;
        let send = async move {
            request.await.unwrap_or_else(on_failure);
            drop(permit);
        };
        self.parts.spawn_on(send, self.object.runtime.handle());
        Ok(())
    }

    fn send_part(&mut self) -> Result<()> {
        let Location { store, path, .. } = self.object;
        let multipart = match &mut self.multipart {
            Some(multipart) => multipart,
            none => none.insert(
                self.object.wait(store.put_multipart(path))?.map_err(|it| self.object.failed("write", it))?,
            ),
        };
        let request = multipart.put_part(std::mem::take(&mut self.buffer).into());
        self.send(request)
    }

    fn end(&mut self) -> Result<()> {
        if self.multipart.is_some() {
            self.send_part()?;
        } else {
            let (store, path, bytes) =
                (self.object.store.clone(), self.object.path.clone(), std::mem::take(&mut self.buffer));
            self.send(async move { store.put(&path, bytes.into()).await.map(drop) })?;
        }
        let (parts, multipart) = (std::mem::take(&mut self.parts), self.multipart.take());
        let (failure, on_failure) = (self.all.failure.clone(), self.on_failure());
        let end = async move {
            parts.join_all().await;
            let Some(mut multipart) = multipart else { return };
            if failure.get().is_some() || multipart.complete().await.map_err(on_failure).is_err() {
                _ = timeout(ABORT_TIMEOUT, multipart.abort()).await;
            }
        };
        self.all.endings.spawn_on(end, self.object.runtime.handle());
        Ok(())
    }
}

impl Write for Upload<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == self.part_bytes() && !bytes.is_empty() {
            self.send_part().map_err(io::Error::other)?;
            self.buffer.reserve_exact(self.part_bytes());
        }
        let taken = bytes.len().min(self.part_bytes() - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload<'_> {
    /// The parts of an object that was never ended would be paid for.
    fn drop(&mut self) {
        let Some(mut multipart) = self.multipart.take() else { return };
        let parts = std::mem::take(&mut self.parts);
        self.object.runtime.block_on(async {
            // A part that the server is still taking in can outlast the abort.
            _ = timeout(ABORT_TIMEOUT, parts.join_all()).await;
            _ = timeout(ABORT_TIMEOUT, multipart.abort()).await;
        });
    }
}

/// Makes the object from what `write` gives, in place of any other. The writer's errors hold an `Error`.
pub fn upload<T>(object: &Location, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    object.check_fits_a_file()?;
    let mut uploads = Uploads::new();
    let written = uploads.start(object, u64::MAX, write)?;
    uploads.finish(object).map(|()| written)
}

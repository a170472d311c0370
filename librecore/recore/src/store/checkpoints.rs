//! A store's checkpoints, in order with its calls.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use recore_common::trace::{Context, Layer, Span};
use recore_common::{Future, Result, error, interrupt, require};
use recore_engine::{
    Backend, Catalog, CheckpointInfo, CheckpointReader, Checkpoints, Label, LocalDisk, is_url,
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Store;
use crate::location;

/// The checkpoints in a directory.
#[derive(Serialize)]
pub struct CheckpointList {
    head: Option<u64>,
    checkpoints: Vec<CheckpointInfo>,
}

pub fn list_checkpoints(path: &str) -> Result<CheckpointList> {
    let catalog = CheckpointReader::list(location::disk(path.as_ref())?)?;
    let checkpoints = catalog.checkpoints.into_iter().map(CheckpointInfo::from).collect();
    Ok(CheckpointList { head: catalog.head, checkpoints })
}

/// From a caller's JSON object.
pub fn parse_label(json: &str) -> Result<Label> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Given {
        name: Option<String>,
        metadata: Option<Box<RawValue>>,
    }
    require!(json.trim_start().starts_with('{'), "label must be a JSON object");
    let given: Given =
        serde_json::from_str(json).map_err(|cause| error!(InvalidArgument, "bad label: {cause}"))?;
    Label::new(given.name.as_deref(), given.metadata.as_deref().map(RawValue::get))
}

impl Store {
    /// Returns once the snapshot has been taken. It holds the calls made before, and none after.
    pub fn start_checkpoint(&self, label: Label) -> Result<(Arc<Future>, CheckpointInfo)> {
        let span = Span::always(Layer::Binding, "checkpoint");
        self.enter()?.checkpoints()?.check_can_take()?;
        // A model's other weights have taken a step that was refused late, so they must not be saved unawares.
        self.backend.with_all_rows(|| {
            self.backend.check_refused().and_then(|()| self.take_snapshot(label, span.context()))
        })
    }

    fn take_snapshot(&self, label: Label, context: Option<Context>) -> Result<(Arc<Future>, CheckpointInfo)> {
        let ((begun, snapshot), backend) = (channel(), self.backend.clone());
        let future = self.checkpoints.submit(move || {
            Span::resume(context, Layer::Client, "queue")
                .around(|| backend.checkpoints()?.take(label, &mut |new| _ = begun.send(new)))
        })?;
        let checkpoint = loop {
            match snapshot.recv_timeout(interrupt::INTERVAL) {
                Ok(checkpoint) => break checkpoint,
                Err(RecvTimeoutError::Timeout) => self.check_interrupt()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(future.wait(Duration::MAX).expect_err("it never began, so it failed"));
                }
            }
        };
        // The background thread reports any failure, when it meets the same.
        let engine = self.engine.clone();
        self.checkpoints.submit(move || {
            _ = engine.map(|engine| engine.directory()?.compact_after_checkpoint());
            Ok(())
        })?;
        Ok((future, checkpoint.into()))
    }

    /// Those that are complete, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<CheckpointInfo>> {
        self.check_open()?;
        Ok(self.backend.checkpoints()?.catalog()?.checkpoints.into_iter().map(CheckpointInfo::from).collect())
    }

    pub fn current_checkpoint(&self) -> Result<Option<CheckpointInfo>> {
        self.check_open()?;
        Ok(self.backend.checkpoints().map_or(Ok(None), |it| it.current())?.map(CheckpointInfo::from))
    }

    /// Once the calls and checkpoints made so far have ended.
    pub fn drained(&self) -> Result<&dyn Checkpoints> {
        self.drain(&self.checkpoints)?;
        self.enter()?.checkpoints()
    }

    pub fn roll_back(&self, which: &str) -> Result<()> {
        let checkpoints = self.drained()?;
        self.backend.replacing_rows(|| checkpoints.roll_back(which))
    }

    pub fn compact(&self) -> Result<()> {
        let checkpoints = self.drained()?;
        self.backend.with_all_rows(|| checkpoints.compact())
    }

    pub fn drop_checkpoint(&self, which: &str) -> Result<()> {
        let checkpoints = self.drained()?;
        // Only dropping the head may take a checkpoint. Dropping another is how room is made for a cache's rows.
        let is_head = |it: Catalog| it.find(which).is_ok_and(|found| Some(found.id) == it.head);
        match !self.backend.caches().is_empty() && checkpoints.catalog().is_ok_and(is_head) {
            true => self.backend.with_all_rows(|| checkpoints.remove(which)),
            false => checkpoints.remove(which),
        }
    }

    pub fn copy_checkpoint(&self, which: Option<&str>, path: &str) -> Result<()> {
        require!(!path.is_empty(), "the path to copy to is empty");
        match self.drained()? {
            checkpoints if is_url(path) => location::upload_checkpoint(checkpoints.open(which)?, path),
            checkpoints => checkpoints.copy(which, LocalDisk::new(path)),
        }
    }
}

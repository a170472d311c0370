//! A store's checkpoints, in order with its calls.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use recore_common::trace::{Layer, Span};
use recore_common::{Future, Result, error, interrupt, require};
use recore_engine::{Checkpoint, CheckpointReader, Checkpoints, Label, LocalDisk};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::store::Store;

/// A checkpoint as callers see it.
#[derive(Serialize)]
pub struct Listed {
    id: u64,
    uid: String,
    name: Option<String>,
    time: f64,
    metadata: Option<Box<RawValue>>,
}

impl From<Checkpoint> for Listed {
    fn from(Checkpoint { id, uid, time, label: Label { name, metadata }, .. }: Checkpoint) -> Self {
        Self { id, uid, name, time, metadata }
    }
}

/// The checkpoints in a directory.
#[derive(Serialize)]
pub struct Listing {
    head: Option<u64>,
    checkpoints: Vec<Listed>,
}

pub fn list_at(path: &str) -> Result<Listing> {
    let catalog = CheckpointReader::list(LocalDisk::new(path))?;
    Ok(Listing {
        head: catalog.head,
        checkpoints: catalog.checkpoints.into_iter().map(Listed::from).collect(),
    })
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
    /// Returns once the checkpoint's instant has passed. It holds the calls made before, and none after.
    pub fn start_checkpoint(&self, label: Label) -> Result<(Arc<Future>, Listed)> {
        let span = Span::always(Layer::Binding, "checkpoint");
        self.enter()?.checkpoints()?.check_can_take()?;
        let ((begun, instant), backend) = (channel(), self.backend.clone());
        let context = span.context();
        let future = self.checkpoints.submit(move || {
            Span::resume(context, Layer::Client, "queue")
                .around(|| backend.checkpoints()?.take(label, &mut |new| _ = begun.send(new)))
        })?;
        let checkpoint = loop {
            match instant.recv_timeout(interrupt::INTERVAL) {
                Ok(checkpoint) => break checkpoint,
                Err(RecvTimeoutError::Timeout) => self.check_interrupt()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(future
                        .wait(Duration::MAX)
                        .expect_err("a checkpoint that succeeds has begun"));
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
    pub fn list_checkpoints(&self) -> Result<Vec<Listed>> {
        self.check_open()?;
        Ok(self.backend.checkpoints()?.catalog()?.checkpoints.into_iter().map(Listed::from).collect())
    }

    pub fn current_checkpoint(&self) -> Result<Option<Listed>> {
        self.check_open()?;
        Ok(self.backend.checkpoints().map_or(Ok(None), |it| it.current())?.map(Listed::from))
    }

    /// Once the calls and checkpoints made so far have ended.
    fn settled(&self) -> Result<&dyn Checkpoints> {
        self.drain(&self.checkpoints)?;
        self.enter()?.checkpoints()
    }

    pub fn roll_back(&self, which: &str) -> Result<()> {
        self.settled()?.roll_back(which)
    }

    pub fn refresh(&self) -> Result<bool> {
        self.enter()?.checkpoints()?.refresh()
    }

    pub fn drop_checkpoint(&self, which: &str) -> Result<()> {
        self.settled()?.remove(which)
    }

    pub fn copy_checkpoint(&self, which: Option<&str>, path: &str) -> Result<()> {
        require!(!path.is_empty(), "the path to copy to is empty");
        self.settled()?.copy(which, LocalDisk::new(path))
    }

    pub fn compact(&self) -> Result<()> {
        self.settled()?.compact()
    }
}

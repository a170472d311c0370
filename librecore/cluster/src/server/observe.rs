//! What a server tells of itself: spans, each request's outcome, and its stats.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use recore_common::trace::{Context, Layer, Span};
use recore_common::{Error, Result, Status};
use recore_engine::Backend;
use recore_transfer::Endpoint;

use super::shard::Shard;
use super::{Server, Shared};
use crate::JsonObject;

/// A request that has been answered.
#[allow(missing_docs)]
pub struct Served<'a> {
    pub operation: &'static str,
    pub keys: usize,
    pub time: Duration,
    pub failure: Option<&'a Error>,
}

pub type Observer = Box<dyn Fn(Served) + Send + Sync>;

impl Shard {
    pub fn stats(&self) -> Result<JsonObject> {
        let (mut stats, notes) = (self.store.stats()?, self.notes());
        stats.entry("changed").and_modify(|changed| *changed = self.status().is_changed.into());
        stats.insert("store".into(), format!("{:016x}", notes.id).into());
        stats.insert("shard".into(), (!notes.members.is_empty()).then(|| notes.place().index).into());
        stats.extend(self.damage().map(|text| ("background_error".into(), text.into())));
        Ok(stats)
    }
}

impl Shared {
    /// `serve` counts the keys. Without a client's `context`, the server samples by itself.
    pub(super) fn observe<T>(
        &self,
        operation: &'static str,
        context: Option<Context>,
        serve: impl FnOnce(&mut Span, &mut usize) -> Result<T>,
    ) -> Result<T> {
        let mut span = match context {
            Some(_) => Span::resume(context, Layer::Server, operation),
            None => Span::call(Layer::Server, operation),
        };
        let (observer, mut keys) = (self.observer.get().map(|observer| (observer, Instant::now())), 0);
        let result = serve(&mut span, &mut keys);
        let failure = result.as_ref().err();
        span.describe(|it| {
            (it.shard, it.address) =
                (Some(self.shard.notes().place().index), Some(self.listener.address().to_string()));
            (it.keys, it.error) = (Some(keys), failure.map(Error::to_string));
        });
        observer.inspect(|(observer, began)| {
            observer(Served { operation, keys, time: began.elapsed(), failure })
        });
        match failure {
            Some(
                cause @ (Error { status: Status::Disk, .. }
                | Error { status: Status::Damaged, .. }
                | Error { status: Status::Internal, .. }
                | Error { status: Status::Incomplete, .. }),
            ) => {
                tracing::error!(operation, cause = cause.to_string(), "a request failed")
            }
            Some(cause) => tracing::debug!(operation, cause = cause.to_string(), "refused a request"),
            None => {}
        }
        result
    }
}

impl Server {
    /// It hears of every request with keys from now on. Only the first counts.
    pub fn set_observer(&self, observer: Observer) {
        _ = self.shared.observer.set(observer);
    }

    /// Its shard's, with its "connections", and the "checkpoint_time" of its head.
    pub fn stats(&self) -> Result<JsonObject> {
        let (shared, head) = (&self.shared, self.shared.shard.catalog().ok());
        let connections = shared.connections.lock().unwrap().len() + shared.guests.load(Relaxed);
        let mut stats = shared.shard.stats()?;
        stats.insert("connections".into(), connections.into());
        stats.insert("checkpoint_time".into(), head.and_then(|it| Some(it.head()?.time)).into());
        Ok(stats)
    }

    /// It has the tokens and certificates.
    pub fn endpoint(&self) -> &Endpoint {
        &self.shared.endpoint
    }

    /// Fails unless it would serve rows now.
    pub fn check_health(&self) -> Result<()> {
        self.shared.shard.ledger.check_running().and_then(|()| self.check_consistent())
    }
}

//! What all of a server's connections share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};

use recore_common::trace::{Context, Layer, Span};
use recore_common::{Error, Result, Status};
use recore_engine::JsonObject;
use recore_transfer::{Channel, Closer, Endpoint, Listener};
use serde_json::json;

use super::followers::Followers;
use super::member::Member;
use super::request::RequestBudget;
use super::shard::Shard;

/// A request that has been answered.
pub struct Served<'a> {
    pub operation: &'static str,
    pub keys: usize,
    pub time: Duration,
    pub failure: Option<&'a Error>,
}

pub type Observer = Box<dyn Fn(Served) + Send + Sync>;

pub(super) struct Shared {
    pub shard: Arc<Shard>,
    /// Set in a cluster.
    pub member: Option<Arc<Member>>,
    pub directory: Option<String>,
    pub endpoint: Arc<Endpoint>,
    pub listener: Listener<Channel>,
    pub budget: Arc<RequestBudget>,
    pub readers_budget: Arc<RequestBudget>,
    /// How long a client that others wait for may be silent, or leave a reply unread.
    pub timeout: Duration,
    pub max_connections: usize,
    pub connections: Mutex<HashMap<u64, Closer>>,
    pub connection_ended: Condvar,
    pub followers: Followers,
    pub frontend_connections: AtomicUsize,
    pub observer: OnceLock<Observer>,
}

impl Shared {
    /// The shard's, and those of the server around it.
    pub fn stats(&self) -> Result<JsonObject> {
        let (shard, auth) = (&self.shard, self.endpoint.auth());
        let connections = self.connections.lock().unwrap().len() + self.frontend_connections.load(Relaxed);
        let head = shard.catalog().ok().and_then(|it| it.head().cloned());
        let own = [
            ("version", json!(env!("CARGO_PKG_VERSION"))),
            ("max_call", json!(self.budget.max_call_bytes)),
            ("connections", json!(connections)),
            ("followers", json!(self.followers.stats())),
            ("checkpoint_time", json!(head.as_ref().map(|it| it.time))),
            ("head", json!(head.map(|it| it.id))),
            ("disk_free_bytes", json!(shard.store.directory().ok().map(|it| it.free_bytes()))),
            ("refused_logins", json!(auth.refusals())),
            ("credentials_error", json!(auth.reload_failure().map(|it| it.message))),
        ];
        let mut stats = shard.stats()?;
        stats.extend(own.map(|(name, value)| (name.into(), value)));
        if let Some(member) = &self.member {
            stats.extend([("shard".into(), json!(member.position())), ("cluster".into(), member.stats())]);
        }
        Ok(stats)
    }

    /// Traces, counts and logs a request. `serve` sets the number of keys. Without a client's `context`, the
    /// server samples by itself.
    pub fn observe<T>(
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
            let index = self.member.as_ref().map_or_else(|| Some(self.shard.index()), |it| it.position());
            (it.shard, it.address) = (index, Some(self.listener.address().to_string()));
            (it.keys, it.error) = (Some(keys), failure.map(Error::to_string));
        });
        if let Some((observer, began)) = observer {
            observer(Served { operation, keys, time: began.elapsed(), failure });
        }
        let serious = [Status::Disk, Status::Damaged, Status::Internal, Status::Incomplete];
        match failure {
            Some(cause) if serious.contains(&cause.status) => {
                tracing::error!(operation, cause = cause.message, "a request failed")
            }
            Some(cause) => tracing::debug!(operation, cause = cause.message, "refused a request"),
            None => {}
        }
        result
    }
}

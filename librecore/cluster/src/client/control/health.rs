//! Whether each shard is well, and whether together they are one store. Asking changes nothing.

use std::thread;

use recore_common::{Error, Result, Status, error};
use recore_engine::JsonObject;
use serde::Serialize;

use crate::client::connection::Cluster;
use crate::wire::{HelloReply, lost_updates};

#[derive(Serialize)]
pub struct Health {
    pub healthy: bool,
    /// What is wrong between shards that are each well.
    pub problem: Option<String>,
    pub shards: Vec<ShardHealth>,
}

#[derive(Serialize)]
pub struct ShardHealth {
    pub address: String,
    pub healthy: bool,
    pub problem: Option<String>,
    #[serde(skip)]
    pub has_refused: bool,
    /// `None` if it did not answer, or refused the client.
    pub stats: Option<JsonObject>,
}

pub fn check(cluster: &Cluster) -> Health {
    // Side by side, so that any number of frozen servers take one timeout.
    let answers: Vec<Result<_>> = thread::scope(|scope| {
        let ask = |shard| thread::Builder::new().spawn_scoped(scope, move || cluster.probe(shard));
        let threads: Vec<_> = cluster.shards().map(ask).collect();
        let refused = |cause| error!(OutOfMemory, "the system refused a thread: {cause}");
        threads.into_iter().map(|it| it.map_err(refused)?.join().expect("a probe does not panic")).collect()
    });
    let are_new = answers.iter().flatten().all(|(hello, _)| hello.members.is_empty());
    let shard = |(shard, answer): (usize, Result<(HelloReply, JsonObject)>)| {
        let has_refused = matches!(answer, Err(Error { status: Status::Denied, .. }));
        let (problem, stats) = match answer {
            Ok((hello, stats)) => (problem(&hello, &stats), Some(stats)),
            Err(cause) => (Some(cause.message), None),
        };
        let address = cluster.membership().address(shard).into();
        ShardHealth { address, healthy: problem.is_none(), problem, has_refused, stats }
    };
    let shards: Vec<_> = answers.into_iter().enumerate().map(shard).collect();
    let are_well = shards.iter().all(|it| it.healthy);
    let together = are_well.then(|| cluster.establish(false).and_then(|()| cluster.check_no_loss()));
    let is_only_new = |cause: &Error| are_new && cause.status == Status::Unavailable;
    let problem = together.and_then(Result::err).filter(|it| !is_only_new(it)).map(|cause| cause.message);
    Health { healthy: are_well && problem.is_none(), problem, shards }
}

fn problem(hello: &HelloReply, stats: &JsonObject) -> Option<String> {
    let failing = |field, what| Some(format!("{what}: {}", stats.get::<str>(field)?.as_str()?));
    (hello.damage.clone())
        .or_else(|| hello.has_lost_updates.then(|| lost_updates().message))
        .or_else(|| failing("background_error", "saving or compaction is failing"))
        .or_else(|| failing("credentials_error", "it cannot reload its tokens or certificates"))
}

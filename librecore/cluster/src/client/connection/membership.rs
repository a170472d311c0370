//! What the servers have said of themselves.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use recore_common::{Error, Result, bail, error, require};

use super::view::View;
use crate::wire::HelloReply;

#[derive(Default)]
pub struct Membership {
    /// Each server's first. One that later gives another id is another server. Of a cluster, it has only one server's.
    replies: OnceLock<Vec<HelloReply>>,
    /// The highest id that has been seen as a head. Every shard has taken part in that checkpoint.
    head: AtomicU64,
}

impl Membership {
    /// What each server said when the client connected.
    pub fn servers(&self) -> &[HelloReply] {
        self.replies.get().expect("the client has connected")
    }

    pub(super) fn head(&self) -> u64 {
        self.head.load(Relaxed)
    }

    pub fn record_head(&self, id: u64) {
        self.head.fetch_max(id, Relaxed);
    }

    /// Adopts the first replies, unless they are not those of one store's servers, in order.
    pub(super) fn establish(&self, view: &View, replies: Vec<HelloReply>) -> Result<&[HelloReply]> {
        let ids: Vec<u64> = replies.iter().map(|it| it.id).collect();
        for (at, HelloReply { id, members, cluster, .. }) in replies.iter().enumerate() {
            let (address, count, given) = (view.address(at), members.len(), ids.len());
            require!(
                cluster.is_none(),
                "{address} is in a cluster; connect to {}",
                cluster.as_deref().unwrap_or_default()
            );
            let first = ids.iter().position(|other| other == id).unwrap_or(at);
            require!(first == at, "{} and {address} are the same server", view.address(first));
            let Some(index) = members.iter().position(|member| member == id) else { continue };
            require!(
                (index, count) == (at, given),
                "{address} is shard {index} of {count}, but the list has it as shard {at} of {given}; give all of its \
                 store's servers, in the order that they were first given, or use `recore reshard` to change their number"
            );
            let Some(other) = (0..given).find(|&shard| members[shard] != ids[shard]) else { continue };
            let is_new = replies[other].members.is_empty();
            require!(is_new, "{address} and {} belong to two stores", view.address(other));
            return Err(view.blame(other, replaced()));
        }
        Ok(self.replies.get_or_init(|| replies))
    }

    /// Checks a later reply, or returns false if none has been adopted yet. `head` was read before the hello.
    pub(super) fn recognize(&self, view: &View, shard: usize, reply: &HelloReply, head: u64) -> Result<bool> {
        if let Some(map) = view.map() {
            if reply.id != map.members[shard].id || reply.cluster.is_none() {
                bail!(Disconnected, "another server now has that address");
            }
            self.replies.get_or_init(|| vec![HelloReply { map: None, ..reply.clone() }]);
            return Ok(true);
        }
        self.record_head(reply.head);
        let Some(first) = self.replies.get() else { return Ok(false) };
        if reply.id != first[shard].id {
            return Err(replaced());
        }
        if reply.latest < head && reply.damage.is_none() {
            bail!(
                LostUpdates,
                "its directory is an old copy, from before checkpoint {head}; start it with its own, or reshard from \
                 a checkpoint that all the directories have"
            );
        }
        Ok(true)
    }

    /// One shard without epochs would apply a mutation from before a rollback, which the others would reject.
    pub fn has_epochs(&self) -> bool {
        self.servers().iter().all(|it| it.rollbacks.is_some())
    }

    pub fn check_writable(&self) -> Result<()> {
        if self.servers().iter().any(|it| it.is_read_only) {
            bail!(ReadOnly, "the token allows only reading, so the store cannot be changed");
        }
        Ok(())
    }

    pub fn check_directories(&self, view: &View) -> Result<()> {
        let Some(shard) = self.servers().iter().position(|it| !it.has_directory) else { return Ok(()) };
        bail!(
            InvalidArgument,
            "the server at {} keeps its rows in memory only; start every server with a directory to have checkpoints",
            view.address(shard)
        )
    }
}

fn replaced() -> Error {
    error!(
        LostUpdates,
        "this is not the server that had the shard, or it has come back empty; start that one with its directory, \
         or else start all the servers afresh"
    )
}

//! Taking a server out of a cluster.

use std::thread;
use std::time::Duration;

use recore_common::{Result, bail, error, interrupt, require};
use recore_engine::PartitionSet;

use crate::client::connection::{Cluster, View, is_transient};
use crate::wire::ControlRequest;

const INTERVAL: Duration = Duration::from_millis(100);

/// Returns once its partitions are on the others. `progress` gets how many it still holds.
pub fn remove_server(cluster: &Cluster, address: &str, progress: &mut dyn FnMut(usize)) -> Result<()> {
    let registry = cluster
        .registry()
        .ok_or_else(|| error!(InvalidArgument, "give the cluster's URL, etcd://HOST:PORT/NAME"))?;
    let listing = registry.list()?;
    let map = listing
        .map
        .ok_or_else(|| error!(Unavailable, "the cluster has not formed yet; just stop the server"))?;
    let Some(node) = listing.servers.iter().chain(&map.members).find(|it| it.address == address) else {
        View::of(map.clone()).check_has(|| PartitionSet::ALL)?;
        let known = Vec::from_iter(map.members.iter().map(|it| it.address.as_str())).join(", ");
        bail!(
            NotFound,
            "the cluster has no server {address}, and one that has stopped needs no removing; it has {known}"
        );
    };
    let is_staying = |id| id != node.id && !listing.servers.iter().any(|it| it.id == id && it.is_draining);
    let staying = map.members.iter().filter(|it| is_staying(it.id)).count();
    require!(
        staying >= map.replicas,
        "that would leave {staying} servers for {} replicas; add another first",
        map.replicas
    );
    loop {
        let listing = registry
            .list()
            .map(Some)
            .or_else(|cause| if is_transient(&cause) { Ok(None) } else { Err(cause) })?;
        if let Some((map, servers)) = listing.and_then(|it| Some((it.map?, it.servers))) {
            View::of(map.clone()).check_has(|| PartitionSet::ALL)?;
            // It forgets if it restarts.
            match (servers.iter().find(|it| it.id == node.id && !it.is_draining), map.position(node.id)) {
                (Some(node), _) => _ = cluster.probe::<()>(&node.address, &ControlRequest::Drain)?,
                (None, Some(position)) => progress(map.held_by(position).len()),
                (None, None) if map.least_copies() >= map.replicas => return Ok(()),
                (None, None) => {}
            }
        }
        thread::sleep(INTERVAL);
        interrupt::check()?;
    }
}

//! The options of a cluster's server, and opening its shard with them.

use std::net::SocketAddr;
use std::sync::Arc;

use recore_common::{Result, error, require};
use recore_engine::{Backend, CheckpointReader, JsonObject, LocalDisk, Options, SyncMode};
use recore_replication::Node;
use recore_transfer::Endpoint;
use serde_json::{Value, json};

use super::intents::Intents;
use super::state::Member;
use crate::metadata::check_fits_cluster;
use crate::options;
use crate::registry::Registry;
use crate::server::shard::Shard;

pub struct MemberOptions {
    url: String,
    advertise: Option<String>,
    host: Option<String>,
    zone: Option<String>,
    /// For connecting to the other servers.
    peers: Arc<Endpoint>,
}

impl MemberOptions {
    /// Removes them. `None` if the server is in no cluster.
    pub fn take(options: &mut JsonObject) -> Result<Option<Self>> {
        let mut take = |name| options::take::<String>(options, name);
        let (url, advertise, host, zone, peer_ca) =
            (take("cluster")?, take("advertise")?, take("host")?, take("zone")?, take("peer_ca")?);
        let Some(url) = url else {
            let has_others = [advertise, host, zone, peer_ca].iter().any(Option::is_some);
            require!(!has_others, "advertise, host, zone and peer_ca are for a cluster's server");
            return Ok(None);
        };
        Registry::new(&url)?;
        let all = Value::from(options.clone());
        require!(
            all["path"].is_string() && all["log"] != false,
            "a cluster's server needs a path, and keeps a log"
        );
        require!(all["keep"].is_null(), "a cluster has one keep, which `recore cluster create` takes");
        require!(
            all["transport"] != "shm" && all["transport"] != "rdma",
            "a cluster's servers talk to each other over TCP, so transport must be auto or tcp"
        );
        let port =
            advertise.as_deref().map(|it| it.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok()));
        require!(port.is_none_or(|port| port > Some(0)), "advertise must be HOST:PORT");

        let mut tls = all["tls"].clone();
        match tls.as_object_mut() {
            Some(tls) => {
                let ca = peer_ca.map(Value::from).or(tls.get("ca").cloned()).filter(|ca| !ca.is_null());
                let missing = || {
                    error!(
                        InvalidArgument,
                        "with TLS, a cluster's server needs the authority of the others' certificates; give --peer-ca"
                    )
                };
                tls.insert("ca".into(), ca.ok_or_else(missing)?);
            }
            None => {
                require!(peer_ca.is_none(), "peer_ca is for a server with TLS");
            }
        }
        let peers =
            json!({"transport": "tcp", "token": all["token"], "token_file": all["token_file"], "tls": tls});
        let mut peers = peers.as_object().cloned().unwrap_or_default();
        let (peers, _) = options::endpoint(&mut peers, &[("token", "RECORE_TOKEN")])?;
        Ok(Some(Self { url, advertise, host, zone, peers }))
    }

    /// `store` are the options of its shard.
    pub fn open(self, store: JsonObject, listening: SocketAddr) -> Result<Arc<Member>> {
        let mut options: Options = options::rest(store.clone())?;
        let path = options.path.clone().expect("it was checked");
        let catalog = CheckpointReader::list(LocalDisk::new(&path)).ok();
        // A cluster shares out `max_rows` otherwise, so it must not replay a log from before it.
        if catalog.is_some_and(|it| it.log.is_some() && !it.shard.is_some_and(|shard| shard.in_cluster)) {
            Shard::open(options::rest(store)?)?.close(true)?;
        }
        options.in_cluster = true;
        let syncs = options.log(true)?.is_some_and(|log| log.sync == SyncMode::Always);
        let shard = Arc::new(Shard::open(options)?);
        shard.store.tables().all().iter().try_for_each(|it| check_fits_cluster(it.name(), &it.settings()))?;
        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let own = if listening.ip().is_unspecified() {
            format!("{name}:{}", listening.port())
        } else {
            listening.to_string()
        };
        let node = Node {
            id: shard.meta().id,
            address: self.advertise.unwrap_or(own),
            host: self.host.unwrap_or(name),
            zone: self.zone.unwrap_or_default(),
            is_draining: false,
        };
        Member::new(shard, node, self.url, self.peers, Intents::new(path.into(), syncs)).map(Arc::new)
    }
}

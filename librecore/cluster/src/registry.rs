//! What a cluster keeps in etcd. `docs/internals/replication.md` lists the keys.

use recore_common::{Error, Result, Status, bail, error, require};
use recore_engine::{CLUSTER_SCHEME, PARTITIONS};
use recore_etcd::{Credentials, Entry, Etcd};
use recore_replication::{Map, Node};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::wire::to_json;

const FORMAT: u32 = 1;
const MAX_REPLICAS: usize = 8;

/// The shortest that etcd grants.
const LEASE_SECONDS: i64 = 2;

/// A cluster's keys. Its calls run one at a time.
pub struct Registry {
    etcd: Etcd,
    url: String,
    folder: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ClusterSettings {
    format: u32,
    pub replicas: usize,
    /// How many of the newest checkpoints stay. If it is not set, a store keeps its own setting.
    pub keep: Option<u32>,
}

/// The keys at one moment.
pub struct Listing {
    pub settings: ClusterSettings,
    /// There is none until enough servers have come.
    pub map: Option<Map>,
    pub(crate) map_revision: i64,
    /// Those whose leases are alive.
    pub servers: Vec<Node>,
}

impl Registry {
    /// It connects at the first call, as the environment says.
    pub fn new(url: &str) -> Result<Self> {
        require!(
            !url.contains('@'),
            "a cluster's URL takes no password; set RECORE_ETCD_USER and RECORE_ETCD_PASSWORD"
        );
        let parts =
            url.strip_prefix(CLUSTER_SCHEME).and_then(|rest| rest.trim_end_matches('/').split_once('/'));
        let (hosts, name) = parts.unwrap_or_default();
        let has_port = |it: &str| {
            it.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
        };
        require!(
            hosts.split(',').all(has_port)
                && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it)),
            "a cluster's URL is etcd://HOST:PORT/NAME, with commas between etcd's members, and a name of letters, digits, \
             dots, dashes and underscores; got {url:?}"
        );
        let etcd = Etcd::new(hosts.split(',').map(Into::into).collect(), Credentials::from_environment()?)?;
        Ok(Self { etcd, url: url.into(), folder: format!("/recore/{name}") })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    /// Returns whether it is new. One that exists must have these settings.
    pub fn create(&self, replicas: usize, keep: Option<u32>) -> Result<bool> {
        require!(
            (1..=MAX_REPLICAS).contains(&replicas),
            "replicas must be from 1 to {MAX_REPLICAS}; got {replicas}"
        );
        require!(keep != Some(0), "keep must be at least 1");
        let new = ClusterSettings { format: FORMAT, replicas, keep };
        if self.etcd.put_if(&self.key("settings"), 0, to_json(&new), 0)?.is_some() {
            return Ok(true);
        }
        let old = self.list()?.settings;
        if old != new {
            let keep = old.keep.map_or(String::new(), |keep| format!(" and keep {keep}"));
            bail!(AlreadyExists, "{} exists already, with replicas {}{keep}", self.url, old.replicas);
        }
        Ok(false)
    }

    fn parse<T: DeserializeOwned>(entry: &Entry) -> Result<T> {
        serde_json::from_slice(&entry.value)
            .map_err(|cause| Self::malformed(entry).within(&cause.to_string()))
    }

    fn malformed(entry: &Entry) -> Error {
        error!(Damaged, "etcd's key {} is malformed, or a later release's", entry.key)
    }

    fn parse_map(entry: &Entry) -> Result<Map> {
        let map: Map = Self::parse(entry)?;
        let is_valid = map.is_valid() && (1..=MAX_REPLICAS).contains(&map.replicas);
        is_valid.then_some(map).ok_or_else(|| Self::malformed(entry))
    }

    pub fn list(&self) -> Result<Listing> {
        let entries = self.etcd.list(&self.folder)?;
        let find = |name| entries.iter().find(|it| it.key == self.key(name));
        let missing =
            || error!(NotFound, "there is no cluster {}; make it with `recore cluster create`", self.url);
        let (entry, map) = (find("settings").ok_or_else(missing)?, find("map"));
        let settings: ClusterSettings = Self::parse(entry)?;
        if settings.format != FORMAT || !(1..=MAX_REPLICAS).contains(&settings.replicas) {
            return Err(Self::malformed(entry));
        }
        let servers = entries.iter().filter(|it| it.key.starts_with(&self.key("servers/"))).take(PARTITIONS);
        Ok(Listing {
            settings,
            map: map.map(Self::parse_map).transpose()?,
            map_revision: map.map_or(0, |it| it.revision),
            servers: servers.map(Self::parse).collect::<Result<_>>()?,
        })
    }

    pub(crate) fn map(&self) -> Result<Option<Map>> {
        self.etcd.get(&self.key("map"))?.as_ref().map(Self::parse_map).transpose()
    }

    /// Only if the map is still at that revision. Returns its new one.
    pub(crate) fn replace_map(&self, revision: i64, map: &Map) -> Result<i64> {
        let replaced = self.etcd.put_if(&self.key("map"), revision, to_json(map), 0)?;
        replaced.ok_or_else(|| error!(Disconnected, "another server has changed the map"))
    }

    /// Keeps the server's key alive and up to date. `lease` is zero while it has none.
    pub(crate) fn register(&self, node: &Node, lease: &mut i64) -> Result<()> {
        if *lease == 0 || !self.etcd.renew(*lease)? {
            *lease = self.etcd.grant(LEASE_SECONDS)?;
        }
        let (key, value) = (self.key(&format!("servers/{:016x}", node.id)), to_json(node));
        match self.etcd.get(&key)? {
            Some(old) if old.lease != *lease => {
                let other = Self::parse::<Node>(&old)?.address;
                bail!(
                    Locked,
                    "its directory is still registered at {other}; if that lasts, another server has a copy of it"
                )
            }
            Some(old) if old.value == value => Ok(()),
            old => self.etcd.put_if(&key, old.map_or(0, |it| it.revision), value, *lease).map(drop),
        }
    }

    pub(crate) fn unregister(&self, lease: i64) -> Result<()> {
        self.etcd.revoke(lease)
    }

    /// Takes the coordinator's lock, unless another server has it. It only keeps them out of each other's way.
    pub(crate) fn try_lock(&self, lease: i64) -> Result<bool> {
        match self.etcd.put_if(&self.key("coordinator"), 0, Vec::new(), lease) {
            Ok(None) => Ok(self.etcd.get(&self.key("coordinator"))?.is_some_and(|it| it.lease == lease)),
            Err(Error { status: Status::NotFound, .. }) => Ok(false),
            taken => taken.map(|_| true),
        }
    }

    pub(crate) fn unlock(&self, lease: i64) -> Result<()> {
        let own = self.etcd.get(&self.key("coordinator"))?.filter(|it| it.lease == lease);
        own.map_or(Ok(()), |entry| self.etcd.delete_if(&entry.key, entry.revision))
    }
}

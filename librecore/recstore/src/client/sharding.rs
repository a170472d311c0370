//! Which server has a key.

use std::net::ToSocketAddrs;

use recore_common::{Result, require};
use serde_json::Value;

use crate::config::file::{self, DEFAULT_HOST, DEFAULT_PORT, Section};
use crate::protocol::placement::{Hash, Placement};

#[derive(Clone)]
pub struct Sharding {
    pub servers: Vec<String>,
    pub hash: Hash,
    /// For RecStore's own servers.
    pub keys_per_request: usize,
    /// The one of several shards to which RecStore's operators would send every key.
    pub client: Option<usize>,
}

impl Sharding {
    pub fn new(servers: Vec<String>, hash: Hash) -> Self {
        Self { servers, hash, keys_per_request: 500, client: None }
    }

    /// With every key on that one of its servers.
    pub fn only(&self, shard: usize) -> Self {
        Self { servers: vec![self.servers[shard].clone()], client: None, ..*self }
    }

    pub fn shard_of(&self, key: u64) -> usize {
        self.hash.shard_of(key, self.servers.len())
    }

    pub fn placement(&self, shard: usize) -> Placement {
        Placement::new(self.hash, shard, self.servers.len())
    }

    fn shard_at(&self, address: &str) -> Option<usize> {
        self.servers.iter().position(|server| is_same(server, address)).filter(|_| self.servers.len() > 1)
    }

    /// As RecStore's clients would find it, if there is a file.
    pub fn configured() -> Result<Option<Self>> {
        file::find()?.map(|path| file::read(&path, |file| parse(file).map(|it| it.0))).transpose()
    }

    /// That one server, unless it is one of the file's shards. Without a `port`, the file gives it.
    pub fn at(host: &str, port: Option<u16>) -> Result<Self> {
        let (shards, configured) = file::find()?.map(|path| file::read(&path, parse)).transpose()?.unzip();
        let host = if host.is_empty() { DEFAULT_HOST } else { host };
        let address = file::address(host, port.or(configured).unwrap_or(DEFAULT_PORT));
        let Some(shards) = shards else { return Ok(Self::new(vec![address], Hash::default())) };
        Ok(match shards.shard_at(&address) {
            None => Self { servers: vec![address], client: None, ..shards },
            client => Self { client, ..shards },
        })
    }
}

/// As "localhost:15000" and "127.0.0.1:15000" are.
fn is_same(one: &str, other: &str) -> bool {
    let resolved = |address: &str| address.to_socket_addrs().into_iter().flatten();
    let port = |address: &str| address.rsplit(':').next().map(String::from);
    one == other
        || port(one) == port(other) && resolved(one).any(|it| resolved(other).any(|found| found == it))
}

/// Gives the shards, and the port of the one server.
fn parse(file: &Value) -> Result<(Sharding, u16)> {
    let section =
        |name| file.get(name).filter(|it| !it.is_null()).map(|it| Section::of(Some(it), name)).transpose();
    let (server, spread, client) = (section("cache_ps")?, section("distributed_client")?, section("client")?);
    require!(
        server.is_some() || spread.is_some() || client.is_some(),
        "it needs an object named client, distributed_client or cache_ps"
    );
    let listing = [&spread, &server].into_iter().flatten().find(|it| it.0.contains_key("servers"));
    let listed = listing.map(Section::addresses).transpose()?;
    let (mut host, mut port) = (None::<String>, None);
    if let Some(client) = &client {
        (host, port) = (client.get(&["host"])?, client.get(&["port"])?);
    }
    let one = file::address(host.as_deref().unwrap_or(DEFAULT_HOST), port.unwrap_or(DEFAULT_PORT));
    let servers = listed.filter(|it| it.len() > 1 || client.is_none()).unwrap_or(vec![one.clone()]);
    let first_port = servers[0].rsplit_once(':').and_then(|(_, port)| port.parse().ok());
    let mut sharding = Sharding::new(servers, Hash::CityHash);
    sharding.client = client.and_then(|_| sharding.shard_at(&one));
    if let Some(spread) = &spread {
        let count = spread.get(&["num_shards"])?;
        let is_listed = spread.0.get("servers").is_some_and(|servers| servers.get(1).is_some());
        require!(
            count.is_some() || !is_listed,
            "distributed_client has several servers, so it needs num_shards"
        );
        let count = count.unwrap_or(sharding.servers.len());
        require!(
            count == sharding.servers.len(),
            "distributed_client has {count} shards, but not their servers"
        );
        // RecStore takes any other word for its default.
        if spread.get::<String>(&["hash_method"])?.as_deref() == Some("simple_mod") {
            sharding.hash = Hash::SimpleMod;
        }
        sharding.keys_per_request =
            spread.get(&["max_keys_per_request"])?.unwrap_or(sharding.keys_per_request);
        require!(sharding.keys_per_request > 0, "max_keys_per_request must not be zero");
    }
    Ok((sharding, port.or(first_port).unwrap_or(DEFAULT_PORT)))
}

//! A connection to each server, used by one call at a time.

use std::cell::Cell;
use std::pin::pin;

use bytemuck::cast_slice;
use futures_util::future::join_all;
use recore_common::{Error, Result, Status, error, interrupt, require};
use recore_engine::{Cursor, Optimizer};
use serde::de::DeserializeOwned;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use super::channel::{Channel, ChannelOptions, Protocol, malformed};
use super::row_store::{cannot, refused_update};
use super::sharding::Sharding;
use crate::keyspace::DEFAULT_OPTIMIZER;
use crate::protocol::extension::{ExtRequest, KeyPage, ShardInfo};
use crate::protocol::messages::{GetRequest, GetResponse, Method, PutRequest, Success, TableRequest};
use crate::protocol::payload::{self, Item};
use crate::protocol::placement::{PLACEMENT, Placement};

/// A client that ignores the hash leaves a stray among any few keys, so this many of a width are enough to see.
const SAMPLED_KEYS: usize = 1024;

pub struct Session {
    pub(super) connections: Vec<Connection>,
    runtime: Runtime,
}

pub struct Connection {
    pub(super) channel: Channel,
    pub(super) shard: usize,
    address: String,
    /// Whether the server is recore's, and so answers extension requests.
    pub(super) is_ours: bool,
    pub(super) optimizer: Optimizer,
    /// As the server was last seen to have it recorded.
    pub(super) placement: Placement,
    /// Whether RecStore's own server was seen to apply an update to a row that exists.
    pub(super) updates_in_place: Cell<bool>,
}

impl Session {
    /// Refuses servers whose rows were placed in another way.
    pub fn open(sharding: &Sharding, options: &ChannelOptions) -> Result<Self> {
        let session = Self::connect(&sharding.servers, options)?;
        session.on_all(async |server| check_placement(server.placement, sharding.placement(server.shard)))?;
        Ok(session)
    }

    pub fn connect(servers: &[String], options: &ChannelOptions) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| error!(Disk, "cannot start a client: {cause}"))?;
        let open = async |(shard, address): (usize, &String)| {
            Connection::open(shard, address, options).await.map_err(|cause| at(shard, address, cause))
        };
        let connections = wait(&runtime, join_all(servers.iter().enumerate().map(open)))?;
        Ok(Self { connections: connections.into_iter().collect::<Result<_>>()?, runtime })
    }

    /// Works on all servers at once, and waits for all, even if one fails.
    pub fn on_all<T>(&self, work: impl AsyncFn(&Connection) -> Result<T>) -> Result<Vec<T>> {
        let each = async |server: &Connection| {
            work(server).await.map_err(|cause| at(server.shard, &server.address, cause))
        };
        wait(&self.runtime, join_all(self.connections.iter().map(each)))?.into_iter().collect()
    }

    pub fn on_one<T>(&self, shard: usize, work: impl AsyncFn(&Connection) -> Result<T>) -> Result<T> {
        let server = &self.connections[shard];
        wait(&self.runtime, work(server))?.map_err(|cause| at(shard, &server.address, cause))
    }

    /// Comes before a mutation, so that a client that only reads leaves nothing behind.
    pub fn record_placement(&mut self, sharding: &Sharding) -> Result<()> {
        if self.connections.iter().all(|server| server.placement != Placement::NONE) {
            return Ok(());
        }
        self.on_all(async |server| {
            server.find_stray(sharding.placement(server.shard)).await?.map_or(Ok(()), misplaced)
        })?;
        // Clients that race with two placements begin at the same server, so only one gets further.
        for shard in 0..self.connections.len() {
            if self.connections[shard].placement == Placement::NONE {
                let placement = sharding.placement(shard);
                let init = ExtRequest::InitMetadata { key: PLACEMENT, value: placement.0 };
                self.on_one(shard, async |it| check_placement(Placement(it.ask(init).await?), placement))?;
                self.connections[shard].placement = placement;
            }
        }
        Ok(())
    }
}

fn wait<T>(runtime: &Runtime, work: impl Future<Output = T>) -> Result<T> {
    let mut work = pin!(work);
    loop {
        match runtime.block_on(async { timeout(interrupt::INTERVAL, &mut work).await }) {
            Ok(result) => return Ok(result),
            Err(_) => interrupt::check()?,
        }
    }
}

fn at(shard: usize, address: &str, cause: Error) -> Error {
    cause.within(&format!("RecStore shard {shard} at {address}"))
}

fn check_placement(recorded: Placement, own: Placement) -> Result<()> {
    require!(
        recorded == Placement::NONE || recorded == own,
        "its rows were placed for {recorded}, but this client has it as {own}; give the same servers, in the same \
         order, and the same hash"
    );
    Ok(())
}

/// For a server that has the row of another's key.
pub fn misplaced(key: u64) -> Result<()> {
    Err(error!(
        InvalidArgument,
        "it has the key {key}, which the hash puts elsewhere. If RecStore's operators wrote the rows, they are all \
         here: give only this server, as \"num_shards\": 1 in distributed_client does. Otherwise give the order \
         and the hash that they were written with"
    ))
}

impl Connection {
    async fn open(shard: usize, address: &str, options: &ChannelOptions) -> Result<Self> {
        let channel = Channel::open(address, options).await?;
        let mut server = Self {
            channel,
            shard,
            address: address.into(),
            is_ours: false,
            optimizer: DEFAULT_OPTIMIZER,
            placement: Placement::NONE,
            updates_in_place: Cell::new(false),
        };
        let question = match options.protocol {
            Protocol::Grpc => {
                "is it a gRPC server with no TLS? For bRPC, give the transport brpc, or ps_type BRPC"
            }
            Protocol::Brpc => {
                "is it a bRPC server with no TLS? For gRPC, give the transport grpc, or ps_type GRPC"
            }
        };
        let first =
            server.get(PLACEMENT, Some(ExtRequest::Info)).await.map_err(|cause| match cause.status {
                status @ (Status::Disconnected | Status::Unavailable) => {
                    Error { status, message: format!("{cause}; {question}") }
                }
                _ => cause,
            })?;
        if let Some(info) = first.answer {
            (server.is_ours, server.optimizer) = (true, from_json::<ShardInfo>(&info)?.optimizer);
        }
        server.placement = Placement(server.ask(ExtRequest::GetMetadata { key: PLACEMENT }).await?);
        Ok(server)
    }

    /// A key that this server has, and that `placement` puts elsewhere. RecStore's own server cannot list its keys,
    /// and one of ours takes no such key once it has a placement.
    pub async fn find_stray(&self, placement: Placement) -> Result<Option<u64>> {
        if !self.is_ours || self.placement != Placement::NONE || placement == Placement::UNSHARDED {
            return Ok(None);
        }
        for width in self.ask::<ShardInfo>(ExtRequest::Info).await?.rows.into_keys() {
            let (mut seen, mut position) = (0, Some(Cursor::default()));
            while let Some(from) = position.filter(|_| seen < SAMPLED_KEYS) {
                let KeyPage { keys, next } =
                    self.ask(ExtRequest::ListKeys { width: Some(width), from }).await?;
                (seen, position) = (seen + keys.len(), next);
                if let stray @ Some(_) = placement.stray(keys) {
                    return Ok(stray);
                }
            }
        }
        Ok(None)
    }

    /// Gives `take` each key's number and row, in order. With no keys it sends nothing.
    pub async fn read(&self, keys: &[u64], mut take: impl FnMut(usize, &[u8])) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let request = GetRequest { keys: cast_slice(keys).to_vec().into(), ask: None };
        let reply = self.channel.get(request).await?;
        let items = payload::parse(&reply.parameter_value).map_err(|cause| malformed(&cause))?;
        if !items.iter().map(|item| &item.key).eq(keys) {
            return Err(malformed(&"it has other keys than were asked for"));
        }
        items.iter().enumerate().for_each(|(at, item)| take(at, item.row));
        Ok(())
    }

    /// Only our servers take a rate.
    pub async fn update(&self, name: &str, grads: &[Item<'_>], lr: Option<f64>) -> Result<()> {
        let request =
            TableRequest { table_name: Some(name.into()), payload: Some(payload::encode(grads)?.into()), lr };
        let Success { success } = self.channel.call(Method::Update, request).await?;
        if success == Some(true) { Ok(()) } else { Err(refused_update(name)) }
    }

    async fn get(&self, key: u64, ask: Option<ExtRequest>) -> Result<GetResponse> {
        let ask = ask.map(|ask| serde_json::json!(ask).to_string());
        self.channel.get(GetRequest { keys: key.to_le_bytes().to_vec().into(), ask }).await
    }

    pub async fn put(&self, items: &[Item<'_>]) -> Result<()> {
        let request = PutRequest { parameter_value: payload::encode(items)?.into() };
        self.channel.call::<Success>(Method::Put, request).await.map(drop)
    }

    pub async fn ask<T: DeserializeOwned>(&self, ask: ExtRequest) -> Result<T> {
        let answer = match self.is_ours {
            true => self.get(PLACEMENT, Some(ask)).await?.answer.unwrap_or_default(),
            false => self.ask_with_rows(ask).await?.to_string(),
        };
        from_json(&answer)
    }

    /// RecStore's own server holds metadata as rows. Of two clients that set a key at once, both may seem to win.
    async fn ask_with_rows(&self, ask: ExtRequest) -> Result<u64> {
        let read = async |key| {
            let payload = self.get(key, None).await?.parameter_value;
            let items = payload::parse(&payload).map_err(|cause| malformed(&cause))?;
            Ok::<_, Error>(
                items.first().and_then(|it| it.row.first_chunk()).map_or(0, |it| u64::from_le_bytes(*it)),
            )
        };
        let write = async |key, value: u64| self.put(&[Item { key, row: &value.to_le_bytes() }]).await;
        match ask {
            ExtRequest::GetMetadata { key } => read(key).await,
            ExtRequest::DeleteMetadata { key } => write(key, 0).await.map(|()| 0),
            ExtRequest::InitMetadata { key, value } => match read(key).await? {
                0 => write(key, value).await.and(read(key).await),
                existing => Ok(existing),
            },
            ExtRequest::Info | ExtRequest::ListKeys { .. } => Err(cannot("list or count rows")),
        }
    }
}

fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|cause| malformed(&cause))
}

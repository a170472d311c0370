//! A connection to each server, which one call has to itself.

use std::cell::Cell;
use std::pin::pin;

use bytemuck::cast_slice;
use futures_util::future::join_all;
use recore_common::{Error, Result, Status, error, interrupt, require};
use recore_engine::{Optimizer, ScanCursor};
use serde::de::DeserializeOwned;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use super::channel::{Channel, Terms, malformed};
use super::refused_update;
use super::sharding::Sharding;
use crate::extension::{Ask, Listing, Survey};
use crate::layout::{LAYOUT, Layout};
use crate::messages::{GetRequest, GetResponse, PutRequest, Success, TableRequest};
use crate::payload::{self, Item};
use crate::service::Method;
use crate::space::DEFAULT_OPTIMIZER;

/// A client that ignores the hash leaves a stray among any few keys, so this many of a width are enough to see.
const SAMPLED_KEYS: usize = 1024;

pub struct Lane {
    pub links: Vec<Link>,
    runtime: Runtime,
}

pub struct Link {
    pub channel: Channel,
    pub shard: usize,
    address: String,
    /// Whether the server is recore's, and so answers asks.
    pub is_ours: bool,
    pub optimizer: Optimizer,
    /// As the server was last seen to have it noted.
    pub layout: Layout,
    /// Whether RecStore's own server was seen to apply an update to a row that exists.
    pub updates_in_place: Cell<bool>,
}

impl Lane {
    /// Refuses servers whose rows were placed in another way.
    pub fn open(sharding: &Sharding, terms: &Terms) -> Result<Self> {
        let lane = Self::connect(&sharding.servers, terms)?;
        lane.on_all(async |link| check_layout(link.layout, sharding.layout(link.shard))).map(|_| lane)
    }

    pub fn connect(servers: &[String], terms: &Terms) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| error!(Disk, "cannot start a client: {cause}"))?;
        let open = async |(shard, address): (usize, &String)| {
            Link::open(shard, address, terms).await.map_err(|cause| at(shard, address, cause))
        };
        let links = wait(&runtime, join_all(servers.iter().enumerate().map(open)))?;
        Ok(Self { links: links.into_iter().collect::<Result<_>>()?, runtime })
    }

    /// Works on all servers at once, and waits for all, even if one fails.
    pub fn on_each<T>(&self, work: impl AsyncFn(&Link) -> Result<T>) -> Result<Vec<Result<T>>> {
        let each = async |link: &Link| work(link).await.map_err(|cause| at(link.shard, &link.address, cause));
        wait(&self.runtime, join_all(self.links.iter().map(each)))
    }

    pub fn on_all<T>(&self, work: impl AsyncFn(&Link) -> Result<T>) -> Result<Vec<T>> {
        self.on_each(work)?.into_iter().collect()
    }

    pub fn on_one<T>(&self, shard: usize, work: impl AsyncFn(&Link) -> Result<T>) -> Result<T> {
        let link = &self.links[shard];
        wait(&self.runtime, work(link))?.map_err(|cause| at(shard, &link.address, cause))
    }

    /// Comes before a change, so that a client that only reads leaves nothing behind.
    pub fn place(&mut self, sharding: &Sharding) -> Result<()> {
        if self.links.iter().all(|link| link.layout != Layout::NONE) {
            return Ok(());
        }
        self.on_all(async |link| {
            link.find_stray(sharding.layout(link.shard)).await?.map_or(Ok(()), misplaced)
        })?;
        // Clients that race with two layouts begin at the same server, so only one gets further.
        for shard in 0..self.links.len() {
            if self.links[shard].layout == Layout::NONE {
                let layout = sharding.layout(shard);
                let claim = Ask::Claim { key: LAYOUT, value: layout.0 };
                self.on_one(shard, async |link| check_layout(Layout(link.ask(claim).await?), layout))?;
                self.links[shard].layout = layout;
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

fn check_layout(noted: Layout, own: Layout) -> Result<()> {
    require!(
        noted == Layout::NONE || noted == own,
        "its rows were placed for {noted}, but this client has it as {own}; give the same servers, in the same \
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

impl Link {
    async fn open(shard: usize, address: &str, terms: &Terms) -> Result<Self> {
        let channel = Channel::open(address, terms).await?;
        let mut link = Self {
            channel,
            shard,
            address: address.into(),
            is_ours: false,
            optimizer: DEFAULT_OPTIMIZER,
            layout: Layout::NONE,
            updates_in_place: Cell::new(false),
        };
        let first = link.get(LAYOUT, Some(Ask::Survey)).await.map_err(|cause| match cause {
            Error { status: Status::Disconnected, message: text } => {
                error!(Disconnected, "{text}; is it a gRPC server with no TLS?")
            }
            other => other,
        })?;
        if let Some(survey) = first.answer {
            (link.is_ours, link.optimizer) = (true, from_json::<Survey>(&survey)?.optimizer);
        }
        link.layout = Layout(link.ask(Ask::Note { key: LAYOUT }).await?);
        Ok(link)
    }

    /// A key that this server has, and that `layout` puts elsewhere. RecStore's own server cannot list its keys,
    /// and one of ours takes no such key once it has a layout.
    pub async fn find_stray(&self, layout: Layout) -> Result<Option<u64>> {
        if !self.is_ours || self.layout != Layout::NONE || layout == Layout::ALONE {
            return Ok(None);
        }
        for width in self.ask::<Survey>(Ask::Survey).await?.rows.into_keys() {
            let (mut seen, mut position) = (0, Some(ScanCursor::default()));
            while let Some(from) = position.filter(|_| seen < SAMPLED_KEYS) {
                let Listing { keys, next } = self.ask(Ask::List { width: Some(width), from }).await?;
                (seen, position) = (seen + keys.len(), next);
                if let stray @ Some(_) = layout.stray(keys) {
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
        let reply: GetResponse = self.channel.call(Method::Get, request).await?;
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

    async fn get(&self, key: u64, ask: Option<Ask>) -> Result<GetResponse> {
        let ask = ask.map(|ask| serde_json::json!(ask).to_string());
        self.channel.call(Method::Get, GetRequest { keys: key.to_le_bytes().to_vec().into(), ask }).await
    }

    pub async fn put(&self, items: &[Item<'_>]) -> Result<()> {
        let request = PutRequest { parameter_value: payload::encode(items)?.into() };
        self.channel.call::<Success>(Method::Put, request).await.map(drop)
    }

    pub async fn ask<T: DeserializeOwned>(&self, ask: Ask) -> Result<T> {
        let answer = match self.is_ours {
            true => self.get(LAYOUT, Some(ask)).await?.answer.unwrap_or_default(),
            false => self.ask_with_rows(ask).await?.to_string(),
        };
        from_json(&answer)
    }

    /// RecStore's own server holds each note as a row. Of two claims at once, both may seem to stand.
    async fn ask_with_rows(&self, ask: Ask) -> Result<u64> {
        let read = async |key| {
            let payload = self.get(key, None).await?.parameter_value;
            let items = payload::parse(&payload).map_err(|cause| malformed(&cause))?;
            Ok::<_, Error>(
                items.first().and_then(|it| it.row.first_chunk()).map_or(0, |it| u64::from_le_bytes(*it)),
            )
        };
        let write = async |key, value: u64| self.put(&[Item { key, row: &value.to_le_bytes() }]).await;
        match ask {
            Ask::Note { key } => read(key).await,
            Ask::Forget { key } => write(key, 0).await.map(|()| 0),
            Ask::Claim { key, value } => match read(key).await? {
                0 => write(key, value).await.and(read(key).await),
                standing => Ok(standing),
            },
            Ask::Survey | Ask::List { .. } => Err(super::cannot("list or count rows")),
        }
    }
}

fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|cause| malformed(&cause))
}

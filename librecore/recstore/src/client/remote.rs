//! A key space on servers: recore's, RecStore's own, or some of each.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use futures_util::{StreamExt, TryStreamExt, stream};
use recore_common::{Error, Result, Status, bail, require};
use recore_engine::{Cursor, Optimizer};
use serde_json::{Value, json};

use super::channel::ChannelOptions;
use super::row_store::{RowStore, cannot};
use super::session::{Connection, Session, misplaced};
use super::sharding::Sharding;
use super::upstream::{self, check_not_reserved};
use crate::protocol::extension::{ExtRequest, KeyPage, ShardInfo};
use crate::protocol::messages::*;
use crate::protocol::payload::{self, Item};
use crate::protocol::placement::{PLACEMENT, Placement};

/// The gets that one of our servers has at once.
const OVERLAP: usize = 8;

/// The size of a get's reply or a put, to recore's servers.
const REQUEST_BYTES: usize = 1 << 20;

pub struct Remote {
    given: Sharding,
    /// That, or only its `client` server.
    chosen: OnceLock<Sharding>,
    options: ChannelOptions,
    /// Some engines of RecStore's own server reply from a buffer that its next get or update reuses, so such a
    /// server gets one request at a time.
    serial: Mutex<()>,
    /// Whether the newest session had only our servers, which need no such lock.
    are_all_ours: AtomicBool,
    idle: Mutex<Vec<Session>>,
    /// Names, with their widths.
    registered: Mutex<BTreeMap<String, usize>>,
}

/// Whether the server may have done what it was asked.
fn may_have_applied(cause: &Error) -> bool {
    matches!(cause.status, Status::Disconnected | Status::Deadline | Status::Interrupted | Status::Damaged)
}

impl Remote {
    /// It connects at its first call.
    pub fn new(sharding: Sharding, options: ChannelOptions) -> Self {
        Self {
            given: sharding,
            chosen: OnceLock::new(),
            options,
            serial: Mutex::default(),
            are_all_ours: false.into(),
            idle: Mutex::default(),
            registered: Mutex::default(),
        }
    }

    fn sharding(&self) -> Result<&Sharding> {
        if let Some(chosen) = self.chosen.get() {
            return Ok(chosen);
        }
        let chosen = self.choose()?;
        Ok(self.chosen.get_or_init(|| chosen))
    }

    /// RecStore's operators keep every row on the `client` server. So do ours, if theirs have been there, or if
    /// it is RecStore's own, which could not turn theirs away. Otherwise ours shard, and record that at once.
    fn choose(&self) -> Result<Sharding> {
        let Some(client) = self.given.client else { return Ok(self.given.clone()) };
        let (_serial, unsharded) = (self.serial.lock().unwrap(), self.given.only(client));
        let has_all = async |server: &Connection| match server.placement {
            Placement::NONE => {
                Ok(!server.is_ours || server.find_stray(self.given.placement(client)).await?.is_some())
            }
            recorded => Ok(recorded == Placement::UNSHARDED),
        };
        if Session::connect(&unsharded.servers, &self.options)?.on_one(0, has_all)? {
            return Ok(unsharded);
        }
        match Session::open(&self.given, &self.options)?.record_placement(&self.given) {
            Ok(()) | Err(Error { status: Status::ReadOnly, .. }) => Ok(self.given.clone()),
            Err(cause) => Err(cause),
        }
    }

    /// A server may have restarted without the names.
    fn new_session(&self, sharding: &Sharding) -> Result<Session> {
        let (session, names) =
            (Session::open(sharding, &self.options)?, self.registered.lock().unwrap().clone());
        self.are_all_ours.store(session.connections.iter().all(|server| server.is_ours), Relaxed);
        for (name, &width) in &names {
            session.on_all(async |server| register(server, name, width).await)?;
        }
        Ok(session)
    }

    /// Nothing is tried twice. A session that has failed is not used again.
    fn with_session<T>(&self, call: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let sharding = self.sharding()?;
        let _serial = (!self.are_all_ours.load(Relaxed)).then(|| self.serial.lock().unwrap());
        let idle = self.idle.lock().unwrap().pop();
        let idle = idle.filter(|idle| !idle.connections.iter().any(|it| it.channel.has_ended()));
        let mut session = idle.map_or_else(|| self.new_session(sharding), Ok)?;
        call(&mut session).inspect(|_| self.idle.lock().unwrap().push(session))
    }

    fn keys_per_request(&self, server: &Connection, width: usize) -> usize {
        if server.is_ours { REQUEST_BYTES / payload::size(1, width) } else { self.given.keys_per_request }
    }

    /// `check` sees each item that would go to RecStore's own server, before any is sent.
    fn mutate(
        &self,
        items: &[Item],
        check: impl Fn(&Item) -> Result<()>,
        size: impl Fn(&Connection) -> usize,
        send: impl AsyncFn(&Connection, &[Item]) -> Result<()>,
    ) -> Result<()> {
        let sharding = self.sharding()?;
        let (shares, has_begun) =
            (partition(sharding, items.iter().copied(), |item| item.key), Cell::new(false));
        self.with_session(|session| {
            let mut upstream = session.connections.iter().filter(|server| !server.is_ours);
            upstream.try_for_each(|server| shares[server.shard].iter().try_for_each(&check))?;
            session.record_placement(sharding)?;
            let result = session.on_all(async |server| {
                for chunk in shares[server.shard].chunks(size(server)) {
                    let result = send(server, chunk).await;
                    has_begun.set(has_begun.get() || result.as_ref().err().is_none_or(may_have_applied));
                    result?;
                }
                Ok(())
            });
            match result {
                Err(cause) if has_begun.get() || may_have_applied(&cause) => bail!(
                    Incomplete,
                    "any of the rows may have changed, and nothing was tried again: {cause}"
                ),
                result => result.map(drop),
            }
        })
    }
}

fn partition<T>(
    sharding: &Sharding,
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> u64,
) -> Vec<Vec<T>> {
    let mut shares: Vec<Vec<T>> = sharding.servers.iter().map(|_| Vec::new()).collect();
    items.into_iter().for_each(|item| shares[sharding.shard_of(key(&item))].push(item));
    shares
}

/// Asks a server that would take any key for some of those that their own shards lack.
async fn check_absent(server: &Connection, sharding: &Sharding, missing: &[u64]) -> Result<()> {
    if server.is_ours && server.placement != Placement::NONE {
        return Ok(());
    }
    let others =
        missing.iter().filter(|&&key| sharding.shard_of(key) != server.shard && !upstream::is_reserved(key));
    let (keys, mut stray) = (Vec::from_iter(others.take(sharding.keys_per_request).copied()), None);
    match server.read(&keys, |at, row| stray = stray.or((!row.is_empty()).then_some(keys[at]))).await {
        // It has been given its placement since.
        Err(Error { status: Status::InvalidArgument, .. }) if server.is_ours => Ok(()),
        read => read.and_then(|()| stray.map_or(Ok(()), misplaced)),
    }
}

impl RowStore for Remote {
    fn describe(&self) -> Value {
        let shard = |address| json!({"address": address, "transport": self.options.protocol});
        let Sharding { hash, servers, .. } = self.chosen.get().unwrap_or(&self.given);
        json!({"hash": hash, "shards": servers.iter().map(shard).collect::<Value>()})
    }

    fn has_servers(&self) -> bool {
        true
    }

    fn pads_rows(&self) -> bool {
        !self.are_all_ours.load(Relaxed)
    }

    fn optimizer(&self) -> Result<Optimizer> {
        self.with_session(|session| {
            let first = session.connections[0].optimizer;
            require!(
                session.connections.iter().all(|server| server.optimizer == first),
                "the servers' optimizers differ"
            );
            Ok(first)
        })
    }

    fn get(&self, keys: &[u64], width: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        let (sharding, take, missing) = (self.sharding()?, RefCell::new(take), RefCell::new(Vec::new()));
        let shares = partition(sharding, 0..keys.len(), |&at| keys[at]);
        let fetch = async |server: &Connection, positions: &[usize]| {
            let asked: Vec<u64> = positions.iter().map(|&at| keys[at]).collect();
            asked.iter().filter(|_| !server.is_ours).try_for_each(|&key| check_not_reserved(key))?;
            let take = |at: usize, row: &[u8]| {
                missing.borrow_mut().extend(row.is_empty().then_some(asked[at]));
                take.borrow_mut()(positions[at], row);
            };
            server.read(&asked, take).await
        };
        let fetch_all = async |server: &Connection| {
            let chunks = stream::iter(shares[server.shard].chunks(self.keys_per_request(server, width)));
            let at_once = if server.is_ours { OVERLAP } else { 1 };
            chunks.map(Ok).try_for_each_concurrent(at_once, |positions| fetch(server, positions)).await
        };
        self.with_session(|session| {
            session.on_all(fetch_all)?;
            let missing = missing.take();
            session.on_all(async |server| check_absent(server, sharding, &missing).await).map(drop)
        })
    }

    fn put(&self, items: &[Item]) -> Result<()> {
        let check = |item: &Item| {
            if item.row.is_empty() { Err(cannot("delete rows")) } else { check_not_reserved(item.key) }
        };
        let width = items.iter().map(Item::width).max().unwrap_or(0);
        let size = |server: &Connection| self.keys_per_request(server, width);
        self.mutate(items, check, size, async |server, chunk| match server.is_ours {
            true => server.put(chunk).await,
            false => upstream::put(server, chunk).await,
        })
    }

    fn update(&self, name: &str, items: &[Item], lr: f64) -> Result<()> {
        let check = |&Item { key, .. }: &Item| {
            require!(
                key >> 56 == 0,
                "RecStore's own server would update another key than {key}: it drops the top 8 bits"
            );
            Ok(())
        };
        // Each request counts as a step of the server's optimizer.
        let size =
            |server: &Connection| if server.is_ours { usize::MAX } else { self.given.keys_per_request };
        self.mutate(items, check, size, async |server, chunk| match server.is_ours {
            true => server.update(name, chunk, Some(lr)).await,
            false => upstream::update(server, name, chunk, lr).await,
        })
    }

    fn register(&self, name: &str, width: usize) -> Result<()> {
        self.with_session(|session| session.on_all(async |server| register(server, name, width).await))?;
        self.registered.lock().unwrap().insert(name.into(), width);
        Ok(())
    }

    fn clear(&self) -> Result<()> {
        let clear = async |server: &Connection| {
            let request = CommandRequest { command: CLEAR, ..Default::default() };
            server.channel.call::<CommandResponse>(Method::Command, request).await?;
            if !server.is_ours && server.ask::<u64>(ExtRequest::GetMetadata { key: PLACEMENT }).await? != 0 {
                bail!(Unavailable, "it kept its rows: RecStore's own server cannot be cleared");
            }
            Ok(())
        };
        let result = self.with_session(|session| {
            session.record_placement(self.sharding()?).and_then(|()| session.on_all(clear))
        });
        // They believe that the placement is recorded.
        self.idle.lock().unwrap().clear();
        result.map(drop)
    }

    fn metadata(&self, ask: ExtRequest) -> Result<u64> {
        self.with_session(|session| session.on_one(0, async |server| server.ask(ask).await))
    }

    fn info(&self) -> Result<Vec<ShardInfo>> {
        self.with_session(|session| session.on_all(async |server| server.ask(ExtRequest::Info).await))
    }

    fn list(&self, width: Option<usize>, from: Cursor) -> Result<KeyPage> {
        let (shard, mut within) = (from.shard, from);
        within.shard = 0;
        let ask = async |server: &Connection| server.ask(ExtRequest::ListKeys { width, from: within }).await;
        let KeyPage { mut keys, mut next } = self.with_session(|session| session.on_one(shard, ask))?;
        // A scan finds rows by their keys, so it would pass over these.
        let sharding = self.sharding()?;
        let stray = sharding.placement(shard).stray(keys.iter().copied()).filter(|_| width.is_some());
        stray.map_or(Ok(()), misplaced).map_err(|cause| cause.within(&sharding.servers[shard]))?;
        keys.retain(|&key| width.is_some() || key != PLACEMENT);
        next.iter_mut().for_each(|next| next.shard = shard);
        let has_more = width.is_some() && shard + 1 < sharding.servers.len();
        Ok(KeyPage { keys, next: next.or(has_more.then(|| Cursor::of_shard(shard + 1))) })
    }
}

async fn register(server: &Connection, name: &str, width: usize) -> Result<()> {
    // No server uses the count.
    let payload = Some(json!({"num_embeddings": 1, "embedding_dim": width}).to_string().into());
    let request = TableRequest { table_name: Some(name.into()), payload, lr: None };
    let Success { success } = server.channel.call(Method::Init, request).await?;
    require!(success == Some(true), "it refused the table {name:?}");
    Ok(())
}

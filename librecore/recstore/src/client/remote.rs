//! A key space on servers: recore's, RecStore's own, or some of each.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use futures_util::{StreamExt, TryStreamExt, stream};
use recore_common::{Error, Result, Status, error, require};
use recore_engine::{Optimizer, ScanCursor};
use serde_json::{Value, json};

use super::channel::Terms;
use super::foreign::{self, check_not_reserved};
use super::lane::{Lane, Link, misplaced};
use super::sharding::Sharding;
use super::{Place, cannot};
use crate::extension::{Ask, Listing, Survey};
use crate::layout::{LAYOUT, Layout};
use crate::messages::*;
use crate::payload::{self, Item};
use crate::service::Method;

/// The gets that one of our servers has at once.
const OVERLAP: usize = 8;

/// The size of a get's reply or a put, to recore's servers.
const REQUEST_BYTES: usize = 1 << 20;

pub struct Remote {
    given: Sharding,
    /// That, or only its `client` server.
    chosen: OnceLock<Sharding>,
    terms: Terms,
    /// Some engines of RecStore's own server reply from a buffer that its next get or update reuses, so such a
    /// server gets one request at a time.
    turn: Mutex<()>,
    /// Whether the newest lane had only our servers, which need no turns.
    are_all_ours: AtomicBool,
    idle: Mutex<Vec<Lane>>,
    /// Names, with their widths.
    registered: Mutex<BTreeMap<String, usize>>,
}

/// Whether the server may have done what it was asked.
fn is_unsure(cause: &Error) -> bool {
    matches!(
        cause,
        Error { status: Status::Disconnected, .. }
            | Error { status: Status::Deadline, .. }
            | Error { status: Status::Interrupted, .. }
            | Error { status: Status::Damaged, .. }
    )
}

impl Remote {
    /// It connects at its first call.
    pub fn new(sharding: Sharding, terms: Terms) -> Self {
        Self {
            given: sharding,
            chosen: OnceLock::new(),
            terms,
            turn: Mutex::default(),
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
    /// it is RecStore's own, which could not turn theirs away. Otherwise ours shard, and note that at once.
    fn choose(&self) -> Result<Sharding> {
        let Some(client) = self.given.client else { return Ok(self.given.clone()) };
        let (_turn, alone) = (self.turn.lock().unwrap(), self.given.only(client));
        let has_all = async |link: &Link| match link.layout {
            Layout::NONE => Ok(!link.is_ours || link.find_stray(self.given.layout(client)).await?.is_some()),
            noted => Ok(noted == Layout::ALONE),
        };
        if Lane::connect(&alone.servers, &self.terms)?.on_one(0, has_all)? {
            return Ok(alone);
        }
        match Lane::open(&self.given, &self.terms)?.place(&self.given) {
            Ok(()) | Err(Error { status: Status::ReadOnly, .. }) => Ok(self.given.clone()),
            Err(cause) => Err(cause),
        }
    }

    /// A server may have restarted without the names.
    fn new_lane(&self, sharding: &Sharding) -> Result<Lane> {
        let (lane, names) = (Lane::open(sharding, &self.terms)?, self.registered.lock().unwrap().clone());
        self.are_all_ours.store(lane.links.iter().all(|link| link.is_ours), Relaxed);
        for (name, &width) in &names {
            lane.on_all(async |link| register(link, name, width).await)?;
        }
        Ok(lane)
    }

    /// Nothing is tried twice. A lane that has failed is not used again.
    fn with_lane<T>(&self, call: impl FnOnce(&mut Lane) -> Result<T>) -> Result<T> {
        let sharding = self.sharding()?;
        let _turn = (!self.are_all_ours.load(Relaxed)).then(|| self.turn.lock().unwrap());
        let idle = self.idle.lock().unwrap().pop();
        let idle = idle.filter(|lane| !lane.links.iter().any(|link| link.channel.has_ended()));
        let mut lane = idle.map_or_else(|| self.new_lane(sharding), Ok)?;
        call(&mut lane).inspect(|_| self.idle.lock().unwrap().push(lane))
    }

    fn keys_per_request(&self, link: &Link, width: usize) -> usize {
        if link.is_ours { REQUEST_BYTES / payload::size(1, width) } else { self.given.keys_per_request }
    }

    /// `check` sees each item that would go to RecStore's own server, before any is sent.
    fn change(
        &self,
        items: &[Item],
        check: impl Fn(&Item) -> Result<()>,
        size: impl Fn(&Link) -> usize,
        send: impl AsyncFn(&Link, &[Item]) -> Result<()>,
    ) -> Result<()> {
        let sharding = self.sharding()?;
        let (shares, has_begun) = (deal(sharding, items.iter().copied(), |item| item.key), Cell::new(false));
        self.with_lane(|lane| {
            let mut foreign = lane.links.iter().filter(|link| !link.is_ours);
            foreign.try_for_each(|link| shares[link.shard].iter().try_for_each(&check))?;
            lane.place(sharding)?;
            let result = lane.on_all(async |link| {
                for chunk in shares[link.shard].chunks(size(link)) {
                    let result = send(link, chunk).await;
                    has_begun.set(has_begun.get() || result.as_ref().err().is_none_or(is_unsure));
                    result?;
                }
                Ok(())
            });
            result.map(drop).map_err(|cause| match has_begun.get() || is_unsure(&cause) {
                true => error!(
                    Incomplete,
                    "any of the rows may have changed, and nothing was tried again: {cause}"
                ),
                false => cause,
            })
        })
    }
}

fn deal<T>(sharding: &Sharding, items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> u64) -> Vec<Vec<T>> {
    let mut shares: Vec<Vec<T>> = sharding.servers.iter().map(|_| Vec::new()).collect();
    items.into_iter().for_each(|item| shares[sharding.shard_of(key(&item))].push(item));
    shares
}

/// Asks a server that would take any key for some of those that their own shards lack.
async fn check_absent(link: &Link, sharding: &Sharding, missing: &[u64]) -> Result<()> {
    if link.is_ours && link.layout != Layout::NONE {
        return Ok(());
    }
    let others =
        missing.iter().filter(|&&key| sharding.shard_of(key) != link.shard && !foreign::is_reserved(key));
    let (keys, mut stray) = (Vec::from_iter(others.take(sharding.keys_per_request).copied()), None);
    match link.read(&keys, |at, row| stray = stray.or((!row.is_empty()).then_some(keys[at]))).await {
        // It has been given its layout since.
        Err(Error { status: Status::InvalidArgument, .. }) if link.is_ours => Ok(()),
        read => read.and_then(|()| stray.map_or(Ok(()), misplaced)),
    }
}

impl Place for Remote {
    fn describe(&self) -> Value {
        let shard = |address| json!({"address": address, "transport": "grpc"});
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
        self.with_lane(|lane| {
            let first = lane.links[0].optimizer;
            require!(lane.links.iter().all(|link| link.optimizer == first), "the servers' optimizers differ");
            Ok(first)
        })
    }

    fn get(&self, keys: &[u64], width: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        let (sharding, take, missing) = (self.sharding()?, RefCell::new(take), RefCell::new(Vec::new()));
        let shares = deal(sharding, 0..keys.len(), |&at| keys[at]);
        let fetch = async |link: &Link, places: &[usize]| {
            let asked: Vec<u64> = places.iter().map(|&at| keys[at]).collect();
            asked.iter().filter(|_| !link.is_ours).try_for_each(|&key| check_not_reserved(key))?;
            let take = |at: usize, row: &[u8]| {
                missing.borrow_mut().extend(row.is_empty().then_some(asked[at]));
                take.borrow_mut()(places[at], row);
            };
            link.read(&asked, take).await
        };
        let fetch_all = async |link: &Link| {
            let chunks = stream::iter(shares[link.shard].chunks(self.keys_per_request(link, width)));
            let at_once = if link.is_ours { OVERLAP } else { 1 };
            chunks.map(Ok).try_for_each_concurrent(at_once, |places| fetch(link, places)).await
        };
        self.with_lane(|lane| {
            lane.on_all(fetch_all)?;
            let missing = missing.take();
            lane.on_all(async |link| check_absent(link, sharding, &missing).await).map(drop)
        })
    }

    fn put(&self, items: &[Item]) -> Result<()> {
        let check = |item: &Item| {
            if item.row.is_empty() { Err(cannot("delete rows")) } else { check_not_reserved(item.key) }
        };
        let width = items.iter().map(Item::width).max().unwrap_or(0);
        self.change(
            items,
            check,
            |link| self.keys_per_request(link, width),
            async |link, chunk| {
                if link.is_ours { link.put(chunk).await } else { foreign::put(link, chunk).await }
            },
        )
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
        let size = |link: &Link| if link.is_ours { usize::MAX } else { self.given.keys_per_request };
        self.change(items, check, size, async |link, chunk| match link.is_ours {
            true => link.update(name, chunk, Some(lr)).await,
            false => foreign::update(link, name, chunk, lr).await,
        })
    }

    fn register(&self, name: &str, width: usize) -> Result<()> {
        self.with_lane(|lane| lane.on_all(async |link| register(link, name, width).await))?;
        self.registered.lock().unwrap().insert(name.into(), width);
        Ok(())
    }

    fn clear(&self) -> Result<()> {
        let clear = async |link: &Link| {
            let request = CommandRequest { command: CLEAR, ..Default::default() };
            link.channel.call::<CommandResponse>(Method::Command, request).await?;
            match link.is_ours || link.ask::<u64>(Ask::Note { key: LAYOUT }).await? == 0 {
                true => Ok(()),
                false => {
                    Err(error!(Unavailable, "it kept its rows: RecStore's own server cannot be cleared"))
                }
            }
        };
        let result = self.with_lane(|lane| lane.place(self.sharding()?).and_then(|()| lane.on_all(clear)));
        // They believe that the layout is noted.
        self.idle.lock().unwrap().clear();
        result.map(drop)
    }

    fn note(&self, ask: Ask) -> Result<u64> {
        self.with_lane(|lane| lane.on_one(0, async |link| link.ask(ask).await))
    }

    fn survey(&self) -> Result<Vec<Survey>> {
        self.with_lane(|lane| lane.on_all(async |link| link.ask(Ask::Survey).await))
    }

    fn list(&self, width: Option<usize>, from: ScanCursor) -> Result<Listing> {
        let (shard, mut within) = (from.shard, from);
        within.shard = 0;
        let ask = async |link: &Link| link.ask(Ask::List { width, from: within }).await;
        let Listing { mut keys, mut next } = self.with_lane(|lane| lane.on_one(shard, ask))?;
        // A scan finds rows by their keys, so it would pass over these.
        let sharding = self.sharding()?;
        let stray = sharding.layout(shard).stray(keys.iter().copied()).filter(|_| width.is_some());
        stray.map_or(Ok(()), misplaced).map_err(|cause| cause.within(&sharding.servers[shard]))?;
        keys.retain(|&key| width.is_some() || key != LAYOUT);
        next.iter_mut().for_each(|next| next.shard = shard);
        let has_more = width.is_some() && shard + 1 < sharding.servers.len();
        Ok(Listing { keys, next: next.or(has_more.then(|| ScanCursor::of_shard(shard + 1))) })
    }
}

async fn register(link: &Link, name: &str, width: usize) -> Result<()> {
    // No server uses the count.
    let payload = Some(json!({"num_embeddings": 1, "embedding_dim": width}).to_string().into());
    let request = TableRequest { table_name: Some(name.into()), payload, lr: None };
    let Success { success } = link.channel.call(Method::Init, request).await?;
    require!(success == Some(true), "it refused the table {name:?}");
    Ok(())
}

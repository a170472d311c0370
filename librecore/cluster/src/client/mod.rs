//! A store whose rows are on servers.
//!
//! Its table handles check calls, and keep the learning rates and the
//! gradients that await a step. So a call is refused here, before any shard hears of it, wherever it can be.

mod backend;
mod change;
mod checkpoints;
mod configure;
mod exchange;
mod gradients;
mod lane;
mod pack;
mod poll;
mod progress;
mod read;
mod recovery;
mod routing;
mod standing;
mod tables;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, Workers, bail, error, random, require};
use recore_engine::{DType, Exec, PARTITIONS, TableMap};
use recore_transfer::Endpoint;
use serde::Deserialize;

use crate::options::{self, JsonObject};
use crate::wire::{Ask, Greeting, Seat};
use change::Unfinished;
use lane::Lane;
use routing::Routings;
use standing::Standing;

/// Any number of threads may use it at once. Each call has a connection to every shard to itself.
pub struct Client {
    /// All its sessions have it.
    id: u64,
    /// As `Rollback::by`.
    party: String,
    tables: TableMap,
    exec: Exec,
    endpoint: Arc<Endpoint>,
    options: Options,
    timeout: Duration,
    /// What each server first said. One with another id later is another server.
    greetings: OnceLock<Vec<Greeting>>,
    /// The highest id that it has seen as a head. Every shard has had a part in that checkpoint.
    head: AtomicU64,
    standing: Mutex<Standing>,
    idle: Mutex<Vec<Lane>>,
    polling: Mutex<Option<Lane>>,
    /// The lanes that are in calls.
    busy: AtomicUsize,
    /// Held from asking about a table to adopting the answer, so that no older answer comes after a newer.
    naming: Mutex<()>,
    unfinished: Mutex<Vec<Unfinished>>,
    /// A rank makes one call with its group at a time.
    meeting: Mutex<()>,
    routings: Routings,
    /// Each table's learning rate, as the servers last gave or got it outside a step.
    agreed_rates: Mutex<BTreeMap<String, f64>>,
    /// The tables that shard 0 has confirmed since a lane last began to watch. Ops look theirs up at every call.
    confirmed: Mutex<BTreeSet<String>>,
    is_closed: AtomicBool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    servers: Vec<String>,
    /// How the rows that are read travel.
    wire: DType,
    recover: bool,
    ranks: Option<Seat>,
    gradient_scale: Option<f32>,
}

impl Client {
    /// As `recore_store_connect` describes. Servers that belong to no store yet become one, in this order.
    pub fn connect(mut options: JsonObject, workers: Arc<Workers>) -> Result<Self> {
        require!(!options.contains_key("insecure"), "insecure is an option of servers");
        let (endpoint, timeout) = options::endpoint(&mut options, &[("token", "RECORE_TOKEN")])?;
        // Ranks that take their steps apart have no seats, but are one party to a rollback.
        let is_apart = options.get("ranks").is_some_and(|ranks| ranks["apart"] == true);
        let (mut options, id): (Options, _) = (options::rest(options)?, random());
        let party = options.ranks.as_ref().map_or_else(|| format!("{id:016x}"), |seat| seat.group.clone());
        options.ranks.take_if(|_| is_apart);
        let count = options.servers.len();
        require!((1..=PARTITIONS).contains(&count), "a store has 1 to {PARTITIONS} servers, not {count}");
        require!(options.wire != DType::Int8, "wire must be f32, f16 or bf16");
        require!(options.gradient_scale.is_none_or(f32::is_finite), "gradient_scale must be finite");
        let client = Self {
            id,
            party,
            tables: TableMap::default(),
            exec: Exec::new(workers)?,
            endpoint,
            options,
            timeout,
            greetings: OnceLock::new(),
            head: 0.into(),
            standing: Mutex::default(),
            idle: Mutex::default(),
            polling: Mutex::default(),
            busy: 0.into(),
            naming: Mutex::default(),
            unfinished: Mutex::default(),
            meeting: Mutex::default(),
            routings: Routings::default(),
            agreed_rates: Mutex::default(),
            confirmed: Mutex::default(),
            is_closed: false.into(),
        };
        client.meet_servers().map(|()| client)
    }

    fn meet_servers(&self) -> Result<()> {
        let (mut lane, deadline) = (self.lane(), self.deadline());
        let greet = |shard| lane.greet(self, shard, deadline).map_err(|cause| self.at(shard, cause));
        let greetings = self.shards().map(greet).collect::<Result<Vec<_>>>()?;
        self.check_list(&greetings)?;
        self.start_afresh(greetings.iter().map(|it| it.incarnation).collect());
        let greetings = self.greetings.get_or_init(|| greetings);
        // The damaged ones first: the remedy for lost updates does not work until they are rolled back.
        let (damaged, others): (Vec<_>, Vec<_>) =
            self.shards().partition(|&it| greetings[it].damage.is_some());
        damaged.into_iter().chain(others).for_each(|shard| self.take_in(shard, &greetings[shard]));
        if greetings.iter().any(|it| it.members.is_empty()) {
            self.join(&mut lane)?;
        }
        // A checkpoint may have been taken since the earlier ones answered.
        for shard in self.shards().filter(|&shard| greetings[shard].latest < self.head.load(Relaxed)) {
            lane.greet(self, shard, deadline).map_err(|cause| self.at(shard, cause))?;
        }
        drop(lane);
        if self.options.recover {
            return self.recover();
        }
        match self.check_sound() {
            // Only a client that has connected can choose the checkpoint to go back to.
            Err(Error { status: Status::Damaged, .. }) => Ok(()),
            result => result,
        }
    }

    fn join(&self, lane: &mut Lane) -> Result<()> {
        if self.is_read_only() {
            bail!(Unavailable, "these servers are no store yet; a client that may write must connect first");
        }
        let members: Vec<u64> = self.greetings().iter().map(|it| it.id).collect();
        // Clients that race with two orders begin at the same server, so only one gets further.
        let first = self.shards().min_by_key(|&shard| members[shard]).unwrap_or(0);
        let join = Ask::Join { members };
        self.ask_one::<()>(lane, first, &join).and_then(|()| self.ask_all::<()>(lane, &join)).map(drop)
    }

    fn check_list(&self, greetings: &[Greeting]) -> Result<()> {
        let (ids, servers): (Vec<u64>, _) =
            (greetings.iter().map(|it| it.id).collect(), &self.options.servers);
        for (at, Greeting { id, members, .. }) in greetings.iter().enumerate() {
            let first = ids.iter().position(|other| other == id).unwrap_or(at);
            require!(first == at, "{} and {} are the same server", servers[first], servers[at]);
            let Some(index) = members.iter().position(|member| member == id) else { continue };
            require!(
                (index, members.len()) == (at, ids.len()),
                "{} is shard {index} of {}, but the list has it as shard {at} of {}; give all of its store's \
                 servers, in the order that they were first given, or use `recore reshard` to change their number",
                servers[at],
                members.len(),
                ids.len()
            );
            let Some(stranger) = (0..ids.len()).find(|&shard| members[shard] != ids[shard]) else { continue };
            require!(
                greetings[stranger].members.is_empty(),
                "{} and {} belong to two stores",
                servers[at],
                servers[stranger]
            );
            return Err(self.replaced(stranger));
        }
        Ok(())
    }

    fn replaced(&self, shard: usize) -> Error {
        let text = "this is not the server that had the shard, or it has come back empty; start that one with its \
                    directory, or else start all the servers afresh";
        self.at(shard, error!(LostUpdates, "{text}"))
    }

    /// `head` is the highest that was known before the server was asked.
    fn recognize(&self, shard: usize, greeting: &Greeting, head: u64) -> Result<()> {
        self.head.fetch_max(greeting.head, Relaxed);
        let Some(first) = self.greetings.get() else { return Ok(()) };
        if greeting.id != first[shard].id {
            return Err(self.replaced(shard));
        }
        if greeting.latest < head && greeting.damage.is_none() {
            bail!(
                LostUpdates,
                "its directory is an old copy, from before checkpoint {head}; start it with its own, or reshard from \
                 a checkpoint that all the directories have"
            );
        }
        self.take_in(shard, greeting);
        Ok(())
    }

    fn greetings(&self) -> &[Greeting] {
        self.greetings.get().expect("the client has connected")
    }

    fn is_read_only(&self) -> bool {
        self.greetings().iter().any(|it| it.is_read_only)
    }

    fn shards(&self) -> std::ops::Range<usize> {
        0..self.options.servers.len()
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    fn lateness(&self) -> String {
        format!("no answer within {:?}", self.timeout)
    }

    /// Names the shard, unless the error does.
    fn at(&self, shard: usize, cause: Error) -> Error {
        match cause.to_string().starts_with("shard ") {
            true => cause,
            false => cause.within(&format!("shard {shard} at {}", self.options.servers[shard])),
        }
    }

    fn disconnect(&self) {
        self.is_closed.store(true, Relaxed);
        self.unfinished.lock().unwrap().clear();
        std::mem::take(&mut *self.idle.lock().unwrap())
            .into_iter()
            .chain(self.polling.lock().unwrap().take())
            .for_each(Lane::end);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.disconnect();
    }
}

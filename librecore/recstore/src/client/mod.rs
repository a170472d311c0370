//! RecStore's one key space, as a store.
//!
//! Its tables are views: handles, which check calls and keep pending gradients. All show
//! the same keys, each at its own width.

mod backend;
mod channel;
mod foreign;
mod lane;
mod local;
mod remote;
mod rows;
mod sharding;

use std::env;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use recore_cluster::JsonObject;
use recore_common::{Error, Result, Workers, error, require};
use recore_engine::{Backend, Exec, Kernels, Lookup, Optimizer, PARTITIONS, ScanCursor, TableMap};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::extension::{Ask, Listing, Survey};
use crate::layout::Hash;
use crate::payload::Item;
use channel::Terms;
use local::Local;
use remote::Remote;
use sharding::Sharding;

const DEFAULT_TIMEOUT: f64 = 30.0;

/// Gives the store that has the rows when there are no servers.
pub type HomeStore = fn() -> Result<Arc<dyn Backend>>;

/// Where the rows are.
trait Place: Send + Sync {
    /// An object, for the store's stats.
    fn describe(&self) -> Value;
    fn has_servers(&self) -> bool;
    /// Whether a row may come back wider than it was written, as from RecStore's own server.
    fn pads_rows(&self) -> bool;
    fn optimizer(&self) -> Result<Optimizer>;

    /// Gives `take` each key's number and row, which is empty if it has none. Most rows will be `width` wide.
    fn get(&self, keys: &[u64], width: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()>;
    fn put(&self, items: &[Item]) -> Result<()>;
    fn update(&self, name: &str, items: &[Item], lr: f64) -> Result<()>;
    fn register(&self, name: &str, width: usize) -> Result<()>;
    fn clear(&self) -> Result<()>;

    fn note(&self, ask: Ask) -> Result<u64>;
    /// One for each shard.
    fn survey(&self) -> Result<Vec<Survey>>;
    fn list(&self, width: Option<usize>, from: ScanCursor) -> Result<Listing>;

    fn lookup(&self, part: Lookup, kernels: Kernels) -> Result<()> {
        rows::read(self, part, kernels)
    }
}

/// A store in RecStore's terms.
pub struct Client {
    views: TableMap,
    exec: Exec,
    place: RwLock<Arc<dyn Place>>,
    /// The process's own, for RecStore's operators, has any number of views: "WIDTH/NAME", and the notes.
    /// Any other has one, since a user would expect two tables to have their own keys.
    is_for_operators: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    servers: Vec<String>,
    hash: Option<Hash>,
    timeout: Option<f64>,
    token: Option<String>,
}

fn cannot(what: &str) -> Error {
    error!(Unavailable, "RecStore's protocol cannot {what}")
}

fn refused_update(name: &str) -> Error {
    error!(
        InvalidArgument,
        "the update was refused: either table {name:?} was never initialized, or a gradient is not of its row's width"
    )
}

/// The token goes as it is, so RECORE_TOKEN, which recore's own protocol never sends, is not read.
fn terms(timeout: Option<f64>, token: Option<String>) -> Result<Terms> {
    let seconds = timeout.unwrap_or(DEFAULT_TIMEOUT);
    require!(
        seconds > 0.0 && seconds <= 1e9,
        "timeout must be above 0, and at most 1e9 seconds; got {seconds}"
    );
    let token = token.or(env::var("RECSTORE_TOKEN").ok()).filter(|token| !token.is_empty());
    let authorization = token.map(|token| format!("Bearer {}", token.trim()).parse()).transpose();
    let authorization = authorization.map_err(|_| error!(InvalidArgument, "a token must be one line"))?;
    Ok(Terms { timeout: Duration::from_secs_f64(seconds), authorization })
}

impl Client {
    /// As `recore_store_connect` describes, for the transport "grpc".
    pub fn connect(mut options: JsonObject, workers: Arc<Workers>) -> Result<Self> {
        let defaults = json!({"transport": "grpc", "wire": "f32", "recover": false, "gradient_scale": 1.0});
        options.retain(|name, value| !value.is_null() && *value != defaults[name]);
        let Options { servers, hash, timeout, token } = serde_json::from_value(options.into())
            .map_err(|cause| error!(InvalidArgument, "bad options for RecStore's protocol: {cause}"))?;
        require!(
            (1..=PARTITIONS).contains(&servers.len()),
            "a store has 1 to {PARTITIONS} servers, not {}",
            servers.len()
        );
        let remote = Remote::new(Sharding::new(servers, hash.unwrap_or_default()), terms(timeout, token)?);
        remote.optimizer()?;
        Self::new(Arc::new(remote), workers, false)
    }

    /// On the servers of `recstore_config.json`, or with no such file, in `home`.
    pub fn for_operators(home: HomeStore, workers: Arc<Workers>) -> Result<Self> {
        let place: Arc<dyn Place> = match Sharding::configured()? {
            Some(sharding) => Arc::new(Remote::new(sharding, terms(None, None)?)),
            None => Arc::new(Local::new(home)),
        };
        Self::new(place, workers, true)
    }

    fn new(place: Arc<dyn Place>, workers: Arc<Workers>, is_for_operators: bool) -> Result<Self> {
        crate::start_reports(None)?;
        Ok(Self {
            views: TableMap::default(),
            exec: Exec::new(workers)?,
            place: place.into(),
            is_for_operators,
        })
    }

    /// As `recore_recstore_set_server` describes. The views go, since that server may have another optimizer.
    pub fn set_server(&self, host: &str, port: Option<u16>) -> Result<()> {
        *self.place.write().unwrap() = Arc::new(Remote::new(Sharding::at(host, port)?, terms(None, None)?));
        self.views.all().iter().for_each(|view| _ = self.views.remove(view.name()));
        Ok(())
    }

    /// Whether the rows are on RecStore's servers, or ours in their place.
    pub fn has_servers(&self) -> bool {
        self.place().has_servers()
    }

    fn place(&self) -> Arc<dyn Place> {
        self.place.read().unwrap().clone()
    }
}

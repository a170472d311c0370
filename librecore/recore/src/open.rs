//! Opening a store from its options, and the default store, which framework ops use when they name none.

use std::env::{self, VarError};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Status, Workers, bail, error, random, require};
use recore_engine::{
    Backend, CLUSTER_SCHEME, CheckpointReader, DirectorySource, Engine, Exec, Follower, FollowerOptions,
    JsonObject, Options, check_not_of_shards, is_url,
};
use recore_frozen::{Contents, FrozenStore};
use serde_json::Value;

use crate::location::{self, Location};
use crate::process::exit;
use crate::process::fork::PerProcess;
use crate::process::registry::workers;
use crate::store::Store;

pub const DEFAULT: &str = "default";

/// What compatibility with another system adds: a client of its servers, and a store for its operators.
pub struct FrontEnd {
    pub name: &'static str,
    /// The values of the option "transport" that choose `connect`.
    pub transports: &'static [&'static str],
    pub connect: fn(JsonObject, Arc<Workers>) -> Result<Arc<dyn Backend>>,
    /// Reserved for the store that `find_store` gives.
    pub store_name: &'static str,
    pub find_store: fn() -> Result<Arc<Store>>,
}

#[derive(Default)]
struct DefaultStore {
    /// The store, if `find` opened it and not the user. The lock is held while it opens.
    owned: Mutex<Option<Arc<Store>>>,
    /// Set once any store has had the name. A second one would stand in for its rows unnoticed.
    was_opened: AtomicBool,
}

static DEFAULT_STORE: PerProcess<DefaultStore> = PerProcess::new();

pub fn open(options: JsonObject, front_end: &FrontEnd) -> Result<Arc<Store>> {
    open_named(options, front_end, |name, options| {
        let path = options.get("path").and_then(Value::as_str).unwrap_or_default();
        require!(!path.starts_with(CLUSTER_SCHEME), "{path:?} is a cluster's URL: connect to it");
        if let Some(contents) = location::frozen_file(path)? {
            return open_frozen(name, contents, options);
        }
        if is_url(path) {
            CheckpointReader::list(location::disk(path.as_ref())?)?;
            bail!(
                InvalidArgument,
                "{path} is a copy of a store; follow it, or `recore copy` it to a directory"
            );
        }
        let options = parse(options)?;
        let engine = Arc::new(Engine::open(&options, workers(options.threads())?)?);
        Store::new(name, engine.clone(), Some(engine))
    })
}

pub fn open_contents(contents: Contents, options: JsonObject, front_end: &FrontEnd) -> Result<Arc<Store>> {
    open_named(options, front_end, |name, options| open_frozen(name, contents, options))
}

fn open_frozen(name: String, contents: Contents, options: JsonObject) -> Result<Arc<Store>> {
    let is_used = |(option, value): &(&String, &Value)| match option.as_str() {
        "path" | "threads" | "read_only" | "create" => false,
        "index" => *value != "memory",
        "io" => *value != "auto",
        _ => !value.is_null(),
    };
    if let Some((option, _)) = options.iter().find(is_used) {
        bail!(InvalidArgument, "a frozen file is mapped as it is, so it has no option {option:?}");
    }
    let exec = Exec::new(workers(parse(options)?.threads())?)?;
    Store::new(name, Arc::new(FrozenStore::open(contents, exec)?), None)
}

fn parse(options: JsonObject) -> Result<Options> {
    serde_json::from_value(options.into()).map_err(|cause| error!(InvalidArgument, "bad options: {cause}"))
}

pub fn connect(options: JsonObject, front_end: &FrontEnd) -> Result<Arc<Store>> {
    open_named(options, front_end, |name, options| {
        let workers = workers(Options::default().threads())?;
        if options.get("transport").is_some_and(|given| front_end.transports.iter().any(|it| given == it)) {
            return Store::new(name, (front_end.connect)(options, workers)?, None);
        }
        #[cfg(feature = "servers")]
        return Store::new(name, Arc::new(recore_cluster::Client::connect(options, workers)?), None);
        #[cfg(not(feature = "servers"))]
        Err(location::missing_feature("servers"))
    })
}

pub fn follow(options: JsonObject, front_end: &FrontEnd) -> Result<Arc<Store>> {
    open_named(options, front_end, |name, mut options| {
        options.retain(|_, value| !value.is_null());
        let own = FollowerOptions::NAMES.iter().filter_map(|name| options.remove_entry(*name));
        let own: FollowerOptions = serde_json::from_value(JsonObject::from_iter(own).into())
            .map_err(|cause| error!(InvalidArgument, "bad options: {cause}"))?;
        let (source, workers) = (options.remove("source").unwrap_or_default(), workers(own.threads())?);
        let follower = match Location::of(source)? {
            Location::Path(path) => {
                let other = options.keys().next().map_or("", String::as_str);
                require!(options.is_empty(), "a follower of a directory has no option {other:?}");
                let disk = location::disk(path.as_ref())?;
                require!(!disk.path().is_file(), "{path} is a file, which never changes; open it instead");
                check_not_of_shards(path.as_ref())?;
                Follower::start(own, workers, DirectorySource::open(disk)?)?
            }
            Location::Servers(servers) => {
                options.insert("servers".into(), servers);
                follow_servers(options, own, workers)?
            }
        };
        Store::new(name, Arc::new(follower), None)
    })
}

#[cfg(feature = "servers")]
fn follow_servers(options: JsonObject, own: FollowerOptions, workers: Arc<Workers>) -> Result<Follower> {
    Follower::start(own, workers, recore_cluster::ServerSource::attach(options)?)
}

#[cfg(not(feature = "servers"))]
fn follow_servers(_: JsonObject, _: FollowerOptions, _: Arc<Workers>) -> Result<Follower> {
    Err(location::missing_feature("servers"))
}

/// Checks the name before `open` reads or changes a directory.
fn open_named(
    mut options: JsonObject,
    front_end: &FrontEnd,
    open: impl FnOnce(String, JsonObject) -> Result<Arc<Store>>,
) -> Result<Arc<Store>> {
    exit::init()?;
    let name = match options.remove("name").unwrap_or_default() {
        // Random, since a saved graph may hold it, and must not find another process's store under it.
        Value::Null => format!("store-{:016x}", random()),
        Value::String(name) => name,
        other => bail!(InvalidArgument, "a store's name must be text; got {other}"),
    };
    require!(!name.is_empty() && !name.contains('\0'), "a store's name must not be empty or hold NUL");
    let FrontEnd { name: owner, store_name, .. } = *front_end;
    require!(name != store_name, "the name {name:?} is taken by the store of {owner}'s operators");
    Store::claim_name(&name, None)?;
    let (is_default, store) = (name == DEFAULT, open(name, options)?);
    DEFAULT_STORE.get().was_opened.fetch_or(is_default, Relaxed);
    Ok(store)
}

/// The open store of that name. If that is the default one, it is opened as the environment says.
pub fn find(name: &str, front_end: &FrontEnd) -> Result<Arc<Store>> {
    match Store::find(name) {
        Err(Error { status: Status::NotFound, .. }) if name == DEFAULT => open_default(front_end),
        // A forked child has its own.
        _ if name == front_end.store_name => (front_end.find_store)(),
        found => found,
    }
}

fn open_default(front_end: &FrontEnd) -> Result<Arc<Store>> {
    let default = DEFAULT_STORE.get();
    let mut owned = default.owned.lock().unwrap();
    if default.was_opened.load(Relaxed) {
        // Another thread may just have opened it.
        return Store::find(DEFAULT)
            .map_err(|_| error!(Closed, "the store named \"default\" was closed, or nothing kept it open"));
    }
    let store = default_options()
        .and_then(|it| if it.contains_key("servers") { connect(it, front_end) } else { open(it, front_end) });
    let store = store.map_err(|cause| match cause.status {
        Status::InvalidArgument => cause.within("RECORE_STORE"),
        _ => cause,
    })?;
    Ok(owned.insert(store).clone())
}

/// The variable holds a directory, servers' addresses with commas between them, or all the options as a JSON object.
fn default_options() -> Result<JsonObject> {
    let invalid = |cause: serde_json::Error| error!(InvalidArgument, "{cause}");
    let text = env::var("RECORE_STORE");
    require!(!matches!(text, Err(VarError::NotUnicode(_))), "it is not UTF-8");
    let mut options: JsonObject = match text.unwrap_or_default() {
        text if text.trim().is_empty() => JsonObject::new(),
        text if text.trim_start().starts_with('{') => serde_json::from_str(&text).map_err(invalid)?,
        text => JsonObject::from_iter([match Location::parse(&text) {
            Location::Servers(list) => ("servers".into(), list),
            Location::Path(path) => ("path".into(), path.into()),
        }]),
    };
    require!(options.insert("name".into(), DEFAULT.into()).is_none(), "it cannot give a name");
    Ok(options)
}

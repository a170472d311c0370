//! The store that framework ops use when they name none. The process owns it.

use std::env::{self, VarError};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Status, error, require};
use serde_json::{Map, Value};

use crate::store::Store;
use crate::{recstore, registry};

pub const NAME: &str = "default";

#[derive(Default)]
pub struct Slot {
    /// The store, if it was opened here and not by the user. The lock is held while it opens.
    owned: Mutex<Option<Arc<Store>>>,
    /// Set once any store has had the name. A second one would stand in for its rows unnoticed.
    pub is_spent: AtomicBool,
    pub recstore: Mutex<Option<recstore::Shared>>,
}

/// The open store of that name. If that is the default one, it is opened as the environment says.
pub fn find(name: &str) -> Result<Arc<Store>> {
    match registry::find(name) {
        Err(Error { status: Status::NotFound, .. }) if name == NAME => open(),
        // A forked child has its own.
        _ if name == recstore::NAME => recstore::shared().map(|shared| shared.store),
        found => found,
    }
}

fn open() -> Result<Arc<Store>> {
    let slot = registry::default_slot();
    let mut owned = slot.owned.lock().unwrap();
    if slot.is_spent.load(Relaxed) {
        // Another thread may just have opened it.
        return registry::find(NAME)
            .map_err(|_| error!(Closed, "the store named \"default\" was closed, or nothing kept it open"));
    }
    let store = options()
        .and_then(|it| if it.contains_key("servers") { Store::connect(it) } else { Store::open(it) });
    let store = store.map_err(|cause| match cause {
        Error { status: Status::InvalidArgument, message: cause } => {
            error!(InvalidArgument, "RECORE_STORE: {cause}")
        }
        other => other,
    })?;
    Ok(owned.insert(store).clone())
}

/// The variable holds a directory, servers' addresses with commas between them, or all the options as a JSON object.
fn options() -> Result<Map<String, Value>> {
    let invalid = |cause: serde_json::Error| error!(InvalidArgument, "{cause}");
    let text = env::var("RECORE_STORE");
    require!(!matches!(text, Err(VarError::NotUnicode(_))), "it is not UTF-8");
    let mut options: Map<String, Value> = match text.unwrap_or_default() {
        text if text.trim().is_empty() => Map::new(),
        text if text.trim_start().starts_with('{') => serde_json::from_str(&text).map_err(invalid)?,
        list if list.contains(':') && !list.starts_with(['/', '.']) => {
            Map::from_iter([("servers".into(), list.split(',').map(str::trim).collect())])
        }
        path => Map::from_iter([("path".into(), path.into())]),
    };
    require!(options.insert("name".into(), NAME.into()).is_none(), "it cannot give a name");
    Ok(options)
}

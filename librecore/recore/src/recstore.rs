//! The store that RecStore's operators share. The process owns it.

use std::sync::Arc;

use recore_common::{Error, Result, Status};
use recore_engine::{Options, Settings};
use recore_recstore::{Client, DEFAULT_OPTIMIZER};

use crate::store::{Store, Table};
use crate::{default, registry};

pub const NAME: &str = "recstore";

/// The name that the operators without one update under.
const TABLE: &str = "default";

#[derive(Clone)]
pub struct Shared {
    pub store: Arc<Store>,
    client: Arc<Client>,
}

pub fn shared() -> Result<Shared> {
    let slot = registry::default_slot();
    let mut shared = slot.recstore.lock().unwrap();
    if let Some(shared) = &*shared {
        return Ok(shared.clone());
    }
    crate::tracing::prepare()?;
    let home = || default::find(default::NAME).and_then(|store| store.enter().map(|_| store.backend.clone()));
    let client = Arc::new(Client::for_operators(home, registry::workers(Options::default().threads())?)?);
    Ok(shared.insert(Shared { store: Store::new(NAME.into(), client.clone(), None)?, client }).clone())
}

pub fn set_server(host: &str, port: Option<u16>) -> Result<()> {
    let Shared { store, client } = shared()?;
    store.enter().and_then(|_| client.set_server(host, port))
}

/// As `recore_recstore_table` describes.
pub fn table(width: usize) -> Result<Table> {
    if let Ok(table) = registry::find(default::NAME).and_then(|store| store.table(TABLE)) {
        return Ok(table);
    }
    let (Shared { store, client }, settings) =
        (shared()?, Settings { optimizer: DEFAULT_OPTIMIZER, ..Settings::default() });
    if client.has_servers() {
        let name = format!("{width}/{TABLE}");
        let is_registered = store.backend.tables().get(&name).is_some();
        return if is_registered {
            store.table(&name)
        } else {
            store.create_table(&name, width, settings.into(), true)
        };
    }
    let store = default::find(default::NAME)?;
    match store.table(TABLE) {
        Err(Error { status: Status::NotFound, .. }) => {
            match store.create_table(TABLE, width, settings.into(), false) {
                // Another thread has just made it, or else this says that it is missing.
                Err(Error { status: Status::AlreadyExists, .. } | Error { status: Status::ReadOnly, .. }) => {
                    store.table(TABLE)
                }
                made => made,
            }
        }
        found => found,
    }
}

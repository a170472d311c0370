//! RecStore's front end: its client, and the store that its operators share, which the process owns.

use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Status};
use recore_engine::Backend;
use recore_engine::{Options, Settings};
use recore_recstore::{Client, DEFAULT_OPTIMIZER, PsType, finish_reports};

use crate::open::{self, DEFAULT, FrontEnd};
use crate::process::exit;
use crate::process::fork::PerProcess;
use crate::process::registry::workers;
use crate::store::{OpenTable, Store};

pub const FRONT_END: FrontEnd = FrontEnd {
    name: "RecStore",
    transports: &["grpc", "brpc"],
    connect: |options, workers| Ok(Arc::new(init().and_then(|()| Client::connect(options, workers))?)),
    store_name: "recstore",
    find_store: || shared().map(|(store, _)| store),
};

/// The name that the operators without one update under.
const TABLE: &str = "default";

/// Comes before anything that may report an event.
pub fn init() -> Result<()> {
    exit::after_saves(finish_reports);
    exit::init()
}

/// The operators' store, and its backend.
type Shared = (Arc<Store>, Arc<Client>);

fn shared() -> Result<Shared> {
    static SHARED: PerProcess<Mutex<Option<Shared>>> = PerProcess::new();
    let slot = SHARED.get();
    let mut shared = slot.lock().unwrap();
    if let Some(shared) = &*shared {
        return Ok(shared.clone());
    }
    init()?;
    let default = || {
        open::find(DEFAULT, &FRONT_END)
            .and_then(|it| it.enter().map(|_| it.backend().clone() as Arc<dyn Backend>))
    };
    let client = Arc::new(Client::for_operators(default, workers(Options::default().threads())?)?);
    Ok(shared.insert((Store::new(FRONT_END.store_name.into(), client.clone(), None)?, client)).clone())
}

pub fn set_server(host: &str, port: Option<u16>) -> Result<()> {
    let (store, client) = shared()?;
    store.enter().and_then(|_| client.set_server(host, port))
}

pub fn set_ps_type(name: &str) -> Result<()> {
    let (store, client) = shared()?;
    store.enter().and_then(|_| client.set_ps_type(PsType::named(name)?))
}

pub fn ps_type() -> Result<PsType> {
    Ok(shared()?.1.ps_type())
}

/// As `recore_recstore_table` describes.
pub fn table(width: usize) -> Result<OpenTable> {
    if let Ok(table) = Store::find(DEFAULT).and_then(|store| OpenTable::find(&store, TABLE)) {
        return Ok(table);
    }
    let (store, client) = shared()?;
    let schema = Settings { optimizer: DEFAULT_OPTIMIZER, ..Settings::default() }.into();
    if client.has_servers() {
        let name = format!("{width}/{TABLE}");
        return match store.backend().tables().get(&name) {
            Some(_) => OpenTable::find(&store, &name),
            None => OpenTable::create(&store, &name, width, schema, true),
        };
    }
    let store = open::find(DEFAULT, &FRONT_END)?;
    match OpenTable::find(&store, TABLE) {
        Err(Error { status: Status::NotFound, .. }) => {}
        found => return found,
    }
    match OpenTable::create(&store, TABLE, width, schema, false) {
        // Another thread has just made it, or else this says that it is missing.
        Err(Error { status: Status::AlreadyExists | Status::ReadOnly, .. }) => OpenTable::find(&store, TABLE),
        made => made,
    }
}

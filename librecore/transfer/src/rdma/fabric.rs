//! An endpoint's adapters.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use recore_common::Result;
use serde_json::{Value, json};

use super::establish::establish;
use super::link::Link;
use super::port::Port;
use super::settings::Settings;
use super::verbs::Device;
use crate::net::{ConnectionState, Handshake};

/// Ports are looked up anew for each connection, since links come and go.
pub struct Fabric {
    settings: Settings,
    devices: Vec<Arc<Device>>,
    turns: AtomicUsize,
}

impl Fabric {
    pub fn open(settings: &Settings) -> Result<Self> {
        let devices = Device::open_all(settings.device.as_deref())?;
        Port::find(&devices, settings)?;
        // A host's processes should not all begin with the same adapter.
        Ok(Self { settings: settings.clone(), devices, turns: (std::process::id() as usize).into() })
    }

    /// The ports that it could use now.
    pub fn info(&self) -> Value {
        let describe = |Port { rail, gid_index, .. }| {
            json!({
                "device": rail.device,
                "port": rail.port,
                "gid_index": gid_index,
                "gid": rail.gid,
                "network": rail.network,
                "gigabits": rail.gigabits,
            })
        };
        Port::find(&self.devices, &self.settings).unwrap_or_default().into_iter().map(describe).collect()
    }

    /// Both sides run this at once. It succeeds only once data has crossed in both directions.
    pub fn establish(&self, handshake: &mut Handshake, state: Arc<ConnectionState>) -> Result<Link> {
        let ports = Port::find(&self.devices, &self.settings);
        establish(handshake, ports, &self.settings, self.turns.fetch_add(1, Relaxed), state)
    }
}

//! RDMA through verbs: `establish` makes a `Link`, whose `lanes` carry transfers beside its `messages`.

mod establish;
mod lanes;
mod link;
mod messages;
mod port;
mod probe;
mod rails;
mod settings;
#[cfg(test)]
mod tests;
mod verbs;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use recore_common::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use port::Port;
use verbs::Device;

pub(super) use link::Link;
pub use settings::{Completion, Settings};

/// What a link tells its connection, from any thread. Neither call may wait, or drop the link.
pub(super) trait Events: Send + Sync {
    fn deliver(&self, message: Vec<u8>);
    fn fail(&self, cause: Error);
}

/// A region, as its owner's adapter knows it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Remote {
    address: u64,
    key: u32,
}

/// An endpoint's adapters. Their ports are looked at anew for each connection, since links come and go.
pub(super) struct Fabric {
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

    fn next_turn(&self) -> usize {
        self.turns.fetch_add(1, Relaxed)
    }
}

//! What a cache is made with, and keeps for its whole life.

use std::sync::Arc;

use recore_common::{Result, Status, Workers, require};
use recore_copy::gpu::{Allocation, Device, OwnedStream};
use recore_engine::{Backend, TableHandle, parse_bytes};
use serde::Deserialize;
use serde_json::Value;

use crate::directory::MAX_TABLES;
use crate::kernels::Kernels;
use crate::stats::Counters;

/// As `recore_cache_new` describes them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    device: String,
    size: Value,
    #[serde(default)]
    pub(crate) exclusive: bool,
}

pub struct Context {
    /// Not the one that this cache is in front of, but the one within it.
    pub backend: Arc<dyn Backend>,
    /// Everything else knows a table by its number here.
    pub tables: Vec<Arc<TableHandle>>,
    pub device: &'static Device,
    pub kernels: Kernels,
    pub memory: Allocation,
    pub size: usize,
    /// For fetches and write-backs.
    pub side_stream: OwnedStream,
    /// For steps and norms, whose callers name no stream.
    pub step_stream: OwnedStream,
    pub counters: Counters,
}

impl Context {
    pub fn new(backend: Arc<dyn Backend>, tables: Vec<Arc<TableHandle>>, options: &Options) -> Result<Self> {
        let count = tables.len();
        require!((1..=MAX_TABLES).contains(&count), "a cache takes 1 to {MAX_TABLES} tables, not {count}");
        require!(options.device != "cpu", "a cache is on a GPU: its device is \"cuda:N\" or \"hip:N\"");
        let (size, device) = (parse_bytes("size", &options.size)? as usize, Device::open(&options.device)?);
        let memory = device.allocate(size).map_err(|cause| match cause.status {
            Status::OutOfMemory => {
                cause.within(&format!("{device} has no room for a cache of {size} bytes; use a smaller one"))
            }
            _ => cause,
        })?;
        let counters = Counters::default();
        counters.update(|stats| (stats.device, stats.size) = (device.to_string(), size as u64));
        Ok(Self {
            backend,
            tables,
            device,
            kernels: Kernels::load(device)?,
            memory,
            size,
            side_stream: OwnedStream::new(device.driver())?,
            step_stream: OwnedStream::new(device.driver())?,
            counters,
        })
    }

    pub fn workers(&self) -> &Workers {
        &self.backend.exec().workers
    }

    pub fn number_of(&self, table: &TableHandle) -> Option<usize> {
        self.tables.iter().position(|own| std::ptr::eq(&**own, table))
    }

    pub fn is_alive(&self, table: usize) -> bool {
        self.tables[table].check_alive().is_ok()
    }
}

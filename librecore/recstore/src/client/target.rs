//! Where the operators' rows are, which a program may change as it runs.

use std::sync::Arc;

use recore_common::Result;

use super::channel::{ChannelOptions, Protocol};
use super::local::{GetStore, Local};
use super::remote::Remote;
use super::row_store::RowStore;
use super::sharding::Sharding;
use crate::config::{PsType, file};

#[derive(Clone)]
pub struct Target {
    pub ps_type: PsType,
    /// The last that were named. They are kept while the rows are in this process.
    servers: Option<Sharding>,
    get_store: GetStore,
}

impl Target {
    /// As `recstore_config.json` says. With no such file, the rows are in the store that `get_store` gives.
    pub fn configured(get_store: GetStore) -> Result<Self> {
        let ps_type = file::find()?.map_or(Ok(PsType::HierKv), |path| file::read(&path, PsType::of))?;
        Ok(Self { ps_type, servers: Sharding::configured()?, get_store })
    }

    pub fn at(&self, host: &str, port: Option<u16>) -> Result<Self> {
        let ps_type = if self.ps_type == PsType::HierKv { PsType::Grpc } else { self.ps_type };
        Ok(Self { ps_type, servers: Some(Sharding::at(host, port)?), ..*self })
    }

    pub fn by(&self, ps_type: PsType) -> Self {
        Self { ps_type, ..self.clone() }
    }

    pub fn open(&self) -> Result<Arc<dyn RowStore>> {
        let protocol = match self.ps_type {
            PsType::HierKv => return Ok(Arc::new(Local::new(self.get_store))),
            PsType::Brpc => Protocol::Brpc,
            PsType::Grpc | PsType::Rdma | PsType::LocalShm => Protocol::Grpc,
        };
        let servers = self.servers.clone().map_or_else(|| Sharding::at("", None), Ok)?;
        Ok(Arc::new(Remote::new(servers, ChannelOptions::new(protocol, None, None)?)))
    }
}

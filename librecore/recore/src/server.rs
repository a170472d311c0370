//! A server that this process hosts.

use std::sync::Arc;

use recore_cluster::{JsonObject, Server};
use recore_common::Result;

use crate::{exit, registry};

/// Dropping it closes it, and so saves it.
pub struct Hosted {
    pub server: Arc<Server>,
    pub path: Option<String>,
}

impl Hosted {
    pub fn start(options: JsonObject) -> Result<Arc<Self>> {
        crate::tracing::prepare()?;
        let path = options.get("path").and_then(|path| std::path::absolute(path.as_str()?).ok());
        let path = path.map(|path| path.to_string_lossy().into_owned());
        let hosted = Arc::new(Self { server: Arc::new(Server::start(options)?), path });
        registry::add_server(&hosted);
        Ok(hosted)
    }
}

impl Drop for Hosted {
    fn drop(&mut self) {
        let server = self.server.clone();
        _ = exit::save(self.path.take(), move || server.close(true));
    }
}

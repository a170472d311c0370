//! A server that this process hosts.

use std::sync::Arc;

use recore_cluster::Server;
use recore_common::Result;
use recore_engine::JsonObject;

use crate::process::exit::{self, SaveAtExit, Stage};

/// Dropping it closes it, and so saves it.
pub struct HostedServer {
    server: Arc<Server>,
    path: Option<String>,
}

impl HostedServer {
    pub fn start(options: JsonObject) -> Result<Arc<Self>> {
        exit::init()?;
        let path = options.get("path").and_then(|path| std::path::absolute(path.as_str()?).ok());
        let path = path.map(|path| path.to_string_lossy().into_owned());
        let hosted = Arc::new(Self { server: Arc::new(Server::start(options)?), path });
        exit::register(Stage::Servers, &hosted);
        Ok(hosted)
    }

    pub fn server(&self) -> &Server {
        &self.server
    }
}

impl SaveAtExit for HostedServer {
    fn path(&self) -> Option<String> {
        self.path.clone()
    }

    fn save(&self) -> Result<()> {
        self.server.close(true)
    }
}

impl Drop for HostedServer {
    fn drop(&mut self) {
        let server = self.server.clone();
        _ = exit::save(self.path.take(), move || server.close(true));
    }
}

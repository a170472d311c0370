//! Reaching a store's servers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::{Arg, Args};
use recore_cluster::Client;
use recore_common::Workers;
use recore_engine::{JsonObject, names_servers};
use serde_json::json;

use crate::terminal::Usage;

/// A store on servers.
#[derive(Args)]
pub struct Servers {
    /// Every server's HOST:PORT, in the order of the shards, with commas or spaces between them; or a cluster's URL
    #[arg(required = true, value_name = "SERVERS")]
    servers: Vec<String>,
    #[command(flatten)]
    pub access: AccessArgs,
}

/// How to connect.
#[derive(Args)]
#[command(next_help_heading = "Options for servers")]
pub struct AccessArgs {
    /// Holds their token, in place of RECORE_TOKEN
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust this authority
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<String>,
    /// The name in their certificates, if that is not their host's
    #[arg(long, value_name = "NAME", requires = "tls_ca")]
    tls_name: Option<String>,
    /// The client's certificate, for mutual TLS
    #[arg(long, value_name = "FILE", requires_all = ["tls_ca", "tls_key"])]
    tls_certificate: Option<String>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<String>,
    /// How long a server may be silent [default: 30, or 5 for status and doctor]
    #[arg(long, value_name = "SECONDS")]
    pub timeout: Option<f64>,
}

impl Servers {
    pub fn options(&self) -> Result<JsonObject> {
        let is_valid = self.servers.iter().all(|it| names_servers(it));
        ensure!(
            is_valid,
            Usage(
                "SERVERS are addresses such as HOST:PORT, or an etcd:// URL; for a directory, use `recore inspect`"
            )
        );
        self.access.options(&self.servers.join(","))
    }

    pub fn attach(&self) -> Result<Client> {
        attach(self.options()?)
    }
}

impl AccessArgs {
    /// `None` if the argument is a directory.
    pub fn attach(&self, store: &Path) -> Result<Option<Client>> {
        as_servers(store).map(|list| attach(self.options(list)?)).transpose()
    }

    /// As `attach`, but new servers become a store.
    pub fn connect(&self, store: &Path) -> Result<Option<Client>> {
        let connect = |options| Ok(Client::connect(options, Arc::new(Workers::new(1)?))?);
        as_servers(store).map(|list| connect(self.options(list)?)).transpose()
    }

    pub fn options(&self, list: &str) -> Result<JsonObject> {
        ensure!(self.timeout.is_none_or(f64::is_finite), "timeout must be a finite number of seconds");
        let servers: Vec<_> = list.split([',', ' ']).filter(|it| !it.is_empty()).collect();
        let tls = |ca| json!({"ca": ca, "name": self.tls_name, "certificate": self.tls_certificate, "key": self.tls_key});
        Ok(serde_json::from_value(json!({
            "servers": servers,
            "token_file": serde_json::to_value(&self.token_file)?,
            "tls": self.tls_ca.as_ref().map(tls),
            "timeout": self.timeout,
        }))?)
    }
}

/// Says in the help that a command's PATH goes to `AccessArgs::attach`.
pub fn path_or_servers(argument: Arg) -> Arg {
    let help = "The store's directory, its servers' addresses with commas between them, its cluster's URL, a frozen file, or an s3:// URL";
    if argument.get_id() == "path" { argument.help(help) } else { argument }
}

fn as_servers(store: &Path) -> Option<&str> {
    store.to_str().filter(|list| names_servers(list) && !store.exists())
}

fn attach(options: JsonObject) -> Result<Client> {
    Ok(Client::attach(options, Arc::new(Workers::new(1)?))?)
}

//! `recore cluster`.

use anyhow::Result;
use clap::Subcommand;
use recore_cluster::{Client, Registry};

use crate::servers::AccessArgs;
use crate::terminal::{say, spinner};

#[derive(Subcommand)]
pub enum Cluster {
    /// Record a new cluster in etcd. Servers then join it with `recore serve --cluster URL`
    Create {
        /// etcd://HOST:PORT/NAME, with commas between etcd's members
        url: String,
        /// How many servers have a copy of each row
        #[arg(long, value_name = "N", default_value_t = 2)]
        replicas: usize,
        /// Keep this many of the newest checkpoints, besides the named ones [default: 2]
        #[arg(long, value_name = "N")]
        keep: Option<u32>,
    },
    /// Move a server's partitions to the others, so that it can be stopped for good
    Remove {
        /// etcd://HOST:PORT/NAME
        url: String,
        /// The server's HOST:PORT, as `recore status` shows it
        address: String,
        #[command(flatten)]
        access: AccessArgs,
    },
}

impl Cluster {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Create { url, replicas, keep } => match Registry::new(&url)?.create(replicas, keep)? {
                true => say(format!("Created {url}. It starts to serve once it has {replicas} servers.")),
                false => say(format!("{url} exists already, with those settings.")),
            },
            Self::Remove { url, address, access } => {
                let spinner = spinner("draining");
                let mut show = |left| spinner.set_message(format!("draining: {left} partitions are left"));
                Client::remove_server(access.options(&url)?, &address, &mut show)?;
                drop(spinner);
                say(format!("{address} has left the cluster. Stop it, and its directory can be deleted."))
            }
        }
    }
}

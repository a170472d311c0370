//! `recore reshard`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;

use crate::terminal::{Usage, count, say, spinner, warn};

#[derive(Args)]
pub struct Reshard {
    /// All of the store's directories, in any order, or its copy's s3:// URL. They stay as they are
    #[arg(required = true, value_name = "DIR")]
    from: Vec<PathBuf>,
    /// A new directory for each shard, in order. One is a store that opens without a server
    #[arg(long, required = true, num_args = 1.., value_name = "DIR")]
    to: Vec<PathBuf>,
    /// The new head's id or name. Without one: what the servers saved as they stopped, or else the head
    #[arg(long, value_name = "C")]
    checkpoint: Option<String>,
}

impl Reshard {
    pub fn run(self) -> Result<()> {
        let listed = self.to.iter().find(|path| path.to_string_lossy().contains(','));
        ensure!(
            listed.is_none() || self.to.len() > 1,
            Usage("give the new directories with spaces between them, not commas")
        );
        if self.checkpoint.is_none() && self.from.iter().any(|path| recore_cluster::has_unsaved_changes(path))
        {
            warn("a server is running, or was killed: the changes that it has not saved are left out");
        }
        let spinner = spinner("resharding");
        let from = self.from.iter().map(|path| recore_s3::disk(path)).collect::<Result<Vec<_>, _>>()?;
        let checkpoint = recore_cluster::reshard(&from, &self.to, self.checkpoint.as_deref())?;
        drop(spinner);
        say(format!("Made {} with checkpoint {}.", count(self.to.len() as u64, "shard"), checkpoint.id))
    }
}

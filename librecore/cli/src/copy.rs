//! `recore copy`.

use std::fs::{File, Permissions};
use std::io::{self, Seek};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::HumanBytes;
use recore_cluster::Client;
use recore_engine::{Backend, CheckpointReader, Checkpoints, LocalDisk, StoreBuilder, is_url};
use recore_s3::{Copied, Location};

use crate::output::Output;
use crate::servers::{AccessArgs, path_or_servers};
use crate::store::ReadArgs;
use crate::terminal::{progress, report_to, say, spinner};

#[derive(Args)]
#[command(mut_args(path_or_servers))]
pub struct CopyCheckpoint {
    #[command(flatten)]
    store: ReadArgs,
    /// The new store's directory, a frozen file's new path, an s3:// URL, or servers to restore it on
    dest: PathBuf,
    /// Replace a frozen file that exists, or the servers' tables
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    access: AccessArgs,
}

impl CopyCheckpoint {
    pub fn run(self) -> Result<()> {
        let (dest, client) = (self.dest.to_string_lossy(), self.access.attach(&self.store.path)?);
        if let Some(servers) = self.access.connect(&self.dest)? {
            return self.restore(&self.store.whole_reader(client.as_ref())?, &servers);
        }
        if let Some(file) = self.store.file()? {
            return self.copy_frozen(file);
        }
        if is_url(&self.dest) {
            let (place, reader) = (Location::parse(&dest)?, self.store.whole_reader(client.as_ref())?);
            let (id, bar) = (reader.checkpoint().id, progress("uploading", u64::MAX));
            let Copied { uploaded_bytes, bytes } =
                recore_s3::copy_checkpoint(reader, &place, report_to(&bar))?;
            drop(bar);
            let (new, all) = (HumanBytes(uploaded_bytes), HumanBytes(bytes));
            return say(format!("Copied checkpoint {id} to {dest}, and uploaded {new} of its {all}."));
        }
        let (disk, spinner) = (|| LocalDisk::new(&self.dest), spinner("copying"));
        match client {
            Some(client) => client.copy(self.store.checkpoint.as_deref(), disk())?,
            None => StoreBuilder::copy(&self.store.whole_reader(None)?, disk())?,
        }
        drop(spinner);
        let id = CheckpointReader::list(disk())?.head.expect("the copy has a checkpoint");
        say(format!("Copied checkpoint {id} to {dest}."))
    }

    fn restore(&self, reader: &CheckpointReader, servers: &Client) -> Result<()> {
        let has_tables =
            || servers.stats().map(|it| it["tables"].as_object().is_some_and(|it| !it.is_empty()));
        ensure!(
            self.force || !has_tables()?,
            "the servers have tables, which that would replace; give --force"
        );
        let bar = progress("restoring", reader.tables().map(|it| it.live_bytes()).sum());
        let id = servers.restore(reader, &mut |bytes| bar.set_position(bytes))?.id;
        drop(bar);
        say(format!(
            "Restored checkpoint {} on {}, as checkpoint {id}.",
            reader.checkpoint().id,
            self.dest.display()
        ))
    }

    /// Only one that is whole and undamaged.
    fn copy_frozen(&self, mut file: File) -> Result<()> {
        let output = Output::create(&self.dest, self.force)?;
        self.store.map(file.try_clone()?)?.verify(report_to(&progress("verifying", u64::MAX)))?;
        file.rewind()?;
        output.stream(|mut to| io::copy(&mut file, &mut to).map(drop))?;
        // As `freeze` leaves it.
        output.stream(|to| to.set_permissions(Permissions::from_mode(to.metadata()?.mode() & 0o444)))?;
        Output::finish(vec![output])?;
        say(format!("Copied the frozen file to {}.", self.dest.display()))
    }
}

//! `recore freeze`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use recore_engine::is_url;
use recore_frozen::Freezer;
use recore_s3::Location;
use serde_json::json;

use crate::output::check_is_free;
use crate::servers::{AccessArgs, path_or_servers};
use crate::store::{Opened, ReadArgs};
use crate::terminal::{count, progress, say};

#[derive(Args)]
#[command(mut_args(path_or_servers))]
pub struct Freeze {
    #[command(flatten)]
    store: ReadArgs,
    /// The file to write, or an s3:// URL
    file: PathBuf,
    /// A table to take; all, unless any is given
    #[arg(long = "table", value_name = "NAME")]
    tables: Option<Vec<String>>,
    /// How the file holds the values; as each table does, unless given
    #[arg(long, value_parser = ["f32", "f16", "bf16", "int8"])]
    dtype: Option<String>,
    /// Replace a file that exists
    #[arg(long)]
    force: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: AccessArgs,
}

impl Freeze {
    pub fn run(self) -> Result<()> {
        let name = self.file.to_str().context("FILE must be UTF-8")?;
        let object = is_url(name).then(|| Location::parse(name)).transpose()?;
        check_is_free(&self.file, object.as_ref(), self.force)?;
        let mut client = self.access.attach(&self.store.path)?;
        let opened = match client.take_if(|_| self.store.checkpoint.is_none()) {
            Some(client) => Opened::Store(Box::new(client)),
            None => self.store.open(client.as_ref())?,
        };
        let bar = progress("freezing", u64::MAX);
        let report = |work| bar.inc(work);
        let mut freezer =
            Freezer::new(opened.rows(), self.tables, serde_json::from_value(json!(self.dtype))?)?;
        freezer.progress = &report;
        bar.set_length(freezer.work());
        let rows = match &object {
            Some(object) => {
                recore_s3::upload(object, |file| freezer.write(file, name, &std::env::temp_dir()))?
            }
            None => freezer.write_file(name)?,
        };
        bar.finish_and_clear();
        if self.json {
            return say(json!({"checkpoint": opened.checkpoint(), "rows": rows}).to_string());
        }
        say(format!("Froze {}{} to {name}.", count(rows, "row"), opened.of_checkpoint()))
    }
}

//! `recore export`.

mod arrays;
mod columns;
mod rows;
mod text;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::json;

use crate::output::Output;
use crate::servers::{AccessArgs, path_or_servers};
use crate::store::ReadArgs;
use crate::terminal::{Usage, count, say};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Parquet,
    Arrow,
    Safetensors,
    Npy,
    Word2vec,
    Glove,
}

#[derive(Args)]
#[command(mut_args(path_or_servers))]
pub struct Export {
    #[command(flatten)]
    store: ReadArgs,
    /// The table's name
    table: String,
    /// The file to write, or an s3:// URL
    file: PathBuf,
    /// The file's format, unless its name ends in .parquet, .arrow, .feather, .safetensors, .npy, .vec (word2vec)
    /// or .txt (GloVe)
    #[arg(long)]
    format: Option<Format>,
    /// For a text FILE, a file with a word on each line. Each key is written as the word that hashes to it
    #[arg(long, value_name = "FILE")]
    words: Option<PathBuf>,
    /// For an .npy FILE, the .npy file that gets the keys
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    /// For a Parquet, Arrow or safetensors FILE, add the optimizer's state
    #[arg(long)]
    state: bool,
    /// Write one matrix, in which row i is key i's
    #[arg(long, conflicts_with_all = ["keys", "state"])]
    dense: bool,
    /// The dense matrix's length, in place of the largest key plus one
    #[arg(long, value_name = "N", requires = "dense")]
    rows: Option<u64>,
    /// Overwrite files that exist
    #[arg(long)]
    force: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: AccessArgs,
}

impl Export {
    pub fn run(self) -> Result<()> {
        let format = self.format()?;
        let output = Output::create(&self.file, self.force)?;
        let keys = self.keys.as_ref().map(|path| Output::create(path, self.force)).transpose()?;
        let client = self.access.attach(&self.store.path)?;
        let opened = self.store.open(client.as_ref())?;
        let table = &opened.rows().table(&self.table)?;
        let rows = match (format, &keys) {
            _ if self.dense => arrays::write_dense(table, &output, self.rows, format == Format::Npy)?,
            (_, Some(keys)) => arrays::write_npy(table, &output, keys)?,
            (Format::Parquet, _) => columns::write_parquet(table, &output, self.state)?,
            (Format::Arrow, _) => columns::write_arrow(table, &output, self.state)?,
            (Format::Word2vec | Format::Glove, _) => {
                text::write(table, &output, self.words.as_deref(), format == Format::Word2vec)?
            }
            (Format::Safetensors | Format::Npy, _) => arrays::write_safetensors(table, &output, self.state)?,
        };
        Output::finish(keys.into_iter().chain([output]).collect())?;
        if self.json {
            return say(
                json!({"checkpoint": opened.checkpoint(), "table": self.table, "rows": rows}).to_string()
            );
        }
        say(format!("Exported {}{} to {}.", count(rows, "row"), opened.of_checkpoint(), self.file.display()))
    }

    /// Also checks that the flags suit it.
    fn format(&self) -> Result<Format, Usage> {
        use Format::*;
        let format = match (self.format, self.file.extension().and_then(|it| it.to_str())) {
            (Some(format), _) => format,
            (_, Some("parquet")) => Parquet,
            (_, Some("arrow" | "feather")) => Arrow,
            (_, Some("safetensors")) => Safetensors,
            (_, Some("npy")) => Npy,
            (_, Some("vec")) => Word2vec,
            (_, Some("txt")) => Glove,
            _ => {
                return Err(Usage(
                    "FILE must end in .parquet, .arrow, .feather, .safetensors, .npy, .vec or .txt; or pass --format",
                ));
            }
        };
        Err(Usage(match format {
            _ if self.rows.is_some() && !self.dense => "--rows is for --dense",
            Npy | Word2vec | Glove if self.state => "--state needs a .parquet, .arrow or .safetensors FILE",
            Npy if self.keys.is_none() && !self.dense => {
                "an .npy file holds one array: pass --keys KEYS.npy, or --dense"
            }
            _ if format != Npy && self.keys.is_some() => {
                "--keys is for an .npy FILE: the others hold their own keys"
            }
            Parquet | Arrow | Word2vec | Glove if self.dense => "--dense needs a .safetensors or .npy FILE",
            Parquet | Arrow | Safetensors | Npy if self.words.is_some() => {
                "--words is for a word2vec or GloVe FILE"
            }
            _ => return Ok(format),
        }))
    }
}

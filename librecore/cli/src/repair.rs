//! `recore repair`.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use recore_cluster::{Findings, RepairOptions};
use recore_engine::Repaired;

use crate::terminal::{count, say, spinner};

const REPORT: &str = "repair.json";

/// The most keys of one kind that are printed.
const SHOWN_KEYS: usize = 100;

#[derive(Args)]
pub struct Repair {
    /// The damaged store's directory, or one shard's. It stays as it is
    path: PathBuf,
    /// The new directory
    #[arg(long, value_name = "DEST")]
    to: PathBuf,
    /// For a shard that has lost its catalog: the directory of another shard of its store
    #[arg(long, value_name = "DIR")]
    shard_of: Option<PathBuf>,
    /// Where lost rows' keys are unknown, take all the rows that only the checkpoint before has, deleted or not
    #[arg(long)]
    restore_missing: bool,
    /// Print the findings as JSON, as they are in DEST/repair.json
    #[arg(long)]
    json: bool,
}

impl Repair {
    pub fn run(self) -> Result<()> {
        let options =
            RepairOptions { sibling: self.shard_of.as_deref(), restores_missing: self.restore_missing };
        let findings = {
            let _spinner = spinner("repairing");
            recore_cluster::repair(&self.path, &self.to, options)?
        };
        let (report, json) = (self.to.join(REPORT), serde_json::to_string(&findings)?);
        let saved = fs::write(&report, &json).with_context(|| format!("cannot write {}", report.display()));
        match self.json {
            true => say(&json)?,
            false => self.describe(&findings).into_iter().try_for_each(say)?,
        }
        saved
    }

    fn describe(&self, found: &Findings) -> Vec<String> {
        let mut lines = Vec::new();
        if found.catalog_is_lost {
            lines.push("The catalog is lost, and was made anew from the manifests.".into());
        }
        let (corrected, lost) = (found.corrected_files.iter(), found.lost_checkpoints.iter());
        lines.extend(corrected.map(|name| format!("One flipped bit in {name} was corrected.")));
        lines.extend(lost.map(|id| format!("Checkpoint {id} is lost with its manifest.")));
        let manifests = found.lost_manifests.iter();
        lines.extend(manifests.map(|name| format!("{name} is lost, and with it a checkpoint.")));
        if found.head_is_partial {
            lines.push(
                "The head is partial: it lacks the rows that had changed when the disk was full.".into(),
            );
        }
        lines.extend(found.tables.iter().flat_map(describe_table));
        lines.extend(found.log.iter().filter(|log| log.is_cut).map(|log| {
            let (kept, lost) = (count(log.kept_calls, "call"), count(log.lost_calls, "later call"));
            format!("The log is damaged. It keeps {kept}, and loses the damaged part, with {lost} that could be counted.")
        }));
        if lines.is_empty() {
            lines.push("No row was damaged.".into());
        }
        let caveat = match found.old_head {
            None => ", but ALL its rows may be from before a lost head",
            old if old != found.head => ", so ALL its rows are from before the lost head",
            _ if found.catalog_is_lost => "; if the store had been rolled back, do that again",
            _ => "",
        };
        let opens = match found.log.as_ref().filter(|log| !log.is_cut || log.kept_calls > 0) {
            Some(_) => Some(" It opens at its last save, and replays its log.".into()),
            None => found.head.map(|id| format!(" It opens at checkpoint {id}{caveat}.")),
        };
        lines.push(format!("Made {}.{}", self.to.display(), opens.unwrap_or_default()));
        lines.push(format!("{} lists every key.", self.to.join(REPORT).display()));
        lines
    }
}

fn describe_table(repaired: &Repaired) -> Vec<String> {
    let Repaired { checkpoint, table, corrected, older, lost, unknown, missing, lost_counts } = repaired;
    let older = older.iter().map(|(key, id)| format!("{key} (checkpoint {id})"));
    let lines = [
        Some(format!("Checkpoint {checkpoint}, table {table:?}:")),
        list("corrected, after one flipped bit", corrected.iter()),
        list("taken from an older checkpoint", older),
        list("lost", lost.iter()),
        (*unknown > 0).then(|| format!("  {} lost, whose keys cannot be read", count(*unknown, "row"))),
        list("either lost or deleted since the checkpoint before", missing.iter()),
        (*lost_counts > 0).then(|| format!("  {} lost", count(*lost_counts, "admission count"))),
    ];
    lines.into_iter().flatten().collect()
}

fn list(fate: &str, keys: impl ExactSizeIterator<Item = impl std::fmt::Display>) -> Option<String> {
    let (total, mut line) = (keys.len(), format!("  {} {fate}:", count(keys.len() as u64, "row")));
    keys.take(SHOWN_KEYS).for_each(|key| _ = write!(line, " {key}"));
    (total > 0).then(|| line + if total > SHOWN_KEYS { " ..." } else { "" })
}

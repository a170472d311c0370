//! `recore verify`.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use clap::Args;
use recore_common::Error;
use recore_engine::{Checkpoint, CheckpointReader};

use crate::store::ReadArgs;
use crate::terminal::{count, progress, report_to, say};

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    store: ReadArgs,
}

/// Checkpoints share segments, so each is read once and each fault is reported once.
#[derive(Default)]
struct Checked {
    checkpoints: u64,
    segments: HashSet<u32>,
    faults: HashSet<String>,
}

impl Verify {
    pub fn run(self) -> Result<()> {
        if let Some(frozen) = self.store.frozen()? {
            frozen.verify(report_to(&progress("verifying", u64::MAX)))?;
            return say("No damage in the frozen file.");
        }
        let mut checked = Checked::default();
        if self.store.checkpoint.is_none() && self.store.catalog()?.log.is_some() {
            match CheckpointReader::verify_log(self.store.disk()?) {
                Ok(true) => say("No damage in the log.")?,
                Ok(false) => say("The log was not checked, since its writer is running.")?,
                Err(fault) => checked.report(fault)?,
            }
        }
        // Again only if a writer has replaced all that were listed: checking none proves nothing.
        while checked.checkpoints == 0 {
            let catalog = self.store.catalog()?;
            let listed = match &self.store.checkpoint {
                Some(which) => vec![catalog.find(which)?],
                None if catalog.all().next().is_none() && checked.faults.is_empty() => {
                    return say("The store has no checkpoint yet.");
                }
                None if catalog.all().next().is_none() => break,
                None => catalog.all().collect(),
            };
            listed.into_iter().try_for_each(|checkpoint| self.check(checkpoint, &mut checked))?;
        }
        let Checked { checkpoints, segments, faults } = checked;
        let (checkpoints, path) = (count(checkpoints, "checkpoint"), self.store.path.display());
        let found = count(faults.len() as u64, "problem");
        ensure!(faults.is_empty(), "found {found} in {checkpoints} of {path}");
        say(format!("No damage in {checkpoints} and {}.", count(segments.len() as u64, "segment")))
    }

    fn check(&self, Checkpoint { id, uid, .. }: &Checkpoint, checked: &mut Checked) -> Result<()> {
        match CheckpointReader::open(self.store.disk()?, Some(uid)) {
            Ok(reader) => {
                let bar = progress("verifying", reader.segment_bytes());
                let faults = reader.verify(|number| checked.segments.insert(number), |bytes| bar.inc(bytes));
                drop(bar);
                faults.into_iter().try_for_each(|fault| checked.report(fault))?;
            }
            Err(_) if self.store.catalog()?.all().all(|it| it.uid != *uid) => {
                return say(format!("Checkpoint {id} was dropped by the writer meanwhile."));
            }
            Err(fault) => {
                checked.report(fault)?;
                say(format!("Checkpoint {id} cannot be opened, so its other files may be unchecked."))?;
            }
        }
        checked.checkpoints += 1;
        Ok(())
    }
}

impl Checked {
    fn report(&mut self, fault: Error) -> Result<()> {
        if self.faults.insert(fault.to_string()) { say(fault.to_string()) } else { Ok(()) }
    }
}

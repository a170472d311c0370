//! `recore verify`.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use clap::Args;
use recore_common::Error;
use recore_engine::{Checkpoint, CheckpointReader, LocalDisk};

use crate::store::Reading;
use crate::terminal::{count, progress, say};

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    store: Reading,
}

/// Checkpoints share segments, so each is read once and each fault is told once.
#[derive(Default)]
struct Findings {
    checkpoints: u64,
    segments: HashSet<u32>,
    faults: HashSet<String>,
}

impl Verify {
    pub fn run(self) -> Result<()> {
        let mut findings = Findings::default();
        // Again only if a writer has replaced all that were listed: checking none proves nothing.
        while findings.checkpoints == 0 {
            let catalog = self.store.catalog()?;
            let listed = match &self.store.checkpoint {
                Some(which) => vec![catalog.find(which)?],
                None if catalog.all().next().is_none() => return say("The store has no checkpoint yet."),
                None => catalog.all().collect(),
            };
            listed.into_iter().try_for_each(|checkpoint| self.check(checkpoint, &mut findings))?;
        }
        let Findings { checkpoints, segments, faults } = findings;
        let (checkpoints, path) = (count(checkpoints, "checkpoint"), self.store.path.display());
        ensure!(
            faults.is_empty(),
            "found {} in {checkpoints} of {path}",
            count(faults.len() as u64, "fault")
        );
        say(format!("No damage in {checkpoints} and {}.", count(segments.len() as u64, "segment")))
    }

    fn check(&self, Checkpoint { id, uid, .. }: &Checkpoint, findings: &mut Findings) -> Result<()> {
        match CheckpointReader::open(LocalDisk::new(&self.store.path), Some(uid)) {
            Ok(snapshot) => {
                let bar = progress("verifying", snapshot.segment_bytes());
                let faults =
                    snapshot.verify(|number| findings.segments.insert(number), |bytes| bar.inc(bytes));
                drop(bar);
                faults.into_iter().try_for_each(|fault| findings.tell(fault))?;
            }
            Err(_) if self.store.catalog()?.all().all(|it| it.uid != *uid) => {
                return say(format!("Checkpoint {id} was dropped by the writer meanwhile."));
            }
            Err(fault) => {
                findings.tell(fault)?;
                say(format!("Checkpoint {id} cannot be opened, so its other files may be unchecked."))?;
            }
        }
        findings.checkpoints += 1;
        Ok(())
    }
}

impl Findings {
    fn tell(&mut self, fault: Error) -> Result<()> {
        if self.faults.insert(fault.to_string()) { say(fault.to_string()) } else { Ok(()) }
    }
}

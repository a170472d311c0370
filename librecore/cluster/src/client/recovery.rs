//! Putting a store that has lost updates at the newest state that all its shards have saved.
//!
//! What servers saved as they stopped is first listed as a checkpoint, so recovery deletes nothing that was saved.

use std::collections::BTreeMap;

use recore_common::{Error, Result, Status, error};
use recore_engine::{Backend, Catalog, Checkpoint, Description, Label};

use super::Client;
use super::checkpoints::Locked;
use crate::wire::{Ask, ShardStatus};

impl Client {
    /// It does nothing to a store that is sound, as one is that another client has just recovered. Where it would
    /// have to pass over a damaged save it leaves the choice to the caller, whose calls fail until a rollback.
    pub(super) fn recover(&self) -> Result<()> {
        self.check_writable()?;
        let is_suspect = self.check_sound().is_err();
        match self.loss() {
            Some(Error { status: Status::Damaged, .. }) => Ok(()),
            _ => match self.locked(|locked| locked.recover(is_suspect)) {
                Err(Error { status: Status::Damaged, message: cause }) => {
                    self.start_afresh(self.greetings().iter().map(|it| it.incarnation).collect());
                    let text =
                        format!("{cause}. `recover` passes over no save: mend it, or roll the store back");
                    self.note_hidden_loss(error!(Damaged, "{text}"));
                    Ok(())
                }
                result => result,
            },
        }
    }
}

impl Locked<'_> {
    fn recover(&mut self, is_suspect: bool) -> Result<()> {
        self.refresh()?;
        if let Some((shard, text)) =
            self.statuses.iter().enumerate().find_map(|(at, it)| Some((at, it.damage.clone()?)))
        {
            return Err(self.client.at(shard, error!(Damaged, "{text}")));
        }
        let head = self.statuses[0].catalog.as_ref().and_then(Catalog::head).cloned();
        let has_stop_save = self.statuses.iter().any(|it| it.stop_save.is_some());
        let may_go_back = is_suspect || has_stop_save || head.is_some();
        if !(self.statuses.iter().any(|it| it.has_lost_updates) || may_go_back && self.is_torn()?) {
            self.start_afresh();
            return Ok(());
        }
        if !has_stop_save {
            head.iter().try_for_each(|head| self.all(&Ask::Verify { uid: head.uid.clone() }))?;
            return self.roll_back(head.as_ref());
        }

        let tally = |status: &ShardStatus| status.stop_save.as_ref().map(|save| save.tally);
        let are_one_cut = self.statuses.iter().all(|it| tally(it) == tally(&self.statuses[0]));
        let latest = |it: &ShardStatus| {
            it.stop_save.as_ref().map(|it| &it.uid).or(head.as_ref().map(|it| &it.uid)).cloned()
        };
        let saves: Vec<Option<String>> = self.statuses.iter().map(latest).collect();
        let older = head.filter(|_| !are_one_cut);
        for (shard, save) in saves.iter().enumerate() {
            if let Some(uid) = older.as_ref().map(|it| &it.uid).or(save.as_ref()) {
                self.ask::<()>(shard..shard + 1, &Ask::Verify { uid: uid.clone() })?;
            }
        }
        let id = self.catalog()?.next_id;
        // It may not become the head, and the next checkpoint would then end it if it had no name.
        let name = (!are_one_cut).then(|| format!("stopped-{id}"));
        let kept = Checkpoint::new(id, Label { name, metadata: None });
        self.keep(&kept, saves)?;
        self.roll_back(Some(older.as_ref().unwrap_or(&kept)))?;
        if are_one_cut || older.is_some() {
            return Ok(());
        }
        Err(error!(
            LostUpdates,
            "the store had no checkpoint, and its servers did not all save at one stop, so each now holds what it \
             last saved, if anything, as checkpoint \"stopped-{id}\"; connect again to go on from those rows, or to \
             drop the tables"
        ))
    }

    /// Lists a checkpoint whose part on each shard is that save, or no rows. Every part has all the tables.
    fn keep(&mut self, checkpoint: &Checkpoint, saves: Vec<Option<String>>) -> Result<()> {
        let mut tables = BTreeMap::new();
        for (shard, uid) in saves.iter().enumerate().filter_map(|(at, save)| Some((at, save.clone()?))) {
            for table in self.ask::<Vec<Description>>(shard..shard + 1, &Ask::DescribeSaved { uid })?.concat()
            {
                tables.entry(table.name.clone()).or_insert(table);
            }
        }
        for (shard, from) in saves.into_iter().enumerate() {
            let (checkpoint, tables) = (checkpoint.clone(), tables.values().cloned().collect());
            self.ask::<()>(shard..shard + 1, &Ask::Restage { from, checkpoint, tables })?;
        }
        let leader = self.ask(0..1, &Ask::Keep { uid: checkpoint.uid.clone() })?.remove(0);
        self.follow(leader)
    }
}

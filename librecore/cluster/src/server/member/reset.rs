//! Making a server that holds no partition equal to the members in all else.

use std::collections::BTreeMap;

use recore_common::Result;
use recore_engine::{Backend, Catalog, Description, Import, Mutation};
use recore_replication::Node;

use super::state::Member;
use crate::server::shard::Shard;
use crate::wire::{PeerRequest, StoreState};

/// It is whole only if the server is sealed.
pub fn state_of(shard: &Shard, known: &[String]) -> Result<StoreState> {
    shard.check_consistent()?;
    let (meta, catalog, directory) = (shard.meta(), shard.committed()?, shard.store.directory()?);
    let mut saved_tables = BTreeMap::new();
    for checkpoint in catalog.checkpoints.iter().filter(|it| !known.contains(&it.uid)) {
        saved_tables.insert(checkpoint.uid.clone(), directory.reader(Some(&checkpoint.uid))?.descriptions());
    }
    let (sessions, digest, lsn) = shard.sequencer.sessions(|it| (it.saved(), it.digest(), it.lsn()));
    Ok(StoreState {
        lsn,
        digest,
        sessions,
        writers: shard.writers.saved(),
        rollbacks: meta.rollbacks,
        tables: shard
            .store
            .tables()
            .all()
            .iter()
            .map(|it| shard.store.describe(it))
            .collect::<Result<_>>()?,
        catalog,
        saved_tables,
    })
}

pub fn reset(member: &Member, store: u64, epoch: u64, source: &Node) -> Result<()> {
    let (shard, mut peer) = (member.shard(), member.connect(source)?);
    let (held, task) = (member.leave(store, epoch)?, member.begin_task());
    member.step(task, || {
        if !held.is_empty() || shard.check_consistent().is_err() || shard.meta().has_volatile_changes() {
            clear(shard)?;
        }
        let known = shard.catalog()?.all().map(|it| it.uid.clone()).collect();
        let state: StoreState = peer.call(&PeerRequest::State { known })?;
        member.set_applied(state.lsn);
        take_checkpoints(shard, &state)?;
        shard.run_unsequenced(|| {
            shard.begin_mutation().and_then(|()| shard.drop_tables())?;
            for counts @ Description { name, width, schema, .. } in &state.tables {
                let table = shard.store.create_table(name, *width, *schema, false)?;
                shard.store.apply(Mutation::Import(&table, Import::Counts(counts)))?;
            }
            Ok(())
        })?;
        shard.sequencer.sessions(|it| it.adopt(state.sessions, state.digest, state.lsn));
        shard.writers.restore(state.writers);
        shard.note_snapshot()
    })
}

/// Deletes its tables, its log and its checkpoints, any of which may be damaged.
fn clear(shard: &Shard) -> Result<()> {
    shard.transact(&[], || shard.drop_tables())?;
    shard.store.directory()?.clear_log()?;
    let mut state = shard.state.lock().unwrap();
    shard.edit(&mut state, |meta, catalog| {
        catalog.into_iter().for_each(|it| (it.checkpoints, it.prepared, it.head) = Default::default());
        (meta.has_unsaved_changes, meta.shutdown_save, meta.head) = (false, None, None);
        Ok(())
    })?;
    state.snapshot = None;
    shard.begin_epoch(&state);
    Ok(())
}

/// With no rows yet.
fn take_checkpoints(shard: &Shard, from: &StoreState) -> Result<()> {
    for checkpoint in &from.catalog.checkpoints {
        let Some(tables) = from.saved_tables.get(&checkpoint.uid) else { continue };
        let prepare = |catalog: &mut Catalog, new| catalog.prepared.push(new);
        shard.store.directory()?.derive(None, checkpoint.clone(), tables.clone(), prepare)?;
    }
    // The log then no longer depends on a checkpoint that may be about to go.
    shard.begin_mutation()?;
    let mut state = shard.state.lock().unwrap();
    shard.edit(&mut state, |meta, catalog| {
        meta.rollbacks = from.rollbacks.clone();
        let catalog = catalog.expect("it has a directory");
        catalog.follow(&from.catalog).map(|()| catalog.prepared.clear())
    })?;
    shard.begin_epoch(&state);
    Ok(())
}

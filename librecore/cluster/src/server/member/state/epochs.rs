//! Ending one epoch and beginning the next, as a coordinator asks. `by` is the id of its connection.

use std::time::{Duration, Instant};

use recore_common::{Result, bail, error, require};
use recore_engine::{Catalog, PartitionSet};
use recore_replication::{Leader, Map, Replica, Report};

use super::member::{Guard, Member, State};
use super::term::{Round, Term};
use crate::metadata::ClusterMeta;
use crate::threads::for_each_at_once;
use crate::wire::{MemberReport, PeerRequest};

impl Member {
    fn epoch_of(&self, state: &State) -> u64 {
        let listed =
            state.map.as_ref().filter(|map| map.position(self.id()).is_some()).map_or(0, |map| map.epoch);
        self.shard.meta().cluster.map_or(0, |it| it.epoch).max(listed).max(state.replica.epoch())
    }

    pub fn report(&self) -> Result<MemberReport> {
        let mut state = self.lock();
        if state.term.is_none() {
            state = self.drain_committed(state)?;
        }
        let (shard, meta) = (&self.shard, self.shard.meta());
        let report = Report {
            node: self.node(),
            store: meta.cluster.as_ref().map(|it| it.store),
            epoch: self.epoch_of(&state),
            members: meta.cluster.as_ref().map_or(&meta.members, |it| &it.members).clone(),
            held: meta.held(),
            applied: state.replica.applied(),
            accepted: state.replica.accepted(),
            rollbacks: shard.epoch(),
            digest: shard.digest(),
            has_lost_updates: shard.check_consistent().is_err() || meta.has_volatile_changes(),
            checkpoints: shard.catalog()?.all().map(|it| it.uid.clone()).collect(),
        };
        Ok(MemberReport { report, catalog: shard.committed().ok().filter(|_| shard.damage().is_none()) })
    }

    pub fn seal(&self, by: u64, map: Option<Map>) -> Result<()> {
        let mut state = self.lock();
        self.end_term(&mut state, "it was sealed");
        let epoch = [&map.as_ref(), &state.map.as_deref()].into_iter().flatten().map(|it| it.epoch).max();
        (state.sealed_by, state.sealed_epoch) = (Some(by), epoch.unwrap_or(0).max(state.sealed_epoch));
        drop(state);
        map.map_or(Ok(()), |map| self.adopt(by, map))
    }

    fn lock_sealed(&self, by: u64) -> Result<Guard<'_>> {
        let state = self.lock();
        if state.sealed_by != Some(by) || state.is_stopping {
            bail!(Unavailable, "another coordinator has sealed it since");
        }
        Ok(state)
    }

    pub fn is_sealed_in(&self, epoch: u64) -> bool {
        let state = self.lock();
        state.term.is_none() && state.map.as_ref().is_some_and(|map| map.epoch == epoch)
    }

    /// A map that is older than its own is from a coordinator that has been overtaken, and changes nothing.
    pub fn adopt(&self, by: u64, map: Map) -> Result<()> {
        require!(map.is_valid(), "the map is malformed");
        let mut state = self.lock_sealed(by)?;
        let own_epoch = self.epoch_of(&state);
        if map.epoch < own_epoch.max(state.map.as_ref().map_or(0, |it| it.epoch)) {
            return Ok(());
        }
        for id in state.replica.resolve(&map) {
            self.discard(&mut state, id, Err(error!(Disconnected, "the map has changed")));
        }
        let position = map.position(self.id()).filter(|_| map.epoch > own_epoch);
        if let Some(position) = position {
            let held = map.held_by(position).intersection(self.shard.meta().held());
            let (store, epoch, members) =
                (map.store, map.epoch, map.members.iter().map(|it| it.id).collect());
            self.record(ClusterMeta { store, epoch, members, held }, false)?;
        }
        state.map = Some(map.into());
        self.changed.notify_all();
        self.drain_committed(state).map(drop)
    }

    /// Unless it `must`, a new epoch alone is not worth a write.
    fn record(&self, new: ClusterMeta, must: bool) -> Result<()> {
        let mut state = self.shard.state.lock().unwrap();
        if !must
            && state
                .meta
                .cluster
                .as_ref()
                .is_some_and(|old| ClusterMeta { epoch: new.epoch, ..old.clone() } == new)
        {
            return Ok(());
        }
        self.shard.edit_meta(&mut state, |meta| (meta.members, meta.cluster) = (vec![meta.id], Some(new)))
    }

    /// It has these partitions whole too, as of the epoch in which it is sealed.
    pub fn add_held(&self, epoch: u64, partitions: PartitionSet) -> Result<()> {
        let state = self.lock();
        let is_sealed = state.term.is_none() && state.map.as_ref().is_some_and(|map| map.epoch == epoch);
        let old = self
            .shard
            .meta()
            .cluster
            .filter(|_| is_sealed)
            .ok_or_else(|| error!(Unavailable, "the epoch has changed"))?;
        self.record(ClusterMeta { epoch, held: old.held.union(partitions), ..old }, true)
    }

    /// Gives up its partitions and its pending mutations, unless it is a member as of that epoch. Returns the partitions.
    pub fn leave(&self, store: u64, epoch: u64) -> Result<PartitionSet> {
        let mut state = self.wait(self.lock(), Duration::MAX, |state| !state.is_applying);
        let (meta, own_epoch) = (self.shard.meta(), self.epoch_of(&state));
        let is_foreign = meta.cluster.as_ref().map_or(!meta.members.is_empty(), |it| it.store != store);
        let may_be_listed =
            |map: &Map| map.epoch > epoch || map.epoch == epoch && map.position(self.id()).is_some();
        if is_foreign
            || state.map.as_deref().is_some_and(may_be_listed)
            || own_epoch > epoch
            || state.is_stopping
        {
            bail!(Unavailable, "it may have rows that are needed");
        }
        self.end_term(&mut state, "it is no longer a member");
        let members = meta.cluster.as_ref().map_or(Vec::new(), |it| it.members.clone());
        self.record(ClusterMeta { store, epoch: own_epoch, members, held: PartitionSet::default() }, false)?;
        let applied = state.replica.applied();
        self.jump_to(&mut state, applied);
        Ok(meta.held())
    }

    /// Its store now counts as having had the mutations up to there.
    pub fn set_applied(&self, lsn: u64) {
        self.jump_to(&mut self.lock(), lsn);
    }

    fn jump_to(&self, state: &mut State, lsn: u64) {
        for id in Vec::from_iter(state.pending.keys().copied()) {
            self.discard(state, id, Err(error!(Disconnected, "the server is behind")));
        }
        state.replica = Replica::at(lsn);
        self.shard.sequencer.sessions(|it| it.set_lsn(lsn));
    }

    pub fn mark_lost(&self, by: u64) -> Result<()> {
        drop(self.lock_sealed(by)?);
        if self.shard.check_consistent().is_ok() && !self.shard.meta().has_volatile_changes() {
            self.shard.save().and_then(|()| self.shard.mark_unsaved(false))?;
            tracing::error!("it is behind the other servers, and has partitions that they lack");
        }
        self.shard.set_lost_updates();
        Ok(())
    }

    pub fn follow(&self, by: u64, leader: &Catalog) -> Result<()> {
        let _state = self.lock_sealed(by)?;
        self.shard.follow(leader)?;
        // A copy in S3 belongs to one store, whichever member is the leader.
        if self.shard.catalog()?.store != leader.store {
            self.shard.edit_checkpoints(|catalog| {
                catalog.store = leader.store.clone();
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Returns once no member of its last epoch can still serve a read.
    pub fn await_leases(&self, sealed: &[u64]) {
        let state = self.lock();
        let (last_members, promised) = state.promised.clone();
        if !last_members.is_some_and(|ids| ids.iter().all(|id| sealed.contains(id))) {
            drop(self.wait(state, promised.saturating_duration_since(Instant::now()), |_| false));
        }
    }

    pub fn start(&self, by: u64, sealed: &[u64]) -> Result<()> {
        let state = self.lock_sealed(by)?;
        let map = state.map.clone().filter(|map| map.epoch > state.sealed_epoch);
        let (map, position) = map
            .and_then(|map| map.position(self.id()).map(|position| (map, position)))
            .ok_or_else(|| error!(Unavailable, "it has adopted no new map that lists it"))?;
        drop(state);
        self.await_leases(sealed);
        let link = |to: usize| {
            if to == position || to.min(position) > 0 {
                return Ok(None);
            }
            let mut peer = self.connect(&map.members[to])?;
            peer.send(&PeerRequest::Link { epoch: map.epoch, member: position })
                .map(|()| Some(peer.into_channel()))
        };
        let links = for_each_at_once(0..if position == 0 { map.members.len() } else { 1 }, link);
        let mut links = links.into_iter().collect::<Result<Vec<_>>>()?;
        links.resize_with(map.members.len(), || None);

        let mut state = self.lock_sealed(by)?;
        if self.shard.check_consistent().is_err() {
            self.jump_to(&mut state, map.cut.lsn);
        }
        let has_partitions = map.held_by(position).without(self.shard.meta().held()).is_empty();
        if !has_partitions || state.replica.applied() != map.cut.lsn || !state.pending.is_empty() {
            bail!(Unavailable, "it is not where the map says");
        }
        let leader = (position == 0).then(|| (Leader::new(&map), Round::default()));
        state.term = Some(Term { position, links, leader, pinged: Instant::now(), lease_end: None });
        (state.sealed_by, state.problem) = (None, None);
        state.promised.0 = Some(map.members.iter().map(|it| it.id).collect());
        self.changed.notify_all();
        drop(state);
        self.ping();
        Ok(())
    }
}

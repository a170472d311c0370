//! Answering another server's requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::{Result, bail, error, random, require};
use recore_engine::{CheckpointReader, PartitionSet, export_partitions};
use recore_transfer::Channel;

use super::migration::Migration;
use super::peer::HEARTBEAT;
use super::reset::{reset, state_of};
use super::state::Member;
use crate::server::followers;
use crate::server::replies::{json, reply, with_heartbeats};
use crate::wire::{self, Header, Kind, MAX_JSON_BYTES, PeerRequest, Records, join_body, malformed};

/// A copy waits this long for the others of its round.
const IDLE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

struct Service<'a> {
    member: &'a Arc<Member>,
    /// The connection's.
    id: u64,
    migration: Option<Migration>,
}

pub fn serve_peer(member: &Arc<Member>, mut channel: Channel, to: u64) -> Result<()> {
    let checked = check(member, &channel, to);
    reply(&mut channel, checked.clone().map(|()| Vec::new()), SEND_TIMEOUT).and(checked)?;
    let mut service = Service { member, id: random(), migration: None };
    loop {
        let result = match receive(&mut channel)? {
            PeerRequest::Link { epoch, member: from } => {
                return member.follow_link(&mut channel, epoch, from);
            }
            PeerRequest::Saved { checkpoints, partitions } => {
                service.send_saved(&mut channel, &checkpoints, partitions)
            }
            request @ (PeerRequest::Poll { .. }
            | PeerRequest::List { .. }
            | PeerRequest::Rows { .. }
            | PeerRequest::Counters { .. }) => service.answer(request),
            _ if member.has_stalled() => return Ok(()),
            request => {
                let is_alive = || !member.has_stalled();
                with_heartbeats(&mut channel, HEARTBEAT, SEND_TIMEOUT, is_alive, || service.answer(request))
            }
        };
        reply(&mut channel, result, SEND_TIMEOUT)?;
    }
}

fn check(member: &Member, channel: &Channel, to: u64) -> Result<()> {
    if channel.is_read_only() {
        bail!(ReadOnly, "the token allows only reading");
    }
    require!(to == member.id(), "another server now has that address");
    Ok(())
}

fn receive(channel: &mut Channel) -> Result<PeerRequest> {
    let mut body = Vec::new();
    loop {
        let frame = channel.receive(Instant::now() + IDLE_TIMEOUT)?;
        let kind = Header::parse(frame)?.0;
        body.extend_from_slice(&frame[Header::BYTES..]);
        match kind {
            Kind::Continuation if body.len() < MAX_JSON_BYTES => {}
            Kind::Control => return wire::from_json(&body),
            _ => return Err(malformed("kind")),
        }
    }
}

impl Service<'_> {
    fn answer(&mut self, request: PeerRequest) -> Result<Vec<u8>> {
        use PeerRequest::*;
        let (member, shard) = (self.member, self.member.shard());
        match request {
            Probe => json(member.report()?),
            Seal(map) => json(member.seal(self.id, map).and_then(|()| member.report())?),
            Adopt(map) => json(member.adopt(self.id, map).and_then(|()| member.report())?),
            MarkLost => json(member.mark_lost(self.id)?),
            Follow(catalog) => json(member.follow(self.id, &catalog)?),
            AwaitLeases { sealed } => {
                member.await_leases(&sealed);
                json(())
            }
            Start { sealed } => json(member.start(self.id, &sealed)?),
            Reset { store, epoch, source } => json(reset(member, store, epoch, &source)?),
            Copy { sources, checkpoints } => {
                let mut migration =
                    self.migration.take().map_or_else(|| Migration::new(member.clone(), sources), Ok)?;
                json(migration.catch_up(&checkpoints).map(|()| self.migration = Some(migration))?)
            }
            FinishCopy { epoch, checkpoints } => json(
                self.migration
                    .take()
                    .ok_or_else(|| error!(InvalidArgument, "there is no copy"))?
                    .finish(epoch, &checkpoints)?,
            ),
            State { known } => json(state_of(shard, &known)?),
            Poll { follower, poll, partitions } => {
                self.check_held(partitions)?;
                followers::poll(shard, follower, &poll, Some(partitions)).map(|reply| reply.to_bytes())
            }
            List { table, from, partitions } => json(shard.list_keys(&table, from, Some(partitions))?),
            Rows { table, keys } => {
                let mut records = Vec::new();
                let bytes = shard.store.read_records(&*shard.table(&table)?, &keys, &mut records)?;
                Ok(join_body(&bytes, &records))
            }
            Counters { table, partitions } => {
                let table = shard.table(&table)?;
                Ok(join_body(
                    &shard.store.rows_in(&table, partitions)?,
                    &shard.store.read_counters(&table, partitions),
                ))
            }
            Link { .. } | Saved { .. } => Err(malformed("order")),
        }
    }

    fn check_held(&self, partitions: PartitionSet) -> Result<()> {
        let shard = self.member.shard();
        require!(partitions.without(shard.meta().held()).is_empty(), "it no longer holds those partitions");
        shard.check_consistent()
    }

    fn send_saved(
        &self,
        channel: &mut Channel,
        uids: &[String],
        partitions: PartitionSet,
    ) -> Result<Vec<u8>> {
        require!((1..=64).contains(&uids.len()), "it sends 1 to 64 checkpoints at a time");
        let directory = self.member.shard().store.directory()?;
        let readers: Vec<CheckpointReader> =
            uids.iter().map(|uid| directory.reader(Some(uid))).collect::<Result<_>>()?;
        self.check_held(partitions)?;
        export_partitions(&Vec::from_iter(&readers), partitions, |table, kind, records| {
            reply(channel, Ok(Records::encode(table, kind, records)), SEND_TIMEOUT)
        })?;
        Ok(Vec::new())
    }
}

//! One client's requests, in order. A malformed one closes the connection, and affects nothing else.

use std::sync::{MutexGuard, TryLockError::Poisoned};
use std::thread;
use std::time::{Duration, Instant};

use recore_common::trace::Context;
use recore_common::{Result, bail, contain_panic, error, random, require};
use recore_engine::{Backend, PartitionSet, RecordKind, SavedFiles};
use recore_transfer::{Channel, Frame, Transport};
use serde::Serialize;

use super::member::{Member, serve_peer};
use super::notes::Note;
use super::participant::Participant;
use super::replies::{self, json, send, with_heartbeats};
use super::request::{Body, MutationRequest};
use super::shared::Shared;
use super::{followers, rows};
use crate::wire::{
    self, BatchReply, ControlRequest, Header, Hello, HelloReply, Kind, MAX_FRAME_BYTES, MAX_SAVED_BYTES,
    RankId, TableBatch, Traced, VERSION, epoch_after, malformed,
};

/// How long a client may be silent while all mutations wait for it.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const MAX_BARRIER_WAIT: Duration = Duration::from_secs(3600);
const LOCK_POLL: Duration = Duration::from_millis(5);

const MAX_RANKS: u32 = 1 << 16;

struct Connection<'a> {
    server: &'a Shared,
    channel: Channel,
    hello: Hello,
    /// The shard's, as the `HelloReply` gave it.
    epoch: u64,
    /// The participant is dropped first, while the catalog is still locked.
    lock: Option<(Participant<'a>, MutexGuard<'a, ()>)>,
    /// Its id among the watchers.
    watch: Option<u64>,
    /// Its id among those that a cluster's member closes when its epoch ends, since they may have paused it.
    locker: Option<u64>,
    /// Whether the session has said goodbye.
    has_ended: bool,
    traced: Traced,
    /// The checkpoint whose files it reads.
    saved: Option<SavedFiles>,
}

/// Tells a client, in answer to its hello, that the server is full. It does not wait.
pub fn reject(mut channel: Channel, most: usize) {
    let cause = error!(Unavailable, "the server has {most} connections, and takes no more");
    _ = send(&mut channel, Kind::ErrorReply, &wire::to_json(&cause), Duration::ZERO);
}

pub fn serve(server: &Shared, mut channel: Channel) -> Result<()> {
    let frame = channel.receive_owned(Instant::now() + server.timeout)?;
    match (Header::parse(&frame)?.0, wire::from_json(&frame[Header::BYTES..])?, &server.member) {
        (Kind::Control, ControlRequest::Hello(hello), _) => Connection::accept(server, channel, hello)?.run(),
        (Kind::Control, ControlRequest::Peer { to }, Some(member)) => serve_peer(member, channel, to),
        _ => Err(malformed("hello")),
    }
}

impl<'a> Connection<'a> {
    fn accept(server: &'a Shared, channel: Channel, hello: Hello) -> Result<Self> {
        let member = server.member.as_deref();
        let map = member.zip(hello.map_epoch).map_or(Ok(None), |(member, epoch)| member.later_map(epoch))?;
        let (shard, meta) = (&server.shard, server.shard.meta());
        let (head, latest) = shard.head_and_latest();
        let epoch = epoch_after(&meta.rollbacks);
        let reply = HelloReply {
            head,
            latest,
            version: VERSION,
            id: meta.id,
            members: meta.members,
            incarnation: meta.incarnation,
            has_lost_updates: shard.check_consistent().is_err(),
            knows_session: shard.sequencer.sessions(|it| it.connect(hello.session, hello.finished)),
            is_read_only: channel.is_read_only(),
            has_directory: shard.has_directory,
            is_tiered: shard.store.is_tiered(),
            max_call_bytes: server.budget.max_call_bytes,
            rollbacks: Some(meta.rollbacks),
            applied: shard.sequencer.sessions(|it| it.applied(hello.session)),
            damage: shard.damage(),
            start: shard.start.filter(|_| !shard.sequencer.sessions(|it| it.has_advanced())),
            cluster: member.map(|it| it.url().into()),
            map,
        };
        if !reply.knows_session && !channel.is_read_only() {
            // Without it, a retry after a crash is refused.
            _ = shard.note(Note::Connected { session: hello.session, finished: hello.finished });
        }
        shard.writers.connect(hello.client());
        let (lock, watch, traced) = (None, None, Traced::default());
        let mut connection = Self {
            server,
            channel,
            hello,
            epoch,
            lock,
            watch,
            locker: None,
            has_ended: false,
            traced,
            saved: None,
        };
        let checked = connection.check_hello();
        connection.reply(checked.clone().map(|()| wire::to_json(&reply)))?;
        checked.map(|()| connection)
    }

    fn check_hello(&self) -> Result<()> {
        if !self.hello.versions.contains(&VERSION) {
            bail!(Unavailable, "the server has only version {VERSION} of the protocol");
        }
        let is_valid = |it: &RankId| it.rank < it.size && it.size <= MAX_RANKS && it.group.len() <= 255;
        require!(
            self.hello.rank.as_ref().is_none_or(is_valid),
            "a rank is less than its group's size, which is at most {MAX_RANKS}; a group's name has at most 255 bytes"
        );
        Ok(())
    }

    fn run(mut self) -> Result<()> {
        while !self.has_ended {
            let frame = self.channel.receive_owned(Instant::now() + self.read_timeout())?;
            match Header::parse(&frame)?.0 {
                Kind::Heartbeat => {}
                Kind::Trace => {
                    self.traced = bytemuck::try_pod_read_unaligned(&frame[Header::BYTES..])
                        .map_err(|_| malformed("trace"))?
                }
                kind if kind.is_read() => self.read(kind, &frame)?,
                _ => self.receive_rest(frame).and_then(|request| self.answer(request))?,
            }
        }
        Ok(())
    }

    /// All of a request must come within the timeout, since it holds memory that others may need.
    fn receive_rest(&mut self, mut frame: Frame) -> Result<(Kind, Header, Body)> {
        let (mut body, deadline) =
            (Body::new(&self.server.budget), Instant::now() + self.read_timeout().min(self.server.timeout));
        loop {
            let (kind, header) = Header::parse(&frame)?;
            body.push(frame);
            match kind {
                Kind::Continuation if !self.channel.is_read_only() && Instant::now() < deadline => {
                    frame = self.channel.receive_owned(deadline)?
                }
                Kind::Control
                | Kind::Restore
                | Kind::Write
                | Kind::Update
                | Kind::Delete
                | Kind::Norm
                | Kind::Ddl => {
                    return Ok((kind, header, body));
                }
                _ => return Err(malformed("kind")),
            }
        }
    }

    /// Only a client that holds no lock may be silent for long.
    fn read_timeout(&self) -> Duration {
        match &self.lock {
            Some((participant, _)) if participant.is_paused() => PAUSE_TIMEOUT,
            Some(_) => self.server.timeout,
            None => IDLE_TIMEOUT,
        }
    }

    /// The trace of the request that has just come.
    fn take_context(&mut self) -> Option<Context> {
        let Traced { trace, parent, weight, requests } = self.traced;
        self.traced.requests = requests.checked_sub(1)?;
        Some(Context { trace, parent, weight })
    }

    fn client_timeout(&self) -> Duration {
        Duration::from_millis(self.hello.timeout_ms.into())
    }

    fn send(&mut self, kind: Kind, body: &[u8]) -> Result<()> {
        send(&mut self.channel, kind, body, self.server.timeout)
    }

    fn reply(&mut self, result: Result<Vec<u8>>) -> Result<()> {
        replies::reply(&mut self.channel, result, self.server.timeout)
    }

    fn check_epoch(&self) -> Result<()> {
        self.server.shard.check_epoch(self.epoch)
    }

    fn member(&self) -> Option<&'a Member> {
        self.server.member.as_deref()
    }

    /// Closes a connection from before a change of the cluster's map, and any while the server may have been deposed.
    fn check_serving(&self) -> Result<()> {
        self.member().map_or(Ok(()), |member| member.check_serving(self.hello.map_epoch))
    }

    fn read(&mut self, kind: Kind, frame: &Frame) -> Result<()> {
        self.check_epoch()?;
        let batches = TableBatch::all(kind, frame).collect::<Result<Vec<_>>>()?;
        let headers: Vec<_> = batches.iter().map(|batch| batch.header).collect();
        let (bytes, deadline) =
            (BatchReply::frame_bytes(kind, &headers), Instant::now() + self.server.timeout);
        if bytes > MAX_FRAME_BYTES {
            return Err(malformed("length"));
        }
        let (is_shared, context) = (self.channel.transport() == Transport::Shm, self.take_context());
        let map_epoch = self.hello.map_epoch;
        let reply = self.channel.reserve_frame(bytes, deadline)?;
        Header::of(Kind::Reply).write_to(reply);
        let (server, mut replies) = (self.server, BatchReply::lay_out(kind, &headers, reply));
        match server.observe(kind.name(), context, |span, keys| {
            *keys = rows::describe(&server.shard, span, batches.iter().copied());
            let is_serving = || server.member.iter().try_for_each(|it| it.check_serving(map_epoch));
            is_serving()?;
            let read = contain_panic(|| rows::read(&server.shard, kind, &batches, &mut replies, is_shared));
            // Again, since the rows may have been freed meanwhile.
            is_serving().and(read)
        }) {
            Ok(()) => self.channel.send(Instant::now() + self.server.timeout),
            Err(cause) => self.reply(Err(cause)),
        }
    }

    fn answer(&mut self, (kind, Header { sequence, attempt, .. }, body): (Kind, Header, Body)) -> Result<()> {
        let (server, context) = (self.server, self.take_context());
        let result = match kind {
            Kind::Control => body.joined().and_then(|json| self.control(wire::from_json(&json)?)),
            Kind::Restore => body.joined().and_then(|body| self.locked(|it| it.restore(&body))),
            _ => server.observe(kind.name(), context, |span, keys| {
                *keys = rows::describe(&server.shard, span, body.batches(kind).flatten());
                let (epoch, client, session) = (self.epoch, self.hello.client(), self.hello.session);
                let map_epoch = self.hello.map_epoch;
                self.mutate(MutationRequest {
                    epoch,
                    map_epoch,
                    client,
                    session,
                    sequence,
                    attempt,
                    kind,
                    body,
                })
            }),
        };
        if self.has_ended { Ok(()) } else { self.reply(result) }
    }

    fn check_writable(&self) -> Result<()> {
        if self.channel.is_read_only() {
            bail!(ReadOnly, "the token allows only reading");
        }
        Ok(())
    }

    fn check_unlocked(&self) -> Result<()> {
        self.lock.as_ref().map_or(Ok(()), |_| Err(malformed("order: it would wait for its own lock")))
    }

    fn mutate(&mut self, request: MutationRequest) -> Result<Vec<u8>> {
        let shard = &self.server.shard;
        self.check_serving()?;
        self.check_writable().and(shard.check_joined()).and(self.check_epoch())?;
        self.check_unlocked()?;
        // Checked here, so that one rank's malformed frame closes no other's connection.
        let kind = request.kind;
        request.body.batches(kind).try_for_each(|batch| batch.map(drop))?;
        let rank = self.hello.rank.as_ref().filter(|_| kind.has_gradients());
        // A little less than the client's, so that it learns which ranks were late.
        let timeout = self.client_timeout().mul_f64(0.9).min(MAX_BARRIER_WAIT);
        let (member, channel) = (self.server.member.as_ref(), &mut self.channel);
        let result = shard.sequencer.submit(request, rank, timeout, |requests| match member {
            Some(member) => member.replicate(requests, || channel.check().is_err()),
            None => shard
                .sequencer
                .apply(&requests, || shard.transact(&requests, || rows::mutate(shard, &requests, None))),
        });
        if member.is_none() && (matches!(kind, Kind::Norm | Kind::Ddl) || result.is_err()) {
            shard.sync_digest_if_saved();
        }
        // One that a rollback has undone has no value.
        if kind == Kind::Norm {
            self.check_epoch()?;
        }
        let has_parts = member.is_some() && matches!(kind, Kind::Norm | Kind::Delete);
        let parts =
            has_parts.then(|| shard.sequencer.sessions(|it| it.partition_results(self.hello.session)));
        let words = [result?].into_iter().chain(parts.into_iter().flatten().flat_map(<[u64; 2]>::from));
        Ok(words.flat_map(u64::to_le_bytes).collect())
    }

    fn control(&mut self, request: ControlRequest) -> Result<Vec<u8>> {
        use ControlRequest::*;
        let shard = &self.server.shard;
        // The lock's holder is the one that rolls back, and an export reads a checkpoint, which no rollback changes.
        if self.lock.is_none() && !matches!(request, Goodbye | Export { .. } | ReadSaved { .. }) {
            self.check_epoch()?;
        }
        let is_probe = self.hello.map_epoch.is_none() && matches!(request, Stats | Drain);
        if !is_probe && !matches!(request, Goodbye | ReadSaved { .. }) {
            self.check_serving()?;
        }
        let (member, map_epoch) = (self.member().filter(|_| !is_probe), self.hello.map_epoch);
        let share = || member.map(|it| it.share(map_epoch)).transpose();
        self.watch.take_if(|_| request.ends_watch()).inspect(|&id| shard.watchers.remove(id));
        match request {
            Hello(_) | Peer { .. } => Err(malformed("order")),
            Drain => {
                let member =
                    self.member().ok_or_else(|| error!(InvalidArgument, "the server is in no cluster"))?;
                json(self.check_writable().map(|()| member.drain())?)
            }
            Join { .. } | SetRates { .. } | Accept { .. } | DropLeftover { .. } | Export { .. }
                if member.is_some() =>
            {
                Err(malformed("kind"))
            }
            Goodbye => {
                self.has_ended = true;
                json(())
            }
            Join { members } => json(self.check_writable().and_then(|()| shard.join(members))?),
            Stats => {
                let mut stats = self.server.stats()?;
                share()?.inspect(|share| share.restrict_stats(&mut stats));
                json(stats)
            }
            Status => json(shard.status()),
            Describe { table, watches } => {
                if watches {
                    shard.watchers.add(*self.watch.get_or_insert_with(random), self.channel.closer());
                }
                shard.check_undamaged()?;
                json(shard.store.tables().get(&table).map(|it| shard.store.describe(&it)).transpose()?)
            }
            Progress { if_just_started } => {
                json(shard.check_consistent().ok().and_then(|()| shard.sequencer.progress(if_just_started)))
            }
            TableStats { table } => {
                shard.check_consistent()?;
                let table = shard.table(&table)?;
                json(
                    share()?
                        .map_or_else(|| shard.store.table_stats(&table), |share| share.table_stats(&table))?,
                )
            }
            Writers { table } => json(shard.writers.of(&table, shard.index())),
            List { table, from, only } => json(
                shard.list_keys(&table, from, only).and_then(|page| self.check_serving().map(|()| page))?,
            ),
            Changes { tables, lists_keys } => json(share()?.map_or_else(
                || shard.changes(&tables, lists_keys),
                |share| share.changes(&tables, lists_keys),
            )?),
            Poll(poll) => {
                let (client, address) = (self.hello.client(), self.channel.peer());
                self.server.followers.record(client, self.hello.session, address, poll.lag);
                followers::poll(shard, client, &poll, None).map(|reply| reply.to_bytes())
            }
            SetRates { rates } => {
                self.check_writable().and(self.check_unlocked())?;
                json(shard.run_unsequenced(|| rows::set_rates(shard, &rates))?)
            }
            DescribeSaved { uid } => json(shard.store.directory()?.reader(Some(&uid))?.descriptions()),
            Export { uid, table, kind } => self.export(&uid, &table, kind).map(|()| Vec::new()),
            ListSaved { uid, only } => json(self.open_saved(&uid, only)?.list()),
            ReadSaved { len, .. } if len > MAX_SAVED_BYTES => Err(malformed("length")),
            ReadSaved { uid, name, offset, len } => self.saved_files(&uid)?.read_at(&name, offset, len),
            Lock => self
                .take_lock()
                .and_then(|()| self.check_serving())
                .and_then(|()| self.check_epoch())
                .and_then(|()| json(shard.status())),
            Unlock => {
                self.unlock();
                json(())
            }
            Follow { leader } => self.locked(|it| it.follow(&leader)),
            Pause => self.locked(|it| it.pause()),
            Snapshot { checkpoint, targets, lsn } => self.locked(|it| it.snapshot(checkpoint, &targets, lsn)),
            Await { uid, time } => self.locked(|it| it.await_prepared(&uid, time)),
            Save => self.locked(|it| it.save()),
            Commit { uid } => self.locked(|it| it.commit(&uid)),
            PrepareCopy { from, checkpoint, tables } => {
                self.locked(|it| it.prepare_copy(from.as_deref(), checkpoint, tables))
            }
            FinishRestore { uid } => self.locked(|it| it.finish_restore(uid)),
            Keep { uid } => self.locked(|it| it.keep(&uid)),
            DropCheckpoint { uid } => self.locked(|it| it.drop_checkpoint(&uid)),
            PrepareRollBack => self.locked(|it| it.prepare_rollback()),
            RollBack { uid, undone, record } => {
                self.locked(|it| it.roll_back(uid.as_deref(), &undone, record))
            }
            Accept { gone, digest } => self.locked(|it| it.accept(&gone, digest)),
            DropLeftover { table } => self.locked(|it| it.drop_leftover(&table)),
            Verify { uid } => self.locked(|it| it.verify(&uid)),
            Compact => self.locked(|_| shard.store.checkpoints()?.compact()),
        }
    }

    fn export(&mut self, uid: &str, name: &str, kind: RecordKind) -> Result<()> {
        let reader = self.server.shard.store.directory()?.reader(Some(uid))?;
        let table = reader.tables().find(|table| table.description().name == name);
        let Some(table) = table else { return Ok(()) };
        let at_once = (MAX_FRAME_BYTES - Header::BYTES) / kind.bytes(table.description());
        table.records(kind, |records| {
            records.chunks(at_once).try_for_each(|records| self.send(Kind::Continuation, &records.concat()))
        })
    }

    fn open_saved(&mut self, uid: &str, only: Option<PartitionSet>) -> Result<&SavedFiles> {
        let mut reader = self.server.shard.store.directory()?.reader(Some(uid))?;
        if let Some(only) = only {
            let heartbeat = self.check_serving().map(|()| self.heartbeat())?;
            reader = with_heartbeats(
                &mut self.channel,
                heartbeat,
                self.server.timeout,
                || true,
                || reader.only(only),
            )?;
        }
        Ok(self.saved.insert(SavedFiles::new(reader)))
    }

    fn saved_files(&mut self, uid: &str) -> Result<&SavedFiles> {
        match self.saved.take().filter(|it| it.reader().checkpoint().uid == uid) {
            Some(files) => Ok(self.saved.insert(files)),
            None if self.member().is_some() => {
                bail!(Unavailable, "the connection broke during the copy; start it again")
            }
            None => self.open_saved(uid, None),
        }
    }

    fn unlock(&mut self) {
        self.lock = None;
        self.locker.take().zip(self.member()).inspect(|(id, member)| member.lockers().remove(*id));
    }

    fn heartbeat(&self) -> Duration {
        (self.client_timeout() / 4).clamp(Duration::from_millis(1), Duration::from_secs(1))
    }

    fn take_lock(&mut self) -> Result<()> {
        let (shard, mut last_beat) = (&self.server.shard, Instant::now());
        self.check_writable()?;
        if let Some(member) = self.member() {
            member.lockers().add(*self.locker.get_or_insert_with(random), self.channel.closer());
        }
        while self.lock.is_none() {
            match shard.catalog_lock.try_lock() {
                Ok(guard) => self.lock = Some((Participant::new(shard), guard)),
                Err(Poisoned(guard)) => self.lock = Some((Participant::new(shard), guard.into_inner())),
                Err(_) if last_beat.elapsed() < self.heartbeat() => thread::sleep(LOCK_POLL),
                Err(_) => last_beat = self.send(Kind::Heartbeat, &[]).map(|()| Instant::now())?,
            }
        }
        Ok(())
    }

    /// Runs work that needs the lock. It may be long, so the client gets heartbeats meanwhile.
    fn locked<T: Serialize + Send>(
        &mut self,
        work: impl FnOnce(&mut Participant) -> Result<T> + Send,
    ) -> Result<Vec<u8>> {
        let (heartbeat, timeout) = (self.heartbeat(), self.server.timeout);
        let lock = self.lock.as_mut().ok_or_else(|| error!(Disconnected, "the lock is not held"))?;
        json(with_heartbeats(&mut self.channel, heartbeat, timeout, || true, || work(&mut lock.0))?)
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.locker.zip(self.member()).inspect(|(id, member)| member.lockers().remove(*id));
        let (shard, session) = (&self.server.shard, self.hello.session);
        if shard.sequencer.disconnect(session, self.has_ended) && !self.channel.is_read_only() {
            _ = shard.note(Note::Ended { session });
        }
        self.server.followers.disconnect(session);
        self.server.shard.writers.disconnect(self.hello.client());
        self.watch.inspect(|&id| self.server.shard.watchers.remove(id));
    }
}

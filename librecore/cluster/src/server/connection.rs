//! One client's requests, in order. A malformed one ends the connection, and nothing else.

use std::sync::TryLockError;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use recore_common::trace::Context;
use recore_common::{Error, Result, Status, bail, contain_panic, error, random, require};
use recore_engine::{Backend, Mutation, RecordKind, ScanCursor};
use recore_transfer::{Channel, Frame, Transport};
use serde::Serialize;

use super::checkpoints::{self, Lock, Steps};
use super::ledger::Request;
use super::staging::Body;
use super::{Shared, rows};
use crate::wire::{
    self, Answer, Ask, Greeting, Header, Hello, Kind, Listing, MAX_FRAME_BYTES, Pieces, Traced, VERSION,
    epoch_after, malformed,
};

/// How long a client may be silent while all changes wait for it.
const HOLD_TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const LONGEST_MEETING: Duration = Duration::from_secs(3600);
const LOCK_POLL: Duration = Duration::from_millis(5);

/// A scan gets about this many keys at a time.
const LISTED_KEYS: usize = 16 * 1024;

const MAX_RANKS: u32 = 1 << 16;

pub struct Connection<'a> {
    server: &'a Shared,
    channel: Channel,
    hello: Hello,
    /// The shard's, as the greeting gave it.
    epoch: u64,
    lock: Option<Lock<'a>>,
    /// Its number among the watchers.
    watch: Option<u64>,
    has_said_goodbye: bool,
    traced: Traced,
}

fn send(channel: &mut Channel, kind: Kind, body: &[u8], timeout: Duration) -> Result<()> {
    wire::frames(kind, body).try_for_each(|frame| channel.send_from(&frame, Instant::now() + timeout))
}

/// Tells a client, in answer to its hello, that there is no room. It waits for nothing.
pub fn turn_away(mut channel: Channel, most: usize) {
    let cause = error!(Unavailable, "the server has {most} connections, and takes no more");
    _ = send(&mut channel, Kind::Refused, &wire::to_json(&cause), Duration::ZERO);
}

impl<'a> Connection<'a> {
    pub fn greet(server: &'a Shared, mut channel: Channel) -> Result<Self> {
        let frame = channel.receive_owned(Instant::now() + server.timeout)?;
        let (Kind::Ask, Ask::Hello(hello)) =
            (Header::parse(&frame)?.0, wire::from_json(&frame[Header::BYTES..])?)
        else {
            return Err(malformed("hello"));
        };
        let (shard, notes) = (&server.shard, server.shard.notes());
        let (head, latest) = shard.head_and_latest();
        let epoch = epoch_after(&notes.rollbacks);
        let greeting = Greeting {
            head,
            latest,
            version: VERSION,
            id: notes.id,
            members: notes.members,
            incarnation: notes.incarnation,
            has_lost_updates: shard.check_consistent().is_err(),
            knows_session: shard.ledger.arrive(hello.session, hello.finished),
            is_read_only: channel.is_read_only(),
            has_directory: shard.has_directory,
            is_tiered: shard.store.is_tiered(),
            max_call_bytes: server.staging.max_call_bytes,
            rollbacks: Some(notes.rollbacks),
            applied: shard.ledger.applied(hello.session),
            damage: shard.damage(),
            start: shard.start.filter(|_| !shard.ledger.has_moved()),
        };
        shard.writers.arrive(hello.client());
        let mut connection = Self {
            server,
            channel,
            hello,
            epoch,
            lock: None,
            watch: None,
            has_said_goodbye: false,
            traced: Traced::default(),
        };
        let checked = connection.check_hello();
        connection.reply(checked.clone().map(|()| wire::to_json(&greeting)))?;
        checked.map(|()| connection)
    }

    fn check_hello(&self) -> Result<()> {
        if !self.hello.versions.contains(&VERSION) {
            bail!(Unavailable, "the server has only version {VERSION} of the protocol");
        }
        let is_possible =
            |it: &wire::Seat| it.rank < it.size && it.size <= MAX_RANKS && it.group.len() <= 255;
        require!(
            self.hello.seat.as_ref().is_none_or(is_possible),
            "a rank is less than its group's size, which is at most {MAX_RANKS}; a group's name has at most 255 bytes"
        );
        Ok(())
    }

    pub fn run(mut self) -> Result<()> {
        while !self.has_said_goodbye {
            let frame = self.channel.receive_owned(Instant::now() + self.patience())?;
            match Header::parse(&frame)?.0 {
                Kind::Working => {}
                Kind::Trace => {
                    self.traced = bytemuck::try_pod_read_unaligned(&frame[Header::BYTES..])
                        .map_err(|_| malformed("trace"))?
                }
                kind @ (Kind::Read | Kind::Contains | Kind::Prefetch) => self.read(kind, &frame)?,
                _ => self
                    .receive_rest(frame)
                    .and_then(|(kind, header, body)| self.answer(kind, header, body))?,
            }
        }
        Ok(())
    }

    /// All of a request must come within the timeout, since it holds memory that others may need.
    fn receive_rest(&mut self, mut frame: Frame) -> Result<(Kind, Header, Body)> {
        let (mut body, deadline) =
            (Body::new(&self.server.staging), Instant::now() + self.patience().min(self.server.timeout));
        loop {
            let (kind, header) = Header::parse(&frame)?;
            body.push(frame);
            match kind {
                Kind::More if !self.channel.is_read_only() && Instant::now() < deadline => {
                    frame = self.channel.receive_owned(deadline)?
                }
                Kind::Ask | Kind::Write | Kind::Update | Kind::Delete | Kind::Norm | Kind::Alter => {
                    return Ok((kind, header, body));
                }
                _ => return Err(malformed("kind")),
            }
        }
    }

    /// Only a client that has nothing of the server's may be silent for long.
    fn patience(&self) -> Duration {
        match &self.lock {
            Some(lock) if lock.steps.is_holding => HOLD_TIMEOUT,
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

    /// The client meets a `Disconnected` as just that, and tries again.
    fn reply(&mut self, result: Result<Vec<u8>>) -> Result<()> {
        match result {
            Ok(body) => self.send(Kind::Done, &body),
            Err(cause @ Error { status: Status::Disconnected, .. }) => Err(cause),
            Err(cause) => self.send(Kind::Refused, &wire::to_json(&cause)),
        }
    }

    fn check_epoch(&self) -> Result<()> {
        self.server.shard.check_epoch(self.epoch)
    }

    fn read(&mut self, kind: Kind, frame: &Frame) -> Result<()> {
        self.check_epoch()?;
        let pieces = Pieces::of(kind, frame).collect::<Result<Vec<_>>>()?;
        let heads: Vec<_> = pieces.iter().map(|piece| piece.head).collect();
        let (bytes, deadline) =
            (Answer::frame_bytes(kind, heads.iter().copied()), Instant::now() + self.server.timeout);
        if bytes > MAX_FRAME_BYTES {
            return Err(malformed("length"));
        }
        let (is_shared, context) = (self.channel.transport() == Transport::Shm, self.take_context());
        let reply = self.channel.reserve_frame(bytes, deadline)?;
        Header::of(Kind::Done).write_to(reply);
        let (server, answers) = (self.server, Answer::lay_out(kind, &heads, reply));
        match server.observe(kind.name(), context, |span, keys| {
            *keys = rows::describe(&server.shard, span, pieces.iter().copied());
            contain_panic(|| rows::read(&server.shard, kind, pieces, answers, is_shared))
        }) {
            Ok(()) => self.channel.send(Instant::now() + self.server.timeout),
            Err(cause) => self.reply(Err(cause)),
        }
    }

    fn answer(&mut self, kind: Kind, Header { number, attempt, .. }: Header, body: Body) -> Result<()> {
        let (server, context) = (self.server, self.take_context());
        let result = match kind {
            Kind::Ask => body.json().and_then(|json| self.ask(wire::from_json(&json)?)),
            _ => server.observe(kind.name(), context, |span, keys| {
                let frames = body.frames().unwrap_or_default().iter().filter(|_| kind != Kind::Alter);
                let pieces = frames.flat_map(|frame| Pieces::of(kind, frame).map_while(Result::ok));
                *keys = rows::describe(&server.shard, span, pieces);
                let (client, session) = (self.hello.client(), self.hello.session);
                self.change(Request { epoch: self.epoch, client, session, number, attempt, kind, body })
            }),
        };
        if self.has_said_goodbye { Ok(()) } else { self.reply(result) }
    }

    fn check_writable(&self) -> Result<()> {
        if self.channel.is_read_only() {
            bail!(ReadOnly, "the token allows only reading");
        }
        Ok(())
    }

    fn change(&mut self, request: Request) -> Result<Vec<u8>> {
        let shard = &self.server.shard;
        self.check_writable().and(shard.check_joined()).and(self.check_epoch())?;
        if self.lock.is_some() {
            return Err(malformed("order: it would wait for its own lock"));
        }
        // Checked here, so that one rank's malformed frame ends no other's connection.
        for frame in request.body.frames().unwrap_or_default().iter().filter(|_| request.kind != Kind::Alter)
        {
            Pieces::of(request.kind, frame).try_for_each(|piece| piece.map(drop))?;
        }
        let kind = request.kind;
        let seat = self.hello.seat.as_ref().filter(|_| matches!(request.kind, Kind::Update | Kind::Norm));
        // A little less than the client's, so that it hears which ranks were late.
        let patience = self.client_timeout().mul_f64(0.9).min(LONGEST_MEETING);
        let result = shard.ledger.submit(request, seat, patience, |requests| rows::change(shard, requests));
        if matches!(kind, Kind::Norm | Kind::Alter) || result.is_err() {
            shard.note_if_saved();
        }
        // One that a rollback has undone has no value.
        if kind == Kind::Norm {
            self.check_epoch()?;
        }
        result.map(|number| number.to_le_bytes().into())
    }

    fn ask(&mut self, ask: Ask) -> Result<Vec<u8>> {
        let shard = &self.server.shard;
        // The holder of the lock makes the rollback, and a copy is of a checkpoint, which none changes.
        if self.lock.is_none() && !matches!(ask, Ask::Goodbye | Ask::Export { .. }) {
            self.check_epoch()?;
        }
        self.watch.take_if(|_| ask.ends_watch()).inspect(|&number| shard.watchers.remove(number));
        match ask {
            Ask::Hello(_) => Err(malformed("order")),
            Ask::Goodbye => {
                self.has_said_goodbye = true;
                json(Ok(()))
            }
            Ask::Join { members } => json(self.check_writable().and_then(|()| shard.join(members))),
            Ask::Stats => json(shard.stats().map(|mut stats| {
                stats.insert("max_call".into(), self.server.staging.max_call_bytes.into());
                stats
            })),
            Ask::Status => json(Ok(shard.status())),
            Ask::Describe { table: name, watches } => {
                if watches {
                    shard.watchers.add(*self.watch.get_or_insert_with(random), self.channel.closer());
                }
                json(shard.check_undamaged().and_then(|()| {
                    shard.store.tables().get(&name).map(|it| shard.store.describe(&it)).transpose()
                }))
            }
            Ask::Glance { if_just_started } => {
                json(Ok(shard.check_consistent().ok().and_then(|()| shard.ledger.glance(if_just_started))))
            }
            Ask::TableStats { table: name } => {
                json(shard.check_consistent().and_then(|()| shard.store.table_stats(&*shard.table(&name)?)))
            }
            Ask::Writers { table } => json(Ok(shard.writers.of(&table, shard.notes().place().index))),
            Ask::List { table, from } => json(self.list(&table, from)),
            Ask::SetRates { rates } => json(self.check_writable().and_then(|()| {
                let tables =
                    rates.iter().filter_map(|(name, &lr)| Some((shard.store.tables().get(name)?, lr)));
                let mut stale = tables.filter(|(table, lr)| table.lr() != *lr);
                stale.try_for_each(|(table, lr)| {
                    shard
                        .begin_change()
                        .and_then(|()| shard.store.apply(Mutation::SetRate(&table, lr)).map(drop))
                })
            })),
            Ask::DescribeSaved { uid } => json(shard.store.directory()?.reader(Some(&uid)).map(|snapshot| {
                snapshot.tables().map(|table| table.description().clone()).collect::<Vec<_>>()
            })),
            Ask::Export { uid, table, kind } => self.export(&uid, &table, kind).map(|()| Vec::new()),
            Ask::Lock => json(self.take_lock().and_then(|()| self.check_epoch()).map(|()| shard.status())),
            Ask::Unlock => {
                self.lock = None;
                json(Ok(()))
            }
            Ask::Follow { leader } => self.locked(|_| checkpoints::follow(shard, &leader)),
            Ask::Hold => self.locked(|steps| steps.hold(shard)),
            Ask::Cut { checkpoint, targets } => self.locked(|steps| steps.cut(shard, checkpoint, &targets)),
            Ask::Await { uid } => self.locked(|steps| steps.await_saved(shard, &uid)),
            Ask::Commit { uid } => self.locked(|_| checkpoints::commit(shard, &uid)),
            Ask::Restage { from, checkpoint, tables } => {
                self.locked(|_| checkpoints::restage(shard, from.as_deref(), checkpoint, tables))
            }
            Ask::Keep { uid } => self.locked(|_| checkpoints::keep(shard, &uid)),
            Ask::DropCheckpoint { uid } => self.locked(|_| checkpoints::drop_checkpoint(shard, &uid)),
            Ask::PrepareRollBack => self.locked(|steps| steps.prepare_rollback(shard)),
            Ask::RollBack { uid, undone, record } => {
                self.locked(|steps| steps.roll_back(shard, uid.as_deref(), &undone, record))
            }
            Ask::Accept { gone, tally } => self.locked(|steps| steps.accept(shard, &gone, tally)),
            Ask::DropLeftover { table } => self.locked(|steps| steps.drop_leftover(shard, &table)),
            Ask::Verify { uid } => self.locked(|_| checkpoints::verify(shard, &uid)),
            Ask::Compact => self.locked(|_| shard.store.checkpoints()?.compact()),
        }
    }

    fn list(&self, name: &str, from: ScanCursor) -> Result<Listing> {
        let shard = &self.server.shard;
        shard.check_consistent()?;
        let (table, mut listing) = (shard.table(name)?, Listing { keys: Vec::new(), next: Some(from) });
        while let Some(from) = listing.next.filter(|_| listing.keys.len() < LISTED_KEYS) {
            listing.next = shard.store.list_keys(&table, from, &mut listing.keys)?;
        }
        Ok(listing)
    }

    fn export(&mut self, uid: &str, name: &str, kind: RecordKind) -> Result<()> {
        let snapshot = self.server.shard.store.directory()?.reader(Some(uid))?;
        let table = snapshot.tables().find(|table| table.description().name == name);
        let Some(table) = table else { return Ok(()) };
        let at_once = (MAX_FRAME_BYTES - Header::BYTES) / kind.bytes(table.description());
        table.records(kind, |records| {
            let sent =
                records.chunks(at_once).try_for_each(|records| self.send(Kind::More, &records.concat()));
            sent.map_err(|cause| error!(Disconnected, "{cause}"))
        })
    }

    fn heartbeat(&self) -> Duration {
        (self.client_timeout() / 4).clamp(Duration::from_millis(1), Duration::from_secs(1))
    }

    fn take_lock(&mut self) -> Result<()> {
        let (shard, mut last_beat) = (&self.server.shard, Instant::now());
        self.check_writable()?;
        while self.lock.is_none() {
            match shard.turn.try_lock() {
                Ok(turn) => self.lock = Some(Lock::new(shard, turn)),
                Err(TryLockError::Poisoned(turn)) => self.lock = Some(Lock::new(shard, turn.into_inner())),
                Err(TryLockError::WouldBlock) if last_beat.elapsed() < self.heartbeat() => {
                    thread::sleep(LOCK_POLL)
                }
                Err(TryLockError::WouldBlock) => {
                    self.send(Kind::Working, &[]).map_err(|cause| error!(Disconnected, "{cause}"))?;
                    last_beat = Instant::now();
                }
            }
        }
        Ok(())
    }

    /// Work that needs the lock. It may be long, so the client hears now and then that it goes on.
    fn locked<T: Serialize + Send>(
        &mut self,
        work: impl FnOnce(&mut Steps) -> Result<T> + Send,
    ) -> Result<Vec<u8>> {
        let (heartbeat, timeout) = (self.heartbeat(), self.server.timeout);
        let lock = self.lock.as_mut().ok_or_else(|| error!(Disconnected, "the lock has gone"))?;
        let (steps, (done, outcome)) = (&mut lock.steps, channel());
        thread::scope(|scope| {
            let work = move || _ = done.send(contain_panic(|| work(steps)));
            let started = thread::Builder::new().name("recore-work".into()).spawn_scoped(scope, work);
            started.map_err(|cause| error!(OutOfMemory, "the system refused a thread: {cause}"))?;
            loop {
                match outcome.recv_timeout(heartbeat) {
                    Ok(result) => return json(result),
                    Err(RecvTimeoutError::Timeout) => send(&mut self.channel, Kind::Working, &[], timeout)
                        .map_err(|cause| error!(Disconnected, "{cause}"))?,
                    Err(RecvTimeoutError::Disconnected) => unreachable!("the work sends its result"),
                }
            }
        })
    }
}

fn json(result: Result<impl Serialize>) -> Result<Vec<u8>> {
    result.map(|value| wire::to_json(&value))
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.server.shard.ledger.leave(self.hello.session, self.has_said_goodbye);
        self.server.shard.writers.leave(self.hello.client());
        self.watch.inspect(|&number| self.server.shard.watchers.remove(number));
    }
}

//! One server, after `member/state/`. A method that returns `None` has failed.

use recore_replication::{Leader, Map, Recipient, Replica, Report, ToLeader, ToMember};

use crate::compact::{Sequence, Set, Shared};
use crate::scenario::{ById, MAX_MUTATIONS, PARTITIONS, STORE, node};

/// What survives a crash.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Disk {
    epoch: u64,
    members: Sequence,
    pub held: Set,
    /// The mutations that its sessions record as applied.
    pub log: Sequence,
    /// By partition: the mutations that its rows reflect.
    pub rows: [Sequence; PARTITIONS],
    pub intents: [Option<Intent>; MAX_MUTATIONS],
    pub has_lost_updates: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Intent {
    pub request: Request,
    /// Of the vote.
    epoch: u64,
    lsn: Option<u64>,
    /// Then it has no file.
    is_refused: bool,
}

/// A server's part of a mutation, by the client's map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub epoch: u64,
    pub partitions: Set,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Message {
    ToLeader(ToLeader<()>),
    ToMember(ToMember<()>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    Send {
        to: usize,
        epoch: u64,
        message: Message,
    },
    Ordered {
        mutation: usize,
        epoch: u64,
    },
    /// It answers the client, whose map has that epoch.
    Applied {
        mutation: usize,
        epoch: u64,
    },
    /// It has waited until no lease remains that it had promised to outlast.
    Waited,
    Started,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Term {
    leader: Option<Leader<()>>,
    /// Sorted by sender, and then as they were sent. The links end with the term.
    inbox: Vec<(usize, Message)>,
}

/// A copy that has caught up.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Migration {
    /// By partition.
    pub sources: [Option<usize>; PARTITIONS],
    /// The epoch of a `FinishCopy` that is on its way.
    pub finish: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Server {
    pub id: usize,
    pub disk: Disk,
    pub map: Option<Shared<Map>>,
    term: Option<Term>,
    pub sealed_by: Option<usize>,
    sealed_epoch: u64,
    pub replica: Replica,
    last_members: Option<Set>,
    pub migration: Option<Migration>,
    /// Empty between two steps.
    pub outputs: Vec<Output>,
}

impl Server {
    pub fn new(id: usize, map: &Shared<Map>) -> Self {
        let disk = Disk {
            epoch: map.epoch,
            members: map.ids().collect(),
            held: map.share_of(id),
            ..Disk::default()
        };
        let mut server = Self { id, disk, map: Some(map.clone()), ..Self::default() };
        server.begin_term(map);
        server
    }

    pub fn restart(&mut self) {
        let (mut disk, applied) = (self.disk.clone(), self.disk.log.len() as u64);
        let mut replica = Replica::at(applied);
        for (mutation, intent) in disk.intents.iter_mut().enumerate() {
            intent.take_if(|it| it.is_refused || it.lsn.is_some_and(|lsn| lsn <= applied));
            intent.inspect(|it| replica.add(mutation as u64, it.epoch, it.lsn));
        }
        *self = Self { id: self.id, disk, replica, ..Self::default() };
    }

    /// The map of its term.
    pub fn running(&self) -> Option<&Shared<Map>> {
        self.map.as_ref().filter(|_| self.term.is_some())
    }

    pub fn leading(&self) -> Option<&Shared<Map>> {
        self.running().filter(|map| map.ids().next() == Some(self.id))
    }

    pub fn end_term(&mut self) {
        self.term = None;
    }
}

/// `mutations.rs` and `links.rs`.
impl Server {
    pub fn vote(&mut self, mutation: usize, request: Request, is_refused: bool) -> Option<()> {
        let (id, epoch) = (mutation as u64, self.running()?.epoch);
        self.disk.intents[mutation] = Some(Intent { request, epoch, lsn: None, is_refused });
        self.replica.add(id, epoch, None);
        self.tell_leader(ToLeader::Vote { id, refusal: is_refused.then_some(()) })
    }

    pub fn tell_leader(&mut self, message: ToLeader<()>) -> Option<()> {
        let leader = self.running()?.ids().next()?;
        self.send(leader, Message::ToLeader(message))
    }

    fn send(&mut self, to: usize, message: Message) -> Option<()> {
        let epoch = self.running()?.epoch;
        match to == self.id {
            true => _ = self.handle(to, message),
            false => self.outputs.push(Output::Send { to, epoch, message }),
        }
        Some(())
    }

    /// A link belongs to one epoch.
    pub fn enqueue(&mut self, from: usize, epoch: u64, message: Message) {
        let is_running = self.running().is_some_and(|map| map.epoch == epoch);
        if let Some(Term { inbox, .. }) = self.term.as_mut().filter(|_| is_running) {
            inbox.insert(inbox.partition_point(|it| it.0 <= from), (from, message));
        }
    }

    pub fn senders(&self) -> Set {
        self.term.iter().flat_map(|term| &term.inbox).map(|it| it.0).collect()
    }

    pub fn receive(&mut self, from: usize) -> Option<()> {
        let inbox = &mut self.term.as_mut()?.inbox;
        let (_, message) = inbox.remove(inbox.iter().position(|it| it.0 == from)?);
        self.handle(from, message);
        // Only the leader's commit is seen by others, so only it needs a step between that and applying.
        if self.leading().is_none() {
            self.drain_committed();
        }
        Some(())
    }

    fn handle(&mut self, from: usize, message: Message) -> Option<()> {
        let map = self.running()?.clone();
        match message {
            Message::ToLeader(message) => {
                let leader = self.term.as_mut()?.leader.as_mut()?;
                match leader.receive(map.position(from as u64)?, message)? {
                    (Recipient::Sender, answer) => self.send(from, Message::ToMember(answer))?,
                    (Recipient::All, answer) => {
                        for member in map.members.iter().rev() {
                            self.send(member.id as usize, Message::ToMember(answer.clone()))?;
                        }
                    }
                }
            }
            Message::ToMember(ToMember::Order { id, lsn }) => {
                let intent = self.disk.intents[id as usize].as_mut().filter(|it| !it.is_refused);
                intent.expect("the leader has ordered a mutation that had no vote here").lsn = Some(lsn);
                self.replica.order(id, lsn);
                if from == self.id {
                    self.outputs.push(Output::Ordered { mutation: id as usize, epoch: map.epoch });
                }
                self.tell_leader(ToLeader::Accepted { lsn })?;
            }
            Message::ToMember(ToMember::Commit { lsn }) => self.replica.commit(lsn),
            Message::ToMember(ToMember::Abort { id, .. }) => {
                self.replica.abort(id);
                self.disk.intents[id as usize] = None;
            }
        }
        Some(())
    }

    pub fn apply(&mut self) -> Option<()> {
        let mutation = self.replica.next()? as usize;
        let Intent { request, .. } = self.disk.intents[mutation].take().expect("it is pending");
        request.partitions.iter().for_each(|partition| self.disk.rows[partition].push(mutation));
        self.disk.log.push(mutation);
        self.replica.advance();
        self.outputs.push(Output::Applied { mutation, epoch: request.epoch });
        Some(())
    }

    fn drain_committed(&mut self) {
        while self.apply().is_some() {}
    }
}

/// `epochs.rs`.
impl Server {
    fn epoch(&self) -> u64 {
        let listed = self.map.as_ref().filter(|map| map.servers().contains(self.id));
        self.disk.epoch.max(listed.map_or(0, |map| map.epoch)).max(self.replica.epoch())
    }

    pub fn report(&mut self) -> Report {
        if self.term.is_none() {
            self.drain_committed();
        }
        Report {
            node: node(self.id),
            store: Some(STORE),
            held: self.disk.held.iter().collect(),
            applied: self.replica.applied(),
            accepted: self.replica.accepted(),
            digest: self.disk.log.iter().map(|mutation| 1 << (8 * mutation)).sum(),
            has_lost_updates: self.disk.has_lost_updates,
            ..Report::default()
        }
    }

    pub fn seal(&mut self, by: usize, map: &Shared<Map>) -> Option<Report> {
        self.end_term();
        let own = self.map.as_ref().map_or(0, |it| it.epoch);
        (self.sealed_by, self.sealed_epoch) = (Some(by), self.sealed_epoch.max(map.epoch).max(own));
        self.adopt(by, map)
    }

    pub fn adopt(&mut self, by: usize, map: &Shared<Map>) -> Option<Report> {
        self.sealed_by.filter(|&it| it == by)?;
        let own_epoch = self.epoch();
        if map.epoch >= own_epoch.max(self.map.as_ref().map_or(0, |it| it.epoch)) {
            self.replica.resolve(map).into_iter().for_each(|id| self.disk.intents[id as usize] = None);
            if map.servers().contains(self.id) && map.epoch > own_epoch {
                self.record(
                    map.epoch,
                    map.ids().collect(),
                    map.share_of(self.id).intersection(self.disk.held),
                );
            }
            self.map = Some(map.clone());
        }
        Some(self.report())
    }

    /// A new epoch alone is not written.
    fn record(&mut self, epoch: u64, members: Sequence, held: Set) {
        if (members, held) != (self.disk.members, self.disk.held) {
            (self.disk.epoch, self.disk.members, self.disk.held) = (epoch, members, held);
        }
    }

    pub fn await_leases(&mut self, sealed: Set) {
        if !self.last_members.is_some_and(|it| it.is_subset(sealed)) {
            self.outputs.push(Output::Waited);
        }
    }

    pub fn start(&mut self, by: usize, sealed: Set) -> Option<()> {
        self.sealed_by.filter(|&it| it == by)?;
        let map =
            self.map.clone().filter(|it| it.epoch > self.sealed_epoch && it.servers().contains(self.id))?;
        self.await_leases(sealed);
        let is_level = self.replica.applied() == map.cut.lsn && self.disk.intents.iter().all(Option::is_none);
        (is_level && map.share_of(self.id).is_subset(self.disk.held)).then(|| self.begin_term(&map))?;
        self.outputs.push(Output::Started);
        Some(())
    }

    fn begin_term(&mut self, map: &Map) {
        let leader = (map.ids().next() == Some(self.id)).then(|| Leader::new(map));
        self.term = Some(Term { leader, inbox: Vec::new() });
        (self.sealed_by, self.last_members) = (None, Some(map.servers()));
    }
}

/// `migration.rs` and `reset.rs`.
impl Server {
    /// Its rows of the other partitions are freed as early as they can be.
    pub fn has_leftovers(&self) -> bool {
        let is_left = |partition| !self.disk.held.contains(partition) && self.disk.rows[partition].len() > 0;
        self.running().is_some_and(|map| map.is_settled) && (0..PARTITIONS).any(is_left)
    }

    pub fn free_leftovers(&mut self) {
        let Disk { held, rows, .. } = &mut self.disk;
        (0..PARTITIONS).filter(|&it| !held.contains(it)).for_each(|it| rows[it] = Sequence::default());
        self.migration = None;
    }

    pub fn is_sealed_in(&self, epoch: u64) -> bool {
        self.term.is_none() && self.map.as_ref().is_some_and(|map| map.epoch == epoch)
    }

    pub fn add_held(&mut self, epoch: u64, partition: usize) {
        self.disk.epoch = epoch;
        self.disk.held.insert(partition);
    }

    /// Gives up its partitions, and takes a member's sessions.
    pub fn reset(&mut self, epoch: u64, log: Sequence) -> Option<()> {
        let is_listed =
            self.map.as_ref().is_some_and(|it| it.epoch >= epoch && it.servers().contains(self.id));
        Some(()).filter(|()| !is_listed && self.epoch() <= epoch)?;
        self.end_term();
        self.record(self.epoch(), self.disk.members, Set::default());
        self.disk = Disk { epoch: self.disk.epoch, members: self.disk.members, log, ..Disk::default() };
        (self.replica, self.migration) = (Replica::at(log.len() as u64), None);
        Some(())
    }
}

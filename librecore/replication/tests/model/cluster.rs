//! The servers, etcd and the clients together, and the steps that they can take.
//!
//! Clients have no state: a request by any map that has run may arrive at any time, and again. A mutation
//! counts as acknowledged as soon as every member of one map could have answered it.
//!
//! There is no clock. An epoch's members have leases from when all have started it, since the leader needs
//! all their answers to a ping, until one of them has waited out its promise.

use std::sync::Arc;

use recore_replication::{Map, ToLeader};
use stateright::{Model, Property};

use crate::compact::{Sequence, Set, Shared};
use crate::coordinator::{Attempt, Phase, Reason};
use crate::properties;
use crate::scenario::{Budget, Bug, ById, MAX_MUTATIONS, SERVERS, Scenario};
use crate::server::{Output, Request, Server};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cluster {
    pub servers: [Arc<Server>; SERVERS],
    pub etcd: Shared<Map>,
    pub attempts: [Option<Attempt>; 2],
    /// Those that any server has started.
    pub epochs: Vec<Epoch>,
    /// By mutation: the epoch of the client's map when it was acknowledged.
    pub acknowledged: [Option<u64>; MAX_MUTATIONS],
    /// For each LSN, the mutation that was first applied at it.
    pub order: Sequence,
    /// How many mutations have been sent. They are alike, so they are first sent in order.
    sent: usize,
    budget: Budget,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Epoch {
    pub map: Shared<Map>,
    started: Set,
    have_leases_ended: bool,
    /// By mutation, until it is acknowledged.
    answered: [Set; MAX_MUTATIONS],
}

impl Epoch {
    fn new(map: Shared<Map>, started: Set) -> Self {
        Self { map, started, have_leases_ended: false, answered: Default::default() }
    }

    /// Clients send no mutation while a partition is lost.
    pub fn is_whole(&self) -> bool {
        self.map.holders.iter().all(|it| !it.is_empty())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Request {
        mutation: usize,
        to: usize,
        epoch: u64,
        is_refused: bool,
    },
    Withdraw {
        mutation: usize,
        server: usize,
    },
    Deliver {
        from: usize,
        to: usize,
    },
    Apply {
        server: usize,
    },
    /// It restarts at once, and may then stall.
    Crash {
        server: usize,
    },
    /// The server finds a link broken. What it has sent may still arrive.
    Break {
        server: usize,
    },
    /// A leader, which may have been deposed, prepares a server to join.
    Reset {
        leader: usize,
        server: usize,
    },
    Begin {
        slot: usize,
        reason: Reason,
    },
    Call {
        slot: usize,
        to: usize,
    },
    Cut {
        slot: usize,
        host: usize,
    },
    Extend {
        slot: usize,
    },
    FinishCopy {
        target: usize,
    },
    EndMove {
        slot: usize,
        has_succeeded: bool,
    },
}

impl Cluster {
    pub fn server(&mut self, id: usize) -> &mut Server {
        Arc::make_mut(&mut self.servers[id])
    }

    /// The epoch of its term, once it has had a lease in that.
    fn leased(&self, server: usize) -> Option<&Epoch> {
        let map = self.servers[server].running()?;
        self.epochs.iter().find(|it| it.map.epoch == map.epoch).filter(|it| it.started == it.map.servers())
    }

    pub fn serving(&self, server: usize) -> Option<&Epoch> {
        self.leased(server).filter(|it| !it.have_leases_ended)
    }

    /// The maps whose requests get past a server's check while it runs that epoch.
    pub fn admitted<'a>(&'a self, own: &'a Epoch, bug: Option<Bug>) -> impl Iterator<Item = &'a Epoch> {
        self.epochs.iter().filter(move |it| it.map.epoch == own.map.epoch || bug == Some(Bug::NoEpochCheck))
    }

    fn epoch(&mut self, epoch: u64) -> Option<&mut Epoch> {
        self.epochs.iter_mut().find(|it| it.map.epoch == epoch)
    }

    fn take(&mut self, step: Step, bug: Option<Bug>) -> Option<()> {
        let spend = |left: &mut u8| left.checked_sub(1).map(|it| *left = it);
        match step {
            Step::Request { mutation, to, epoch, is_refused } => {
                if is_refused {
                    spend(&mut self.budget.aborts)?;
                }
                self.sent = self.sent.max(mutation + 1);
                let request = Request { epoch, partitions: self.epoch(epoch)?.map.share_of(to) };
                self.server(to).vote(mutation, request, is_refused)
            }
            Step::Withdraw { mutation, server } => {
                spend(&mut self.budget.aborts)?;
                self.server(server).tell_leader(ToLeader::Withdraw { id: mutation as u64 })
            }
            Step::Deliver { from, to } => self.server(to).receive(from),
            Step::Apply { server } => self.server(server).apply(),
            Step::Crash { server } => spend(&mut self.budget.crashes).map(|()| self.server(server).restart()),
            Step::Break { server } => spend(&mut self.budget.breaks).map(|()| self.server(server).end_term()),
            Step::Reset { leader, server } => {
                let (epoch, log) = (self.servers[leader].leading()?.epoch, self.servers[leader].disk.log);
                self.server(server).reset(epoch, log)
            }
            Step::Begin { slot, reason } => {
                let Budget { failovers, plans, .. } = &mut self.budget;
                spend(if reason == Reason::Outage { failovers } else { plans })?;
                self.begin(slot, reason)
            }
            Step::Call { slot, to } => self.call(slot, to),
            Step::Cut { slot, host } => self.cut(slot, host, bug),
            Step::Extend { slot } => self.extend(slot, bug),
            Step::FinishCopy { target } => self.finish_copy(target),
            Step::EndMove { slot, has_succeeded } => {
                if !has_succeeded {
                    spend(&mut self.budget.breaks)?;
                }
                self.end_move(slot, has_succeeded, bug)
            }
        }
    }

    fn observe(&mut self, server: usize, output: Output, bug: Option<Bug>) -> Option<()> {
        match output {
            Output::Send { to, epoch, message } => self.server(to).enqueue(server, epoch, message),
            Output::Ordered { mutation, epoch } if bug == Some(Bug::EarlyAcknowledgement) => {
                self.acknowledged[mutation].get_or_insert(epoch);
            }
            Output::Applied { mutation, epoch } => {
                let log = self.servers[server].disk.log;
                self.order = if self.order.is_prefix_of(log) { log } else { self.order };
                self.epoch(epoch)?.answered[mutation].insert(server);
            }
            Output::Waited if bug != Some(Bug::NoLeaseWait) => {
                let promised = self.epochs.iter_mut().filter(|it| it.started.contains(server));
                promised.for_each(|it| it.have_leases_ended = true);
            }
            Output::Started => {
                let (map, log) = (self.servers[server].running()?.clone(), self.servers[server].disk.log);
                if self.epoch(map.epoch).is_none() {
                    let at = self.epochs.partition_point(|it| it.map.epoch < map.epoch);
                    self.epochs.insert(at, Epoch::new(map.clone(), Set::default()));
                }
                let epoch = self.epoch(map.epoch)?;
                epoch.started.insert(server);
                // A retry gets the result that the session has recorded.
                log.iter().for_each(|mutation| epoch.answered[mutation].insert(server));
            }
            Output::Ordered { .. } | Output::Waited => {}
        }
        Some(())
    }

    /// Carries out what needs no step of its own.
    fn settle(&mut self, bug: Option<Bug>) {
        for server in 0..SERVERS {
            if !self.servers[server].outputs.is_empty() {
                let outputs = std::mem::take(&mut self.server(server).outputs);
                outputs.into_iter().for_each(|output| _ = self.observe(server, output, bug));
            }
            if self.servers[server].has_leftovers() {
                self.server(server).free_leftovers();
            }
        }
        for (mutation, acknowledged) in self.acknowledged.iter_mut().enumerate() {
            let is_answered = |it: &&Epoch| it.is_whole() && it.answered[mutation] == it.map.servers();
            *acknowledged = acknowledged.or_else(|| Some(self.epochs.iter().find(is_answered)?.map.epoch));
            if acknowledged.is_some() {
                self.epochs.iter_mut().for_each(|it| it.answered[mutation] = Set::default());
            }
        }
    }
}

impl Scenario {
    fn server_steps(&self, cluster: &Cluster, server: usize, steps: &mut Vec<Step>) {
        let (own, budget) = (&cluster.servers[server], cluster.budget);
        steps.extend(own.senders().iter().map(|from| Step::Deliver { from, to: server }));
        steps.extend(own.replica.next().map(|_| Step::Apply { server }));
        steps.extend(
            own.migration.as_ref().and_then(|it| it.finish).map(|_| Step::FinishCopy { target: server }),
        );
        steps.extend((budget.crashes > 0).then_some(Step::Crash { server }));
        steps.extend((budget.breaks > 0 && own.running().is_some()).then_some(Step::Break { server }));

        // A request may wait for any time after its check of the lease.
        let Some(running) = cluster.leased(server) else { return };
        for mutation in 0..self.mutations.min(cluster.sent + 1) {
            if own.disk.intents[mutation].is_some() {
                steps.extend((budget.aborts > 0).then_some(Step::Withdraw { mutation, server }));
            } else if !own.disk.log.to_set().contains(mutation) {
                for view in cluster.admitted(running, self.bug).filter(|it| it.is_whole()) {
                    let request = |is_refused| Step::Request {
                        mutation,
                        to: server,
                        epoch: view.map.epoch,
                        is_refused,
                    };
                    steps.push(request(false));
                    steps.extend((budget.aborts > 0).then(|| request(true)));
                }
            }
        }
        if budget.plans > 0 && own.leading().is_some() && running.is_whole() {
            let is_stale = |&it: &usize| {
                !running.map.servers().contains(it) && !cluster.servers[it].disk.held.is_empty()
            };
            steps.extend((0..SERVERS).filter(is_stale).map(|it| Step::Reset { leader: server, server: it }));
        }
    }

    fn new_attempts(&self, cluster: &Cluster, steps: &mut Vec<Step>) {
        let led = cluster.etcd.ids().next().and_then(|leader| cluster.leased(leader));
        let led = led.filter(|it| cluster.budget.plans > 0 && it.map.epoch == cluster.etcd.epoch);
        let reasons = [
            (Reason::Outage, cluster.budget.failovers > 0),
            (Reason::Join, led.is_some_and(|it| it.map.members.len() < SERVERS)),
            (Reason::Move, led.is_some_and(|it| it.is_whole() && !it.map.is_settled)),
        ];
        let free = (0..self.coordinators).find(|&slot| cluster.attempts[slot].is_none());
        for slot in free.map_or(0..self.coordinators, |slot| slot..slot + 1) {
            steps.extend(reasons.iter().filter(|it| it.1).map(|&(reason, _)| Step::Begin { slot, reason }));
        }
    }
}

fn attempt_steps(slot: usize, attempt: &Attempt, steps: &mut Vec<Step>) {
    match attempt.phase {
        Phase::Seal => steps.extend(attempt.hosts().iter().map(|host| Step::Cut { slot, host })),
        Phase::AdoptCut if attempt.map.servers().is_subset(attempt.answered()) => {
            steps.push(Step::Extend { slot })
        }
        Phase::FinishCopy(_) => {
            steps.push(Step::EndMove { slot, has_succeeded: false });
            steps.extend(attempt.awaited.is_empty().then_some(Step::EndMove { slot, has_succeeded: true }));
            return;
        }
        _ => {}
    }
    steps.extend(attempt.awaited.iter().map(|to| Step::Call { slot, to }));
}

impl Model for Scenario {
    type State = Cluster;
    type Action = Step;

    fn init_states(&self) -> Vec<Cluster> {
        let map = Shared::from(self.first_map());
        vec![Cluster {
            servers: std::array::from_fn(|id| Server::new(id, &map).into()),
            attempts: Default::default(),
            epochs: vec![Epoch::new(map.clone(), map.servers())],
            etcd: map,
            acknowledged: Default::default(),
            order: Sequence::default(),
            sent: 0,
            budget: self.budget,
        }]
    }

    fn actions(&self, cluster: &Cluster, steps: &mut Vec<Step>) {
        (0..SERVERS).for_each(|server| self.server_steps(cluster, server, steps));
        self.new_attempts(cluster, steps);
        for (slot, attempt) in cluster.attempts.iter().enumerate() {
            attempt.iter().for_each(|attempt| attempt_steps(slot, attempt, steps));
        }
    }

    fn next_state(&self, last: &Cluster, step: Step) -> Option<Cluster> {
        let mut next = last.clone();
        next.take(step, self.bug)?;
        next.settle(self.bug);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        properties::all()
    }
}

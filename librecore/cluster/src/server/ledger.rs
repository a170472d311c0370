//! Which changes a shard has applied. It applies each once, has ranks meet, and stops changes for a cut.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, contain_panic, error};

use super::staging::Body;
use crate::wire::{
    Held, Kind, Numbers, Outcome, Presence, Seat, Standing, has_changed, is_final, is_tallied, mark,
};

/// Past this many, the one that has been away longest is forgotten.
const MAX_SESSIONS: usize = 16 * 1024;

/// A session that has been away for longer is taken for dead.
const GRACE: Duration = Duration::from_secs(5);

/// One session's change.
pub struct Request {
    /// That of its connection.
    pub epoch: u64,
    pub client: u64,
    pub session: u64,
    pub number: u64,
    pub attempt: u32,
    pub kind: Kind,
    pub body: Body,
}

#[derive(Default)]
pub struct Ledger {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    sessions: HashMap<u64, Session>,
    /// The ranks that wait for the rest of their group, each with a number that tells it from a later try.
    meetings: HashMap<(String, u32), BTreeMap<u32, (u64, Request)>>,
    arrivals: u64,
    tally: u64,
    /// If set, only changes up to these numbers may begin.
    hold: Option<Numbers>,
    running: usize,
    has_stopped: bool,
    /// Whether any change has begun, or the tally has been set, since the server started.
    has_moved: bool,
}

struct Session {
    last: Option<Outcome>,
    /// Its change is being applied, or waits at a hold.
    is_claimed: bool,
    connections: usize,
    last_seen: Instant,
}

impl Session {
    fn new(last: Option<Outcome>) -> Self {
        Self { last, is_claimed: false, connections: 0, last_seen: Instant::now() }
    }

    fn standing(&self) -> Standing {
        let last = self.last.as_ref();
        Standing {
            // A session starts a change only once the one before is over.
            reached: last.map_or(0, |last| last.number.saturating_sub((!is_final(&last.result)).into())),
            is_applied: last.is_some_and(|last| is_tallied(&last.result)),
            presence: match self.connections {
                0 if self.last_seen.elapsed() < GRACE => Presence::Away,
                0 => Presence::Gone,
                _ => Presence::Connected,
            },
        }
    }

    /// Makes its changes up to `number` count as over, with this result.
    fn skip_to(&mut self, number: u64, result: Result<u64>) {
        if number > self.standing().reached {
            self.last = Some(Outcome { number, attempt: 0, result });
        }
    }

    fn is_idle(&self) -> bool {
        self.connections == 0 && !self.is_claimed
    }
}

impl State {
    /// The result, if that try of that change has had one.
    fn recall(&self, session: u64, number: u64, attempt: u32) -> Option<Result<u64>> {
        let last = self.sessions.get(&session)?.last.as_ref()?;
        if last.number > number {
            return Some(Err(error!(Disconnected, "the session has moved on")));
        }
        let stands = last.number == number && (is_final(&last.result) || attempt <= last.attempt);
        stands.then(|| last.result.clone())
    }

    fn is_claimed(&self, session: u64) -> bool {
        self.sessions.get(&session).is_some_and(|session| session.is_claimed)
    }

    fn for_sessions(&mut self, requests: &[Request], mut change: impl FnMut(&mut Session, &Request)) {
        for request in requests {
            self.sessions.get_mut(&request.session).into_iter().for_each(|session| change(session, request));
        }
    }

    fn held(&self) -> Held {
        Held {
            tally: self.tally,
            sessions: self.sessions.iter().map(|(&id, it)| (id, it.standing())).collect(),
        }
    }

    fn lets_in(&self, request: &Request) -> bool {
        self.hold.as_ref().is_none_or(|most| most.get(&request.session) >= Some(&request.number))
    }
}

fn stopping() -> Error {
    error!(Disconnected, "the server is stopping")
}

impl Ledger {
    pub fn new(saved: BTreeMap<u64, Option<Outcome>>, tally: u64) -> Self {
        let sessions = saved.into_iter().map(|(id, last)| (id, Session::new(last))).collect();
        Self { state: Mutex::new(State { sessions, tally, ..State::default() }), changed: Condvar::new() }
    }

    pub fn saved(&self) -> BTreeMap<u64, Option<Outcome>> {
        self.lock().sessions.iter().map(|(&id, session)| (id, session.last.clone())).collect()
    }

    pub fn tally(&self) -> u64 {
        self.lock().tally
    }

    pub fn set_tally(&self, tally: u64) {
        let mut state = self.lock();
        (state.tally, state.has_moved) = (tally, true);
    }

    pub fn has_moved(&self) -> bool {
        self.lock().has_moved
    }

    /// As a greeting gives it.
    pub fn applied(&self, session: u64) -> u64 {
        let state = self.lock();
        let last = state.sessions.get(&session).and_then(|it| it.last.as_ref());
        last.filter(|last| has_changed(&last.result)).map_or(0, |last| last.number)
    }

    /// As `Ask::Glance` describes.
    pub fn glance(&self, if_just_started: bool) -> Option<Held> {
        let state = self.lock();
        (state.hold.is_none() && !(if_just_started && state.has_moved)).then(|| state.held())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        time: Duration,
        is_ready: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed.wait_timeout_while(state, time, |state| !is_ready(state)).unwrap().0
    }

    /// A connection begins. Says whether its session was known.
    pub fn arrive(&self, id: u64, finished: u64) -> bool {
        let sessions = &mut self.lock().sessions;
        let is_known = sessions.contains_key(&id);
        if !is_known && sessions.len() >= MAX_SESSIONS {
            let idle = sessions.iter().filter(|(_, session)| session.is_idle());
            let oldest = idle.min_by_key(|(_, session)| session.last_seen).map(|(&id, _)| id);
            oldest.map(|oldest| sessions.remove(&oldest));
        }
        let session = sessions.entry(id).or_insert_with(|| Session::new(None));
        session.connections += 1;
        session.skip_to(finished, Err(error!(InvalidArgument, "that change is over")));
        is_known
    }

    /// A connection ends, and perhaps its session.
    pub fn leave(&self, id: u64, is_for_good: bool) {
        let sessions = &mut self.lock().sessions;
        let session = sessions.get_mut(&id).expect("a session with a connection is kept");
        (session.connections, session.last_seen) = (session.connections - 1, Instant::now());
        if is_for_good && session.is_idle() {
            sessions.remove(&id);
            self.changed.notify_all();
        }
    }

    /// Has `apply` take the change, unless it has had it. With a seat, it waits up to `patience` for the
    /// group's other ranks, and the last to come applies them all, in rank order.
    pub fn submit(
        &self,
        request: Request,
        seat: Option<&Seat>,
        patience: Duration,
        apply: impl FnOnce(&[Request]) -> Result<u64>,
    ) -> Result<u64> {
        let Request { session, number, attempt, .. } = request;
        let mut state = self.wait(self.lock(), Duration::MAX, |state| !state.is_claimed(session));
        if let Some(result) = state.recall(session, number, attempt) {
            return result;
        }
        let Some(seat) = seat else { return self.run(state, vec![request], apply) };

        state.arrivals += 1;
        let (group, arrival) = ((seat.group.clone(), seat.size), state.arrivals);
        let meeting = state.meetings.entry(group.clone()).or_default();
        meeting.insert(seat.rank, (arrival, request));
        if meeting.len() == seat.size as usize {
            let all = state.meetings.remove(&group).into_iter().flatten().map(|(_, (_, request))| request);
            return self.run(state, all.collect(), apply);
        }
        self.changed.notify_all();
        let is_seated = |state: &State| {
            state.meetings.get(&group).and_then(|it| it.get(&seat.rank)).is_some_and(|it| it.0 == arrival)
        };
        let is_over = |state: &State| {
            !is_seated(state) || state.has_stopped || state.recall(session, number, attempt).is_some()
        };
        let mut state = self.wait(state, patience, is_over);
        let mut failure = error!(Disconnected, "another connection has taken this rank");
        if is_seated(&state) {
            let mut meeting = state.meetings.remove(&group).unwrap_or_default();
            let absent: Vec<u32> =
                (0..seat.size).filter(|rank| !meeting.contains_key(rank)).take(8).collect();
            let late = error!(Deadline, "ranks {absent:?} did not make this call in time; every rank must");
            failure = if state.has_stopped { stopping() } else { late };
            meeting.remove(&seat.rank);
            state.meetings.extend((!meeting.is_empty()).then_some((group, meeting)));
        }
        let state = self.wait(state, Duration::MAX, |state| !state.is_claimed(session));
        state.recall(session, number, attempt).unwrap_or(Err(failure))
    }

    fn run(
        &self,
        mut state: MutexGuard<State>,
        requests: Vec<Request>,
        apply: impl FnOnce(&[Request]) -> Result<u64>,
    ) -> Result<u64> {
        state.for_sessions(&requests, |session, _| session.is_claimed = true);
        let may_begin = |state: &State| state.has_stopped || requests.iter().any(|it| state.lets_in(it));
        let mut state = self.wait(state, Duration::MAX, may_begin);
        // A rollback may have undone it meanwhile.
        let result = match requests.iter().find_map(|it| state.recall(it.session, it.number, it.attempt)) {
            Some(result) => result,
            None if state.has_stopped => Err(stopping()),
            None => {
                (state.running, state.has_moved) = (state.running + 1, true);
                drop(state);
                let result = contain_panic(|| apply(&requests));
                state = self.lock();
                state.running -= 1;
                let marks =
                    requests.iter().filter(|_| is_tallied(&result)).map(|it| mark(it.session, it.number));
                state.tally = marks.fold(state.tally, u64::wrapping_add);
                result
            }
        };
        state.for_sessions(&requests, |session, &Request { number, attempt, .. }| {
            session.is_claimed = false;
            if !matches!(result, Err(Error { status: Status::Disconnected, .. })) {
                session.last = Some(Outcome { number, attempt, result: result.clone() });
            }
        });
        drop(state);
        self.changed.notify_all();
        result
    }

    /// For a change that has no session, and goes to no other shard.
    pub fn run_unnumbered(&self, apply: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state =
            self.wait(self.lock(), Duration::MAX, |state| state.has_stopped || state.hold.is_none());
        if state.has_stopped {
            return Err(stopping());
        }
        state.running += 1;
        drop(state);
        let result = contain_panic(apply);
        self.lock().running -= 1;
        self.changed.notify_all();
        result
    }

    pub fn check_running(&self) -> Result<()> {
        if self.lock().has_stopped { Err(stopping()) } else { Ok(()) }
    }

    /// Lets no change begin, and waits for those under way.
    pub fn hold(&self) -> Held {
        let mut state = self.lock();
        state.hold = Some(Numbers::new());
        self.wait(state, Duration::MAX, |state| state.running == 0).held()
    }

    pub fn forget(&self, ids: &[u64]) {
        let sessions = &mut self.lock().sessions;
        for id in ids {
            sessions.get(id).is_some_and(Session::is_idle).then(|| sessions.remove(id));
        }
    }

    /// Lets in the changes that other shards have applied, and says whether all came in time. The hold stays.
    pub fn catch_up(&self, targets: &Numbers, time: Duration) -> bool {
        let has_caught_up = |state: &State| {
            let has_reached =
                |(id, &number)| state.sessions.get(id).is_none_or(|it| it.standing().reached >= number);
            state.running == 0 && targets.iter().all(has_reached)
        };
        let mut state = self.lock();
        state.hold = Some(targets.clone());
        self.changed.notify_all();
        let state = self.wait(state, time, |state| state.has_stopped || has_caught_up(state));
        has_caught_up(&self.wait(state, Duration::MAX, |state| state.running == 0))
    }

    /// Makes the changes up to these numbers count as applied, so that none that is on its way will be.
    pub fn undo(&self, targets: &Numbers) {
        let sessions = &mut self.lock().sessions;
        for (&id, &number) in targets {
            if sessions.len() < MAX_SESSIONS || sessions.contains_key(&id) {
                sessions.entry(id).or_insert_with(|| Session::new(None)).skip_to(number, Ok(0));
            }
        }
        self.changed.notify_all();
    }

    pub fn release(&self) {
        self.lock().hold = None;
        self.changed.notify_all();
    }

    /// Refuses all changes from now on, and waits for those under way.
    pub fn stop(&self) {
        let mut state = self.lock();
        state.has_stopped = true;
        self.changed.notify_all();
        drop(self.wait(state, Duration::MAX, |state| state.running == 0));
    }
}

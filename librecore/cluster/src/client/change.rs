//! Calls that change the store: on every shard, exactly once.
//!
//! One that may have reached only some is kept, with its lane, until it is finished or rolled back. It is sent in
//! one epoch only: a rollback has undone it on all the shards, or none will take it.

use std::sync::MutexGuard;
use std::time::Instant;

use recore_common::{Error, Result, Status, bail, error, require};
use recore_engine::Backend;
use recore_transfer::{Channel, Frame};

use super::Client;
use super::exchange::Exchange;
use super::lane::{self, Lane, Lent};
use crate::wire::{self, Alter, Header, Kind, Numbers, Pieces, has_changed, is_final, malformed};

pub struct Change {
    kind: Kind,
    /// For each shard.
    frames: Vec<Vec<Frame>>,
    /// Whether the other shards get it only once shard 0 has applied it.
    is_led: bool,
    /// The tables, if it is a step with what they had gathered.
    pub step_of: Vec<String>,
    header: Header,
    epoch: u64,
    /// For each shard: its last word, once it has given one.
    results: Vec<Option<Result<u64>>>,
    /// For each shard: whether this try is for it, and whether it has been sent there.
    is_due: Vec<bool>,
    is_sent: Vec<bool>,
}

pub struct Unfinished(Lane, Change);

/// For each shard: its result, or that it has no such table.
pub type Outcomes = Vec<Result<u64>>;

impl Change {
    pub fn new(kind: Kind, frames: Vec<Vec<Frame>>) -> Self {
        let count = frames.len();
        Self {
            kind,
            frames,
            is_led: false,
            step_of: Vec::new(),
            header: Header::of(kind),
            epoch: 0,
            results: vec![None; count],
            is_due: vec![false; count],
            is_sent: vec![false; count],
        }
    }

    pub fn for_step_of(self, step_of: Vec<String>) -> Self {
        Self { step_of, ..self }
    }

    /// Makes it the lane's next, and one that no shard has had.
    fn begin(&mut self, client: &Client, lane: &Lane) -> Result<()> {
        (self.header.number, self.epoch) = (lane.finished + 1, client.epoch());
        self.results.fill(None);
        self.is_sent.fill(false);
        client.check_not_undone()
    }

    fn is_applied(&self) -> bool {
        self.results.iter().flatten().any(has_changed)
    }

    fn note(&self, client: &Client) {
        if self.kind != Kind::Norm {
            client.note_change(self.epoch);
        }
    }

    fn is_in_doubt_anywhere(&self) -> bool {
        self.is_sent.iter().zip(&self.results).any(|(&is_sent, result)| is_sent && result.is_none())
    }

    fn is_same(&self, other: &Self) -> bool {
        fn bodies(change: &Change) -> impl Iterator<Item = &[u8]> {
            change.frames.iter().flatten().map(|frame| &frame[Header::BYTES..])
        }
        self.kind == other.kind && bodies(self).eq(bodies(other))
    }
}

impl Exchange for Change {
    const OUTLASTS_FAILURE: bool = true;

    fn requests(&self, shard: usize) -> usize {
        self.is_due[shard].into()
    }

    fn keys(&self, shard: usize) -> Option<usize> {
        let pieces =
            self.frames[shard].iter().flat_map(|frame| Pieces::of(self.kind, frame).map_while(Result::ok));
        (self.kind != Kind::Alter).then(|| pieces.map(|piece| piece.keys.len()).sum())
    }

    fn send(&mut self, shard: usize, _: usize, channel: &mut Channel, deadline: Instant) -> Result<()> {
        let (last, earlier) = self.frames[shard].split_last_mut().expect("each shard gets a frame");
        for frame in earlier {
            Header::of(Kind::More).write_to(frame);
            channel.send_from(frame, deadline)?;
        }
        self.header.write_to(last);
        self.is_sent[shard] = true;
        channel.send_from(last, deadline)
    }

    fn take(&mut self, shard: usize, _: usize, frame: &[u8]) -> Result<()> {
        let number = frame[Header::BYTES..].try_into().map_err(|_| malformed("length"))?;
        self.results[shard] = Some(Ok(u64::from_le_bytes(number)));
        Ok(())
    }

    fn check(&self, client: &Client, shard: usize, knows_session: bool) -> Result<()> {
        let is_forgotten = self.is_sent[shard] && !knows_session;
        if self.epoch != client.epoch() {
            is_forgotten.then(|| self.note(client));
            bail!(Unavailable, "the store was rolled back during the call");
        }
        if is_forgotten {
            let text = "the server no longer knows whether it applied a call; roll back";
            return Err(client.note_hidden_loss(client.at(shard, error!(LostUpdates, "{text}"))));
        }
        client.check_sound()
    }
}

/// Connects to the shards that the lane has no connection to.
struct Reaching(Vec<bool>);

impl Exchange for Reaching {
    fn requests(&self, shard: usize) -> usize {
        self.0[shard].into()
    }

    fn send(&mut self, _: usize, _: usize, channel: &mut Channel, deadline: Instant) -> Result<()> {
        lane::send(channel, Kind::Ask, &wire::to_json(&wire::Ask::describe("")), deadline)
    }

    fn take(&mut self, _: usize, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

impl Client {
    pub(super) fn alter(&self, alter: &Alter) -> Result<u64> {
        let body = wire::to_json(alter);
        let frame = |_| {
            let mut frame = Frame::new(Header::BYTES + body.len())?;
            frame[Header::BYTES..].copy_from_slice(&body);
            Ok(vec![frame])
        };
        let change = Change::new(Kind::Alter, self.shards().map(frame).collect::<Result<_>>()?);
        let is_led =
            matches!(alter, Alter::CreateTable { .. } | Alter::Configure { .. } | Alter::DropTable { .. });
        self.change(Change { is_led, ..change }).map(|results| results[0])
    }

    /// Gives each shard's result.
    pub(super) fn change(&self, change: Change) -> Result<Vec<u64>> {
        self.change_each(change)?.into_iter().collect()
    }

    /// As `change`, but a table may be found on only some shards.
    pub(super) fn change_each(&self, mut change: Change) -> Result<Outcomes> {
        self.check_writable().and(self.check_consistent())?;
        if change.frames.iter().all(Vec::is_empty) {
            return Ok(Vec::new());
        }
        if let Some(result) = self.finish_where(|earlier| earlier.is_same(&change)) {
            return result;
        }
        // Deleting is how room is made for one that some shard had none for.
        let may_pass = |earlier: &Change| {
            matches!(change.kind, Kind::Delete | Kind::Alter) && !earlier.is_in_doubt_anywhere()
        };
        self.check_unfinished(may_pass)?;
        for (shard, (frames, greeting)) in change.frames.iter().zip(self.greetings()).enumerate() {
            let (bytes, most) =
                (frames.iter().map(|frame| frame.len() as u64).sum::<u64>(), greeting.max_call_bytes);
            require!(
                bytes <= most,
                "this call has {bytes} bytes for shard {shard}, which takes {most}; send smaller batches"
            );
        }

        // A shard that is known to be away refuses the call before any other has it.
        let (mut lane, deadline) = (self.lane(), self.deadline());
        lane.channels.iter_mut().for_each(|channel| _ = channel.take_if(|channel| channel.check().is_err()));
        let mut reaching = Reaching(lane.channels.iter().map(Option::is_none).collect());
        let unreached = self.try_exchange(&mut lane, &mut reaching, deadline).into_iter().flatten().next();
        unreached.map_or(Ok(()), |failure| Err(failure.cause))?;
        change.begin(self, &lane)?;
        self.attempt(lane, change, deadline)
    }

    /// Without those that a rollback has settled.
    pub(super) fn unfinished(&self) -> MutexGuard<'_, Vec<Unfinished>> {
        let mut unfinished = self.unfinished.lock().unwrap();
        unfinished.retain(|it| it.1.epoch == self.epoch());
        unfinished
    }

    pub(super) fn check_unfinished(&self, may_pass: impl Fn(&Change) -> bool) -> Result<()> {
        if self.unfinished().iter().all(|it| may_pass(&it.1)) {
            return Ok(());
        }
        Err(error!(Unavailable, "an earlier call is unfinished; first flush the store"))
    }

    pub(super) fn finish_all(&self) -> Result<()> {
        std::iter::from_fn(|| self.finish_where(|_| true))
            .try_for_each(|result| result?.into_iter().try_for_each(|it| it.map(drop)))
    }

    /// `None` if no unfinished change is that one.
    pub(super) fn finish_where(&self, is_it: impl Fn(&Change) -> bool) -> Option<Result<Outcomes>> {
        let mut unfinished = self.unfinished();
        let at = unfinished.iter().position(|it| is_it(&it.1))?;
        let Unfinished(lane, change) = unfinished.remove(at);
        drop(unfinished);
        Some(self.attempt(self.lend(lane), change, self.deadline()))
    }

    /// The numbers of the unfinished changes, so that a rollback can undo them wherever they still are.
    pub(super) fn unfinished_numbers(&self) -> Numbers {
        self.unfinished().iter().map(|it| (it.0.session, it.1.header.number)).collect()
    }

    fn attempt(&self, mut lane: Lent, mut change: Change, deadline: Instant) -> Result<Outcomes> {
        let is_joint = self.options.ranks.is_some() && matches!(change.kind, Kind::Update | Kind::Norm);
        let _alone = is_joint.then(|| self.meeting.lock().unwrap());
        let known_loss = self.loss();
        let failure = loop {
            let failure = self.send_stages(&mut lane, &mut change, deadline);
            if failure.is_none() || change.epoch == self.epoch() {
                break failure;
            }
            match self.came_before_rollback(&mut lane, &change, deadline) {
                Ok(true) => {
                    change.results.iter_mut().for_each(|result| _ = result.get_or_insert(Ok(0)));
                    break None;
                }
                Ok(false) => {
                    lane.finished = change.header.number;
                    change.begin(self, &lane)?;
                }
                Err(cause) => break Some(cause),
            }
        };

        let is_applied = change.is_applied();
        if is_applied || change.is_in_doubt_anywhere() {
            change.note(self);
        }
        if let Some(cause) = failure.as_ref().filter(|_| is_applied || change.is_in_doubt_anywhere()) {
            // After a loss it can never be finished, so other clients must not wait for that.
            let is_lost = self.loss().is_some();
            if is_lost {
                lane.hang_up();
            } else if lane.is_watching && change.results[0].is_some() {
                // The end of a watch would pass for the client's death.
                _ = lane.greet(self, 0, self.deadline());
            }
            self.unfinished.lock().unwrap().push(Unfinished(lane.keep(), change));
            let remedy = match is_lost {
                true => ", and cannot be finished",
                false => {
                    "; flush the store, or make the same call again, to finish it with nothing applied twice"
                }
            };
            let incomplete = format!("{cause}. The call may have reached only some shards{remedy}");
            // Once the loss is known, a try sends nothing.
            return Err(known_loss.unwrap_or(error!(Incomplete, "{incomplete}")));
        }
        lane.finished = change.header.number;
        let outcomes: Outcomes = change.results.into_iter().flatten().collect();
        let refusals = outcomes.iter().filter_map(|it| it.as_ref().err());
        match failure.or_else(|| {
            refusals.clone().find(|it| !matches!(it, Error { status: Status::NotFound, .. })).cloned()
        }) {
            Some(cause) if is_applied => Err(error!(
                Incomplete,
                "{cause}. The call has changed only some rows, and cannot be finished; roll the store back"
            )),
            Some(cause) => Err(cause),
            None => Ok(outcomes),
        }
    }

    /// If not, no shard has had it, or ever will. A norm is always taken again, since its result is gone.
    fn came_before_rollback(&self, lane: &mut Lane, change: &Change, deadline: Instant) -> Result<bool> {
        // Shard 0 is rolled back first, and is told of the changes that any shard had.
        let greeting = lane.greet(self, 0, deadline).map_err(|cause| self.at(0, cause))?;
        Ok(change.kind != Kind::Norm && (change.is_applied() || greeting.applied == change.header.number))
    }

    fn send_stages(&self, lane: &mut Lane, change: &mut Change, deadline: Instant) -> Option<Error> {
        change.header.attempt += 1;
        let leaders = if change.is_led { 1 } else { 0 };
        let mut failure = None;
        for stage in [0..leaders, leaders..change.frames.len()] {
            if failure.is_none() && change.results[..stage.start].iter().all(|it| matches!(it, Some(Ok(_)))) {
                self.shards()
                    .for_each(|at| change.is_due[at] = stage.contains(&at) && change.results[at].is_none());
                failure = self.send_due(lane, change, deadline);
            }
        }
        failure
    }

    /// Gives the first failure that another try might cure.
    fn send_due(&self, lane: &mut Lane, change: &mut Change, deadline: Instant) -> Option<Error> {
        let mut first = None;
        for (shard, failure) in self.try_exchange(lane, change, deadline).into_iter().enumerate() {
            let Some(failure) = failure else { continue };
            let result = Err(failure.cause);
            change.is_sent[shard] &= !failure.is_refusal;
            match failure.is_refusal && is_final(&result) {
                true => change.results[shard] = Some(result),
                false => first = first.or(result.err()),
            }
        }
        first
    }
}

//! A connection to each shard, and the session that numbers the changes made through them.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use recore_common::{Error, Result, Status, random};
use recore_transfer::Channel;

use super::Client;
use crate::wire::{self, Ask, Greeting, Header, Hello, Kind, VERSION, malformed};

pub struct Lane {
    pub session: u64,
    /// The number of its last change that is over.
    pub finished: u64,
    pub channels: Vec<Option<Channel>>,
    /// Whether shard 0 will end its connection once a table may have gone.
    pub is_watching: bool,
    /// Kept between calls, which spares them its page faults.
    pub scratch: Vec<f32>,
}

impl Lane {
    pub fn new(client: &Client) -> Self {
        Self {
            session: random(),
            finished: 0,
            channels: client.shards().map(|_| None).collect(),
            is_watching: false,
            scratch: Vec::new(),
        }
    }

    /// Makes a new connection to the shard.
    pub fn greet(&mut self, client: &Client, shard: usize, deadline: Instant) -> Result<Greeting> {
        let head = client.head.load(Relaxed);
        let (channel, greeting) = self.open(client, shard, deadline)?;
        client.recognize(shard, &greeting, head)?;
        self.channels[shard] = Some(channel);
        self.is_watching &= shard > 0;
        Ok(greeting)
    }

    pub fn open(&self, client: &Client, shard: usize, deadline: Instant) -> Result<(Channel, Greeting)> {
        let mut channel = client.endpoint.open_channel(&client.options.servers[shard], deadline)?;
        let timeout_ms = client.timeout.as_millis().try_into().unwrap_or(u32::MAX);
        let hello = Hello {
            versions: vec![VERSION],
            session: self.session,
            client: Some(client.id),
            finished: self.finished,
            timeout_ms,
            seat: client.options.ranks.clone(),
        };
        // A server that has no room says so and hangs up, perhaps before this.
        let sent = send(&mut channel, Kind::Ask, &wire::to_json(&Ask::Hello(hello)), deadline);
        let reply = channel.receive(deadline).map_err(|cause| match sent.err().unwrap_or(cause) {
            Error { status: Status::Pending, .. } => Error::new(Status::Deadline, client.lateness()),
            cause => cause,
        })?;
        let greeting: Greeting = match Header::parse(reply)?.0 {
            Kind::Done => wire::from_json(&reply[Header::BYTES..])?,
            Kind::Refused => return Err(wire::from_json(&reply[Header::BYTES..])?),
            _ => return Err(malformed("greeting")),
        };
        Ok((channel, greeting))
    }

    /// Whether no table has gone since it began to watch. It does not wait.
    pub fn has_seen_no_drop(&mut self) -> bool {
        self.is_watching && self.channels[0].as_mut().is_some_and(|channel| channel.check().is_ok())
    }

    /// Ends its connections, and so any locks that they hold.
    pub fn hang_up(&mut self) {
        self.channels.fill_with(|| None);
    }

    /// Tells the shards to forget the session, if that takes no waiting.
    pub fn end(self) {
        for mut channel in self.channels.into_iter().flatten() {
            _ = send(&mut channel, Kind::Ask, &wire::to_json(&Ask::Goodbye), Instant::now());
        }
    }
}

pub fn send(channel: &mut Channel, kind: Kind, body: &[u8], deadline: Instant) -> Result<()> {
    wire::frames(kind, body).try_for_each(|frame| channel.send_from(&frame, deadline))
}

/// The most scratch space that an idle lane keeps.
const KEPT_FLOATS: usize = 16 << 20;

/// A lane that goes back to its client when it is dropped.
pub struct Lent<'a> {
    client: &'a Client,
    lane: Option<Lane>,
}

impl Client {
    pub(super) fn lane(&self) -> Lent<'_> {
        let idle = self.idle.lock().unwrap().pop();
        self.lend(idle.unwrap_or_else(|| Lane::new(self)))
    }

    pub(super) fn lend(&self, lane: Lane) -> Lent<'_> {
        self.busy.fetch_add(1, Relaxed);
        Lent { client: self, lane: Some(lane) }
    }
}

impl Lent<'_> {
    pub fn keep(mut self) -> Lane {
        self.lane.take().expect("it has its lane until it goes")
    }
}

impl Deref for Lent<'_> {
    type Target = Lane;

    fn deref(&self) -> &Lane {
        self.lane.as_ref().expect("it has its lane until it goes")
    }
}

impl DerefMut for Lent<'_> {
    fn deref_mut(&mut self) -> &mut Lane {
        self.lane.as_mut().expect("it has its lane until it goes")
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        self.client.busy.fetch_sub(1, Relaxed);
        // After a panic, its connections may have replies on the way.
        let Some(mut lane) = self.lane.take().filter(|_| !std::thread::panicking()) else { return };
        if lane.scratch.capacity() > KEPT_FLOATS {
            lane.scratch = Vec::new();
        }
        let mut idle = self.client.idle.lock().unwrap();
        if self.client.is_closed.load(Relaxed) { lane.end() } else { idle.push(lane) }
    }
}

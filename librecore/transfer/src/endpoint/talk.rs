//! The two sides of a handshake take each step together, and learn whether both succeeded.

use std::io::{self, ErrorKind, IoSlice};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, bail, error};
use rustix::event::PollFlags;
use rustix::net::{RecvFlags, recv};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::tls;
use super::wait::{Waiter, poll};
use super::wire::Wire;

/// Each step is this, its length as a little-endian u32, and then a `Step` as JSON.
const MAGIC: &[u8; 4] = b"rcEP";
const MAX_STEP_BYTES: usize = 64 << 10;
const PAUSE: Duration = Duration::from_micros(200);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step<T> {
    Ok(T),
    Denied(String),
    Unavailable(String),
}

pub struct Talk {
    pub(super) wire: Wire<TcpStream>,
    pub(super) peer: String,
    is_client: bool,
    is_for_channel: bool,
    deadline: Instant,
    waiter: Waiter,
    /// From a `pause`, for the next step to report.
    interruption: Option<Error>,
    /// Whether another transport may follow this one, and so needs some of the time.
    pub(super) has_fallback: bool,
    /// If so, the sides are out of step, and nothing more can be tried.
    pub(super) is_broken: bool,
}

impl Talk {
    pub fn new(socket: TcpStream, peer: &str, is_client: bool, deadline: Instant) -> Self {
        _ = socket.set_nodelay(true);
        Self {
            wire: Wire { socket, tls: None },
            peer: peer.into(),
            is_client,
            is_for_channel: false,
            deadline,
            waiter: Waiter::new(false),
            interruption: None,
            has_fallback: false,
            is_broken: false,
        }
    }

    pub fn for_channel(self) -> Self {
        Self { is_for_channel: true, waiter: Waiter::new(self.is_client), ..self }
    }

    pub fn is_for_channel(&self) -> bool {
        self.is_for_channel
    }

    pub fn is_client(&self) -> bool {
        self.is_client
    }

    /// When to give up on this transport.
    pub fn deadline(&self) -> Instant {
        if self.has_fallback { Instant::now() + time_until(self.deadline) / 3 } else { self.deadline }
    }

    /// Sleeps between polls of a transport. Says false if it is time to give up.
    pub fn pause(&mut self, deadline: Instant) -> bool {
        let slept = self.waiter.turn(deadline, |time| thread::sleep(time.min(PAUSE)));
        slept.map_err(|cause| self.interruption = Some(cause)) == Ok(true)
    }

    /// Gives the peer this side's result, and returns the peer's. If either failed, both get an error.
    pub fn agree<T: Serialize, U: DeserializeOwned>(&mut self, mine: Result<T>) -> Result<U> {
        let step = match &mine {
            Ok(value) => Step::Ok(value),
            Err(Error { status: Status::Denied, message: cause }) => Step::Denied(cause.clone()),
            Err(cause) => Step::Unavailable(cause.to_string()),
        };
        let theirs = self.swap(&step).inspect_err(|_| self.is_broken = true);
        // A peer's death comes first, since it may be why this side failed.
        let (theirs, _, peer) = (theirs?, mine?, &self.peer);
        match theirs {
            Step::Ok(value) => Ok(value),
            Step::Denied(cause) => Err(error!(Denied, "at {peer}, {cause}")),
            Step::Unavailable(cause) => Err(error!(Unavailable, "at {peer}, {cause}")),
        }
    }

    /// Comes before the first step. A side without TLS begins with a step, and so gives itself away.
    pub fn start_tls(&mut self, tls: rustls::Connection) -> Result<()> {
        self.wire.tls = Some(Box::new(tls));
        self.write(&[])?;
        let mut first = [0];
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        self.persist(PollFlags::IN, |wire| Ok(recv(&wire.socket, &mut first, flags).map(drop)?))?;
        if first[0] == MAGIC[0] {
            self.wire.tls = None;
            if self.is_client {
                bail!(Unavailable, "this side has tls set, but {} has no TLS", self.peer);
            }
            let refusal = error!(Unavailable, "the server takes only TLS, so its clients need tls set");
            return self.agree::<(), IgnoredAny>(Err(refusal)).map(drop);
        }
        while self.wire.tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
            self.persist(PollFlags::IN, Wire::read_records)?;
            self.write(&[])?;
        }
        Ok(())
    }

    /// Both sides write first. A step fits in the sockets' buffers.
    fn swap<U: DeserializeOwned>(&mut self, mine: &impl Serialize) -> Result<U> {
        self.interruption.take().map_or(Ok(()), Err)?;
        let json = serde_json::to_vec(mine).expect("a step is plain data");
        self.write(&[MAGIC, &(json.len() as u32).to_le_bytes(), &json[..]].concat())?;
        let head = self.read(8)?;
        let len = head.strip_prefix(MAGIC).map(|len| u32::from_le_bytes(len.try_into().unwrap()) as usize);
        let json = self.read(len.filter(|&len| len <= MAX_STEP_BYTES).ok_or_else(|| self.foreign())?)?;
        serde_json::from_slice(&json).map_err(|_| self.foreign())
    }

    fn foreign(&self) -> Error {
        match self.is_for_channel {
            true => error!(Unavailable, "{} is not a recore server", self.peer),
            false => lost(&self.peer, &io::Error::other("it is not a recore endpoint")),
        }
    }

    /// A peer that has gone may have said why, so that is left for the next read to find.
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let mut parts = &mut [IoSlice::new(bytes)][..];
        match self.persist(PollFlags::OUT, |wire| wire.write(&mut parts)) {
            Err(Error { status: Status::Disconnected, .. }) => Ok(()),
            result => result,
        }
    }

    fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        while filled < len {
            filled += self.persist(PollFlags::IN, |wire| wire.read(&mut bytes[filled..], &mut []))?;
        }
        Ok(bytes)
    }

    /// Repeats a call while it would block. A peer that sends a byte at a time has no longer than any other.
    fn persist<T>(
        &mut self,
        events: PollFlags,
        mut call: impl FnMut(&mut Wire<TcpStream>) -> io::Result<T>,
    ) -> Result<T> {
        let peer = &self.peer;
        while Instant::now() < self.deadline {
            match call(&mut self.wire) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                result => {
                    return result.map_err(|it| tls::refusal(peer, &it).unwrap_or_else(|| lost(peer, &it)));
                }
            }
            self.waiter.turn(self.deadline, |time| _ = poll(&self.wire.socket, events, time))?;
        }
        Err(late(peer))
    }
}

/// Never zero.
fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}

pub fn lost(peer: &str, cause: &io::Error) -> Error {
    match cause.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => late(peer),
        ErrorKind::UnexpectedEof => gone(peer),
        _ => error!(Disconnected, "no connection to {peer}: {cause}"),
    }
}

pub fn late(peer: &str) -> Error {
    error!(Deadline, "{peer} did not answer in time")
}

pub fn gone(peer: &str) -> Error {
    error!(Disconnected, "{peer} has closed the connection, or died")
}

pub fn broken_rule(peer: &str, rule: &str) -> Error {
    error!(Disconnected, "{peer} broke the protocol: {rule}")
}

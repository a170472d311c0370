//! The two sides of a handshake take each step together, and learn whether both succeeded.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, IoSlice};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, bail, error};
use rustix::event::PollFlags;
use rustix::net::{RecvFlags, recv};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::errors::{io_failure, timed_out};
use super::nonblocking::NonBlocking;
use super::tls;
use super::transport::Transport;
use super::wait::{Waiter, poll};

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

/// Why `auto` did not choose each better transport.
pub type PassedOver = BTreeMap<String, String>;

pub struct Handshake {
    stream: NonBlocking<TcpStream>,
    peer: String,
    is_client: bool,
    pub(super) is_for_channel: bool,
    deadline: Instant,
    waiter: Waiter,
    /// From a `pause`, for the next step to report.
    interruption: Option<Error>,
    /// Whether another transport may follow this one, and so needs some of the time.
    has_fallback: bool,
    /// If so, the sides are out of step, and nothing more can be tried.
    is_broken: bool,
}

impl Handshake {
    pub fn new(socket: TcpStream, peer: &str, is_client: bool, deadline: Instant) -> Self {
        _ = socket.set_nodelay(true);
        Self {
            stream: NonBlocking::new(socket, None),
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

    pub fn is_client(&self) -> bool {
        self.is_client
    }

    pub fn peer(&self) -> &str {
        &self.peer
    }

    pub fn socket(&self) -> &TcpStream {
        self.stream.socket()
    }

    /// After the last step.
    pub fn take_tls(&mut self) -> Option<Box<rustls::Connection>> {
        self.stream.tls.take()
    }

    /// When to give up on this transport.
    pub fn deadline(&self) -> Instant {
        if self.has_fallback { Instant::now() + time_until(self.deadline) / 3 } else { self.deadline }
    }

    /// Sleeps between polls of a transport. Returns false if it is time to give up.
    pub fn pause(&mut self, deadline: Instant) -> bool {
        let slept = self.waiter.wait_once(deadline, |time| thread::sleep(time.min(PAUSE)));
        slept.map_err(|cause| self.interruption = Some(cause)) == Ok(true)
    }

    /// Gives the peer this side's result, and returns the peer's. If either failed, both get an error.
    pub fn exchange<T: Serialize, U: DeserializeOwned>(&mut self, mine: Result<T>) -> Result<U> {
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

    /// As `exchange`, but sends only what `summary` takes from this side's value, and returns that value too.
    pub fn exchange_summary<T, U: Serialize + DeserializeOwned>(
        &mut self,
        mine: Result<T>,
        summary: impl FnOnce(&T) -> U,
    ) -> Result<(T, U)> {
        let theirs = self.exchange(mine.as_ref().map(summary).map_err(Error::clone))?;
        Ok((mine?, theirs))
    }

    /// Returns this side's value, if both sides succeeded.
    pub fn confirm<T>(&mut self, mine: Result<T>) -> Result<T> {
        self.exchange_summary(mine, |_| ()).map(|(mine, ())| mine)
    }

    /// For a result that the peer is not told, so that after a failure the sides are out of step.
    pub fn unconfirmed<T>(&mut self, mine: Result<T>) -> Result<T> {
        mine.inspect_err(|_| self.is_broken = true)
    }

    /// Tries each transport in turn, for as long as the sides stay in step.
    pub fn try_transports<T>(
        &mut self,
        candidates: &[Transport],
        attempt: impl Fn(&mut Self, Transport, &PassedOver) -> Result<T>,
    ) -> Result<T> {
        let (mut passed_over, mut failure) = (PassedOver::new(), None);
        for (at, &transport) in candidates.iter().enumerate() {
            self.has_fallback = at + 1 < candidates.len();
            match attempt(self, transport, &passed_over) {
                Ok(made) => return Ok(made),
                Err(cause) if self.is_broken => return Err(cause),
                Err(cause) => {
                    passed_over.insert(transport.name().into(), cause.to_string());
                    failure = Some(error!(Unavailable, "no {} to {}: {cause}", transport.name(), self.peer));
                }
            }
        }
        // The cause may be a peer that died after writing its last step. One more step shows that.
        self.confirm(Ok(()))?;
        Err(failure.expect("there was a candidate"))
    }

    /// Comes before the first step. A side without TLS begins with a step, which is how it is recognized.
    pub fn start_tls(&mut self, tls: rustls::Connection) -> Result<()> {
        self.stream.tls = Some(Box::new(tls));
        self.write(&[])?;
        let mut first = [0];
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        self.retry(PollFlags::IN, |stream| Ok(recv(stream.socket(), &mut first, flags).map(drop)?))?;
        if first[0] == MAGIC[0] {
            self.stream.tls = None;
            if self.is_client {
                bail!(Unavailable, "this side has tls set, but {} has no TLS", self.peer);
            }
            let refusal = error!(Unavailable, "the server takes only TLS, so its clients need tls set");
            return self.exchange::<(), IgnoredAny>(Err(refusal)).map(drop);
        }
        while self.stream.tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
            self.retry(PollFlags::IN, NonBlocking::read_records)?;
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
        let json = self.read(len.filter(|&len| len <= MAX_STEP_BYTES).ok_or_else(|| self.not_recore())?)?;
        serde_json::from_slice(&json).map_err(|_| self.not_recore())
    }

    fn not_recore(&self) -> Error {
        match self.is_for_channel {
            true if !self.is_client => error!(Unavailable, "the client uses TLS, or another protocol"),
            true => error!(Unavailable, "{} is not a recore server", self.peer),
            false => io_failure(&self.peer, &io::Error::other("it is not a recore endpoint")),
        }
    }

    /// A peer that has gone may have said why, so that is left for the next read to find.
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let mut parts = &mut [IoSlice::new(bytes)][..];
        match self.retry(PollFlags::OUT, |stream| stream.write(&mut parts)) {
            Err(Error { status: Status::Disconnected, .. }) => Ok(()),
            result => result,
        }
    }

    fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        while filled < len {
            filled += self.retry(PollFlags::IN, |stream| stream.read(&mut bytes[filled..], &mut []))?;
        }
        Ok(bytes)
    }

    /// Repeats a call while it would block. A peer that sends a byte at a time has no longer than any other.
    fn retry<T>(
        &mut self,
        events: PollFlags,
        mut call: impl FnMut(&mut NonBlocking<TcpStream>) -> io::Result<T>,
    ) -> Result<T> {
        let peer = &self.peer;
        while Instant::now() < self.deadline {
            match call(&mut self.stream) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                result => {
                    return result
                        .map_err(|it| tls::refusal(peer, &it).unwrap_or_else(|| io_failure(peer, &it)));
                }
            }
            self.waiter.wait_once(self.deadline, |time| _ = poll(self.stream.socket(), events, time))?;
        }
        Err(timed_out(peer))
    }
}

/// Never zero.
fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}

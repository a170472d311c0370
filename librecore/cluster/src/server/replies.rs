//! Answering a request, however long its work takes. Any failure to send closes the connection.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, contain_panic, error};
use recore_transfer::Channel;
use serde::Serialize;

use crate::wire::{self, Kind};

pub fn send(channel: &mut Channel, kind: Kind, body: &[u8], timeout: Duration) -> Result<()> {
    let sent = wire::send(channel, kind, body, || Instant::now() + timeout);
    sent.map_err(|cause| Error { status: Status::Disconnected, ..cause })
}

/// A `Disconnected` is not sent: it closes the connection, and the client retries.
pub fn reply(channel: &mut Channel, result: Result<Vec<u8>>, timeout: Duration) -> Result<()> {
    match result {
        Ok(body) => send(channel, Kind::Reply, &body, timeout),
        Err(cause @ Error { status: Status::Disconnected, .. }) => Err(cause),
        Err(cause) => send(channel, Kind::ErrorReply, &wire::to_json(&cause), timeout),
    }
}

pub fn json(reply: impl Serialize) -> Result<Vec<u8>> {
    Ok(wire::to_json(&reply))
}

/// Runs the work on another thread, and sends a heartbeat at each `interval` meanwhile, if it `is_alive`.
pub fn with_heartbeats<T: Send>(
    to: &mut Channel,
    interval: Duration,
    timeout: Duration,
    is_alive: impl Fn() -> bool,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let ((done, outcome), client) = (channel(), tracing::Span::current());
    thread::scope(|scope| {
        let work = move || _ = done.send(contain_panic(|| client.in_scope(work)));
        let started = thread::Builder::new().name("recore-work".into()).spawn_scoped(scope, work);
        started.map_err(|cause| error!(OutOfMemory, "the system refused a thread: {cause}"))?;
        loop {
            match outcome.recv_timeout(interval) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) if !is_alive() => {}
                Err(RecvTimeoutError::Timeout) => send(to, Kind::Heartbeat, &[], timeout)?,
                Err(RecvTimeoutError::Disconnected) => unreachable!("the work sends its result"),
            }
        }
    })
}

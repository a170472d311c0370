//! Resolves an address and connects to it, with waits that the program may interrupt.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Instant;

use recore_common::{Result, error, require, spawn};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with};

use super::errors::{io_failure, timed_out};
use super::wait::{Waiter, poll};

/// At least one address. Without a host, it is loopback.
pub fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let port = address.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
    require!(port.is_some(), "an address must be HOST:PORT, or :PORT for loopback; got {address:?}");
    let whole = if address.rfind(':') == Some(0) { format!("127.0.0.1{address}") } else { address.into() };
    let unknown = |cause| error!(Disconnected, "cannot find the host of {address:?}: {cause}");
    let found: Vec<_> = whole.to_socket_addrs().map_err(|cause| unknown(cause.to_string()))?.collect();
    if found.is_empty() { Err(unknown("it has no address".into())) } else { Ok(found) }
}

pub fn dial(address: &str, deadline: Instant, waiter: &mut Waiter) -> Result<TcpStream> {
    let mut failure = None;
    for candidate in look_up(address, deadline, waiter)? {
        let attempt = start(candidate);
        if let Ok(socket) = &attempt {
            let mut has_ended = false;
            while !has_ended {
                if !waiter.wait_once(deadline, |time| has_ended = poll(socket, PollFlags::OUT, time))? {
                    return Err(timed_out(address));
                }
            }
        }
        match attempt.and_then(finish) {
            Ok(socket) => return Ok(socket),
            Err(cause) => failure = Some(cause),
        }
    }
    Err(io_failure(address, &failure.expect("there was an address")))
}

/// The system's resolver takes no deadline, so a name gets a thread, which may be left behind.
fn look_up(address: &str, deadline: Instant, waiter: &mut Waiter) -> Result<Vec<SocketAddr>> {
    if address.starts_with(':') || address.parse::<SocketAddr>().is_ok() {
        return resolve(address);
    }
    let (name, (sender, receiver)) = (address.to_owned(), channel());
    spawn("recore-resolve", move || _ = sender.send(resolve(&name)))?;
    let mut answer = Err(RecvTimeoutError::Timeout);
    while answer == Err(RecvTimeoutError::Timeout)
        && waiter.wait_once(deadline, |time| answer = receiver.recv_timeout(time))?
    {}
    answer.map_err(|_| error!(Deadline, "the host of {address:?} was not found in time"))?
}

fn start(address: SocketAddr) -> io::Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    match connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(cause) => Err(cause.into()),
    }
}

fn finish(socket: TcpStream) -> io::Result<TcpStream> {
    socket.take_error()?.map_or(Ok(()), Err)?;
    // A socket that tries a free port on its own host may be given that very port, and reach itself.
    if socket.local_addr()? == socket.peer_addr()? {
        return Err(Errno::CONNREFUSED.into());
    }
    socket.set_nonblocking(false).map(|()| socket)
}

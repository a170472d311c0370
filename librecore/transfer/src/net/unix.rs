//! Connects the two sides of a handshake by a Unix socket, if they are one user's on one host.
//!
//! The socket is abstract, so it leaves no file behind. Anyone on the host can see its name, so the client
//! also sends a secret ticket.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use recore_common::{Error, Result, error};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with, sockopt};

use super::handshake::Handshake;

pub fn establish(handshake: &mut Handshake) -> Result<UnixStream> {
    let not_local = |cause: io::Error| {
        error!(Unavailable, "the two sides are not one user's, on one host and network ({cause})")
    };
    let socket = if handshake.is_client() {
        let (name, ticket): (String, String) = handshake.exchange(Ok(()))?;
        Ok(handshake.confirm(dial(&name, &ticket).map_err(not_local))?)
    } else {
        let (name, ticket) = (random_text(), random_text());
        let address = SocketAddr::from_abstract_name(abstract_name(&name));
        let listener = address.and_then(|it| UnixListener::bind_addr(&it)).map_err(not_local);
        handshake.exchange::<_, ()>(listener.as_ref().map(|_| (name, &ticket)).map_err(Error::clone))?;
        handshake.confirm(Ok(()))?;
        accept(&listener?, &ticket).map_err(not_local)
    };
    handshake.confirm(socket)
}

/// The prefix keeps a peer from sending this side to another program's socket.
fn abstract_name(name: &str) -> String {
    format!("recore-endpoint-{name}")
}

fn dial(name: &str, ticket: &str) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    connect(&socket, &SocketAddrUnix::new_abstract_name(abstract_name(name).as_bytes())?)?;
    let mut socket = of_this_user(socket.into())?;
    socket.write_all(ticket.as_bytes())?;
    socket.set_nonblocking(false).map(|()| socket)
}

/// The client has connected and written by now, so nothing here waits.
fn accept(listener: &UnixListener, ticket: &str) -> io::Result<UnixStream> {
    listener.set_nonblocking(true)?;
    let check = |socket| -> io::Result<Option<UnixStream>> {
        let (mut socket, mut given) = (of_this_user(socket)?, vec![0; ticket.len()]);
        socket.set_nonblocking(true)?;
        socket.read_exact(&mut given)?;
        socket.set_nonblocking(false)?;
        Ok((given == ticket.as_bytes()).then_some(socket))
    };
    let clients = listener.incoming().map_while(Result::ok).take(1024);
    clients.filter_map(|socket| check(socket).ok()?).next().ok_or(io::ErrorKind::NotFound.into())
}

fn of_this_user(socket: UnixStream) -> io::Result<UnixStream> {
    let is_mine = sockopt::socket_peercred(&socket)?.uid == rustix::process::geteuid();
    if is_mine { Ok(socket) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

fn random_text() -> String {
    format!("{:032x}", super::unguessable())
}

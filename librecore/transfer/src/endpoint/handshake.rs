//! From a TCP socket to a connection or a channel: versions, the token, and the choice of a transport.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use hmac::{Hmac, Mac};
use recore_common::{Error, Result, bail, error};
use rustix::event::PollFlags;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with, sockopt};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::channel::{Carrier, Rdma, Shm, Slots, Tcp};
use super::line::Line;
use super::stream::Socket;
use super::talk::{Talk, lost};
use super::wait::{Waiter, poll};
use super::wire::Wire;
use super::{Channel, Connection, Endpoint, Transport, random, rdma};

const VERSION: u32 = 1;

/// Later releases may add fields, versions and transports.
#[derive(Serialize, Deserialize)]
struct Hello {
    versions: Vec<u32>,
    nonce: String,
    transports: Vec<String>,
    #[serde(default)]
    channel: bool,
}

/// Why `auto` did not choose each better transport.
type PassedOver = BTreeMap<String, String>;

pub fn connection(endpoint: &Arc<Endpoint>, mut talk: Talk) -> Result<Connection> {
    let (candidates, _) = greet(endpoint, &mut talk)?;
    choose(&mut talk, &candidates, |talk, transport, passed_over| {
        let line = Line::new(&talk.peer, endpoint.options.timeout());
        let (socket, link) = establish(endpoint, talk, transport, &line)?;
        Connection::start(endpoint, transport, passed_over.clone(), line, socket, link)
            .inspect_err(|_| talk.is_broken = true)
    })
}

pub fn channel(endpoint: &Arc<Endpoint>, talk: Talk, tls: Option<rustls::Connection>) -> Result<Channel> {
    let mut talk = talk.for_channel();
    tls.map_or(Ok(()), |tls| talk.start_tls(tls))?;
    let (candidates, is_read_only) = greet(endpoint, &mut talk)?;
    choose(&mut talk, &candidates, |talk, transport, _| {
        let line = Line::new(&talk.peer, endpoint.options.timeout());
        let (socket, link) = establish(endpoint, talk, transport, &line)?;
        let waiter = Waiter::new(talk.is_client());
        let carrier: Box<dyn Carrier> = match transport {
            Transport::Shm => {
                let slots = share_slots(talk, &socket)?;
                Box::new(Shm::new(slots, socket, &talk.peer, waiter, endpoint.watchdog.clone()))
            }
            Transport::Rdma => {
                let started =
                    Connection::start(endpoint, transport, PassedOver::new(), line.clone(), socket, link);
                Box::new(Rdma::new(started.inspect_err(|_| talk.is_broken = true)?, line, waiter))
            }
            Transport::Tcp | Transport::Auto => Box::new(Tcp::new(
                Wire { socket: Arc::new(socket), tls: talk.wire.tls.take() },
                &talk.peer,
                waiter,
            )),
        };
        Ok(Channel::new(carrier, transport, &talk.peer, is_read_only))
    })
}

/// Gives the transports that both sides take, at least one, and whether the client may only read.
fn greet(endpoint: &Endpoint, talk: &mut Talk) -> Result<(Vec<Transport>, bool)> {
    let mut candidates = endpoint.options.transports();
    let transports = candidates.iter().map(Transport::to_string).collect();
    let mine =
        Hello { versions: vec![VERSION], nonce: random_text(), transports, channel: talk.is_for_channel() };
    let theirs: Hello = talk.agree(Ok(&mine))?;
    if !theirs.versions.contains(&VERSION) {
        bail!(Unavailable, "{} has only protocol versions {:?}", talk.peer, theirs.versions);
    }
    if theirs.channel != mine.channel {
        let kind = |channel| if channel { "a recore server" } else { "an endpoint's listener" };
        let (found, wanted) = (kind(theirs.channel), kind(mine.channel));
        bail!(Unavailable, "{} is {found}, not {wanted}", talk.peer);
    }
    let nonces = if talk.is_client() { [&mine.nonce, &theirs.nonce] } else { [&theirs.nonce, &mine.nonce] };
    let is_read_only = prove_token(talk, endpoint, nonces)?;

    candidates.retain(|it| theirs.transports.contains(&it.to_string()));
    if candidates.is_empty() {
        let [mine, theirs] = [mine, theirs].map(|hello| hello.transports.join(" or "));
        bail!(Unavailable, "this side takes only {mine}, and {} only {theirs}", talk.peer);
    }
    Ok((candidates, is_read_only))
}

/// Tries each transport in turn, for as long as the sides stay in step.
fn choose<T>(
    talk: &mut Talk,
    candidates: &[Transport],
    attempt: impl Fn(&mut Talk, Transport, &PassedOver) -> Result<T>,
) -> Result<T> {
    let (mut passed_over, mut failure) = (PassedOver::new(), None);
    for (at, &transport) in candidates.iter().enumerate() {
        talk.has_fallback = at + 1 < candidates.len();
        match attempt(talk, transport, &passed_over) {
            Ok(made) => return Ok(made),
            Err(cause) if talk.is_broken => return Err(cause),
            Err(cause) => {
                passed_over.insert(transport.to_string(), cause.to_string());
                failure = Some(error!(Unavailable, "no {transport} to {}: {cause}", talk.peer));
            }
        }
    }
    // A peer may have written its last step and then died, and so caused the failure. One more step shows that.
    talk.agree::<_, ()>(Ok(()))?;
    Err(failure.expect("there was a candidate"))
}

/// The token never crosses the network. The client proves it first, so a stranger gets nothing to guess at.
/// Says whether it was the `read_token`.
fn prove_token(talk: &mut Talk, endpoint: &Endpoint, nonces: [&String; 2]) -> Result<bool> {
    let proof = |side: &str, token: &str| {
        let mac = Hmac::<Sha256>::new_from_slice(token.as_bytes()).expect("a key may have any length");
        mac.chain_update(format!("{side} {} {}", nonces[0], nonces[1]))
    };
    let give = |side, token| proof(side, token).finalize().into_bytes().to_vec();
    // Having no token is proved as the empty one, which a listener with a `read_token` does not take.
    let (token, read_token) = (endpoint.options.token.as_deref(), endpoint.options.read_token.as_deref());
    let tokens = [token.or(read_token.is_none().then_some("")), read_token];
    let check = |side, given: Vec<u8>| {
        let proved =
            tokens.into_iter().flatten().find(|token| proof(side, token).verify_slice(&given).is_ok());
        proved.ok_or_else(|| error!(Denied, "the token is wrong, or only one side has one"))
    };
    if talk.is_client() {
        talk.agree::<_, ()>(Ok(give("client", token.unwrap_or_default())))?;
        let given = talk.agree(Ok(()))?;
        talk.agree(check("listener", given).map(drop)).map(|()| false)
    } else {
        let proved = check("client", talk.agree(Ok(()))?);
        let proved = proved.and_then(|token| endpoint.check_user(&talk.wire.socket).map(|()| token));
        talk.agree::<_, ()>(proved.clone().map(|token| give("listener", token)))?;
        talk.agree(Ok(())).map(|()| proved.ok() == read_token)
    }
}

fn establish(
    endpoint: &Endpoint,
    talk: &mut Talk,
    transport: Transport,
    line: &Arc<Line>,
) -> Result<(Socket, Option<rdma::Link>)> {
    let link = match transport {
        Transport::Shm => return Ok((Socket::local(meet_on_this_host(talk)?), None)),
        Transport::Rdma => {
            talk.agree::<_, ()>(endpoint.fabric().map(drop))?;
            Some(endpoint.fabric()?.establish(talk, line.clone())?)
        }
        Transport::Tcp | Transport::Auto => None,
    };
    let socket =
        Socket::tcp(&talk.wire.socket, endpoint.options.timeout()).inspect_err(|_| talk.is_broken = true);
    Ok((socket.map_err(|cause| lost(&talk.peer, &cause))?, link))
}

/// The listener sends the file before the first step, so the client does not wait for it.
fn share_slots(talk: &mut Talk, socket: &Socket) -> Result<Slots> {
    let unshared = || error!(Unavailable, "the channel's memory could not be passed on");
    let slots = if talk.is_client() {
        talk.agree::<_, ()>(Ok(()))?;
        let has_come = poll(socket, PollFlags::IN, Duration::ZERO);
        let file = has_come.then(|| socket.receive(&mut [0]).ok()?.1).flatten();
        file.as_ref().and_then(Slots::open).ok_or_else(unshared)
    } else {
        let send = |(slots, file)| socket.send_with_file(&[0], &file).map(|_| slots).map_err(|_| unshared());
        let slots = Slots::create().and_then(send);
        talk.agree::<_, ()>(slots.as_ref().map(drop).map_err(Error::clone))?;
        slots
    };
    talk.agree::<_, ()>(slots.as_ref().map(drop).map_err(Error::clone))?;
    slots
}

/// Through an abstract socket, which has no file to leave behind. Anyone on the host can see its name, so
/// the client also brings a ticket.
fn meet_on_this_host(talk: &mut Talk) -> Result<UnixStream> {
    let apart = |cause: io::Error| {
        error!(Unavailable, "the two sides are not one user's, on one host and network ({cause})")
    };
    let socket = if talk.is_client() {
        let (name, ticket): (String, String) = talk.agree(Ok(()))?;
        let socket = call(&name, &ticket).map_err(apart);
        talk.agree::<_, ()>(socket.as_ref().map(drop).map_err(Error::clone))?;
        socket
    } else {
        let (name, ticket) = (random_text(), random_text());
        let address = SocketAddr::from_abstract_name(abstract_name(&name));
        let listener = address.and_then(|it| UnixListener::bind_addr(&it)).map_err(apart);
        talk.agree::<_, ()>(listener.as_ref().map(|_| (name, &ticket)).map_err(Error::clone))?;
        talk.agree::<_, ()>(Ok(()))?;
        answer(&listener?, &ticket).map_err(apart)
    };
    talk.agree::<_, ()>(socket.as_ref().map(drop).map_err(Error::clone))?;
    socket
}

/// The prefix keeps a peer from sending this side to another program's socket.
fn abstract_name(name: &str) -> String {
    format!("recore-endpoint-{name}")
}

fn call(name: &str, ticket: &str) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    connect(&socket, &SocketAddrUnix::new_abstract_name(abstract_name(name).as_bytes())?)?;
    let mut socket = of_this_user(socket.into())?;
    socket.write_all(ticket.as_bytes())?;
    socket.set_nonblocking(false).map(|()| socket)
}

/// The client has connected and written by now, so nothing here waits.
fn answer(listener: &UnixListener, ticket: &str) -> io::Result<UnixStream> {
    listener.set_nonblocking(true)?;
    let admit = |socket| -> io::Result<Option<UnixStream>> {
        let (mut socket, mut given) = (of_this_user(socket)?, vec![0; ticket.len()]);
        socket.set_nonblocking(true)?;
        socket.read_exact(&mut given)?;
        socket.set_nonblocking(false)?;
        Ok((given == ticket.as_bytes()).then_some(socket))
    };
    let callers = listener.incoming().map_while(Result::ok).take(1024);
    callers.filter_map(|socket| admit(socket).ok()?).next().ok_or(io::ErrorKind::NotFound.into())
}

fn of_this_user(socket: UnixStream) -> io::Result<UnixStream> {
    let is_mine = sockopt::socket_peercred(&socket)?.uid == rustix::process::geteuid();
    if is_mine { Ok(socket) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

fn random_text() -> String {
    format!("{:032x}", random())
}

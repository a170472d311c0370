//! The user at the other end of a TCP connection on loopback. TCP has no `SO_PEERCRED`, so this looks up the
//! peer's socket. Only an established one counts, since the kernel says that root owns a closed one.

use std::fs::read_to_string;
use std::net::{IpAddr, SocketAddr, TcpStream};

use recore_common::{Result, error};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

const ESTABLISHED: u8 = 1;
const SOCK_DIAG_BY_FAMILY: u16 = 20;

/// Refuses all but this process's user, and root. A kernel that names no socket's owner refuses none.
pub fn check(socket: &TcpStream) -> Result<()> {
    check_among(socket, &[rustix::process::geteuid().as_raw(), 0])
}

fn check_among(socket: &TcpStream, users: &[u32]) -> Result<()> {
    let ends = socket.peer_addr().ok().zip(socket.local_addr().ok());
    let user = ends.and_then(|(from, to)| ask_netlink(from, to).or_else(|| search_proc(from, to)));
    let has_sockets = |file| read_to_string(file).is_ok_and(|table| table.lines().count() > 1);
    let lists_sockets = || ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().any(has_sockets);
    if user.map_or_else(|| !lists_sockets(), |user| users.contains(&user)) {
        return Ok(());
    }
    Err(error!(
        Denied,
        "a listener without a token takes only its own user's processes; give both sides a token, or set the \
         listener's insecure"
    ))
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// The owner of the socket that is connected `from` one address `to` another, as sock_diag(7) gives it.
fn ask_netlink(from: SocketAddr, to: SocketAddr) -> Option<u32> {
    let family = if from.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let padded = |end: SocketAddr| [octets(end.ip()), vec![0; 12]].concat()[..16].to_vec();
    let request = [
        // nlmsghdr: the length, kind and flags, and no sequence number or port.
        &72u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // inet_diag_req_v2: any state, the two ends, any interface and any cookie.
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4],
        &from.port().to_be_bytes(),
        &to.port().to_be_bytes(),
        &padded(from),
        &padded(to),
        &[0; 4],
        &[0xff; 8],
    ];
    let protocol = Some(netlink::SOCK_DIAG);
    let kernel =
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol).ok()?;
    send(&kernel, &request.concat(), SendFlags::empty()).ok()?;
    // nlmsghdr, and inet_diag_msg as far as its uid.
    let mut reply = [0; 84];
    let (len, _) = recv(&kernel, &mut reply, RecvFlags::DONTWAIT).ok()?;
    let is_found = len == reply.len() && reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes();
    reply.last_chunk().filter(|_| is_found && reply[17] == ESTABLISHED).copied().map(u32::from_ne_bytes)
}

/// The same, for sandboxes and emulators that lack sock_diag. It reads of every socket, so it is slower.
fn search_proc(from: SocketAddr, to: SocketAddr) -> Option<u32> {
    let search = |path, form: fn(IpAddr) -> IpAddr| {
        let ends = [from, to].map(|end| {
            let word = |bytes: &[u8; 4]| format!("{:08X}", u32::from_ne_bytes(*bytes));
            let address: String = octets(form(end.ip())).as_chunks().0.iter().map(word).collect();
            format!("{address}:{:04X}", end.port())
        });
        let wanted = format!(" {} {ESTABLISHED:02X} ", ends.join(" "));
        let table = read_to_string(path).ok()?;
        table.lines().find(|line| line.contains(&wanted))?.split_whitespace().nth(7)?.parse().ok()
    };
    let widened = |address| match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().into(),
        address => address,
    };
    search("/proc/net/tcp", |address| address.to_canonical()).or_else(|| search("/proc/net/tcp6", widened))
}

#[test]
fn only_the_users_named_are_taken_and_only_while_they_are_there() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (to, me) = (listener.local_addr().unwrap(), rustix::process::geteuid().as_raw());
    let client = TcpStream::connect(to).unwrap();
    let (socket, from) = listener.accept().unwrap();
    assert_eq!(search_proc(from, to), Some(me));
    assert!(
        check(&socket).is_ok()
            && check_among(&socket, &[me + 1]).is_err_and(|it| it.status == recore_common::Status::Denied)
    );
    drop(client);
    assert!(check(&socket).is_err());
}

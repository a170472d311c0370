//! Requests that a connection's checks would stop, posted straight to the adapter.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status};

use super::{Fabric, Link, RemoteRegion, Settings};
use crate::memory::Direction::{self, Read, Write};
use crate::memory::{Access, Extent, Outcome, OwnedRegion, RegionTable, Transfer};
use crate::net::{ConnectionState, Handshake, MAX_MESSAGE_BYTES, Watchdog};

const LONG: Duration = Duration::from_secs(120);
const LEN: u64 = 8192;

fn new_state() -> Arc<ConnectionState> {
    ConnectionState::new("the peer", LONG, Watchdog::start().unwrap())
}

struct End {
    link: Link,
    state: Arc<ConnectionState>,
}

impl End {
    fn new(device: &str, socket: TcpStream, is_client: bool) -> Self {
        let fabric = Fabric::open(&Settings { device: Some(device.into()), ..Settings::default() }).unwrap();
        let state = new_state();
        let mut handshake = Handshake::new(socket, "the peer", is_client, Instant::now() + LONG);
        Self { link: fabric.establish(&mut handshake, state.clone()).unwrap(), state }
    }

    fn transfer(
        &self,
        direction: Direction,
        local: &OwnedRegion,
        remote: RemoteRegion,
        offset: u64,
    ) -> Result<()> {
        // Unsignalled, and with another behind it.
        let extents =
            vec![Extent { local: 0, remote: offset, len: 100 }, Extent { local: 0, remote: 0, len: 1 }];
        // From another connection, so that the link itself must refuse a transfer once it has failed.
        let request = new_state().start_request().unwrap();
        let future = Arc::default();
        let outcome = Outcome::new(&future, request);
        self.link.start(Transfer { direction, local: local.acquire().unwrap(), extents, outcome }, remote);
        future.wait(LONG)
    }
}

fn linked() -> (End, End) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let server = thread::spawn(move || End::new("rxe0", listener.accept().unwrap().0, false));
    (End::new("rxe1", socket, true), server.join().unwrap())
}

#[allow(unsafe_code)]
fn region_of(bytes: &mut [u8], access: Access) -> OwnedRegion {
    // SAFETY: each test drops the region before it looks at the bytes.
    unsafe { Arc::<RegionTable>::default().register(bytes.as_mut_ptr() as usize, LEN as usize, access) }
        .unwrap()
}

/// `spoil` gets the owner's region and how to reach it, and returns the offset to try.
fn assert_refused(
    direction: Direction,
    access: Access,
    spoil: impl Fn(&OwnedRegion, &mut RemoteRegion) -> u64,
) {
    // The owner's memory goes on past its region.
    let (mut near, mut far) = (vec![1; LEN as usize], vec![2; 2 * LEN as usize]);
    let (client, server) = linked();
    let (local, owned) = (region_of(&mut near, Access::Local), region_of(&mut far, access));
    let honest = server.link.expose(&owned).unwrap();
    let mut remote = honest;
    let offset = spoil(&owned, &mut remote);

    let refusal = client.transfer(direction, &local, remote, offset).unwrap_err();
    assert!(
        matches!(&refusal, Error { status: Status::Denied, message: words } if words.contains("rxe1: remote")),
        "{refusal:?}"
    );
    assert_eq!(client.state.check(), Err(refusal.clone()));
    assert_eq!(client.transfer(Read, &local, honest, 0), Err(refusal));
    drop((local, owned));
    assert!(near.iter().all(|&byte| byte == 1) && far.iter().all(|&byte| byte == 2));
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn the_adapter_serves_a_regions_last_bytes() {
    let (mut near, mut far) = (vec![1; LEN as usize], vec![2; LEN as usize]);
    let (client, server) = linked();
    let (local, owned) = (region_of(&mut near, Access::Local), region_of(&mut far, Access::Read));
    client.transfer(Read, &local, server.link.expose(&owned).unwrap(), LEN - 100).unwrap();
    drop(local);
    assert_eq!(near[..101], [&[2; 100][..], &[1]].concat());
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn the_adapter_refuses_a_wrong_key() {
    for direction in [Read, Write] {
        assert_refused(direction, Access::Write, |_, remote| {
            remote.key ^= 1;
            0
        });
    }
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn the_adapter_refuses_an_access_out_of_range() {
    for direction in [Read, Write] {
        assert_refused(direction, Access::Write, |_, _| LEN - 99);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn the_adapter_keeps_to_a_regions_rights_and_lifetime() {
    assert_refused(Write, Access::Read, |_, _| 0);
    assert_refused(Read, Access::Local, |_, _| 0);
    assert_refused(Write, Access::Write, |region, _| {
        region.close().unwrap();
        0
    });
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
fn a_message_past_the_limit_ends_the_link() {
    let (client, server) = linked();
    client.link.send(vec![0; MAX_MESSAGE_BYTES + 1]);
    let event = server.state.receive(LONG).map(|(message, _)| message.len());
    assert!(
        matches!(&event, Err(Error { status: Status::Disconnected, message: words }) if words.contains("of over")),
        "{event:?}"
    );
}

//! The shared slots: their memory, and a peer that writes nonsense to their counters.

use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};

use super::Shm;
use super::slots::{SLOTS, Slots};
use crate::net::{Socket, Waiter, Watchdog};
use crate::rpc::frame::MAX_FRAME_BYTES;
use crate::rpc::io::ChannelIo;

fn side_of(slots: Slots, socket: UnixStream) -> Shm {
    Shm::new(slots, Socket::local(socket), "the peer", Waiter::new(false), Watchdog::start().unwrap())
}

/// A listener's side, and its client's parts.
fn pair() -> (Shm, Slots, UnixStream) {
    let ((slots, file), (near, far)) = (Slots::create().unwrap(), UnixStream::pair().unwrap());
    (side_of(slots, near), Slots::open(&file).unwrap(), far)
}

fn is_broken<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error { status: Status::Disconnected, message: cause }) if cause.contains("broke the protocol"))
}

#[test]
fn a_bad_count_slot_or_length_ends_the_channel() {
    let too_long = MAX_FRAME_BYTES + 1;
    for (count, len, slot) in
        [(SLOTS as u32 + 1, 1, 0), (u32::MAX, 1, 0), (1, 0, 0), (1, too_long, 0), (1, 1, SLOTS)]
    {
        let (mut shm, peer, _socket) = pair();
        peer.outgoing().sent.0.entries[0].store((len << 8 | slot) as u32, SeqCst);
        peer.outgoing().sent.0.count.store(count, SeqCst);
        assert!(is_broken(shm.receive(Instant::now())) && is_broken(shm.reserve_frame(1, Instant::now())));
    }
}

#[test]
fn releasing_what_was_not_sent_ends_the_channel() {
    let (mut shm, peer, _socket) = pair();
    peer.incoming().released.0.store(1, SeqCst);
    assert!(is_broken(shm.reserve_frame(1, Instant::now())) && is_broken(shm.check()));
}

#[test]
fn a_file_that_could_shrink_is_refused() {
    let unsealed = memfd_create("unsealed", MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&unsealed, fstat(Slots::create().unwrap().1).unwrap().st_size as u64).unwrap();
    assert!(Slots::open(&unsealed).is_none());
}

#[test]
fn ping_pong_keeps_to_one_slot() {
    let ((mut server, slots, socket), now) = (pair(), Instant::now());
    let mut client = side_of(slots, socket);
    let places = [(); 20].map(|()| {
        client.send_from(b"ping", now).unwrap();
        let request = server.receive(now).unwrap().as_ptr();
        server.send_from(b"pong", now).unwrap();
        (request, client.receive(now).unwrap().as_ptr())
    });
    assert_eq!(places, [places[0]; 20]);
}

#[test]
fn idle_slots_are_given_back_but_not_those_with_frames() {
    let ((slots, file), (near, far)) = (Slots::create().unwrap(), UnixStream::pair().unwrap());
    let (mut server, mut client) = (side_of(slots, near), side_of(Slots::open(&file).unwrap(), far));
    let (frame, now) = (vec![7; MAX_FRAME_BYTES], Instant::now());
    let shrinks_to = |frames: usize| {
        let is_small = || fstat(&file).unwrap().st_blocks as usize * 512 < (frames + 1) * MAX_FRAME_BYTES;
        assert!((0..6000).any(|_| is_small() || (std::thread::sleep(Duration::from_millis(10)), false).1));
    };
    for _ in 0..2 {
        for side in [&mut client, &mut server] {
            (0..SLOTS).for_each(|_| side.send_from(&frame, now).unwrap());
        }
        (0..SLOTS).for_each(|_| assert!(*server.receive_owned(now).unwrap() == frame));
        (0..SLOTS - 2).for_each(|_| assert!(client.receive(now).unwrap() == frame));
        // One frame is being written, one is borrowed, and one has not been received.
        client.reserve_frame(frame.len(), now).unwrap().fill(7);
        let borrowed = client.receive(now).unwrap();
        shrinks_to(3);
        assert!(borrowed == frame && client.receive(now).unwrap() == frame);
        client.send(frame.len()).unwrap();
        assert!(server.receive(now).unwrap() == frame);
        server.release();
        shrinks_to(0);
    }
}

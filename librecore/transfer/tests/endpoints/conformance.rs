//! The same for every transport.

use std::thread;
use std::time::Duration;

use recore_common::{Error, Status};
use recore_transfer::Direction::{Read, Write};
use recore_transfer::{Access, Descriptor, Extent, MAX_EXTENTS, MAX_MESSAGE_BYTES};

use crate::pair::{LONG, Side, between, pattern, wait_for_end, whole, with_timeout};

/// More than a socket's buffers, or the largest message of Soft-RoCE.
const LARGE: usize = (9 << 20) + 3;

macro_rules! assert_fails {
    ($result:expr, $kind:pat) => {
        let result = $result.map(drop);
        assert!(matches!(result, Err($kind)), "{result:?}");
    };
}

/// Until the other side closes.
fn stay(side: &Side) {
    assert_fails!(side.connection.receive(LONG), Error { status: Status::Disconnected, .. });
}

#[test]
fn both_sides_read_and_write_large_buffers_at_once() {
    let half = |side: &Side, mine, theirs| {
        let (source, target) =
            (side.offer(&pattern(mine, LARGE), Access::Read), side.offer(&vec![0; LARGE], Access::Write));
        let (local, remote_source, remote_target) =
            (side.buffer(&vec![0; LARGE], Access::Local), side.offered(), side.offered());
        let reading = side.start(Read, &local, remote_source, whole(LARGE)).unwrap();
        side.transfer(Write, &source, remote_target, whole(LARGE)).unwrap();
        reading.wait(LONG).unwrap();
        side.say(b"done");
        side.hear();
        let expected = pattern(theirs, LARGE);
        assert!(local.bytes() == expected && target.bytes() == expected);
    };
    between(|peer| half(peer, 1, 2), |own| half(own, 2, 1));
}

#[test]
fn a_batch_moves_its_pieces_and_nothing_else() {
    const COUNT: usize = 3000;
    const SLOT: usize = 40;
    let len = |at: usize| at % (SLOT + 1);
    let extent = |at| Extent {
        local: (at * SLOT) as u64,
        remote: (at * 7 % COUNT * SLOT) as u64,
        len: len(at) as u64,
    };
    let (extents, bytes): (Vec<_>, _) = ((0..COUNT).map(extent).collect(), pattern(1, COUNT * SLOT));
    let moved = |way| {
        let mut expected = vec![0xFF; COUNT * SLOT];
        for &Extent { local, remote, len } in &extents {
            let (to, from) = if way == Read { (local, remote) } else { (remote, local) };
            expected[to as usize..][..len as usize].copy_from_slice(&bytes[from as usize..][..len as usize]);
        }
        expected
    };
    between(
        |peer| {
            let (_source, target) =
                (peer.offer(&bytes, Access::Read), peer.offer(&[0xFF; COUNT * SLOT], Access::Write));
            peer.hear();
            assert!(target.bytes() == moved(Write));
        },
        |own| {
            let (target, source) =
                (own.buffer(&[0xFF; COUNT * SLOT], Access::Local), own.buffer(&bytes, Access::Local));
            own.transfer(Read, &target, own.offered(), extents.clone()).unwrap();
            assert!(target.bytes() == moved(Read));
            let remote = own.offered();
            own.transfer(Write, &source, remote, Vec::new()).unwrap();
            own.transfer(Write, &source, remote, extents.clone()).unwrap();
            own.say(b"written");
        },
    );
}

#[test]
fn threads_start_more_transfers_than_any_queue_holds() {
    const EACH: usize = 400;
    let bytes = pattern(1, 3 * EACH * 16);
    between(
        |peer| {
            let _source = peer.offer(&bytes, Access::Read);
            stay(peer);
        },
        |own| {
            let (side, local, remote): (&Side, _, _) =
                (own, own.buffer(&vec![0; bytes.len()], Access::Local), own.offered());
            let read = |at: usize| {
                side.start(
                    Read,
                    &local,
                    remote,
                    vec![Extent { local: 16 * at as u64, remote: 16 * at as u64, len: 16 }],
                )
            };
            thread::scope(|scope| {
                for first in [0, EACH, 2 * EACH] {
                    let futures = move || (first..first + EACH).map(read).collect::<Vec<_>>();
                    scope.spawn(move || futures().into_iter().for_each(|it| it.unwrap().wait(LONG).unwrap()));
                }
            });
            assert!(local.bytes() == bytes);
        },
    );
}

#[test]
fn the_owner_decides_bounds_and_rights_whatever_a_descriptor_says() {
    between(
        |peer| {
            let buffers =
                [Access::Local, Access::Read, Access::Write].map(|access| peer.offer(&[7; 100], access));
            stay(peer);
            assert!(buffers.iter().all(|buffer| buffer.bytes() == [7; 100]));
        },
        |own| {
            let [private, readable, writable] = [(); 3].map(|()| own.offered());
            let local = own.buffer(&[0; 200], Access::Local);
            let at =
                |remote, len| vec![Extent { local: 0, remote: 0, len: 1 }, Extent { local: 0, remote, len }];
            let refused = [
                (Read, private, at(0, 1)),
                (Write, readable, at(0, 1)),
                (Read, writable, at(100, 1)),
                (Write, writable, at(0, 101)),
                (Write, writable, at(u64::MAX - 2, 2)),
                (Write, writable, at(u64::MAX, 2)),
                (Read, Descriptor { id: writable.id ^ 1, ..writable }, at(0, 1)),
            ];
            for (way, honest, extents) in refused {
                for remote in [honest, Descriptor { len: u64::MAX, access: Access::Write, ..honest }] {
                    assert_fails!(
                        own.transfer(way, &local, remote, extents.clone()),
                        Error { status: Status::Denied, .. }
                    );
                }
            }
            assert_fails!(
                own.start(Read, &local, writable, vec![Extent { local: 150, remote: 0, len: 51 }]),
                Error { status: Status::InvalidArgument, .. }
            );
            assert_fails!(
                own.start(Read, &local, writable, vec![whole(1)[0]; MAX_EXTENTS + 1]),
                Error { status: Status::InvalidArgument, .. }
            );
            assert_eq!(local.bytes(), [0; 200]);
            own.transfer(Read, &local, readable, whole(100)).unwrap();
            assert_eq!(local.bytes(), [[7; 100], [0; 100]].concat());
        },
    );
}

#[test]
fn no_write_reaches_a_region_once_it_is_closed() {
    const LEN: usize = 256 << 10;
    between(
        |peer| {
            let target = peer.offer(&[0; LEN], Access::Write);
            peer.hear();
            target.region.close().unwrap();
            target.fill(&[9; LEN]);
            // Over RDMA, the refusal ends the connection.
            _ = peer.connection.receive(LONG);
            assert!(target.bytes() == [9; LEN]);
        },
        |own| {
            let (local, remote) = (own.buffer(&[1; LEN], Access::Local), own.offered());
            own.transfer(Write, &local, remote, whole(LEN)).unwrap();
            own.say(b"writing");
            let failure =
                (0..1_000_000).find_map(|_| own.transfer(Write, &local, remote, whole(LEN)).err()).unwrap();
            assert!(
                matches!(failure, Error { status: Status::Denied, .. }) || own.is_on("rdma"),
                "{failure}"
            );
            local.region.close().unwrap();
            assert_fails!(own.start(Read, &local, remote, whole(1)), Error { status: Status::Closed, .. });
        },
    );
}

#[test]
fn messages_keep_their_order_and_outlast_their_sender() {
    let sizes = [0, 1, 100, 5000, 70_000, MAX_MESSAGE_BYTES, 3].into_iter().chain(0..500);
    let messages: Vec<_> = sizes.map(|len| pattern(len as u64, len)).collect();
    between(
        |peer| messages.iter().for_each(|message| peer.say(message)),
        |own| {
            wait_for_end(&own.connection);
            assert!(messages.iter().all(|message| own.hear() == *message));
            stay(own);
            assert_fails!(
                own.connection.send(&vec![0; MAX_MESSAGE_BYTES + 1], LONG),
                Error { status: Status::InvalidArgument, .. }
            );
        },
    );
}

#[test]
fn unreceived_messages_hold_up_their_sender_but_no_transfer() {
    let message = pattern(1, 3 << 20);
    between(
        |peer| {
            let (local, flag) = (peer.buffer(&[0], Access::Local), peer.offered());
            while local.bytes() == [0] {
                peer.transfer(Read, &local, flag, whole(1)).unwrap();
                thread::sleep(Duration::from_millis(5));
            }
            assert!((0..3).all(|_| peer.hear() == message));
        },
        |own| {
            let flag = own.offer(&[0], Access::Read);
            (0..2).for_each(|_| own.say(&message));
            assert_fails!(
                own.connection.send(&message, Duration::from_millis(50)),
                Error { status: Status::Pending, .. }
            );
            assert_fails!(own.connection.receive(Duration::ZERO), Error { status: Status::Pending, .. });
            flag.fill(&[1]);
            own.say(&message);
            stay(own);
        },
    );
}

#[test]
fn a_killed_peer_is_an_error() {
    between(
        |peer| {
            let _source = peer.offer(&vec![1; LARGE], Access::Read);
            stay(peer);
        },
        |own| {
            let (local, remote) = (own.buffer(&vec![0; LARGE], Access::Local), own.offered());
            let reading = own.start(Read, &local, remote, whole(LARGE)).unwrap();
            own.kill_peer();
            match reading.wait(LONG) {
                Ok(()) => assert!(local.bytes() == vec![1; LARGE]),
                Err(cause) => assert!(!matches!(cause, Error { status: Status::Pending, .. }), "{cause}"),
            }
            assert!(!matches!(
                own.connection.receive(LONG),
                Ok(_) | Err(Error { status: Status::Pending, .. })
            ));
            assert!(own.start(Read, &local, remote, whole(1)).is_err());
        },
    );
}

#[test]
fn a_frozen_peer_misses_the_deadline_and_its_late_answer_lands_nowhere() {
    with_timeout(
        2.0,
        |peer| {
            let _source = peer.offer(&[1; 100], Access::Read);
            assert!(peer.connection.receive(LONG).is_err());
        },
        |own| {
            let (local, remote) = (own.buffer(&[0; 100], Access::Local), own.offered());
            own.freeze_peer();
            let reading = own.start(Read, &local, remote, whole(100));
            local.region.close().unwrap();
            assert_fails!(reading.and_then(|it| it.wait(LONG)), Error { status: Status::Deadline, .. });
            assert_fails!(own.connection.send(b"", LONG), Error { status: Status::Deadline, .. });
            own.thaw_peer();
            thread::sleep(Duration::from_millis(100));
            assert_eq!(local.bytes(), [0; 100]);
        },
    );
}

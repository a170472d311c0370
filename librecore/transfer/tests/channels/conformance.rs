//! What holds on every transport.

use std::thread;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status};
use recore_transfer::{Channel, Frame, MAX_FRAME_BYTES, WINDOW};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::pair::{
    between_processes, for_each_transport, in_one_process, interrupted, never, open, pattern, soon,
};

fn echo(mut channel: Channel) {
    while let Ok(frame) = channel.receive_owned(never()) {
        let Ok(reserved) = channel.reserve_frame(frame.len(), never()) else { return };
        reserved.copy_from_slice(&frame);
        _ = channel.send(never());
    }
}

/// Sends until that fails. Gives how many of the largest frames went.
fn flood(channel: &mut Channel, deadline: impl Fn() -> Instant) -> (usize, Error) {
    let frame = vec![7; MAX_FRAME_BYTES];
    (0..200).find_map(|count| Some((count, channel.send_from(&frame, deadline()).err()?))).unwrap()
}

#[test]
fn frames_of_every_size_come_whole_aligned_and_in_order() {
    between_processes(echo, |mut channel, _peer| {
        let edges = [1, 7, 8, 9, 4096, 65_537, MAX_FRAME_BYTES - 1, MAX_FRAME_BYTES, 3];
        let sizes: Vec<_> = edges.into_iter().chain(8300..8324).collect();
        for at in 0..sizes.len() + WINDOW {
            if let Some(at) = at.checked_sub(WINDOW) {
                let frame = channel.receive(never()).unwrap();
                assert!(frame.as_ptr().addr() % 64 == 0 && frame == pattern(at, sizes[at]));
            }
            if let Some(&len) = sizes.get(at) {
                let reserved = channel.reserve_frame(len, never()).unwrap();
                assert_eq!(reserved.as_ptr().addr() % 64, 0);
                reserved.copy_from_slice(&pattern(at, len));
                channel.send(never()).unwrap();
            }
        }
    });
}

#[test]
fn no_wake_up_is_lost_between_polling_and_sleeping() {
    between_processes(echo, |mut channel, _peer| {
        let begun = Instant::now();
        for round in (0..5000u64).take_while(|_| begun.elapsed() < Duration::from_secs(2)) {
            let pause = Instant::now() + Duration::from_micros(round % 150);
            while Instant::now() < pause {}
            channel.send_from(&round.to_le_bytes(), never()).unwrap();
            let deadline = never();
            assert_eq!(channel.receive(deadline).unwrap(), round.to_le_bytes());
            assert!(Instant::now() < deadline);
        }
    });
}

#[test]
fn a_long_run_needs_no_replies() {
    let len = |at| 1 + at * 997 % 20_000;
    let send = |mut channel: Channel| {
        (0..300).for_each(|at| channel.send_from(&pattern(at, len(at)), never()).unwrap());
        _ = channel.receive(never());
    };
    between_processes(send, |mut channel, _peer| {
        let kept: Vec<Frame> = (0..300).map(|_| channel.receive_owned(never()).unwrap()).collect();
        assert!(kept.iter().enumerate().all(|(at, frame)| **frame == pattern(at, len(at))));
    });
}

#[test]
fn both_sides_may_send_a_window_before_either_receives() {
    let frames: Vec<_> = (0..WINDOW).map(|seed| pattern(seed, MAX_FRAME_BYTES)).collect();
    let talk = |channel: &mut Channel| {
        for _ in 0..2 {
            frames.iter().for_each(|frame| channel.send_from(frame, never()).unwrap());
            frames.iter().for_each(|frame| assert!(channel.receive(never()).unwrap() == frame));
        }
    };
    in_one_process(|mut server, mut client| {
        thread::scope(|scope| {
            scope.spawn(|| talk(&mut server));
            talk(&mut client);
        });
    });
}

#[test]
fn a_frame_that_is_held_leaves_room_for_a_window() {
    in_one_process(|mut server, mut client| {
        server.send_from(b"held", never()).unwrap();
        let held = client.receive(never()).unwrap();
        (0..WINDOW).for_each(|_| server.send_from(b"next", never()).unwrap());
        assert_eq!(held, b"held");
    });
}

#[test]
fn a_blocked_sender_takes_only_so_much_from_a_greedy_peer() {
    in_one_process(|mut server, mut client| {
        let flood = |channel: &mut Channel| flood(channel, || Instant::now() + Duration::from_millis(500));
        let ends = thread::scope(|scope| {
            let other = scope.spawn(|| flood(&mut server));
            [flood(&mut client), other.join().unwrap()]
        });
        assert!(
            ends.iter().all(|end| matches!(end, (WINDOW..64, Error { status: Status::Deadline, .. }))),
            "{ends:?}"
        );
        assert!(matches!(
            client.send_from(b"after part of a frame", never()),
            Err(Error { status: Status::Deadline, .. })
        ));
    });
}

#[test]
fn a_reserved_frame_may_be_abandoned_and_a_bad_size_harms_nothing() {
    in_one_process(|mut server, mut client| {
        let is_refused =
            |result: Result<()>| matches!(result, Err(Error { status: Status::InvalidArgument, .. }));
        assert!(is_refused(client.send(never())) && is_refused(client.send_from(&[], never())));
        assert!(is_refused(client.reserve_frame(MAX_FRAME_BYTES + 1, never()).map(drop)));
        assert!(is_refused(Frame::new(MAX_FRAME_BYTES + 1).map(drop)));
        client.reserve_frame(100, never()).unwrap().fill(1);
        client.reserve_frame(2, never()).unwrap().fill(2);
        client.send(never()).unwrap();
        assert!(is_refused(client.send(never())));
        assert_eq!(server.receive(never()).unwrap(), [2, 2]);
        assert!(matches!(server.receive(soon()), Err(Error { status: Status::Pending, .. })));
    });
}

#[test]
fn a_reserved_frame_never_holds_another_channels_bytes() {
    for_each_transport(|listener, client| {
        for _ in 0..2 {
            let (mut server, mut client) = open(listener, client).unwrap();
            let reserved = server.reserve_frame(50_000, never()).unwrap();
            assert!(reserved.iter().all(|&byte| byte == 0));
            reserved.fill(9);
            server.send(never()).unwrap();
            client.receive_owned(never()).unwrap();
        }
    });
}

#[test]
fn a_stalled_peer_is_waited_for_until_the_deadline_and_may_come_back() {
    between_processes(echo, |mut channel, peer| {
        let signal = |signal| kill_process(Pid::from_child(&peer.0), signal).unwrap();
        channel.send_from(b"early", never()).unwrap();
        channel.receive(never()).unwrap();
        signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&peer.0)), WaitOptions::UNTRACED).unwrap();
        channel.send_from(b"late", never()).unwrap();
        let deadline = soon();
        assert!(
            matches!(channel.receive(deadline), Err(Error { status: Status::Pending, .. }))
                && Instant::now() >= deadline
        );
        channel.check().unwrap();
        signal(Signal::CONT);
        assert_eq!(channel.receive(never()).unwrap(), b"late");
    });
}

#[test]
fn a_killed_peer_ends_every_wait() {
    let idle = |mut channel: Channel| {
        channel.send_from(b"ready", never()).unwrap();
        thread::sleep(never() - Instant::now());
    };
    between_processes(idle, |mut channel, peer| {
        channel.receive(never()).unwrap();
        thread::spawn(move || (thread::sleep(Duration::from_millis(200)), drop(peer)));
        assert!(matches!(flood(&mut channel, never).1, Error { status: Status::Disconnected, .. }));
        assert!(matches!(channel.receive(never()), Err(Error { status: Status::Disconnected, .. })));
        assert!(matches!(channel.check(), Err(Error { status: Status::Disconnected, .. })));
    });
}

#[test]
fn frames_outlast_their_sender_whose_closer_does_not_keep_it_open() {
    in_one_process(|mut server, mut client| {
        let (closer, deadline) = (server.closer(), never());
        server.send_from(b"last", deadline).unwrap();
        drop(server);
        while client.check().is_ok() {
            assert!(Instant::now() < deadline);
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(client.receive(deadline).unwrap(), b"last");
        assert!(matches!(client.receive(Instant::now()), Err(Error { status: Status::Disconnected, .. })));
        closer.close();
    });
}

#[test]
fn a_closer_ends_a_wait_to_receive_or_to_send() {
    let waits: [fn(&mut Channel) -> Error; 2] =
        [|it| it.receive(never()).unwrap_err(), |it| flood(it, never).1];
    for wait in waits {
        in_one_process(|mut server, mut client| {
            let (closer, deadline) = (server.closer(), never());
            thread::spawn(move || (thread::sleep(Duration::from_millis(100)), closer.close()));
            assert!(
                matches!(wait(&mut server), Error { status: Status::Closed, .. })
                    && Instant::now() < deadline
            );
            let end = (0..).find_map(|_| client.receive(deadline).err()).unwrap();
            assert!(matches!(end, Error { status: Status::Disconnected, .. }), "{end}");
        });
    }
}

#[test]
fn only_a_clients_waits_are_interrupted() {
    in_one_process(|mut server, mut client| {
        assert!(matches!(interrupted(|| server.receive(soon())), Err(Error { status: Status::Pending, .. })));
        assert!(matches!(
            interrupted(|| client.receive(never())),
            Err(Error { status: Status::Interrupted, .. })
        ));
        server.send_from(b"still here", never()).unwrap();
        assert_eq!(client.receive(never()).unwrap(), b"still here");
        assert!(matches!(
            interrupted(|| flood(&mut client, never)).1,
            Error { status: Status::Interrupted, .. }
        ));
    });
}

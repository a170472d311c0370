//! A greedy or stalled client takes bounded memory, which `watched` checks, and the others are still served.

use std::thread;
use std::time::{Duration, Instant};

use recore_cluster::Server;
use recore_common::{Error, Status};
use recore_transfer::MAX_FRAME_BYTES;
use serde_json::json;

use crate::frames::*;
use crate::peers::{Bystander, READ_TOKEN, Raw, TOKEN, TRANSPORTS, connect, endpoint, never, serve};
use crate::watch::watched;

fn with_bystander(options: serde_json::Value) -> (Server, Bystander) {
    let server = serve(options);
    let bystander = Bystander::new(connect(&[server.address()], json!({})).unwrap());
    (server, bystander)
}

#[test]
fn a_client_that_takes_no_replies_is_made_to_wait() {
    for transport in TRANSPORTS {
        watched(transport, move || {
            let (server, mut bystander) = with_bystander(json!({}));
            let mut greedy = Raw::greet(&endpoint(transport, TOKEN), &server, 1);
            let keys = vec![1; MAX_FRAME_BYTES / (4 * WIDTH) - 4];
            let read = Piece { table: Bystander::TABLE, keys, ..Piece::default() }.alone(READ, 0);
            assert!(greedy.call(&read).unwrap().len() > MAX_FRAME_BYTES - 64);

            let mut send = || greedy.0.send_from(&read, Instant::now() + Duration::from_millis(200));
            let stop = (0..1000).find_map(|_| send().err());
            assert!(matches!(stop, Some(Error { status: Status::Deadline, .. })), "{stop:?}");
            bystander.check();
            server.close(false).unwrap();
        });
    }
}

#[test]
fn a_request_without_end_is_not_kept() {
    for (transport, body_bytes, count) in [
        ("shm", MAX_FRAME_BYTES - HEADER_BYTES, 200),
        ("tcp", MAX_FRAME_BYTES - HEADER_BYTES, 200),
        ("tcp", 0, 5000),
    ] {
        watched(transport, move || {
            let (server, mut bystander) = with_bystander(json!({}));
            let mut greedy = Raw::greet(&endpoint(transport, TOKEN), &server, 1);
            let more = frame(MORE, 0, &vec![0; body_bytes]);
            (0..count).for_each(|_| greedy.0.send_from(&more, never()).unwrap());
            bystander.check();
            let result = greedy.call(&frame(WRITE, 1, &[]));
            assert!(matches!(result, Err(Error { status: Status::OutOfMemory, .. })), "{result:?}");
            assert!(greedy.ask(json!("status")).is_ok());
        });
    }
}

/// Either would keep from other clients the memory that their large calls need.
#[test]
fn a_reader_may_not_begin_a_long_request_nor_a_writer_prolong_one() {
    watched("holding", || {
        let (server, mut bystander) = with_bystander(json!({"timeout": 1e6}));
        for (token, kinds) in [(READ_TOKEN, &[MORE][..]), (TOKEN, &[MORE, WORKING])] {
            let mut greedy = Raw::greet(&endpoint("tcp", token), &server, 1);
            kinds.iter().for_each(|&kind| _ = greedy.call(&frame(kind, 0, &[])).unwrap());
            assert!(matches!(greedy.reply(), Err(Error { status: Status::Disconnected, .. })));
        }
        bystander.check();
    });
}

#[test]
fn a_client_that_stalls_in_a_hello_or_a_request_is_dropped() {
    watched("stalling", || {
        let (server, mut bystander) = with_bystander(json!({"timeout": 2}));
        let stall = |transport| {
            let endpoint = endpoint(transport, TOKEN);
            let (silent, mut half_way) = (Raw::open(&endpoint, &server), Raw::greet(&endpoint, &server, 1));
            half_way.call(&frame(MORE, 0, &[0; 100])).unwrap();
            [silent, half_way]
        };
        let stalled: Vec<Raw> = TRANSPORTS.into_iter().flat_map(stall).collect();
        // This one stalls at the worst moment of a checkpoint, when all changes wait for it.
        let mut leader = Raw::greet(&endpoint("tcp", TOKEN), &server, 2);
        ["lock", "hold"].into_iter().for_each(|step| _ = leader.ask(json!(step)).unwrap());

        thread::scope(|scope| {
            scope.spawn(|| bystander.check());
            for mut raw in stalled.into_iter().chain([leader]) {
                assert!(matches!(raw.reply(), Err(Error { status: Status::Disconnected, .. })));
            }
        });
    });
}

//! Peers that do not follow the protocol hurt only their own channel. These spell out its bytes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use hmac::{Hmac, Mac};
use recore_common::{Error, Status};
use recore_transfer::{Channel, MAX_FRAME_BYTES};
use serde_json::{Value, json};
use sha2::Sha256;

use crate::pair::{LONG, endpoint, interrupted, never, soon};

fn step(socket: &mut TcpStream, value: Value) -> Value {
    let (json, mut head) = (json!({"ok": value}).to_string(), [0; 8]);
    socket.write_all(&[b"rcEP", &(json.len() as u32).to_le_bytes(), json.as_bytes()].concat()).unwrap();
    socket.read_exact(&mut head).unwrap();
    let mut theirs = vec![0; u32::from_le_bytes(head[4..].try_into().unwrap()) as usize];
    socket.read_exact(&mut theirs).unwrap();
    serde_json::from_slice::<Value>(&theirs).unwrap()["ok"].take()
}

fn shake_hands() -> (TcpStream, Channel) {
    let listener = endpoint(&json!({})).listen_for_channels(":0").unwrap();
    let mut socket = TcpStream::connect(listener.address()).unwrap();
    socket.set_nodelay(true).unwrap();
    let hello =
        step(&mut socket, json!({"versions": [1], "nonce": "n", "transports": ["tcp"], "channel": true}));
    let proof = Hmac::<Sha256>::new_from_slice(b"").unwrap();
    let proof = proof.chain_update(format!("client n {}", hello["nonce"].as_str().unwrap())).finalize();
    for value in [json!(proof.into_bytes()[..]), Value::Null, Value::Null] {
        step(&mut socket, value);
    }
    (socket, listener.accept(LONG).unwrap())
}

#[test]
fn a_frame_that_comes_a_byte_at_a_time_is_resumed() {
    let ((mut socket, mut channel), bytes) = (shake_hands(), b"\x03\0\0\0\0\0\0\0abc");
    for byte in bytes {
        assert!(matches!(channel.receive(soon()), Err(Error { status: Status::Pending, .. })));
        socket.write_all(&[*byte]).unwrap();
    }
    assert_eq!(channel.receive(never()).unwrap(), b"abc");
    channel.send_from(b"abc", never()).unwrap();
    drop(channel);
    let mut sent = Vec::new();
    socket.read_to_end(&mut sent).unwrap();
    assert_eq!(sent, bytes);
}

#[test]
fn a_bad_length_ends_the_channel() {
    for len in [0, MAX_FRAME_BYTES as u64 + 1, 1 << 32 | 1, u64::MAX] {
        let (mut socket, mut channel) = shake_hands();
        socket.write_all(&[&1u64.to_le_bytes()[..], b"a", &len.to_le_bytes()].concat()).unwrap();
        assert_eq!(channel.receive(never()).unwrap(), b"a");
        for _ in 0..2 {
            assert!(
                matches!(channel.receive(never()), Err(Error { status: Status::Disconnected, message: it }) if it.contains("protocol"))
            );
        }
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn a_frame_that_is_cut_short_is_never_given() {
    let (mut socket, mut channel) = shake_hands();
    socket.write_all(b"\x03\0\0\0\0\0\0\0ab").unwrap();
    drop(socket);
    assert!(matches!(channel.receive(never()), Err(Error { status: Status::Disconnected, .. })));
}

#[test]
fn opening_says_whether_a_retry_may_help() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("localhost:{}", listener.local_addr().unwrap().port());
    let open = |deadline| endpoint(&json!({})).open_channel(&address, deadline).map(drop);
    let answered_by = |bytes: &[u8]| {
        thread::scope(|scope| {
            let client = scope.spawn(|| open(never()));
            listener.accept().unwrap().0.write_all(bytes).unwrap();
            client.join().unwrap()
        })
    };
    assert!(matches!(answered_by(b""), Err(Error { status: Status::Disconnected, .. })));
    let foreign = answered_by(b"HTTP/1.1 400 Bad Request\r\n");
    assert!(
        matches!(foreign, Err(Error { status: Status::Unavailable, message: it }) if it.contains("not a recore server"))
    );
    assert!(matches!(open(soon()), Err(Error { status: Status::Deadline, .. })));
    assert!(matches!(interrupted(|| open(never())), Err(Error { status: Status::Interrupted, .. })));
}

#[test]
fn a_listener_that_dies_while_it_offers_shm_is_worth_a_retry() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let offer_a_closed_socket = |survives: bool| {
        thread::scope(|scope| {
            let client = scope.spawn(|| endpoint(&json!({})).open_channel(&address, never()).map(drop));
            let mut socket = listener.accept().unwrap().0;
            let hello = json!({"versions": [1], "nonce": "n", "transports": ["shm"], "channel": true});
            let nonce = step(&mut socket, hello)["nonce"].take();
            let proof = Hmac::<Sha256>::new_from_slice(b"").unwrap();
            let proof = proof.chain_update(format!("listener {} n", nonce.as_str().unwrap())).finalize();
            let (proof, offer) = (json!(proof.into_bytes()[..]), json!(["closed", "ticket"]));
            let steps = [Value::Null, proof, Value::Null, offer, Value::Null];
            for value in steps.into_iter().chain(survives.then_some(Value::Null)) {
                step(&mut socket, value);
            }
            drop(socket);
            client.join().unwrap()
        })
    };
    assert!(matches!(offer_a_closed_socket(false), Err(Error { status: Status::Disconnected, .. })));
    assert!(
        matches!(offer_a_closed_socket(true), Err(Error { status: Status::Unavailable, message: it }) if it.contains("no shm"))
    );
}

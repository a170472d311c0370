//! Peers that do not follow the protocol hurt only their own connection. These spell out its bytes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use hmac::{Hmac, Mac};
use recore_common::{Error, Status};
use recore_transfer::{Access, Connection, Descriptor, Direction, Endpoint};
use serde_json::{Value, json};
use sha2::Sha256;

use crate::pair::{LONG, endpoint, pattern, wait_for_end, whole};

fn step(socket: &mut TcpStream, value: Value) -> Value {
    let (json, mut head) = (json!({"ok": value}).to_string(), [0; 8]);
    socket.write_all(&[b"rcEP", &(json.len() as u32).to_le_bytes(), json.as_bytes()].concat()).unwrap();
    socket.read_exact(&mut head).unwrap();
    let mut theirs = vec![0; u32::from_le_bytes(head[4..].try_into().unwrap()) as usize];
    socket.read_exact(&mut theirs).unwrap();
    serde_json::from_slice::<Value>(&theirs).unwrap()["ok"].take()
}

fn shake_hands(server: &Arc<Endpoint>) -> (TcpStream, Connection) {
    let listener = server.listen(":0").unwrap();
    let mut socket = TcpStream::connect(listener.address()).unwrap();
    let hello = step(
        &mut socket,
        json!({"versions": [1, 2], "nonce": "n", "transports": ["later", "tcp"], "later": 1}),
    );
    let proof = Hmac::<Sha256>::new_from_slice(b"").unwrap();
    let proof = proof.chain_update(format!("client n {}", hello["nonce"].as_str().unwrap())).finalize();
    for value in [json!(proof.into_bytes()[..]), Value::Null, Value::Null] {
        step(&mut socket, value);
    }
    (socket, listener.accept(LONG).unwrap())
}

fn frame(kind: u32, count: u32, region: u128, ranges: &[(u64, u64)]) -> Vec<u8> {
    let head =
        [&kind.to_le_bytes()[..], &count.to_le_bytes(), &5u64.to_le_bytes(), &region.to_le_bytes()].concat();
    head.into_iter()
        .chain(ranges.iter().flat_map(|it| [it.0.to_le_bytes(), it.1.to_le_bytes()].concat()))
        .collect()
}

#[test]
fn version_1_stays_as_it_is() {
    let server = endpoint(json!({}));
    let (region, (mut socket, connection)) =
        (server.regions().allocate(4, Access::Write).unwrap(), shake_hands(&server));
    let id = region.descriptor().id;
    assert_eq!(
        region.descriptor().to_bytes(),
        [&b"recore\x01\x02\x04\0\0\0\0\0\0\0"[..], &id.to_le_bytes()].concat()
    );
    let sent = [
        frame(2, 1, id, &[(1, 2)]),
        b"ab".into(),
        frame(1, 1, id, &[(0, 4)]),
        frame(6, 2, 0, &[]),
        b"hi".into(),
    ];
    socket.write_all(&sent.concat()).unwrap();
    let mut answers = [0; 68];
    socket.read_exact(&mut answers).unwrap();
    assert_eq!(answers[..], [frame(4, 0, 0, &[]), frame(4, 0, 0, &[]), b"\0ab\0".into()].concat());
    assert_eq!(connection.receive(LONG).unwrap(), b"hi");
}

#[test]
fn a_frame_that_breaks_a_rule_ends_its_connection() {
    let server = endpoint(json!({}));
    let region = server.regions().allocate(1 << 20, Access::Read).unwrap();
    let id = region.descriptor().id;
    let cases = [
        (frame(0, 0, 0, &[]), "unknown kind"),
        (frame(1, u32::MAX, id, &[]), "too long"),
        (frame(6, u32::MAX, 0, &[]), "too long"),
        (frame(4, 0, 0, &[]), "no request"),
        (frame(7, 1, 0, &[]), "too much credit"),
        (frame(6, 0, 0, &[]).repeat(40_000), "more messages"),
        (frame(1, 1, id, &[(0, 1 << 20)]).repeat(1000), "too many requests"),
    ];
    for (bytes, rule) in cases {
        let (mut socket, connection) = shake_hands(&server);
        _ = socket.write_all(&bytes);
        wait_for_end(&connection);
        assert!(connection.info()["error"].as_str().unwrap().contains(rule), "{}", connection.info());
    }
}

#[test]
fn random_frames_change_no_region_and_cause_no_panic() {
    let server = endpoint(json!({}));
    let region = server.regions().allocate(64, Access::Read).unwrap();
    for seed in crate::rounds::rounds(300) {
        let (mut socket, connection) = shake_hands(&server);
        let number = |byte: u8| [0, 1, 63, 64, u64::MAX, 1 << 63][usize::from(byte) % 6];
        for it in pattern(seed * 7919, 50).chunks(5) {
            let ranges = [(number(it[2]), number(it[3]))].repeat(usize::from(it[4] % 3));
            _ = socket.write_all(&frame(
                u32::from(it[0] % 9) + 1,
                u32::from(it[1] % 3),
                region.descriptor().id,
                &ranges,
            ));
        }
        _ = socket.shutdown(Shutdown::Write);
        let end = (0..).find_map(|_| connection.receive(LONG).err()).unwrap();
        assert!(matches!(end, Error { status: Status::Disconnected, .. }), "{end}");
    }
    let (mut socket, _connection) = shake_hands(&server);
    socket.write_all(&frame(1, 1, region.descriptor().id, &[(0, 64)])).unwrap();
    let mut answer = [1; 96];
    socket.read_exact(&mut answer).unwrap();
    assert_eq!(answer[32..], [0; 64]);
}

#[test]
fn a_peer_that_stalls_in_a_transfer_cannot_keep_a_region_open() {
    for (kind, count) in [(2, 1), (1, 100)] {
        let server = endpoint(json!({"timeout": 3}));
        let region = server.regions().allocate(1 << 20, Access::Write).unwrap();
        let (mut socket, connection) = shake_hands(&server);
        socket
            .write_all(&frame(kind, count, region.descriptor().id, &vec![(0, 1 << 20); count as usize]))
            .unwrap();
        assert!(matches!(connection.receive(LONG), Err(Error { status: Status::Deadline, .. })));
        region.close().unwrap();
    }
}

#[test]
fn silent_and_foreign_clients_keep_no_other_out() {
    let listener = endpoint(json!({"timeout": 60})).listen(":0").unwrap();
    let mut strangers = [(); 270].map(|()| TcpStream::connect(listener.address()).unwrap());
    strangers[0].write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    strangers[1].write_all(b"rcEP\xff\xff\xff\xff").unwrap();
    let connection = endpoint(json!({"timeout": 25})).connect(&listener.address().to_string()).unwrap();
    connection.send(b"me", LONG).unwrap();
    assert_eq!(listener.accept(LONG).unwrap().receive(LONG).unwrap(), b"me");
}

#[test]
fn a_silent_or_foreign_listener_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::scope(|scope| {
        let client = scope.spawn(|| endpoint(json!({})).connect(&address).map(drop));
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
        assert!(
            matches!(client.join().unwrap(), Err(Error { status: Status::Disconnected, message: it }) if it.contains("not a recore endpoint"))
        );
    });
    let silence = endpoint(json!({"timeout": 0.05})).connect(&address).map(drop);
    assert!(
        matches!(silence, Err(Error { status: Status::Deadline, message: cause }) if cause.contains(&address))
    );
}

#[test]
fn a_queue_may_take_longer_than_the_timeout_but_closing_may_not() {
    let server = endpoint(json!({"timeout": 3}));
    let (local, (mut socket, connection)) =
        (server.regions().allocate(1, Access::Read).unwrap(), shake_hands(&server));
    let write = |_| {
        connection.start_transfer(
            Direction::Write,
            &local,
            Descriptor { access: Access::Write, ..local.descriptor() },
            whole(1),
        )
    };
    for future in (0..8).map(write).collect::<Vec<_>>() {
        let mut request = [0; 49];
        socket.read_exact(&mut request).unwrap();
        std::thread::sleep(Duration::from_millis(500));
        socket.write_all(&[&4u64.to_le_bytes(), &request[8..16], &[0; 16]].concat()).unwrap();
        future.unwrap().wait(LONG).unwrap();
    }
    connection.send(b"unconfirmed", LONG).unwrap();
    assert!(matches!(connection.close(), Err(Error { status: Status::Deadline, .. })));
}

//! A server meets requests that are malformed, odd, or out of order.

use std::sync::Arc;

use fastrand::Rng;
use recore_cluster::Server;
use recore_common::{Error, Status};
use recore_engine::{Backend, Checkpoint, Checkpoints, Label};
use recore_transfer::Endpoint;
use serde_json::{Value, json};

use crate::frames::*;
use crate::mutate::{edge, mutate, pick};
use crate::peers::{Bystander, READ_TOKEN, Raw, TOKEN, TRANSPORTS, connect, endpoint, serve, settings};
use crate::watch::{Tally, fuzz, watched};

/// The table that the fuzzers may change.
const TARGET: &str = "target";

/// Its sizes agree, so it gets past the decoder. Now and then its contents make no sense.
fn piece(rng: &mut Rng, table: &'static str) -> Piece {
    let count = pick(rng, &[0, 1, 3, 9, 300]);
    let mut offsets: Vec<i64> = (0..rng.u8(..4)).map(|_| rng.i64(0..=count)).chain([0, count]).collect();
    offsets.sort_unstable();
    if rng.u8(..8) == 0 {
        let at = rng.usize(..offsets.len());
        offsets[at] = edge(rng) as i64;
    }
    let flags = rng.u16(..128) & rng.u16(..128);
    Piece {
        table,
        rate: if rng.bool() { 2.0 } else { pick(rng, &[0.0, -1.0, 1e300, f64::INFINITY, f64::NAN]) },
        flags: if flags & WEIGHTS != 0 { flags | BAGS } else { flags },
        dtype: pick(rng, &[0, 0, 1, 2]),
        keys: (0..count).map(|_| if rng.bool() { edge(rng) } else { rng.u64(..) }).collect(),
        offsets,
        fill: pick(rng, &[0, 0x3c, 0x3c, 0xbc, 0x7f, 0xff]),
    }
}

fn create(rng: &mut Rng, name: &str) -> Value {
    let mut settings = json!(settings());
    if rng.bool() {
        settings["optimizer"] = json!({"kind": pick(rng, &["sgd", "adagrad", "adam", "ftrl"]), "lr": 0.5});
        settings["init"] = json!({"kind": "uniform", "low": -1.0, "high": 1.0, "seed": 1});
        settings[pick(rng, &["admit_after", "ttl_steps", "max_rows"])] = 2.into();
        settings["nonfinite"] = pick(rng, &["refuse", "skip", "allow"]).into();
    }
    json!({"create_table": {"name": name, "width": WIDTH, "settings": settings, "exist_ok": rng.bool()}})
}

/// What a client knows when it makes its requests.
struct Script {
    table: &'static str,
    members: Value,
    catalog: Value,
    number: u64,
}

impl Script {
    fn new(raw: &mut Raw, table: &'static str, members: Value) -> Self {
        let catalog = raw.ask(json!("status")).unwrap()["catalog"].take();
        Self { table, members, catalog, number: 0 }
    }

    fn uid(&self, rng: &mut Rng) -> Value {
        let listed = self.catalog["checkpoints"].as_array().unwrap();
        rng.choice(listed).map_or("none".into(), |checkpoint| checkpoint["uid"].clone())
    }

    fn alter(&mut self, alter: Value) -> Vec<u8> {
        self.number += 1;
        frame(ALTER, self.number, alter.to_string().as_bytes())
    }

    fn rows(&mut self, rng: &mut Rng) -> Vec<Vec<u8>> {
        let kind = pick(rng, &[READ, READ, CONTAINS, PREFETCH, WRITE, UPDATE, DELETE, NORM]);
        let more = if kind >= WRITE { pick(rng, &[0, 0, 2]) } else { 0 };
        self.number += 1;
        let with_pieces = |own_kind| {
            let mut frame = frame(own_kind, self.number, &[]);
            (0..rng.u8(1..3)).for_each(|_| piece(rng, self.table).append_to(kind, &mut frame));
            frame
        };
        std::iter::repeat_n(MORE, more).chain([kind]).map(with_pieces).collect()
    }

    /// The frames of something that needs no lock.
    fn plain(&mut self, rng: &mut Rng) -> Vec<Vec<u8>> {
        let (table, uid) = (self.table, self.uid(rng));
        let asks = [
            json!({"join": {"members": self.members}}),
            json!("stats"),
            json!("status"),
            json!({"describe": {"table": table}}),
            json!({"table_stats": {"table": table}}),
            json!({"list": {"table": table, "from": {"shard": 0, "at": 0, "order": null}}}),
            json!({"changes": {"tables": [[table, [{"epoch": 1, "keys": 2}]]], "lists_keys": true}}),
            json!({"set_rates": {"rates": {table: 0.25}}}),
            json!({"describe_saved": {"uid": uid}}),
            json!({"export": {"uid": uid, "table": table, "kind": "rows"}}),
        ];
        match rng.u8(..20) {
            0..12 => self.rows(rng),
            12..17 => vec![ask(pick(rng, &asks))],
            17 => vec![self.alter(pick(
                rng,
                &[json!({"clear": {"name": table}}), json!({"set_steps": {"name": table, "steps": 7}})],
            ))],
            18 => vec![self.alter(json!({"drop_table": {"name": table}})), self.alter(create(rng, table))],
            _ => vec![frame(WORKING, 0, &[]), frame(MORE, 0, b"\"sta"), frame(ASK, 0, b"tus\"")],
        }
    }

    /// The frames of a checkpoint, a rollback or the like.
    fn locked(&mut self, rng: &mut Rng) -> Vec<Vec<u8>> {
        let (old, new) = (self.uid(rng), format!("{:032x}", rng.u128(..)));
        let label = json!({"name": pick(rng, &[None, Some("best")]), "metadata": {"epoch": 3}});
        let id = &self.catalog["next_id"];
        let checkpoint =
            json!({"id": id, "uid": new, "time": 1.5, "label": label, "manifest": 0, "checksum": 0});
        let cut = json!({"cut": {"checkpoint": checkpoint, "targets": {"5": 1}}});
        let steps = match rng.u8(..10) {
            0..3 => vec![json!("hold"), cut, json!({"await": {"uid": new}}), json!({"commit": {"uid": new}})],
            3 => vec![
                json!("hold"),
                json!("prepare_roll_back"),
                json!({"roll_back": {"uid": old, "undone": {"5": 1}}}),
            ],
            4 => vec![json!({"drop_checkpoint": {"uid": old}})],
            5 => vec![json!({"verify": {"uid": old}}), json!("compact")],
            6 => vec![json!("hold"), json!({"accept": {"gone": [5], "tally": 9}})],
            7 => vec![json!("hold"), json!({"drop_leftover": {"table": self.table}})],
            _ => vec![json!({"follow": {"leader": self.catalog}})],
        };
        [json!("lock")].into_iter().chain(steps).chain([json!("unlock")]).map(ask).collect()
    }
}

/// One connection: a few requests, some of them spoiled, until the server hangs up.
fn visit(
    rng: &mut Rng,
    tally: &mut Tally,
    (endpoint, server): (&Arc<Endpoint>, &Server),
    table: &'static str,
    may_lock: bool,
) {
    let mut greeting = hello(rng.u64(..));
    if rng.u8(..4) == 0 {
        // No other rank comes, and it does not wait long.
        greeting["hello"]["seat"] = json!({"group": "job", "rank": 0, "size": rng.u8(1..3)});
        greeting["hello"]["timeout_ms"] = 1.into();
    }
    let mut raw = Raw::open(endpoint, server);
    if rng.u8(..10) == 0 {
        _ = raw.call(&mutate(rng, ask(greeting)));
        _ = raw.call(&ask(json!("stats")));
        return;
    }
    let members = raw.ask(greeting).unwrap()["members"].take();
    let mut script = Script::new(&mut raw, table, members);
    let mut frames = Vec::new();
    for _ in 0..8 {
        frames.extend(if may_lock && rng.u8(..3) == 0 { script.locked(rng) } else { script.plain(rng) });
    }
    for _ in 0..rng.u8(..3) {
        let (one, other) = (rng.usize(..frames.len()), rng.usize(..frames.len()));
        if rng.bool() { frames.swap(one, other) } else { frames[one] = frames[other].clone() }
    }
    for frame in frames {
        match raw.call(&if rng.u8(..4) == 0 { mutate(rng, frame) } else { frame }) {
            Ok(_) => tally.done += 1,
            Err(Error { status: Status::Disconnected, .. }) => return tally.failed += 1,
            Err(_) => tally.failed += 1,
        }
    }
}

/// Otherwise a change to the protocol would leave the fuzzers knocking at a closed door.
#[test]
fn the_requests_are_understood_until_they_are_spoiled() {
    watched("the script", || {
        let (directory, rng) = (tempfile::tempdir().unwrap(), &mut Rng::with_seed(0));
        let server = serve(json!({"path": directory.path()}));
        let client = connect(&[server.address()], json!({})).unwrap();
        client.create_table(TARGET, WIDTH, settings().into(), false).unwrap();
        client.take(Label::default(), &mut drop).unwrap();
        let mut raw = Raw::open(&endpoint("tcp", TOKEN), &server);
        let members = raw.ask(hello(1)).unwrap()["members"].take();
        let mut script = Script::new(&mut raw, TARGET, members);
        for turn in 0..300 {
            script.catalog = raw.ask(json!("status")).unwrap()["catalog"].take();
            for frame in if turn % 8 == 0 { script.locked(rng) } else { script.plain(rng) } {
                let result = raw.call(&frame);
                let is_strange = matches!(
                    result,
                    Err(Error { status: Status::Disconnected, .. }
                        | Error { status: Status::Unavailable, .. })
                );
                assert!(!is_strange, "{result:?} for {}", frame.escape_ascii());
            }
        }
    });
}

#[test]
fn bad_requests_harm_no_other_client() {
    fuzz(|rng, tally| {
        let directory = tempfile::tempdir().unwrap();
        let server = serve(json!({"path": directory.path()}));
        let mut bystander = Bystander::new(connect(&[server.address()], json!({})).unwrap());
        bystander.client.create_table(TARGET, WIDTH, settings().into(), false).unwrap();
        bystander.client.take(Label::default(), &mut drop).unwrap();
        let transport = pick(rng, &TRANSPORTS);
        let (writer, reader) = (endpoint(transport, TOKEN), endpoint(transport, READ_TOKEN));
        // A real client would connect again, and hide the loss of its connection.
        let mut witness = Raw::greet(&reader, &server, rng.u64(..));
        for _ in 0..30 {
            bystander.client.create_table(TARGET, WIDTH, settings().into(), true).ok();
            visit(rng, tally, (&writer, &server), TARGET, false);
            visit(rng, tally, (&reader, &server), Bystander::TABLE, true);
            bystander.check();
            assert_eq!(witness.ask(json!({"describe": {"table": "absent"}})), Ok(Value::Null));
        }
        assert_eq!(bystander.client.checkpoints().unwrap().catalog().unwrap().checkpoints.len(), 1);
    });
}

/// Whoever may write may also roll back, so no table is safe here. The directory must stay usable.
#[test]
fn bad_checkpoints_and_rollbacks_leave_a_store_that_opens() {
    fuzz(|rng, tally| {
        let directory = tempfile::tempdir().unwrap();
        let server = serve(json!({"path": directory.path()}));
        let client = connect(&[server.address()], json!({})).unwrap();
        client.create_table(TARGET, WIDTH, settings().into(), false).unwrap();
        client.take(Label::default(), &mut drop).unwrap();
        let writer = endpoint(pick(rng, &TRANSPORTS), TOKEN);
        (0..20).for_each(|_| visit(rng, tally, (&writer, &server), TARGET, true));
        server.close(rng.bool()).unwrap();

        let server = serve(json!({"path": directory.path()}));
        let mut bystander = Bystander::new(connect(&[server.address()], json!({"recover": true})).unwrap());
        bystander.client.take(Label::default(), &mut drop).unwrap();
        bystander.check();
    });
}

#[test]
fn no_request_uses_up_the_ids_of_checkpoints() {
    watched("leaping", || {
        let directory = tempfile::tempdir().unwrap();
        let server = serve(json!({"path": directory.path()}));
        let client = connect(&[server.address()], json!({})).unwrap();
        let mut raw = Raw::greet(&endpoint("tcp", TOKEN), &server, 1);
        let mut leader = raw.ask(json!("lock")).unwrap()["catalog"].take();
        leader["next_id"] = i64::MAX.into();
        let checkpoint = Checkpoint::new(i64::MAX as u64 - 1, Label::default());
        raw.ask(json!("hold")).unwrap();
        for leap in
            [json!({"follow": {"leader": leader}}), json!({"cut": {"checkpoint": checkpoint, "targets": {}}})]
        {
            let refusal = raw.ask(leap).unwrap_err().to_string();
            assert!(refusal.contains("far past"), "{refusal}");
        }
        drop(raw);
        assert_eq!(
            client
                .take(Label::default(), &mut drop)
                .and_then(|_| client.checkpoints().unwrap().catalog().map(|it| it.checkpoints))
                .unwrap()[0]
                .id,
            1
        );
    });
}

#[test]
fn a_frame_that_is_cut_short_ends_its_connection_and_changes_nothing() {
    watched("cutting", || {
        let (server, writer) = (serve(json!({})), endpoint("tcp", TOKEN));
        let mut bystander = Bystander::new(connect(&[server.address()], json!({})).unwrap());
        let piece = Piece { table: Bystander::TABLE, keys: vec![1], fill: 0x3c, ..Piece::default() };
        for whole in [piece.alone(READ, 0), piece.alone(WRITE, 1), ask(json!({"describe": {"table": "t"}}))] {
            // A header alone is a request with no pieces.
            for end in (1..whole.len()).filter(|&end| end != HEADER_BYTES) {
                let result = Raw::greet(&writer, &server, 1).call(&whole[..end]);
                assert!(
                    matches!(result, Err(Error { status: Status::Disconnected, .. })),
                    "{result:?} at {end}"
                );
            }
        }
        bystander.check();
    });
}

/// The fuzzers' short runs might miss a field.
#[test]
fn every_byte_of_a_header_and_a_head_is_checked() {
    watched("sweeping", || {
        let (server, writer) = (serve(json!({})), endpoint("tcp", TOKEN));
        let mut bystander = Bystander::new(connect(&[server.address()], json!({})).unwrap());
        bystander.client.create_table(TARGET, WIDTH, settings().into(), false).unwrap();
        let (keys, offsets) = (vec![1, 2], vec![0, 2]);
        let bag = Piece { table: TARGET, flags: BAGS | WEIGHTS, keys, offsets, ..Piece::default() };
        for (kind, at) in [READ, UPDATE].into_iter().flat_map(|kind| (0..48).map(move |at| (kind, at))) {
            for byte in [3, 0xff] {
                let mut frame = bag.alone(kind, 1);
                frame[at] = byte;
                let result = Raw::greet(&writer, &server, recore_common::random()).call(&frame);
                // The attempt, the number, the rate and the width of unsent state may be anything, and the flags were 3 already.
                let is_free = (4..24).contains(&at) || (36..38).contains(&at) || (at, byte) == (40, 3);
                assert!(is_free || result.is_err(), "{byte} at {at} of kind {kind}");
            }
        }
        bystander.check();
    });
}

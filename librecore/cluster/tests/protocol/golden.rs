//! Version 1, byte for byte. Released clients and servers depend on these, so they never change.

use std::thread;

use recore_engine::{
    Backend, Description, Gradients, Keys, Lookup, Matrix, MatrixMut, Missing, Mutation, Write,
};
use serde_json::{Value, json};

use crate::frames::HEADER_BYTES;
use crate::peers::{Raw, TOKEN, connect, endpoint, never, serve};
use crate::watch::{LONG, watched};

const ASK: &str = "0100 0500 00000000 0000000000000000";
const DONE: &str = "0100 0300 00000000 0000000000000000";
const HELLO: &str = r#"{"hello":{"versions":[1],"session":7,"finished":0,"timeout_ms":60000,"seat":null}}"#;
const GREETING: &str = r#"{"version":1,"id":5,"members":[5],"incarnation":6,"head":0,"latest":0,
    "has_lost_updates":false,"knows_session":false,"is_read_only":false,"has_directory":false,
    "is_tiered":false,"max_call_bytes":4194304}"#;

/// Keys 1 and 2 of table "t" get the rows [1, 2] and [3, 4].
const WRITE: &str = "
    0100 0900 01000000 0100000000000000                  # version, kind, attempt, number
    0000000000000000 02000000 02000000 02000000 00000000 # rate, keys, rows, width, state's width
    0000 00 01 d3bda3b8                                  # flags, dtype, name's length, settings' tag
    74 00000000000000                                    # name, and padding to 8
    0100000000000000 0200000000000000                    # keys
    +56                                                  # padding to 64
    0000803f 00000040 00004040 00008040";

/// Key 2 has the gradient [2, -2], at a learning rate of 0.5.
const UPDATE: &str = "
    0100 0a00 01000000 0200000000000000
    000000000000e03f 01000000 01000000 02000000 00000000
    0000 00 01 d3bda3b8
    74 00000000000000
    0200000000000000
    00000040 000000c0";

const CHANGED: &str = "0100 0300 00000000 0000000000000000 0000000000000000";

/// Keys 2 and 3, and which of them have a row.
const READ: &str = "
    0100 0600 00000000 0000000000000000
    0000000000000000 02000000 02000000 02000000 00000000
    0800 00 01 d3bda3b8
    74 00000000000000
    0200000000000000 0300000000000000";

/// The rows [2, 5] and [0, 0]. Only the first was found.
const ROWS: &str = "0100 0300 00000000 0000000000000000 +48 00000040 0000a040 00000000 00000000 01 00";

/// Hexadecimal, in which `+N` is that many zeros.
fn bytes(text: &str) -> Vec<u8> {
    let words = text.lines().flat_map(|line| line.split('#').next().unwrap().split_whitespace());
    let parse = |word: &str| match word.strip_prefix('+') {
        Some(count) => vec![0; count.parse().unwrap()],
        None => {
            (0..word.len()).step_by(2).map(|at| u8::from_str_radix(&word[at..at + 2], 16).unwrap()).collect()
        }
    };
    words.flat_map(parse).collect()
}

fn with_json(header: &str, text: &str) -> Vec<u8> {
    [bytes(header), text.into()].concat()
}

/// A later release may add fields. Those that are `random` need only be numbers.
fn assert_has_fields(found: &Value, golden: &Value, random: &[&str]) {
    for (name, value) in golden.as_object().unwrap() {
        let is_right =
            if random.contains(&name.as_str()) { found[name].is_u64() } else { found[name] == *value };
        assert!(is_right, "{name} in {found}");
    }
}

#[test]
fn the_server_answers_version_1() {
    watched("the server", || {
        let server = serve(json!({}));
        let client = connect(&[server.address()], json!({})).unwrap();
        client.create_table("t", 2, recore_engine::Settings::default().into(), false).unwrap();
        let Raw(mut channel) = Raw::open(&endpoint("tcp", TOKEN), &server);
        let mut call = |request: Vec<u8>| {
            channel.send_from(&request, never()).unwrap();
            channel.receive(never()).unwrap().to_vec()
        };

        let reply = call(with_json(ASK, HELLO));
        assert_eq!(reply[..HEADER_BYTES], bytes(DONE));
        let greeting: Value = serde_json::from_slice(&reply[HEADER_BYTES..]).unwrap();
        let mut golden: Value = serde_json::from_str(GREETING).unwrap();
        golden["members"] = json!([greeting["id"]]);
        assert_has_fields(&greeting, &golden, &["id", "incarnation"]);

        // The update comes twice under one number, and applies once.
        for (request, reply) in [(WRITE, CHANGED), (UPDATE, CHANGED), (UPDATE, CHANGED), (READ, ROWS)] {
            assert_eq!(call(bytes(request)), bytes(reply), "{request}");
        }
    });
}

#[test]
fn the_client_speaks_version_1() {
    watched("the client", || {
        let listener = endpoint("tcp", TOKEN).listen_for_channels(":0").unwrap();
        let address = listener.address();
        let server = thread::spawn(move || {
            let mut channel = listener.accept(LONG).unwrap();
            let mut answer = |reply: Vec<u8>| {
                let request = channel.receive(never()).unwrap().to_vec();
                channel.send_from(&reply, never()).map(|()| request).unwrap()
            };
            let request = answer(with_json(DONE, GREETING));
            assert_eq!(request[..HEADER_BYTES], bytes(ASK));
            let [hello, golden] = [&request[HEADER_BYTES..], HELLO.as_bytes()]
                .map(|text| serde_json::from_slice::<Value>(text).unwrap()["hello"].take());
            assert_has_fields(&hello, &golden, &["session"]);
            for (request, reply) in [(WRITE, CHANGED), (UPDATE, CHANGED), (READ, ROWS)] {
                assert_eq!(answer(bytes(reply)), bytes(request), "{request}");
            }
        });

        let client = connect(&[address], json!({"timeout": 60})).unwrap();
        let table = client
            .tables()
            .create(&Description::new("t", 2, recore_engine::Settings::default()), false)
            .unwrap();
        let keys = |keys| Keys::new(keys, None, None).unwrap();
        let rows = |rows: &'static [f32]| Matrix::new("rows", rows, None, (rows.len() / 2, 2)).unwrap();
        let write = Write::new(table.clone(), keys(&[1, 2]), rows(&[1.0, 2.0, 3.0, 4.0]), None);
        client.apply(Mutation::Write(vec![write.unwrap()])).unwrap();
        let gradients = Gradients::new(table.clone(), keys(&[2]), rows(&[2.0, -2.0])).unwrap();
        client.apply(Mutation::Update(vec![gradients.at_rate(0.5).unwrap()])).unwrap();
        let (mut out, mut found) = ([9.0; 4], [9; 2]);
        let matrix = MatrixMut::new("out", &mut out, (2, 2)).unwrap();
        let lookup = Lookup::new(table, keys(&[2, 3]), Missing::Initial, matrix).unwrap();
        client.lookup(vec![lookup.with_found(&mut found).unwrap()]).unwrap();
        assert_eq!((out, found), ([2.0, 5.0, 0.0, 0.0], [1, 0]));
        server.join().unwrap();
    });
}

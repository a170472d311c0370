//! A real server, a real client, and a peer that sends whatever it is given.

use std::sync::Arc;
use std::time::Instant;

use recore_cluster::{Client, Server};
use recore_common::{Error, Result, Status, Workers};
use recore_engine::{
    Backend, JsonObject, Keys, Lookup, Matrix, MatrixMut, Missing, Mutation, Settings, TableHandle, Write,
    mix,
};
use recore_transfer::{Channel, Endpoint};
use serde_json::{Value, json};

use crate::frames::{self, DONE, HEADER_BYTES, REFUSED, WIDTH};
use crate::watch::LONG;

pub const TOKEN: &str = "may write";
pub const READ_TOKEN: &str = "may read";
pub const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

pub fn never() -> Instant {
    Instant::now() + LONG
}

fn merged(usual: Value, more: Value) -> JsonObject {
    [usual, more].into_iter().flat_map(|it| serde_json::from_value::<JsonObject>(it).unwrap()).collect()
}

pub fn serve(options: Value) -> Server {
    let usual = json!({
        "token": TOKEN, "read_token": READ_TOKEN, "threads": 1, "memory": "64MiB", "max_call": "4MiB"
    });
    Server::start(merged(usual, options)).unwrap()
}

pub fn connect(addresses: &[impl ToString], options: Value) -> Result<Client> {
    let servers: Vec<String> = addresses.iter().map(ToString::to_string).collect();
    let usual = json!({"servers": servers, "token": TOKEN, "timeout": LONG.as_secs()});
    Client::connect(merged(usual, options), Arc::new(Workers::new(1)?))
}

pub fn endpoint(transport: &str, token: &str) -> Arc<Endpoint> {
    Endpoint::new(serde_json::from_value(json!({"transport": transport, "token": token})).unwrap()).unwrap()
}

pub fn settings() -> Settings {
    serde_json::from_value(json!({"optimizer": {"kind": "adagrad", "lr": 0.5}})).unwrap()
}

/// A client that does nothing wrong, with a table of its own.
pub struct Bystander {
    pub client: Client,
    table: Arc<TableHandle>,
    rows: Vec<f32>,
}

impl Bystander {
    pub const TABLE: &str = "bystander";
    const KEYS: [u64; 5] = [0, 1, 2, 1 << 63, u64::MAX];
    const SHAPE: (usize, usize) = (Self::KEYS.len(), WIDTH);

    pub fn new(client: Client) -> Self {
        let table = client.create_table(Self::TABLE, WIDTH, settings().into(), false).unwrap();
        let mut bystander = Self { client, table, rows: vec![0.0; Self::KEYS.len() * WIDTH] };
        bystander.check();
        bystander
    }

    /// Its rows are as it left them, and it can write others.
    pub fn check(&mut self) {
        let (keys, mut rows) = (|| Keys::new(&Self::KEYS, None, None).unwrap(), vec![-1.0; self.rows.len()]);
        let out = MatrixMut::new("out", &mut rows, Self::SHAPE).unwrap();
        self.client
            .lookup(vec![Lookup::new(self.table.clone(), keys(), Missing::Zeros, out).unwrap()])
            .unwrap();
        assert_eq!(rows, self.rows);

        (1..).zip(&mut self.rows).for_each(|(at, value)| *value = (mix(*value as u64 + at) >> 40) as f32);
        let rows = Matrix::new("rows", &self.rows, None, Self::SHAPE).unwrap();
        self.client
            .apply(Mutation::Write(vec![Write::new(self.table.clone(), keys(), rows, None).unwrap()]))
            .unwrap();
        assert_eq!(self.client.table_stats(&self.table).map(|it| it.rows), Ok(Self::KEYS.len() as u64));
    }
}

pub struct Raw(pub Channel);

impl Raw {
    pub fn open(endpoint: &Arc<Endpoint>, server: &Server) -> Self {
        Self(endpoint.open_channel(&server.address().to_string(), never()).unwrap())
    }

    pub fn greet(endpoint: &Arc<Endpoint>, server: &Server, session: u64) -> Self {
        let mut raw = Self::open(endpoint, server);
        raw.ask(frames::hello(session)).unwrap();
        raw
    }

    /// Gives the body of the reply's last frame, if the frame calls for a reply.
    ///
    /// Any error is the server's refusal, or else `Disconnected`.
    pub fn call(&mut self, frame: &[u8]) -> Result<Vec<u8>> {
        let result = self.0.send_from(frame, never()).and_then(|()| match frames::is_last(frame) {
            true => self.reply(),
            false => Ok(Vec::new()),
        });
        let shown = || frame[..frame.len().min(600)].escape_ascii();
        assert!(!matches!(result, Err(Error { status: Status::Internal, .. })), "{result:?} for {}", shown());
        result
    }

    pub fn reply(&mut self) -> Result<Vec<u8>> {
        loop {
            let frame = self.0.receive(never());
            let frame = frame.inspect_err(|cause| {
                assert!(matches!(cause, Error { status: Status::Disconnected, .. }), "{cause:?}")
            })?;
            match frames::kind_of(frame) {
                Some(DONE) => return Ok(frame[HEADER_BYTES..].into()),
                Some(REFUSED) => return Err(serde_json::from_slice(&frame[HEADER_BYTES..]).unwrap()),
                _ => assert!(!frames::is_last(frame), "the server sent {}", frame.escape_ascii()),
            }
        }
    }

    pub fn ask(&mut self, value: Value) -> Result<Value> {
        self.call(&frames::ask(value)).map(|body| serde_json::from_slice(&body).unwrap())
    }
}

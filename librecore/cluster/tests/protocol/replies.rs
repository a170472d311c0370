//! A client meets replies that are malformed or odd. They are real servers' replies, spoiled on the way.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::thread::{self, Scope};
use std::time::Duration;

use fastrand::Rng;
use recore_cluster::{Client, Server};
use recore_common::{Error, Result, Status};
use recore_engine::{
    Backend, Bags, Checkpoints, Gradients, Keys, Label, LocalDisk, Lookup, Matrix, MatrixMut, Missing,
    Mutation, Pooling, Scan, Shards, TableHandle, Write,
};
use recore_transfer::{Channel, Listener};
use serde_json::json;

use crate::frames::{WIDTH, is_last};
use crate::mutate::{mutate, pick};
use crate::peers::{Raw, TOKEN, TRANSPORTS, connect, endpoint, never, serve, settings};
use crate::watch::{Tally, fuzz};

/// Stands in front of a server.
struct Spoiler {
    server: Server,
    listener: Listener<Channel>,
}

impl Spoiler {
    /// It spoils the frame at which `countdown` runs out.
    fn run<'s>(&'s self, scope: &'s Scope<'s, '_>, mut rng: Rng, countdown: &'s AtomicI32) {
        let onward = endpoint("shm", TOKEN);
        while let Ok(client) = self.listener.accept(Duration::MAX) {
            let (Raw(server), rng) = (Raw::open(&onward, &self.server), rng.fork());
            scope.spawn(move || relay(client, server, rng, countdown));
        }
    }
}

fn relay(mut client: Channel, mut server: Channel, mut rng: Rng, countdown: &AtomicI32) -> Result<()> {
    loop {
        let request = client.receive(never())?;
        server.send_from(request, never())?;
        let mut is_answered = !is_last(request);
        while !is_answered {
            let mut reply = server.receive(never())?.to_vec();
            is_answered = is_last(&reply);
            if countdown.fetch_sub(1, Relaxed) == 0 {
                reply = mutate(&mut rng, reply);
            }
            client.send_from(&reply, never())?;
            if is_answered && !is_last(&reply) {
                // The client would wait for the rest until its deadline.
                return Ok(());
            }
        }
    }
}

const KEYS: [u64; 12] = [0, 1, 2, 3, 4, 5, 6, 7, 7, 9, 1 << 63, u64::MAX];

/// Any of the calls that have a reply. A spoiled description may have given the table another width.
fn call(rng: &mut Rng, client: &Client, table: Arc<TableHandle>) -> Result<()> {
    let (shape, state_shape) = ((KEYS.len(), table.width()), (KEYS.len(), table.state_width()));
    let (mut rows, mut state) = (vec![1.0; shape.0 * shape.1], vec![0.0; shape.0 * state_shape.1]);
    let (keys, mut found) = (Keys::new(&KEYS, None, None)?, [0; KEYS.len()]);
    let newest = || {
        client
            .checkpoints()
            .unwrap()
            .catalog()
            .map(|it| it.checkpoints)
            .map(|all| all.last().map(|it| it.uid.clone()).unwrap_or_default())
    };
    match rng.u8(..19) {
        0 => {
            let lookup =
                Lookup::new(table, keys, Missing::Initial, MatrixMut::new("out", &mut rows, shape)?)?;
            let lookup = lookup.with_state(MatrixMut::new("state", &mut state, state_shape)?)?;
            client.lookup(vec![lookup.with_found(&mut found)?])
        }
        1 => {
            let bags =
                Bags { offsets: vec![0, KEYS.len() as i64].into(), weights: None, pooling: Pooling::Mean };
            let out = MatrixMut::new("out", &mut rows[..shape.1], (1, shape.1))?;
            client.lookup(vec![Lookup::new(table, Keys::new(&KEYS, Some(bags), None)?, Missing::Zeros, out)?])
        }
        2 => client.contains(&table, &KEYS, &mut found),
        3 => client
            .apply(Mutation::Write(vec![Write::new(
                table,
                keys,
                Matrix::new("rows", &rows, None, shape)?,
                None,
            )?]))
            .map(drop),
        4 => client
            .apply(Mutation::Update(vec![Gradients::new(
                table,
                keys,
                Matrix::new("grads", &rows, None, shape)?,
            )?]))
            .map(drop),
        5 => client.gradient_norm(&[table], 2.0).map(drop),
        6 => client.apply(Mutation::Delete(&table, &KEYS[..6])).map(drop),
        7 => Scan::new(table).next(client, &mut KEYS.clone(), &mut rows, Some(&mut state)).map(drop),
        8 => client.table_stats(&table).map(drop),
        9 => client.stats().map(drop),
        10 => client.create_table("other", WIDTH, settings().into(), true).map(drop),
        11 => client.apply(Mutation::DropTable("other")).map(drop),
        12 => client.take(Label::default(), &mut drop),
        13 => client.roll_back(&newest()?),
        14 => pick(rng, &[Client::flush, Client::compact])(client),
        15 => client.current().map(drop),
        16 => client.changes(&[(&table, &[])], true).map(drop),
        _ => client.copy(None, LocalDisk::new(tempfile::tempdir().unwrap().path())),
    }
}

/// Connects and makes some calls. One of the first few replies to each is spoiled.
fn visit(rng: &mut Rng, tally: &mut Tally, spoilers: &[Spoiler], countdown: &AtomicI32) {
    let mut note = |result: Result<()>| match result {
        Ok(()) => tally.done += 1,
        Err(Error { status: Status::Internal, message: text }) => panic!("{text}"),
        Err(_) => tally.failed += 1,
    };
    let addresses: Vec<_> = spoilers.iter().map(|it| it.listener.address()).collect();
    let ranks = rng.bool().then(|| json!({"group": "job", "rank": 0, "size": 1}));
    let options = json!({"ranks": ranks, "wire": pick(rng, &["f32", "f16"]), "timeout": 2, "recover": true});
    countdown.store(rng.i32(0..6), Relaxed);
    let client = match connect(&addresses, options) {
        Ok(client) => client,
        Err(cause) => return note(Err(cause)),
    };
    for _ in 0..10 {
        let most = pick(rng, &[3, 3, 16]);
        countdown.store(rng.i32(0..most), Relaxed);
        note(
            client.open_table("t").and_then(|table| table.map_or(Ok(()), |table| call(rng, &client, table))),
        );
    }
}

/// Ends the spoilers' threads, even after a panic.
struct Closing<'a>(&'a [Spoiler]);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|spoiler| spoiler.listener.close());
    }
}

#[test]
fn bad_replies_are_errors() {
    fuzz(|rng, tally| {
        let (directory, front) = (tempfile::tempdir().unwrap(), endpoint(pick(rng, &TRANSPORTS), TOKEN));
        let spoilers = ["0", "1"].map(|name| Spoiler {
            server: serve(json!({"path": directory.path().join(name)})),
            listener: front.listen_for_channels(":0").unwrap(),
        });
        let client = connect(&spoilers.each_ref().map(|it| it.server.address()), json!({})).unwrap();
        let table = client.create_table("t", WIDTH, settings().into(), false).unwrap();
        let rows = Matrix::new("rows", &[1.0; KEYS.len() * WIDTH], None, (KEYS.len(), WIDTH)).unwrap();
        client
            .apply(Mutation::Write(vec![
                Write::new(table, Keys::new(&KEYS, None, None).unwrap(), rows, None).unwrap(),
            ]))
            .map(drop)
            .unwrap();
        client.take(Label::default(), &mut drop).unwrap();

        let countdown = &AtomicI32::new(-1);
        thread::scope(|scope| {
            let _closing = Closing(&spoilers);
            for spoiler in &spoilers {
                let rng = rng.fork();
                scope.spawn(move || spoiler.run(scope, rng, countdown));
            }
            (0..5).for_each(|_| visit(rng, tally, &spoilers, countdown));
        });
    });
}

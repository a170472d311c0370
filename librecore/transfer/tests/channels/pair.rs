//! Makes a channel's two ends, in one process or two, once for each transport.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use recore_common::Result;
use recore_transfer::{Channel, Endpoint};
use serde_json::{Value, json};

use crate::certificates::Certificates;

/// Longer than anything here takes, even in an emulator.
pub const LONG: Duration = Duration::from_secs(120);

/// A JSON list of pairs of options, each for a listener and its client, in place of the usual ones.
const PAIRS: &str = "RECORE_TEST_ENDPOINTS";
const PEER: &str = "RECORE_TEST_PEER";

pub fn never() -> Instant {
    Instant::now() + LONG
}

pub fn soon() -> Instant {
    Instant::now() + Duration::from_millis(100)
}

pub fn try_endpoint(options: &Value) -> Result<Arc<Endpoint>> {
    Endpoint::new(serde_json::from_value(options.clone()).unwrap())
}

pub fn endpoint(options: &Value) -> Arc<Endpoint> {
    try_endpoint(options).unwrap()
}

/// Bytes that depend on their place and on `seed`.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (1..=len as u64).map(|at| ((at + seed as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8).collect()
}

/// The listener's end, and the client's.
pub fn open(listener: &Value, client: &Value) -> Result<(Channel, Channel)> {
    let listener = endpoint(listener).listen_for_channels(":0")?;
    let client = endpoint(client).open_channel(&listener.address().to_string(), never());
    let server = listener.accept(if client.is_ok() { LONG } else { Duration::from_millis(20) });
    assert_eq!(server.is_ok(), client.is_ok());
    client.map(|client| (server.unwrap(), client))
}

pub fn for_each_transport(test: impl Fn(&Value, &Value)) {
    let run = |[listener, client]: [Value; 2]| {
        println!("{listener}");
        test(&listener, &client);
    };
    if let Ok(pairs) = env::var(PAIRS) {
        return serde_json::from_str::<Vec<_>>(&pairs).unwrap().into_iter().for_each(run);
    }
    for transport in ["shm", "tcp"] {
        run([json!({"transport": transport}), json!({})]);
    }
    let files = Certificates::new();
    run([files.options("server", ""), files.options("", "ca")]);
}

pub fn in_one_process(test: impl Fn(Channel, Channel)) {
    for_each_transport(|listener, client| {
        let (server, client) = open(listener, client).unwrap();
        assert_eq!(client.transport().name(), listener["transport"].as_str().unwrap_or("tcp"));
        test(server, client);
    });
}

/// Killed when it is dropped.
pub struct Peer(pub Child);

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The client is this same test in a new process.
pub fn between_processes(client: impl Fn(Channel), server: impl Fn(Channel, Peer)) {
    if let Ok(told) = env::var(PEER) {
        let (options, address): (Value, String) = serde_json::from_str(&told).unwrap();
        return client(endpoint(&options).open_channel(&address, never()).unwrap());
    }
    for_each_transport(|listener, client| {
        let listener = endpoint(listener).listen_for_channels(":0").unwrap();
        let child = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .env(PEER, json!([client, listener.address().to_string()]).to_string())
            .stdout(Stdio::null())
            .spawn();
        let peer = Peer(child.unwrap());
        server(listener.accept(LONG).unwrap(), peer);
    });
}

/// Runs a call on a thread for which every check is an interrupt.
pub fn interrupted<T: Send>(call: impl FnOnce() -> T + Send) -> T {
    extern "C" fn is_interrupted() -> bool {
        thread::current().name() == Some("interrupted")
    }
    recore_common::interrupt::set(is_interrupted);
    let builder = thread::Builder::new().name("interrupted".into());
    thread::scope(|scope| builder.spawn_scoped(scope, call).unwrap().join().unwrap())
}

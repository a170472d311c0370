//! Runs a test's two halves in two processes, once for each transport and kind of memory.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use recore_common::{Future, Result};
use recore_transfer::{Access, Connection, Descriptor, Direction, Endpoint, Extent, OwnedRegion};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde_json::{Value, json};

/// Longer than anything here takes, even in an emulator.
pub const LONG: Duration = Duration::from_secs(120);

/// A JSON list of pairs of options, each for a listener and its client, in place of TCP's and shared memory's.
const PAIRS: &str = "RECORE_TEST_ENDPOINTS";
const PEER: &str = "RECORE_TEST_PEER";

pub fn endpoint(options: Value) -> Arc<Endpoint> {
    Endpoint::new(serde_json::from_value(options).unwrap()).unwrap()
}

/// Bytes that depend on their place and on `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    (0..len as u64)
        .map(|at| ((at + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15 ^ seed << 20) >> 56) as u8)
        .collect()
}

pub fn whole(len: usize) -> Vec<Extent> {
    vec![Extent { local: 0, remote: 0, len: len as u64 }]
}

pub fn wait_for_end(connection: &Connection) {
    let begun = Instant::now();
    while connection.info()["error"].is_null() {
        assert!(begun.elapsed() < LONG);
        thread::sleep(Duration::from_millis(5));
    }
}

pub struct Side {
    pub endpoint: Arc<Endpoint>,
    pub connection: Connection,
    pub allocates: bool,
}

pub struct Buffer {
    pub region: OwnedRegion,
    /// After the region, which must close first.
    _registered: Vec<u8>,
}

impl Buffer {
    pub fn bytes(&self) -> Vec<u8> {
        let len = self.region.descriptor().len as usize;
        // SAFETY: the buffer keeps the memory, and the tests call this between transfers.
        unsafe { std::slice::from_raw_parts(self.region.address() as *const u8, len) }.to_vec()
    }

    pub fn fill(&self, bytes: &[u8]) {
        assert_eq!(bytes.len() as u64, self.region.descriptor().len);
        // SAFETY: as above.
        unsafe { (self.region.address() as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
    }
}

impl Side {
    pub fn buffer(&self, bytes: &[u8], access: Access) -> Buffer {
        let (regions, mut memory) = (self.endpoint.regions(), vec![0; bytes.len()]);
        let region = match self.allocates {
            true => regions.allocate(bytes.len(), access),
            // SAFETY: the buffer keeps the memory until the region has closed.
            false => unsafe { regions.register(memory.as_mut_ptr() as usize, bytes.len(), access) },
        };
        let buffer = Buffer { region: region.unwrap(), _registered: memory };
        buffer.fill(bytes);
        buffer
    }

    /// A buffer whose descriptor the other side is sent.
    pub fn offer(&self, bytes: &[u8], access: Access) -> Buffer {
        let buffer = self.buffer(bytes, access);
        self.say(&buffer.region.descriptor().to_bytes());
        buffer
    }

    pub fn offered(&self) -> Descriptor {
        Descriptor::parse(&self.hear()).unwrap()
    }

    pub fn say(&self, message: &[u8]) {
        self.connection.send(message, LONG).unwrap();
    }

    pub fn hear(&self) -> Vec<u8> {
        self.connection.receive(LONG).unwrap()
    }

    pub fn start(
        &self,
        way: Direction,
        local: &Buffer,
        remote: Descriptor,
        extents: Vec<Extent>,
    ) -> Result<Arc<Future>> {
        self.connection.start_transfer(way, &local.region, remote, extents)
    }

    pub fn transfer(
        &self,
        way: Direction,
        local: &Buffer,
        remote: Descriptor,
        extents: Vec<Extent>,
    ) -> Result<()> {
        self.start(way, local, remote, extents)?.wait(LONG)
    }

    pub fn is_on(&self, transport: &str) -> bool {
        self.connection.info()["transport"] == transport
    }
}

/// The test's own side, and the other process.
pub struct Own {
    side: Side,
    child: Child,
    expects_success: bool,
}

impl Deref for Own {
    type Target = Side;

    fn deref(&self) -> &Side {
        &self.side
    }
}

impl Own {
    pub fn kill_peer(&mut self) {
        self.expects_success = false;
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn freeze_peer(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn thaw_peer(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        if thread::panicking() {
            self.kill_peer();
        }
        _ = self.side.connection.close();
        assert!(self.child.wait().unwrap().success() || !self.expects_success, "the peer failed");
    }
}

pub fn between(peer: impl Fn(&Side), own: impl Fn(&mut Own)) {
    with_timeout(LONG.as_secs_f64(), peer, own);
}

/// The peer is this same test in a new process. The timeout is the own side's.
pub fn with_timeout(seconds: f64, peer: impl Fn(&Side), own: impl Fn(&mut Own)) {
    if let Ok(told) = env::var(PEER) {
        let (mut options, address, allocates): (Value, String, bool) = serde_json::from_str(&told).unwrap();
        options["timeout"] = LONG.as_secs().into();
        let endpoint = endpoint(options);
        // A short timeout at the listener covers the handshake too, which a busy machine may not end in time.
        let connection =
            (0..20).find_map(|_| endpoint.connect(&address).inspect_err(|it| eprintln!("{it}")).ok());
        return peer(&Side { connection: connection.unwrap(), endpoint, allocates });
    }
    let usual = ["tcp", "shm"].map(|transport| [(); 2].map(|()| json!({"transport": transport}))).to_vec();
    let pairs = env::var(PAIRS).map_or(usual, |pairs| serde_json::from_str(&pairs).unwrap());
    for [mut options, peer_options] in pairs {
        options["timeout"] = seconds.into();
        let kinds: &[bool] = if options["transport"] == "shm" { &[false, true] } else { &[false] };
        for &allocates in kinds {
            println!("{options}, allocated: {allocates}");
            let endpoint = endpoint(options.clone());
            let listener = endpoint.listen(":0").unwrap();
            let child = Command::new(env::current_exe().unwrap())
                .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
                .env(PEER, json!([peer_options, listener.address().to_string(), allocates]).to_string())
                .stdout(Stdio::null())
                .spawn();
            let side = Side { connection: listener.accept(LONG).unwrap(), endpoint, allocates };
            assert!(side.is_on(options["transport"].as_str().unwrap()));
            own(&mut Own { side, child: child.unwrap(), expects_success: true });
        }
    }
}

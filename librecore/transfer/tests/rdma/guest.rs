//! Endpoints on the guest's two devices, and the means to break what is between them.
#![allow(unsafe_code)]

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, slice, thread};

use recore_common::Result;
use recore_transfer::{Access, Connection, Direction, Endpoint, Extent};
use rustix::process::Uid;
use rustix::thread::set_thread_uid;
use serde_json::{Value, json};

pub const LONG: Duration = Duration::from_secs(120);

pub fn endpoint(options: Value) -> Result<Arc<Endpoint>> {
    Endpoint::new(serde_json::from_value(options).unwrap())
}

pub fn on(device: &str, mut settings: Value) -> Value {
    settings["device"] = device.into();
    json!({"transport": "rdma", "timeout": LONG.as_secs(), "rdma": settings})
}

pub fn whole(len: u64) -> Vec<Extent> {
    vec![Extent { local: 0, remote: 0, len }]
}

pub struct Pair {
    /// The client's end.
    pub near: Connection,
    pub far: Connection,
    pub client: Arc<Endpoint>,
    pub server: Arc<Endpoint>,
}

pub fn connect(server: Value, client: Value) -> Result<Pair> {
    Pair::new(endpoint(server)?, endpoint(client)?)
}

impl Pair {
    pub fn new(server: Arc<Endpoint>, client: Arc<Endpoint>) -> Result<Self> {
        let listener = server.listen(":0")?;
        let near = client.connect(&listener.address().to_string())?;
        Ok(Self { near, far: listener.accept(LONG)?, client, server })
    }

    /// Writes `len` bytes in as many extents, and reads them back whole.
    pub fn assert_moves_bytes(&self, len: usize, extents: usize) {
        let bytes: Vec<_> = (0..len).map(|at| (at % 251) as u8).collect();
        let [source, target] = [(); 2].map(|()| self.client.regions().allocate(len, Access::Local).unwrap());
        let remote = self.server.regions().allocate(len, Access::Write).unwrap();
        // SAFETY: the region has this many bytes, and no transfer has begun.
        unsafe { (source.address() as *mut u8).copy_from(bytes.as_ptr(), len) };
        let step = (len / extents) as u64;
        let extents = (0..extents as u64).map(|at| Extent { local: at * step, remote: at * step, len: step });
        for (way, local, extents) in
            [(Direction::Write, &source, extents.collect()), (Direction::Read, &target, whole(len as u64))]
        {
            self.near.start_transfer(way, local, remote.descriptor(), extents).unwrap().wait(LONG).unwrap();
        }
        // SAFETY: the region has this many bytes, and the transfers have ended.
        assert!(unsafe { slice::from_raw_parts(target.address() as *const u8, len) } == bytes);
    }
}

pub fn assert_inside() {
    assert!(env::var_os("RXE_GUEST").is_some(), "this test would touch your network; use `make test-rdma`");
}

/// Returns what the command prints.
pub fn run(command: &str) -> String {
    assert_inside();
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A command to run on drop.
pub struct Undo(&'static str);

impl Undo {
    pub fn after(change: &str, undo: &'static str) -> Self {
        run(change);
        Self(undo)
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        run(self.0);
    }
}

/// Drops all that rxe1 sends. TCP goes through loopback, and so lives on.
pub fn cut_link() -> Undo {
    Undo::after("tc qdisc add dev net1 root netem loss 100%", "tc qdisc delete dev net1 root")
}

/// On a thread that has none of root's powers.
pub fn as_another_user<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let unprivileged = || {
        set_thread_uid(Uid::from_raw(65534)).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(unprivileged).join().unwrap())
}

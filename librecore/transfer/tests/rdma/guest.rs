//! Endpoints on the guest's two devices, and the means to break what is between them.
#![allow(unsafe_code)]

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, slice, thread};

use memmap2::{MmapMut, MmapRaw};
use recore_common::Result;
use recore_transfer::{Access, Connection, Direction, Endpoint, Extent, OwnedRegion};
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

/// A mapping that is filled with one byte.
pub struct Pages(MmapRaw);

impl Pages {
    pub const LEN: usize = 8192;

    pub fn of_memory(byte: u8) -> Self {
        let mut pages = MmapMut::map_anon(Self::LEN).unwrap();
        pages.fill(byte);
        Self(pages.into())
    }

    pub fn of_file(byte: u8) -> Self {
        let path = env::temp_dir().join("mapped");
        fs::write(&path, [byte; Self::LEN]).unwrap();
        Self(MmapRaw::map_raw(&fs::File::options().read(true).write(true).open(path).unwrap()).unwrap())
    }

    pub fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    /// The region must be dropped first.
    pub fn register(&self, endpoint: &Endpoint, access: Access) -> OwnedRegion {
        // SAFETY: nothing refers to the pages, and they outlive the region.
        unsafe { endpoint.regions().register(self.address(), Self::LEN, access) }.unwrap()
    }

    pub fn last(&self) -> u8 {
        // SAFETY: the byte is in the mapping.
        unsafe { self.0.as_ptr().add(Self::LEN - 1).read_volatile() }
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

/// On a thread that has no network interface but loopback.
pub fn in_another_namespace<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let isolated = || {
        // SAFETY: it changes only the thread's network namespace.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        run("ip link set lo up");
        work()
    };
    thread::scope(|scope| scope.spawn(isolated).join().unwrap())
}

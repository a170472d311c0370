//! What recore's crates share: errors, futures, threads and traces.

pub mod cgroup;
mod error;
mod future;
pub mod interrupt;
mod queue;
mod sink;
mod status;
pub mod streaming;
pub mod trace;
pub mod workers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, JoinHandle};

pub use error::{Error, Result};
pub use future::Future;
pub use queue::Queue;
pub use sink::Sink;
pub use status::Status;
pub use workers::Workers;

/// How many cores this process may use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// From the kernel, so it cannot be guessed, and differs in a forked child. It costs a system call.
pub fn random() -> u64 {
    getrandom::u64().expect("the kernel gives random bytes")
}

/// The first word after `name`, in a file such as /proc/meminfo.
pub fn proc_field(path: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_whitespace().next()?.into()))
}

pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    thread.map_err(|cause| error!(OutOfMemory, "the system refused a thread: {cause}"))
}

/// Turns a panic into an error, since none may cross into C or end a thread that others wait for.
pub fn contain_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(error!(Internal, "a bug in recore, please report it: {}", text.unwrap_or("unknown panic")))
    })
}

//! What a normal exit does, and the freeing of a last handle: they save what no one has closed.

use std::cell::Cell;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once};

use recore_common::{Error, Result, Status, contain_panic, error, spawn, trace};

use crate::registry;

thread_local!(static IS_IN_CALL: Cell<bool> = const { Cell::new(false) });

/// Runs one of the library's entry points, which must not unwind.
pub fn as_call<R>(body: impl FnOnce() -> R) -> R {
    IS_IN_CALL.with(|is_in_call| {
        let was = is_in_call.replace(true);
        let result = body();
        is_in_call.set(was);
        result
    })
}

/// Comes before anything is opened.
pub fn watch() {
    static ONCE: Once = Once::new();
    registry::Generation::watched();
    ONCE.call_once(|| registry::at_exit(at_exit));
}

extern "C" fn at_exit() {
    static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);
    // The call holds locks that a save would wait for, and may have changed only some of its rows.
    if !IS_IN_CALL.get() {
        _ = prepare();
    } else if !HAS_GIVEN_UP.swap(true, Relaxed) && registry::has_written_paths() {
        _ = writeln!(
            io::stderr(),
            "recore: a signal handler called exit during a call, so nothing was saved"
        );
    }
}

/// As `recore_prepare_exit` describes. Stores stay open, since handlers that run later may still use them.
pub fn prepare() -> Result<()> {
    // The stores come first, since some may be these servers' clients.
    let stores = registry::stores().into_iter().map(|store| save(store.path(), move || store.save_changes()));
    let servers =
        registry::servers().into_iter().map(|it| save(it.path.clone(), move || it.server.close(true)));
    let saved = stores.chain(servers).fold(Ok(()), Result::and);
    recore_recstore::finish_reports();
    saved.and(trace::stop().inspect_err(|cause| _ = writeln!(io::stderr(), "recore: {cause}")))
}

/// No caller is there to hear of a failure, so it goes to stderr, unless the user has deleted the directory.
pub fn save(path: Option<String>, save: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    // The exiting thread's thread-locals may be gone by now, so a new thread does the work.
    let outcome = Arc::new(std::sync::OnceLock::new());
    let own = outcome.clone();
    let result = spawn("recore-exit", move || _ = own.set(contain_panic(save))).and_then(|thread| {
        _ = thread.join();
        outcome.get().cloned().unwrap_or(Err(error!(Internal, "the save did not end")))
    });
    match (&result, path.filter(|path| Path::new(path).exists())) {
        (Err(Error { status: Status::Closed, .. }), _) | (_, None) => Ok(()),
        (Err(cause), Some(path)) => {
            _ = writeln!(io::stderr(), "recore: {path} was never closed, and could not be saved: {cause}");
            result
        }
        (Ok(()), _) => Ok(()),
    }
}

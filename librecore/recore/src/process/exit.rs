//! What a normal exit does, and the freeing of a last handle: they save what no one has closed.

use std::cell::Cell;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock, Weak};

use recore_common::{Result, Status, contain_panic, error, spawn, trace};

use super::fork::{ForkSafe, Generation};

pub trait SaveAtExit: Send + Sync {
    /// The directory that it writes to, while it is open.
    fn path(&self) -> Option<String>;
    fn save(&self) -> Result<()>;
}

/// The order of the saves. Stores come before servers, since some may be the servers' clients.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Caches,
    Stores,
    #[cfg(feature = "servers")]
    Servers,
}

type Entry = (Stage, Generation, Weak<dyn SaveAtExit>);

/// In order of their stages.
static TO_SAVE: ForkSafe<Vec<Entry>> = ForkSafe::new(Vec::new());
static HANDLER: OnceLock<extern "C" fn()> = OnceLock::new();
static AFTER_SAVES: OnceLock<fn()> = OnceLock::new();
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

/// Comes before anything is opened. It installs the exit handlers, and starts any trace that the environment asks for.
#[allow(unsafe_code)]
pub fn init() -> Result<()> {
    // The handler runs among the program's own, and again after them all, since those may change rows.
    extern "C" fn run_last() {
        HANDLER.get().into_iter().for_each(|handler| handler());
    }
    // SAFETY: the section holds pointers to functions of this type, which the loader calls once, at exit.
    #[unsafe(link_section = ".fini_array")]
    #[used]
    static RUN_LAST: extern "C" fn() = run_last;
    // This installs the fork handlers, which a trace needs too.
    Generation::current();
    HANDLER.get_or_init(|| {
        // SAFETY: the handler is a safe function of this library, which is linked so that it is never unloaded.
        unsafe { libc::atexit(at_exit) };
        at_exit
    });
    trace::start_from_environment()
}

/// It is saved at exit if it is still alive then.
pub fn register(stage: Stage, value: &Arc<impl SaveAtExit + 'static>) {
    let value = Arc::downgrade(value);
    TO_SAVE.with(|all| {
        all.retain(|(.., value)| value.strong_count() > 0);
        all.insert(all.partition_point(|it| it.0 <= stage), (stage, Generation::current(), value));
    });
}

/// For what must be saved while a GPU's driver still runs. It comes after the driver has started, since handlers run
/// in the reverse of the order in which they were installed.
#[allow(unsafe_code)]
pub fn register_before_driver(value: &Arc<impl SaveAtExit + 'static>) {
    extern "C" fn save_caches() {
        if !IS_IN_CALL.get() {
            let caches = TO_SAVE.with(|all| alive(&all[..all.partition_point(|it| it.0 == Stage::Caches)]));
            caches.into_iter().for_each(|it| _ = save(None, move || it.save()));
        }
    }
    static INSTALLED: Once = Once::new();
    // SAFETY: as in `init`.
    INSTALLED.call_once(|| _ = unsafe { libc::atexit(save_caches) });
    register(Stage::Caches, value);
}

/// Sets what a front end does at exit.
#[allow(dead_code, reason = "front ends are optional")]
pub fn after_saves(finish: fn()) {
    _ = AFTER_SAVES.set(finish);
}

/// Those of this process, and none of a parent's.
fn alive(all: &[Entry]) -> Vec<Arc<dyn SaveAtExit>> {
    all.iter().filter(|(_, born, _)| born.is_current()).filter_map(|(.., it)| it.upgrade()).collect()
}

extern "C" fn at_exit() {
    static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);
    let has_directories =
        || TO_SAVE.try_with(|all| alive(all)).is_none_or(|all| all.iter().any(|it| it.path().is_some()));
    // The call holds locks that a save would wait for, and may have changed only some of its rows.
    if !IS_IN_CALL.get() {
        _ = prepare();
    } else if !HAS_GIVEN_UP.swap(true, Relaxed) && has_directories() {
        _ = writeln!(
            io::stderr(),
            "recore: a signal handler called exit during a call, so nothing was saved"
        );
    }
}

/// As `recore_prepare_exit` describes. Stores stay open, since handlers that run later may still use them.
pub fn prepare() -> Result<()> {
    let all = TO_SAVE.with(|all| alive(all));
    let saved = all.into_iter().map(|it| save(it.path(), move || it.save())).fold(Ok(()), Result::and);
    AFTER_SAVES.get().into_iter().for_each(|finish| finish());
    saved.and(trace::stop().inspect_err(|cause| _ = writeln!(io::stderr(), "recore: {cause}")))
}

/// No caller is there to hear of a failure, so it goes to stderr, unless the user has deleted the directory.
pub fn save(path: Option<String>, save: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    // The exiting thread's thread-locals may be gone by now, so a new thread does the work.
    let result = spawn("recore-exit", move || contain_panic(save))
        .and_then(|thread| thread.join().unwrap_or(Err(error!(Internal, "the save did not end"))));
    match (&result, path.filter(|path| Path::new(path).exists())) {
        (Err(cause), Some(path)) if cause.status != Status::Closed => {
            _ = writeln!(io::stderr(), "recore: {path} was never closed, and could not be saved: {cause}");
            result
        }
        _ => Ok(()),
    }
}

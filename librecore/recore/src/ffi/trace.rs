//! Recording where time and memory go.

use std::ffi::c_char;

use recore_common::{Status, trace};

use super::guard::guard;
use super::pointers::In;
use crate::process::exit;

/// Records sampled calls and memory use, as RECORE_TRACE=FILE does, for `recore report`. `options` is a JSON object:
///   "path"  the file. An earlier trace there is replaced, unless another process is still adding to it
///   "rate"  500: about the most calls a second that are sampled; RECORE_TRACE_RATE
#[unsafe(no_mangle)]
pub extern "C" fn recore_trace_start(options: In<c_char>) -> Status {
    guard(|| trace::start(options.json("options")?).and_then(|()| exit::init()))
}

/// Ends the trace, if there is one, as exiting does. It fails if any of it could not be written.
#[unsafe(no_mangle)]
pub extern "C" fn recore_trace_stop() -> Status {
    guard(trace::stop)
}

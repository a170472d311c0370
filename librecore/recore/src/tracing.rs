//! Ties traces and RecStore's reports to the life of the process.

use recore_common::{Result, trace};

use crate::exit;

/// Comes before anything is opened. It starts what the environment asks for.
pub fn prepare() -> Result<()> {
    exit::watch();
    trace::start_from_environment()
}

pub fn start(options: trace::Options) -> Result<()> {
    trace::start(options).and_then(|()| prepare())
}

//! The log's files. They hold frames, whose bodies are only bytes here.
//!
//! Frames are only ever appended, and their LSNs rise by one from each to the next, across files too. The catalog
//! lists a file before any frame is written to it.

mod frame;
mod reader;
mod salvage;
mod writer;

pub use frame::{FrameKind, padding};
pub use reader::{Frame, FrameBody, LogReader};
pub use salvage::{RepairedLog, copy_log, find_log};
pub use writer::{LogFile, LogWriter};

//! Statuses, messages, and the guard around every entry point.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use recore_engine::{Error, Result};

use super::pointers::Owned;
use crate::contain_panic;

/// What became of a call. The numbers never change; later releases may add more.
#[repr(i32)]
#[derive(Clone, Copy)]
pub enum Status {
    RECORE_OK = 0,
    /// An argument is null, malformed or past a limit.
    RECORE_INVALID_ARGUMENT = 1,
    /// No such store, table or checkpoint, or the table was dropped.
    RECORE_NOT_FOUND = 2,
    /// The name is taken.
    RECORE_ALREADY_EXISTS = 3,
    /// The store's budget, or the system, has no room.
    RECORE_OUT_OF_MEMORY = 4,
    /// A gradient or its weight is NaN or infinite.
    RECORE_NON_FINITE = 5,
    /// The store was closed.
    RECORE_CLOSED = 6,
    /// The handle was made before a fork, and this is the child.
    RECORE_FORKED = 7,
    /// A wait ran out. The call goes on.
    RECORE_PENDING = 8,
    /// The call failed after changing some of its rows. Each row is whole.
    RECORE_INCOMPLETE = 9,
    /// A bug in recore.
    RECORE_INTERNAL = 10,
    /// The disk refused a read or a write. It may be full.
    RECORE_DISK = 11,
    /// A file is damaged, missing or from another store. The message names it.
    RECORE_DAMAGED = 12,
    /// A file has the format of a later release.
    RECORE_NEWER_FORMAT = 13,
    /// Another writer has the directory open.
    RECORE_LOCKED = 14,
    /// The call would change a store that was opened read-only, or with a token that only reads.
    RECORE_READ_ONLY = 15,
    /// It cannot be done here or now: say, a driver is missing, or a server is full. The message says why.
    RECORE_UNAVAILABLE = 16,
    /// The peer could not be reached, or the connection has ended.
    RECORE_DISCONNECTED = 17,
    /// The peer did not answer in time. The call has ended, and so has its connection.
    RECORE_DEADLINE = 18,
    /// The peer refused a token, or an access to its memory.
    RECORE_DENIED = 19,
    /// A GPU or a network adapter failed a call.
    RECORE_DEVICE = 20,
    /// A server has restarted without some of its updates. Roll the store back to go on.
    RECORE_LOST_UPDATES = 21,
    /// The check given to recore_set_interrupt ended a wait.
    RECORE_INTERRUPTED = 22,
}

impl From<&Error> for Status {
    fn from(error: &Error) -> Self {
        match error {
            Error::InvalidArgument(_) => Self::RECORE_INVALID_ARGUMENT,
            Error::NotFound(_) => Self::RECORE_NOT_FOUND,
            Error::AlreadyExists(_) => Self::RECORE_ALREADY_EXISTS,
            Error::OutOfMemory(_) => Self::RECORE_OUT_OF_MEMORY,
            Error::NonFinite(_) => Self::RECORE_NON_FINITE,
            Error::Closed(_) => Self::RECORE_CLOSED,
            Error::Forked(_) => Self::RECORE_FORKED,
            Error::Pending(_) => Self::RECORE_PENDING,
            Error::Incomplete(_) => Self::RECORE_INCOMPLETE,
            Error::Internal(_) => Self::RECORE_INTERNAL,
            Error::Io(_) => Self::RECORE_DISK,
            Error::Damaged(_) => Self::RECORE_DAMAGED,
            Error::NewerFormat(_) => Self::RECORE_NEWER_FORMAT,
            Error::Locked(_) => Self::RECORE_LOCKED,
            Error::ReadOnly(_) => Self::RECORE_READ_ONLY,
            Error::Unavailable(_) => Self::RECORE_UNAVAILABLE,
            Error::Disconnected(_) => Self::RECORE_DISCONNECTED,
            Error::Deadline(_) => Self::RECORE_DEADLINE,
            Error::Denied(_) => Self::RECORE_DENIED,
            Error::Device(_) => Self::RECORE_DEVICE,
            Error::LostUpdates(_) => Self::RECORE_LOST_UPDATES,
            Error::Interrupted(_) => Self::RECORE_INTERRUPTED,
        }
    }
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

pub fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = crate::exit::as_call(|| contain_panic(body)) else { return Status::RECORE_OK };
    _ = LAST_ERROR.try_with(|last| last.replace(c_string(&error.to_string())));
    Status::from(&error)
}

/// Why this thread's last failed call failed. Never null; valid until its next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn recore_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, as "MAJOR.MINOR.PATCH". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn recore_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Frees text that a call returned through a `char **`.
#[unsafe(no_mangle)]
pub extern "C" fn recore_text_free(text: Owned<c_char>) {
    text.free_text();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("row {}", 7)) as i32, Status::RECORE_INTERNAL as i32);
        assert!(LAST_ERROR.with_borrow(|last| last.to_str().unwrap().ends_with("row 7")));
    }
}

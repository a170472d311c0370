//! Statuses, messages, and the guard around every entry point.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use recore_common::{Result, Status};

use super::pointers::Owned;
use crate::contain_panic;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

pub fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = crate::exit::as_call(|| contain_panic(body)) else { return Status::Ok };
    _ = LAST_ERROR.try_with(|last| last.replace(c_string(&error.message)));
    error.status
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
        assert_eq!(guard(|| panic!("row {}", 7)), Status::Internal);
        assert!(LAST_ERROR.with_borrow(|last| last.to_str().unwrap().ends_with("row 7")));
    }
}

//! Messages, the version, and freeing text.

use std::ffi::c_char;

use super::guard::LAST_ERROR;
use super::pointers::Owned;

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

//! The guard around every entry point: it turns errors and panics into a status and a message.

use std::cell::RefCell;
use std::ffi::CString;

use recore_common::{Result, Status, contain_panic};

use crate::process::exit;

thread_local!(pub static LAST_ERROR: RefCell<CString> = RefCell::default());

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

pub fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = exit::as_call(|| contain_panic(body)) else { return Status::Ok };
    _ = LAST_ERROR.try_with(|last| last.replace(c_string(&error.message)));
    error.status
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

use std::fmt::Write as _;
use std::io::{self, Write as _};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};

use recore_common::{Error, Status};

use super::device::{no_device, no_list};
use super::library::Library;
use super::{Device, Registration, abi};

#[test]
#[ignore = "needs libibverbs-dev: `make test-rdma` runs it"]
fn the_declarations_match_the_header() {
    let mut source = "#include <stddef.h>\n#include <infiniband/verbs.h>\n".to_owned();
    for (expression, value) in [abi::constants(), abi::layouts()].concat() {
        writeln!(source, "_Static_assert({expression} == {value}, \"{expression} is not {value}\");")
            .unwrap();
    }
    let arguments = ["-fsyntax-only", "-xc", "-"];
    let mut compiler = Command::new("cc").args(arguments).stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

#[track_caller]
fn assert_unavailable(error: Error, words: &str) {
    assert!(
        matches!(&error, Error { status: Status::Unavailable, message } if message.contains(words)),
        "{error:?}"
    );
}

#[test]
fn a_missing_or_old_library_is_named() {
    assert_unavailable(
        Library::load(c"libibverbs-absent.so.1").err().unwrap(),
        "libibverbs, which is missing",
    );
    assert_unavailable(Library::load(c"libc.so.6").err().unwrap(), "libibverbs lacks ibv_fork_init");
}

#[test]
fn a_missing_driver_provider_or_device_is_named() {
    assert_unavailable(
        no_list(&io::Error::from_raw_os_error(libc::ENOSYS)),
        "kernel's RDMA driver is missing",
    );
    let (with_entries, absent) = (Path::new("/"), Path::new("/no/such/folder"));
    assert_unavailable(no_device(None, &[], with_entries), "install its provider");
    assert_unavailable(no_device(None, &[], absent), "there is no RDMA device;");
    assert_unavailable(no_device(Some("a"), &["b".into(), "c".into()], with_entries), "\"a\", only b, c");
}

#[test]
#[ignore = "needs libibverbs: `make test-rdma` runs it"]
fn a_library_that_cannot_guard_against_forks_is_refused() {
    extern "C" fn too_late() -> i32 {
        libc::EINVAL
    }
    let load = || Library { ibv_fork_init: too_late, ..Library::load(c"libibverbs.so.1").unwrap() };
    // This kernel needs no guard.
    assert!(load().guard_against_forks().is_ok());
    let refused = Library { ibv_is_fork_initialized: None, ..load() }.guard_against_forks();
    assert_unavailable(refused.err().unwrap(), "set RDMAV_FORK_SAFE=1");
}

#[test]
#[ignore = "needs Soft-RoCE: `make test-rdma` runs it"]
#[allow(unsafe_code)]
fn an_adapter_without_dma_buf_is_recognized() {
    let device = &Device::open_all(Some("rxe0")).unwrap()[0];
    // SAFETY: the file stands for no memory, and no request is posted.
    let refused = unsafe { Registration::dma_buf(device, (io::stdin().as_fd(), 0), 4096, 4096, 0) };
    assert!(refused.is_none());
}

//! Makes the module load `librecore.so.0` from its own directory, so a process has one copy of the core.
//!
//! Cargo cannot order one crate's link after another's shared library. Linking to an empty library with
//! the same SONAME records the dependency just as well.

use std::env;
use std::process::Command;

fn main() {
    let stub = format!("{}/librecore-stub.so", env::var("OUT_DIR").expect("cargo sets OUT_DIR"));
    let compiler = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());
    let flags = ["-shared", "-x", "c", "/dev/null", "-Wl,-soname,librecore.so.0", "-o", &stub];
    let made = Command::new(&compiler).args(flags).status().is_ok_and(|status| status.success());
    assert!(made, "{compiler} could not link a shared library");
    for argument in ["-Wl,--no-as-needed", &stub, "-Wl,-rpath,$ORIGIN"] {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}

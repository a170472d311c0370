//! Gives the shared library its SONAME.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librecore.so.0");
}

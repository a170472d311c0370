//! Gives the shared library its SONAME, and keeps it loaded, since its threads and handlers outlive `dlclose`.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librecore.so.0,-z,nodelete");
    // Some dependencies have a C interface of their own, which is not ours to export.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
}

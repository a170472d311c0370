//! What C programs are built against: the header, the exported symbols and the status numbers.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// Spells the wrappers of `ffi/pointers.rs` as the raw pointers that they are.
fn with_raw_pointers(mut source: String) -> String {
    for (wrapper, pointer) in
        [(" In<", " *const "), ("<In<", "<*const "), (" Out<", " *mut "), (" Owned<", " *mut ")]
    {
        while let Some(start) = source.rfind(wrapper) {
            let end = start + source[start..].find('>').unwrap();
            source.remove(end);
            source.replace_range(start..start + wrapper.len(), pointer);
        }
    }
    source
}

fn generated_header() -> &'static str {
    static HEADER: LazyLock<String> = LazyLock::new(|| {
        let config = cbindgen::Config::from_file(Path::new(CRATE).join("cbindgen.toml")).unwrap();
        let mut builder = cbindgen::Builder::new().with_config(config);
        builder = builder.with_src(Path::new(CRATE).join("../common/src/status.rs"));
        for file in [
            "status.rs",
            "store.rs",
            "table.rs",
            "settings.rs",
            "args.rs",
            "call.rs",
            "gradients.rs",
            "checkpoint.rs",
            "frozen.rs",
            "hash.rs",
            "arrow.rs",
            "server.rs",
            "device.rs",
            "cache.rs",
            "copy.rs",
            "endpoint.rs",
            "connection.rs",
            "threads.rs",
            "trace.rs",
            "recstore.rs",
        ] {
            let source = fs::read_to_string(Path::new(CRATE).join("src/ffi").join(file)).unwrap();
            let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join(file);
            fs::write(&copy, with_raw_pointers(source)).unwrap();
            builder = builder.with_src(copy);
        }
        let mut header = Vec::new();
        builder.generate().unwrap().write(&mut header);
        String::from_utf8(header).unwrap().replace("RECORE_STATUS_", "RECORE_")
    });
    &HEADER
}

/// Runs a binutils program on the shared library, which cargo builds beside this test.
fn inspect(program: &str, flags: &[&str]) -> String {
    let library = env::current_exe().unwrap().with_file_name("librecore.so");
    let output = Command::new(program).args(flags).arg(library).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn header_is_current() {
    let path = Path::new(CRATE).join("../../include/recore.h");
    if env::var_os("RECORE_WRITE_HEADER").is_some() {
        fs::write(&path, generated_header()).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == generated_header(),
        "include/recore.h is stale: run `make header`"
    );
}

#[test]
fn pythons_declarations_match_the_header() {
    let output =
        Command::new(Path::new(CRATE).join("../../scripts/bindgen")).arg("--check").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn exported_symbols() {
    let symbols = inspect("nm", &["--dynamic", "--defined-only", "--no-sort", "--format=just-symbols"]);
    let mut symbols: Vec<_> = symbols.lines().collect();
    symbols.sort_unstable();
    let header = generated_header();
    for symbol in &symbols {
        assert!(
            symbol.starts_with("recore_") && header.contains(&format!("{symbol}(")),
            "{symbol} is not in the header"
        );
    }
    insta::assert_snapshot!(symbols.join("\n"));
}

#[test]
fn status_numbers() {
    let header = generated_header();
    let is_number = |line: &&str| {
        line.starts_with("RECORE_")
            || line.starts_with("#define RECORE_") && line.trim() != "#define RECORE_H"
    };
    insta::assert_snapshot!(header.lines().map(str::trim).filter(is_number).collect::<Vec<_>>().join("\n"));
}

#[test]
fn library_has_a_soname_and_needs_only_the_c_runtime() {
    let dynamic = inspect("readelf", &["--dynamic"]);
    assert!(dynamic.contains("[librecore.so.0]"));
    let runtime = ["[libc.", "[libm.", "[libgcc_s.", "[libpthread.", "[libdl.", "[ld-linux"];
    for needed in dynamic.lines().filter(|line| line.contains("(NEEDED)")) {
        assert!(runtime.iter().any(|library| needed.contains(library)), "{needed}");
    }
}

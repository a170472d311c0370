//! Reading users' files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use recore_common::{Result, error, require};

/// The results of several thousand nodes.
const MAX_BYTES: u64 = 256 << 20;

/// Parses a file of text. Errors name it.
pub fn load<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let load = || {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        let len = read.map_err(|cause| error!(Disk, "{cause}"))?;
        require!(len as u64 <= MAX_BYTES, "it is over {} MiB", MAX_BYTES >> 20);
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| error!(InvalidArgument, "it must be text in UTF-8"))?;
        // Files that were joined may each have brought a byte order mark.
        parse(&text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n"))
    };
    load().map_err(|cause| cause.within(&path.display().to_string()))
}

//! Opens a file that may be gzipped.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Result, ensure};
use flate2::bufread::MultiGzDecoder;

/// The file's text. Its first bytes, and not its name, tell whether it is gzipped.
pub fn decompressed<'a>(file: impl Read + 'a) -> Result<impl BufRead + 'a> {
    let (mut start, mut text) = peek(file)?;
    if start.starts_with(b"\x1f\x8b") {
        (start, text) = peek(Gzip(MultiGzDecoder::new(text)))?;
    }
    // Its files would otherwise be read as one, each without its first line.
    let is_tar = start.ends_with(b"ustar") && start.contains(&0);
    ensure!(!is_tar, "it is a tar archive; unpack it, and name its traces");
    Ok(text)
}

/// The first bytes, as far as a tar archive's mark, and a reader that still has them. A pipe cannot seek.
fn peek<'a>(mut file: impl Read + 'a) -> io::Result<(Vec<u8>, Box<dyn BufRead + 'a>)> {
    let mut start = Vec::new();
    file.by_ref().take(262).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(BufReader::with_capacity(1 << 16, io::Cursor::new(start).chain(file)))))
}

/// Says in its errors that they are gzip's.
struct Gzip<R>(MultiGzDecoder<R>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|cause| {
            io::Error::new(cause.kind(), format!("its gzip data is damaged or cut short ({cause})"))
        })
    }
}

//! What `torch.save` writes. Only PyTorch can read it, so the Python beside this command converts it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// How its older format, which is a pickle, starts.
pub const PICKLE_MARK: &[u8] = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19";

/// Writes its arrays to an .npz file.
pub fn convert(from: &Path, to: &Path) -> Result<()> {
    let beside = std::env::current_exe().map(|it| it.with_file_name("python3")).ok().filter(|it| it.exists());
    let mut python = Command::new(beside.unwrap_or(PathBuf::from("python3")));
    let ran = python.args(["-c", include_str!("pytorch.py")]).args([from, to]).stdin(Stdio::null()).output();
    let ran = ran.context("it is PyTorch's, and reading that needs Python with PyTorch")?;
    let said = String::from_utf8_lossy(&ran.stderr);
    ensure!(ran.status.success(), "{}", said.lines().last().unwrap_or("Python failed to read it"));
    Ok(())
}

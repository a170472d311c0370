//! From an import's arguments to files on this machine that it can read in place.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use recore_engine::is_url;
use recore_s3::Location;
use tempfile::{NamedTempFile, TempPath};

use crate::formats::{self, Header, pytorch};
use crate::terminal::{progress, spinner};

/// A data set is not nested deeper, and a loop of links would be.
const MAX_DEPTH: usize = 16;

pub struct Input {
    /// As the user knows it.
    pub name: String,
    pub path: PathBuf,
    /// If `path` is a download or a conversion.
    _temporary: Option<TempPath>,
}

impl Input {
    pub fn size(&self) -> u64 {
        fs::metadata(&self.path).map_or(0, |it| it.len())
    }

    pub fn cannot_import(&self) -> String {
        format!("cannot import {}", self.name)
    }

    /// The columns that a data set keeps in the names of its directories, as in `day=7/`.
    pub fn partitions(&self) -> impl Iterator<Item = &str> {
        self.name.rsplit('/').skip(1).map_while(|name| Some(name.split_once('=')?.0))
    }

    fn temporary(name: String, fill: impl FnOnce(&mut File, &Path) -> Result<()>) -> Result<Self> {
        let made = NamedTempFile::with_prefix("recore-").context("cannot make a temporary file; set TMPDIR");
        let (mut file, path) = made?.into_parts();
        fill(&mut file, &path)?;
        Ok(Self { name, path: path.to_path_buf(), _temporary: Some(path) })
    }

    fn converted(self) -> Result<Self> {
        let convert = || {
            let (_, Header::PyTorch) = formats::open(&self.path)? else { return Ok(None) };
            let _spinner = spinner("converting");
            Self::temporary(self.name.clone(), |_, to| pytorch::convert(&self.path, to)).map(Some)
        };
        Ok(convert().with_context(|| self.cannot_import())?.unwrap_or(self))
    }
}

/// A directory, or a prefix in S3, stands for the data set in it.
pub fn resolve(arguments: &[PathBuf]) -> Result<Vec<Input>> {
    let mut inputs = Vec::new();
    for argument in arguments {
        match argument.to_str().filter(|_| is_url(argument)) {
            Some(url) => inputs.extend(download(&Location::parse(url)?)?),
            None => {
                let mut paths = Vec::new();
                if argument.is_dir() {
                    walk(argument, Path::new(""), &mut paths)
                        .with_context(|| format!("cannot import {}", argument.display()))?;
                }
                paths.sort();
                paths.extend(paths.is_empty().then(|| argument.clone()));
                inputs.extend(paths.into_iter().map(|path| Input {
                    name: path.display().to_string(),
                    path,
                    _temporary: None,
                }));
            }
        }
    }
    inputs.into_iter().map(Input::converted).collect()
}

/// Spark, Hive and PyArrow keep their own files and unfinished parts under names that start with these.
fn is_hidden(name: &str) -> bool {
    name.starts_with(['_', '.'])
}

/// Hive's parts have no extension.
fn is_part(key: &str) -> bool {
    let extension =
        key.rsplit('/').next().and_then(|name| name.rsplit_once('.')).map(|it| it.1.to_lowercase());
    !key.split('/').any(is_hidden)
        && matches!(extension.as_deref(), None | Some("parquet" | "parq" | "pq" | "arrow" | "feather"))
}

/// A table format keeps parts that it has replaced, and only its log tells which.
fn check_is_plain(key: &str) -> Result<()> {
    let is_log = |name: &str| matches!(name, "_delta_log" | ".hoodie") || name.ends_with(".metadata.json");
    ensure!(
        !key.split('/').any(is_log),
        "it is a Delta Lake, Hudi or Iceberg table, whose files also hold old rows; write it as plain Parquet first"
    );
    Ok(())
}

fn walk(root: &Path, below: &Path, paths: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(below.components().count() <= MAX_DEPTH, "it is nested over {MAX_DEPTH} deep");
    for entry in fs::read_dir(root.join(below))? {
        let name = entry?.file_name();
        let (key, path) = (below.join(&name), root.join(below).join(&name));
        check_is_plain(&name.to_string_lossy())?;
        if path.is_dir() && !is_hidden(&name.to_string_lossy()) {
            walk(root, &key, paths)?;
        } else if is_part(&key.to_string_lossy()) {
            paths.push(path);
        }
    }
    Ok(())
}

fn download(place: &Location) -> Result<Vec<Input>> {
    let objects = match place.size()?.filter(|&size| size > 0) {
        Some(size) => vec![(place.clone(), size)],
        None => {
            let listed = place.list()?;
            let checked = listed.iter().try_for_each(|it| check_is_plain(&it.1));
            checked.with_context(|| format!("cannot import {}", place.url()))?;
            // Empty objects mark folders.
            listed.into_iter().filter(|it| is_part(&it.1) && it.2 > 0).map(|it| (it.0, it.2)).collect()
        }
    };
    ensure!(
        !objects.is_empty(),
        "there is no file at {}, and no .parquet or .arrow file below it",
        place.url()
    );
    let bar = progress("downloading", objects.iter().map(|it| it.1).sum());
    let download = |(object, _): &(Location, u64)| {
        Input::temporary(object.url(), |file, path| {
            recore_s3::download(object, |bytes| {
                bar.inc(bytes.len() as u64);
                file.write_all(bytes).with_context(|| format!("cannot write {}; set TMPDIR", path.display()))
            })
        })
    };
    objects.iter().map(download).collect()
}

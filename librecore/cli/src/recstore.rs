//! What `recore serve` needs in order to stand in for RecStore's server.

use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;

use anyhow::Context;
use recore_common::{Error, Result, error};
use recore_recstore::RowFile;

use crate::source::{RowReader, open_matrix};
use crate::terminal::warn;

/// The flags of RecStore's server that are options of ours.
const USED: [&str; 4] = ["config_path", "brpc_config_path", "brpc_server_port", "local_shard_id"];

/// Its others, each with whether it takes a value, and what stands in for it.
const UNUSED: [(&str, bool, &str); 11] = [
    ("perf_report_path", true, "give --metrics, or set RECORE_TRACE"),
    ("brpc_server_num_threads", true, "each connection has a thread"),
    ("logtostderr", false, LOGGING),
    ("alsologtostderr", false, LOGGING),
    ("colorlogtostderr", false, LOGGING),
    ("stderrthreshold", true, LOGGING),
    ("minloglevel", true, LOGGING),
    ("log_dir", true, LOGGING),
    ("logging", true, LOGGING),
    ("vmodule", true, LOGGING),
    ("v", true, LOGGING),
];
const LOGGING: &str = "RECORE_LOG sets what is logged, on standard error";

/// RecStore's flags may have one dash or two. For clap, this gives them two, and leaves out those that have no use.
pub fn respell(arguments: Vec<OsString>) -> Vec<OsString> {
    let (mut arguments, mut respelled) = (arguments.into_iter(), Vec::new());
    while let Some(argument) = arguments.next() {
        let text = argument.to_string_lossy().into_owned();
        let flag = text.strip_prefix("--").or(text.strip_prefix('-')).unwrap_or_default();
        let name = flag.split_once('=').map_or(flag, |(name, _)| name);
        if let Some((_, takes_value, instead)) = UNUSED.iter().find(|it| it.0 == name) {
            warn(format!("--{name} is not used: {instead}"));
            if *takes_value && name == flag {
                arguments.next();
            }
        } else if USED.contains(&name) && !text.starts_with("--") {
            respelled.push([OsString::from("-"), argument].into_iter().collect());
        } else {
            respelled.push(argument);
        }
    }
    respelled
}

fn invalid(cause: anyhow::Error) -> Error {
    error!(InvalidArgument, "{cause:#}")
}

pub fn open_rows(path: &Path) -> Result<Box<dyn RowFile>> {
    let reader = open_matrix(path).with_context(|| format!("cannot import {}", path.display()));
    Ok(Box::new(reader.map_err(invalid)?))
}

impl RowFile for RowReader {
    fn shape(&self) -> (u64, usize) {
        (self.shape.0, self.shape.1 as usize)
    }

    fn read(&self, rows: Range<u64>) -> Result<(Vec<u64>, Vec<f32>)> {
        RowReader::read(self, rows).map_err(invalid)
    }
}

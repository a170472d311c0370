//! How a store is opened.

use std::{env, thread};

use recore_engine::{Engine, Error, Kernels, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::registry;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    pub name: Option<String>,
    threads: Option<usize>,
    /// Bytes, or text such as "8GiB".
    memory: Option<Value>,
}

impl Options {
    pub fn engine(&self) -> Result<Engine> {
        let threads = self.threads.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from));
        let kernels = match env::var("RECORE_KERNELS") {
            Ok(name) if !name.is_empty() => Kernels::named(&name)
                .map_err(|cause| Error::InvalidArgument(format!("RECORE_KERNELS: {cause}")))?,
            _ => Kernels::best(),
        };
        Ok(Engine::new(registry::workers(threads)?, self.memory.as_ref().map(bytes).transpose()?, kernels))
    }
}

fn bytes(size: &Value) -> Result<u64> {
    let bytes = size.as_u64().or_else(|| parse_size::parse_size(size.as_str()?.trim()).ok());
    bytes.filter(|&bytes| bytes > 0).ok_or_else(|| {
        Error::InvalidArgument(format!(
            "memory must be a positive whole number of bytes, or a size like \"8GiB\"; got {size}"
        ))
    })
}

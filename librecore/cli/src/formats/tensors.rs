//! The named arrays of a safetensors or an .npz file.

use std::collections::HashMap;

use anyhow::{Result, anyhow, bail};

use super::array::Array;

const LISTED_NAMES: usize = 100;

#[derive(Default)]
pub struct Tensors {
    /// In the file's order. One that cannot be read is an error only if it is used.
    pub(super) all: Vec<Tensor>,
    pub metadata: HashMap<String, String>,
}

pub(super) struct Tensor {
    pub name: String,
    pub array: Result<Array, String>,
}

impl Tensors {
    pub fn names(&self) -> Vec<String> {
        self.all.iter().map(|it| it.name.clone()).collect()
    }

    /// Those that can be read.
    pub fn arrays(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.all.iter().filter_map(|it| Some((it.name.as_str(), it.array.as_ref().ok()?)))
    }

    /// The names and shapes, for an error. Matrices come first, since a long list is cut.
    pub fn describe(&self) -> String {
        let mut all =
            Vec::from_iter(self.all.iter().map(|it| (&it.name, it.array.as_ref().ok().map(|it| &it.shape))));
        all.sort_by_key(|&(name, shape)| (shape.is_none_or(|it| it.len() != 2), name));
        let describe = |&(name, shape): &(_, Option<_>)| {
            shape.map_or(format!("{name:?}"), |it| format!("{name:?} {it:?}"))
        };
        let listed = all.iter().take(LISTED_NAMES).map(describe).collect::<Vec<_>>().join(", ");
        match all.len() {
            0 => "no tensors".into(),
            1..=LISTED_NAMES => listed,
            count => format!("{listed} and {} more", count - LISTED_NAMES),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.all.iter().any(|it| it.name == name)
    }

    pub fn array(&self, name: &str) -> Result<Array> {
        let Some(tensor) = self.all.iter().find(|it| it.name == name) else {
            bail!("it has no tensor {name:?}; it has {}", self.describe())
        };
        tensor.array.clone().map_err(|fault| anyhow!("tensor {name:?} cannot be read: {fault}"))
    }
}

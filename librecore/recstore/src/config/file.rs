//! Reading `recstore_config.json`. Fields that RecStore does not know are ignored, as there.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use recore_common::{Result, error, require};
use recore_engine::PARTITIONS;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const FILE_NAME: &str = "recstore_config.json";
const MAX_BYTES: u64 = 4 << 20;
pub const DEFAULT_HOST: &str = "127.0.0.1";
pub const DEFAULT_PORT: u16 = 15000;

/// The file that RecStore's clients would use.
pub fn find() -> Result<Option<PathBuf>> {
    if let Some(path) = env::var_os("RECSTORE_CONFIG").filter(|path| !path.is_empty()) {
        return Ok(Some(path.into()));
    }
    let here = env::current_dir().map_err(|cause| error!(Disk, "cannot look for {FILE_NAME}: {cause}"))?;
    // A link that leads nowhere must be an error, not a reason to keep the rows elsewhere.
    Ok(here.ancestors().map(|it| it.join(FILE_NAME)).find(|path| path.symlink_metadata().is_ok()))
}

/// Errors name the file.
pub fn read<T>(path: &Path, interpret: impl FnOnce(&Value) -> Result<T>) -> Result<T> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    let config = read.map_err(|cause| error!(Disk, "{cause}")).and_then(|_| interpret(&parse(&bytes)?));
    config.map_err(|cause| cause.within(&format!("cannot use {}", path.display())))
}

fn parse(bytes: &[u8]) -> Result<Value> {
    require!(bytes.len() as u64 <= MAX_BYTES, "it has over {MAX_BYTES} bytes");
    require!(!bytes.contains(&0), "it is not UTF-8; save it so");
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|cause| error!(InvalidArgument, "it is not JSON: {cause}"))
}

pub fn address(host: &str, port: u16) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

#[derive(Deserialize)]
struct Server {
    host: String,
    port: u16,
    shard: Option<usize>,
}

pub struct Section<'a>(pub &'a Map<String, Value>);

impl<'a> Section<'a> {
    pub fn of(parent: Option<&'a Value>, name: &str) -> Result<Self> {
        let fields = parent.and_then(Value::as_object);
        fields.map(Self).ok_or_else(|| error!(InvalidArgument, "it needs an object named {name}"))
    }

    /// The field under its name or an alias. If it is there twice, the values must be the same.
    pub fn get<T: DeserializeOwned + PartialEq>(&self, names: &[&str]) -> Result<Option<T>> {
        self.get_as(names, |value| value)
    }

    fn get_as<T: DeserializeOwned + PartialEq>(
        &self,
        names: &[&str],
        normalize: impl Fn(T) -> T,
    ) -> Result<Option<T>> {
        let parse = |name: &&str| {
            let value = self.0.get(*name).filter(|value| !value.is_null())?;
            // Python writes 1e6 as 1000000.0.
            let whole = value.as_f64().filter(|number| value.is_f64() && (*number as u64) as f64 == *number);
            let value = whole.map_or_else(|| value.clone(), |number| (number as u64).into());
            let parsed =
                T::deserialize(value).map_err(|cause| error!(InvalidArgument, "bad {name}: {cause}"));
            Some(parsed.map(&normalize))
        };
        let mut values = names.iter().filter_map(parse).collect::<Result<Vec<T>>>()?;
        values.dedup();
        require!(values.len() < 2, "{} differ; give only one", names.join(" and "));
        Ok(values.pop())
    }

    /// In capitals. `choices` are pairs of a word and its alias.
    pub fn choice(&self, names: &[&str], choices: &[(&str, &str)]) -> Result<Option<String>> {
        let normalize = |word: String| {
            let is_it =
                |(name, alias): &&(&str, &str)| [name, alias].iter().any(|it| it.eq_ignore_ascii_case(&word));
            choices.iter().find(is_it).map_or(word.clone(), |(name, _)| name.to_string())
        };
        let word = self.get_as(names, normalize)?;
        let known: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
        require!(
            word.as_deref().is_none_or(|word| known.contains(&word)),
            "{} must be one of {}, not {:?}",
            names[0],
            known.join(", "),
            word.unwrap_or_default()
        );
        Ok(word)
    }

    pub fn word(&self, names: &[&str], words: &[&str]) -> Result<Option<String>> {
        self.choice(names, &words.iter().map(|&word| (word, word)).collect::<Vec<_>>())
    }

    /// Each shard's, in order.
    pub fn addresses(&self) -> Result<Vec<String>> {
        let count = self.get(&["num_shards"])?.unwrap_or(1);
        require!((1..=PARTITIONS).contains(&count), "num_shards must be from 1 to {PARTITIONS}, not {count}");
        let servers = self.0.get("servers").map(Vec::<Server>::deserialize).transpose();
        let mut servers =
            servers.map_err(|cause| error!(InvalidArgument, "bad servers: {cause}"))?.unwrap_or_default();
        servers.sort_by_key(|server| server.shard);
        if count == 1 {
            servers.push(Server { host: DEFAULT_HOST.into(), port: DEFAULT_PORT, shard: None });
            servers.truncate(1);
        } else {
            require!(
                servers.iter().map(|server| server.shard).eq((0..count).map(Some)),
                "servers must have one entry for each shard from 0 to {}",
                count - 1
            );
        }
        Ok(servers.iter().map(|server| address(&server.host, server.port)).collect())
    }
}

//! `recstore_config.json`, as servers to start.

use std::path::Path;

use recore_common::{Result, error, require};
use serde_json::Value;

use super::file::{self, Section};
use super::ps_type::PsType;

/// The budget of a store that is to be on SSD, if the file gives none.
const DEFAULT_MEMORY: u64 = 1 << 30;

/// The servers that a file asks for.
pub struct Config {
    /// In order of their numbers.
    pub shards: Vec<Shard>,
    /// For each shard's calls.
    pub threads: usize,
    /// Each shard's budget.
    pub memory: Option<u64>,
    /// Whether the index of cold rows is on disk.
    pub is_index_on_ssd: bool,
    /// For each setting that has no meaning here, a line that says what is used.
    pub notes: Vec<String>,
}

/// One of them.
pub struct Shard {
    /// "HOST:PORT".
    pub address: String,
    /// Its directory.
    pub path: Option<String>,
}

impl Shard {
    /// As the file gives it.
    pub fn host(&self) -> &str {
        self.address.rsplit_once(':').map_or("", |(host, _)| host)
    }
}

impl Config {
    /// Errors name the file.
    pub fn read(path: &Path) -> Result<Self> {
        file::read(path, Self::parse)
    }

    fn parse(file: &Value) -> Result<Self> {
        let server = Section::of(file.get("cache_ps"), "cache_ps")?;
        let store = Section::of(server.0.get("base_kv_config"), "cache_ps.base_kv_config")?;
        require!(
            !server.0.contains_key("optimizer"),
            "cache_ps.optimizer is not read; remove it, and give --optimizer"
        );
        let ps_type = PsType::of(file)?;
        require!(
            ps_type != PsType::HierKv,
            "with ps_type HIERKV, clients keep their own rows, and use no server"
        );
        let threads = server.get(&["num_threads"])?.filter(|&threads| threads > 0);
        let threads =
            threads.ok_or_else(|| error!(InvalidArgument, "it needs num_threads, of at least 1"))?;

        let medium = store.word(&["value_type", "value_medium"], &["DRAM", "SSD", "HYBRID"])?;
        let medium =
            medium.ok_or_else(|| error!(InvalidArgument, "it needs value_type: DRAM, SSD or HYBRID"))?;
        let index = store.word(&["index_type", "index_medium"], &["DRAM", "SSD"])?;
        let (path, dram) =
            (store.get::<String>(&["path", "DATA_DIR"])?, store.get::<u64>(&["shmcapacity", "DRAM_SIZE"])?);
        require!(path.as_deref() != Some(""), "path is empty");
        let is_index_on_ssd = index.as_deref() == Some("SSD");
        let is_tiered = medium != "DRAM" || is_index_on_ssd;
        require!(path.is_some() || !is_tiered, "rows or an index on SSD need a path");
        require!(dram != Some(0) || !is_tiered, "shmcapacity must not be zero");
        require!(medium != "HYBRID" || dram.is_some(), "HYBRID needs shmcapacity");
        let memory = is_tiered.then(|| dram.unwrap_or(DEFAULT_MEMORY));
        let mut notes = notes(&store, memory, &medium)?;
        if matches!(ps_type, PsType::Rdma | PsType::LocalShm) {
            let name = ps_type.name().to_string_lossy();
            notes.push(format!("RecStore's own {name} clients cannot connect: recore's operators use gRPC"));
        }
        Ok(Self { shards: shards(&server, path)?, threads, memory, is_index_on_ssd, notes })
    }
}

fn shards(section: &Section, path: Option<String>) -> Result<Vec<Shard>> {
    let addresses = section.addresses()?;
    let is_one = addresses.len() == 1;
    let shard = |(number, address)| Shard {
        address,
        path: path.as_ref().map(|path| if is_one { path.clone() } else { format!("{path}_{number}") }),
    };
    Ok(addresses.into_iter().enumerate().map(shard).collect())
}

fn notes(store: &Section, memory: Option<u64>, medium: &str) -> Result<Vec<String>> {
    let allocators = [("PersistLoopShmMalloc", "PERSIST_LOOP_SLAB"), ("R2ShmMalloc", "R2_SLAB")];
    let number = |names: &[&str]| store.get::<u64>(names).map(|it| it.map(|number| number.to_string()));
    let text = |name: &str| store.get::<String>(&[name]);
    let unbounded = if memory.is_none() { number(&["shmcapacity", "DRAM_SIZE"])? } else { None };
    let unused = [
        (
            "value_size",
            number(&["value_size", "VALUE_SIZE_BYTES"])?,
            "each row has the width that it was written with",
        ),
        ("capacity", number(&["capacity", "ENTRY_CAPACITY"])?, "the store grows as keys come"),
        ("shmcapacity", unbounded, "all rows are in memory, with no limit"),
        ("ssdcapacity", number(&["ssdcapacity", "SSD_SIZE"])?, "the files grow as rows come"),
        ("cache_policy", text("cache_policy")?, "the most used rows stay in memory"),
        (
            "value_memory_management",
            store.choice(&["value_memory_management", "allocator_type"], &allocators)?,
            "rows lie in recore's own columns",
        ),
        (
            "io_backend_type",
            store.word(&["io_backend_type"], &["IOURING", "SPDK"])?.filter(|it| it == "SPDK"),
            "io_uring is used; --io nvme has it send NVMe commands",
        ),
        ("queue_cnt", number(&["queue_cnt", "IO_QUEUE_COUNT"])?, "recore sizes its own queues"),
        ("mode", text("mode")?, "there is one engine"),
        ("value_placement", text("value_placement")?, "there is one engine"),
        ("engine_type", text("engine_type")?, "there is one engine"),
    ];
    let tier = memory
        .filter(|_| medium != "HYBRID")
        .map(|bytes| format!("up to {bytes} bytes of each shard stay in memory, and the rest are on SSD"));
    let note = |(name, value, instead): (&str, Option<String>, &str)| {
        Some(format!("{name} {} is not used: {instead}", value?))
    };
    Ok(tier.into_iter().chain(unused.into_iter().filter_map(note)).collect())
}

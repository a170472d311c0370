//! What the kernel says of the machine and of this process.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use recore_common::{Result, cgroup, error};
use recore_copy::gpu::{Device, VENDORS};
use recore_engine::AlignedBuffer;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// A thread's CPU, and the one that touches its memory first.
#[derive(Clone, Copy)]
pub struct Affinity {
    pub cpu: usize,
    pub first_touch: usize,
}

/// Empty if the kernel has no such file.
pub fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// As in "cuda:0". A vendor with no GPU keeps its first, whose cases then say why.
pub fn gpus() -> impl Iterator<Item = String> {
    VENDORS.into_iter().flat_map(|vendor| {
        (0..Device::count(vendor).unwrap_or(0).max(1)).map(move |ordinal| format!("{vendor}:{ordinal}"))
    })
}

/// The numbers in a list such as "0-3,8".
fn numbers(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten().collect()
}

/// Those that this thread may run on.
pub fn cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

/// Each NUMA node, with those of its CPUs that this thread may run on. A kernel without NUMA has node 0.
pub fn nodes() -> BTreeMap<usize, Vec<usize>> {
    let allowed = cpus();
    let with_cpus = |node| {
        let own = numbers(&read(&format!("/sys/devices/system/node/node{node}/cpulist")));
        (node, own.into_iter().filter(|cpu| allowed.contains(cpu)).collect())
    };
    let found = numbers(&read("/sys/devices/system/node/has_memory"));
    if found.is_empty() { [(0, allowed)].into() } else { found.into_iter().map(with_cpus).collect() }
}

/// Keeps this thread to one CPU.
pub fn pin(cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only)
        .map_err(|cause| error!(Unavailable, "the system refuses to keep a thread on CPU {cpu}: {cause}"))
}

/// A size that these CPUs' caches hold little of: by STREAM's rule, four times those of the last level.
pub fn beyond_caches(cpus: &[usize]) -> usize {
    let last_cache = |cpu| {
        (0..8).rev().find_map(|index| {
            let file = |name| read(&format!("/sys/devices/system/cpu/cpu{cpu}/cache/index{index}/{name}"));
            Some((file("size").strip_suffix('K')?.parse::<usize>().ok()? << 10, file("shared_cpu_list")))
        })
    };
    let caches: BTreeSet<_> = cpus.iter().filter_map(last_cache).collect();
    (4 * caches.iter().map(|cache| cache.0).sum::<usize>()).max(256 << 20)
}

/// What the machine has free, or what the job's or the container's limit leaves if that is less.
pub fn spare_bytes() -> u64 {
    let free = recore_common::proc_field("/proc/meminfo", "MemAvailable:")
        .and_then(|kib| Some(kib.parse::<u64>().ok()? << 10));
    free.unwrap_or(u64::MAX).min(cgroup::memory().spare)
}

/// The kernel would grant any size, and kill a process once too much of it was touched.
pub fn check_memory(bytes: u64, flags: &str) -> Result<()> {
    match spare_bytes() {
        spare if bytes <= spare => Ok(()),
        spare => Err(error!(
            OutOfMemory,
            "it needs {} MiB of memory, and {} MiB are free; lower {flags}",
            bytes >> 20,
            spare >> 20
        )),
    }
}

/// Memory whose pages exist, near the calling thread's CPU.
pub fn touched(bytes: usize) -> Result<AlignedBuffer> {
    let mut buffer = AlignedBuffer::new(bytes)?;
    buffer.bytes().fill(1);
    Ok(buffer)
}

#[test]
fn lists_have_ranges_and_single_numbers() {
    assert_eq!(numbers("0-2,8,10-11"), [0, 1, 2, 8, 10, 11]);
    assert!(numbers("").is_empty());
}

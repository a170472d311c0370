//! What the machine, the cgroup and the resource limits leave this process.

use recore_common::{cgroup, cores};
use rustix::process::{Resource, getrlimit};

use super::check::{Check, size};
use crate::system;

/// A store keeps a quarter of the soft limit for its segments.
const SOFT_FILES: u64 = 1024;
/// A server raises its soft limit to the hard one, and has a descriptor or two for each connection.
const HARD_FILES: u64 = 4096;

/// `needed` is the memory that the store is meant to have.
pub fn limit_checks(needed: u64) -> Vec<Check> {
    let file_size = "ulimit -f unlimited, or LimitFSIZE=infinity under systemd";
    let address_space =
        "ulimit -v unlimited, or LimitAS=infinity under systemd; a cgroup limits memory better";
    vec![
        memory(needed),
        cpu_quota(cores(), system::cpus().len()),
        open_files(),
        unlimited("file_size", Resource::Fsize, "so a save that writes a larger file fails", file_size),
        unlimited("address_space", Resource::As, "which counts mapped files and unused pages", address_space),
    ]
}

fn memory(needed: u64) -> Check {
    let (spare, group) = (system::spare_bytes(), cgroup::memory());
    let (place, remedy) = match group.spare == spare {
        true => (
            format!("under a cgroup's limit of {}", size(group.limit)),
            "raise the limit of the container, the pod or the job",
        ),
        false => ("on the machine".into(), "free some, or use a larger machine"),
    };
    let detail = format!("{} are free {place}, for a store of {}", size(spare), size(needed));
    let remedy = format!("{remedy}; or give the store a path and a smaller budget");
    Check::of("memory", spare >= needed, detail, remedy)
}

/// `granted` is the lesser of the quota and the CPUs.
fn cpu_quota(granted: usize, cpus: usize) -> Check {
    if granted >= cpus {
        return Check::good("cpu_quota", format!("none below its {cpus} CPUs"));
    }
    Check::bad(
        "cpu_quota",
        format!(
            "the time of {granted} of its {cpus} CPUs, so all its threads stop whenever they have used that up"
        ),
        "remove the container's CPU limit, or give it whole CPUs: docker run --cpuset-cpus, or Kubernetes's static \
         CPU manager",
    )
}

fn open_files() -> Check {
    let limit = getrlimit(Resource::Nofile);
    let [soft, hard] = [limit.current, limit.maximum].map(|it| it.unwrap_or(u64::MAX));
    let remedy = "ulimit -n 65536, docker run --ulimit nofile=65536, or LimitNOFILE=65536 under systemd";
    let detail = format!("{soft}, which can be raised to {hard}");
    Check::of("open_files", soft >= SOFT_FILES && hard >= HARD_FILES, detail, remedy)
}

fn unlimited(name: &str, resource: Resource, harm: &str, remedy: &str) -> Check {
    match getrlimit(resource).current {
        None => Check::good(name, "no limit"),
        Some(bytes) => Check::bad(name, format!("{}, {harm}", size(bytes)), remedy),
    }
}

#[test]
fn a_quota_hurts_only_below_the_cpus() {
    assert!(!cpu_quota(8, 8).hurts);
    let check = cpu_quota(2, 64);
    assert!(check.hurts && check.detail.contains("2 of its 64 CPUs"));
}

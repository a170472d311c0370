//! The memory that this process's control groups allow. A limit may be set at any level above its own group.

use std::fs::read_to_string;
use std::path::Path;

/// Where one version of the kernel's interface has each figure.
struct Version {
    /// In /proc/self/cgroup, and as a directory under the root.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// In `memory.stat`: the page cache, which counts as used but is given back on demand.
    cache: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
    Version {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
];

/// In bytes. Both are huge if there is no limit.
#[derive(Debug, PartialEq)]
pub struct Memory {
    /// The tightest limit.
    pub limit: u64,
    /// The least that any limit has left.
    pub spare: u64,
}

/// As it is now.
pub fn memory() -> Memory {
    memory_of(&read_to_string("/proc/self/cgroup").unwrap_or_default(), Path::new("/sys/fs/cgroup"))
}

fn memory_of(memberships: &str, root: &Path) -> Memory {
    let mut memory = Memory { limit: u64::MAX, spare: u64::MAX };
    for version in &VERSIONS {
        // A container may have its own group mounted as the root, where the levels below do not exist.
        for level in version.group(memberships).into_iter().flat_map(Path::ancestors) {
            if let Some((limit, used)) = version.read(&root.join(version.controller).join(level)) {
                memory.limit = memory.limit.min(limit);
                memory.spare = memory.spare.min(limit.saturating_sub(used));
            }
        }
    }
    memory
}

impl Version {
    /// Relative to the root, from lines such as "4:memory:/a/b" and "0::/a/b".
    fn group<'a>(&self, memberships: &'a str) -> Option<&'a Path> {
        let mut groups = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        let own = groups.find(|(controllers, _)| controllers.split(',').any(|it| it == self.controller));
        own.map(|(_, path)| Path::new(path))
    }

    /// A group's limit, if it has one, and what it cannot give back.
    fn read(&self, group: &Path) -> Option<(u64, u64)> {
        let number = |name| read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
        let limit = number(self.limit)?;
        let stats = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cache = stats.lines().filter_map(|line| {
            line.split_once(' ').filter(|(name, _)| self.cache.contains(name))?.1.parse::<u64>().ok()
        });
        Some((limit, number(self.usage).unwrap_or(0).saturating_sub(cache.sum())))
    }
}

#[test]
fn every_level_counts_and_the_page_cache_does_not() {
    let root = std::env::temp_dir().join(format!("recore-cgroups-{}", std::process::id()));
    for (file, text) in [
        ("slurm/memory.max", "2000\n"),
        ("slurm/memory.current", "1900\n"),
        ("slurm/memory.stat", "anon 1600\ninactive_file 200\nactive_file 100\n"),
        ("slurm/job/memory.max", "1000\n"),
        ("slurm/job/memory.current", "10\n"),
        ("slurm/job/step/memory.max", "max\n"),
        ("memory/memory.limit_in_bytes", "500\n"),
        ("memory/memory.usage_in_bytes", "300\n"),
        ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
    ] {
        std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        std::fs::write(root.join(file), text).unwrap();
    }
    let found = ["0::/slurm/job/step\n", "5:cpu:/slurm\n4:memory:/docker/1f\n0::/\n", "0::/other\n", ""]
        .map(|memberships| memory_of(memberships, &root));
    std::fs::remove_dir_all(root).unwrap();
    let expected = [(1000, 400), (500, 250), (u64::MAX, u64::MAX), (u64::MAX, u64::MAX)];
    assert_eq!(found, expected.map(|(limit, spare)| Memory { limit, spare }));
}

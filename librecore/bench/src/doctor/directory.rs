//! Whether a directory is a fit place for a store. Only files of the check's own are touched.

use std::io;
use std::path::Path;

use recore_common::{Error, Result, Status, error, random, require};
use recore_engine::{Disk, LocalDisk, Lock, OpenMode};

use super::check::{Check, size};
use crate::machine::DiskProbe;

const LEAST_FREE: u64 = 1 << 30;
/// Any SSD is several times faster, and a spinning disk or a throttled volume is not.
const LEAST_READS: f64 = 5000.0;
const LEAST_WRITE_RATE: f64 = 100e6;
/// A disk is slow only if it is in every one of so many tries.
const TRIES: usize = 3;

/// A directory that does not exist yet is judged by the one that it would be made in.
pub fn directory_checks(path: &Path) -> Result<Vec<Check>> {
    let whole = Path::new(".").join(path);
    let path = whole.ancestors().find(|it| it.exists()).unwrap_or(&whole);
    require!(path.is_dir(), "--path must name a directory, and {} is not one", path.display());
    let (disk, name) = (LocalDisk::new(path), format!("recore-doctor-{:016x}", random()));
    let mut space = space(disk.free_bytes(), disk.total_bytes());
    if path != whole {
        space.detail += &format!(" in {}, since the directory does not exist yet", path.display());
    }
    if let Err(cause) = disk.open(&name, OpenMode::Create) {
        let detail = format!("cannot create a file in {}: {cause}", path.display());
        return Ok(vec![
            space,
            Check::bad("disk_access", detail, "choose a directory that this user may write"),
        ]);
    }
    let locks = locks(&disk, &name);
    disk.remove(&name)
        .map_err(|cause| error!(Disk, "cannot remove {name} from {}: {cause}", path.display()))?;
    Ok(vec![space, locks, speed(path)])
}

/// Some network file systems report no size at all.
fn space(free: u64, total: u64) -> Check {
    if total == 0 || total == u64::MAX {
        return Check::good("disk_space", "the file system does not say");
    }
    let detail = format!("{} of {} are free", size(free), size(total));
    let remedy = "free some space, or use a larger disk: checkpoints and compaction write before they delete";
    Check::of("disk_space", free >= LEAST_FREE.max(total / 20), detail, remedy)
}

/// Locks keep a second writer out of a store, and its files in place for readers.
fn locks(disk: &LocalDisk, name: &str) -> Check {
    let excludes = || -> io::Result<bool> {
        let first = disk.lock(name, Lock::Exclusive)?;
        Ok(first.is_some() && disk.lock(name, Lock::Exclusive)?.is_none())
    };
    let remedy = "use a local file system, or mount it with locks: `flock` on Lustre, and no `nolock` on NFS";
    match excludes() {
        Ok(true) => Check::good("disk_locks", "a lock kept a second one out"),
        Ok(false) => {
            Check::bad("disk_locks", "a lock was granted twice, so two writers could share a store", remedy)
        }
        Err(cause) => Check::bad("disk_locks", format!("a lock failed: {cause}"), remedy),
    }
}

fn speed(path: &Path) -> Check {
    match best_of(|| DiskProbe::run(path)) {
        Ok(best) => {
            let (reads, megabytes) = (best.reads_a_second, best.written_a_second / 1e6);
            let detail = format!("{reads:.0} random reads a second, and writes of {megabytes:.0} MB/s");
            let remedy = "use a local SSD, or a volume with more IOPS: cold rows and checkpoints wait for it";
            Check::of("disk_speed", is_fast(&best), detail, remedy)
        }
        Err(cause @ Error { status: Status::Unavailable, .. }) => {
            Check::bad("disk_speed", cause, "use ext4 or XFS on a local SSD")
        }
        Err(cause) => {
            Check::bad("disk_speed", format!("not measured: {cause}"), "mend that, and check again")
        }
    }
}

fn is_fast(probe: &DiskProbe) -> bool {
    probe.reads_a_second >= LEAST_READS && probe.written_a_second >= LEAST_WRITE_RATE
}

fn best_of(mut probe: impl FnMut() -> Result<DiskProbe>) -> Result<DiskProbe> {
    let mut best = probe()?;
    for _ in 1..TRIES {
        if !is_fast(&best) {
            let next = probe()?;
            best.reads_a_second = best.reads_a_second.max(next.reads_a_second);
            best.written_a_second = best.written_a_second.max(next.written_a_second);
        }
    }
    Ok(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_nearly_full_by_its_share_or_by_its_bytes() {
        let hurts = |free: u64, total: u64| space(free << 20, total << 20).hurts;
        assert!(hurts(1000, 2000) && hurts(40_000, 1_000_000));
        assert!(!hurts(1100, 2000) && !hurts(60_000, 1_000_000) && !hurts(0, 0));
    }

    #[test]
    fn one_good_try_clears_a_disk() {
        let passes = |tries: [(f64, f64); TRIES]| {
            let probe =
                |(reads_a_second, written_a_second)| Ok(DiskProbe { reads_a_second, written_a_second });
            let mut tries = tries.into_iter().map(probe);
            is_fast(&best_of(|| tries.next().unwrap()).unwrap())
        };
        assert!(passes([(100.0, 1e9), (100.0, 1e6), (1e5, 1e6)]));
        assert!(!passes([(100.0, 1e9); TRIES]) && !passes([(1e5, 1e7); TRIES]));
    }
}

//! Whether this process can use each thing that makes recore faster. Where it can, a check tries the thing.

use recore_common::Result;
use recore_copy::gpu::{Device, VENDORS};
use recore_engine::{Kernels, Ring};
use recore_transfer::Endpoint;
use rustix::process::{Resource, getrlimit};

use super::Check;
use crate::system;

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
const CAP_IPC_LOCK: u32 = 14;
/// For the buffers of as many rings as a store keeps.
const RINGS_BYTES: u64 = 8 << 20;

/// All of them.
pub fn feature_checks() -> Result<Vec<Check>> {
    let rdma = rdma()?;
    let mut all = vec![kernels(), huge_pages()?, io_uring(), locked_memory(rdma[0].usable)];
    all.extend(rdma.into_iter().chain(VENDORS.into_iter().flat_map(gpus)));
    Ok(all)
}

fn kernels() -> Check {
    let (name, best) = ("kernels", Kernels::best().name());
    let all = Vec::from_iter(Kernels::available().into_iter().map(Kernels::name)).join(", ");
    match Kernels::chosen().map(Kernels::name) {
        Err(cause) => Check::bad(name, cause, "unset RECORE_KERNELS"),
        Ok(chosen) if chosen != best => {
            Check::bad(name, format!("{chosen}, in place of {best}"), "unset RECORE_KERNELS")
        }
        Ok("portable") => Check::bad(
            name,
            "only portable: the processor shows no AVX2",
            "in a virtual machine, pass the host's processor through, as QEMU's `-cpu host` does",
        ),
        Ok(chosen) => Check::good(name, format!("{chosen}, of {all}")),
    }
}

fn huge_pages() -> Result<Check> {
    let (name, modes) = ("huge_pages", system::read(HUGE_PAGES));
    let mode = modes.split(['[', ']']).nth(1);
    let _held = system::touched(8 << 20)?;
    let got_one =
        recore_common::proc_field("/proc/self/smaps_rollup", "AnonHugePages:").is_some_and(|kib| kib != "0");
    Ok(match mode {
        _ if got_one => Check::good(
            name,
            format!("the mode is {}, and an allocation got them", mode.unwrap_or("unknown")),
        ),
        None => Check::bad(name, "the kernel has none", "use a kernel with CONFIG_TRANSPARENT_HUGEPAGE"),
        Some("never") => {
            Check::bad(name, "the mode is never", format!("as root, echo madvise > {HUGE_PAGES}"))
        }
        Some(_)
            if recore_common::proc_field("/proc/self/status", "THP_enabled:").is_some_and(|it| it == "0") =>
        {
            Check::bad(
                name,
                "they are turned off for this process",
                "start it from a parent that does not set PR_SET_THP_DISABLE",
            )
        }
        Some(mode) => Check::bad(
            name,
            format!("the mode is {mode}, but an allocation got none"),
            "free some memory, and as root, echo 1 > /proc/sys/vm/compact_memory",
        ),
    })
}

fn io_uring() -> Check {
    let Err(cause) = Ring::new() else { return Check::good("io_uring", "a ring was made and entered") };
    let remedy = match &*system::read("/proc/sys/kernel/io_uring_disabled") {
        "1" | "2" => "as root, sysctl kernel.io_uring_disabled=0",
        _ => {
            "use Linux 5.6 or later; in a container, let the seccomp profile allow the three io_uring_* calls"
        }
    };
    Check::bad("io_uring", format!("{cause}, so threads read the cold rows"), remedy)
}

fn locked_memory(has_rdma: bool) -> Check {
    let name = "locked_memory";
    let remedy =
        "ulimit -l unlimited, docker run --ulimit memlock=-1, or LimitMEMLOCK=infinity under systemd";
    let capabilities = recore_common::proc_field("/proc/self/status", "CapEff:")
        .and_then(|it| u64::from_str_radix(&it, 16).ok());
    // The capability counts only outside user namespaces.
    let is_exempt = capabilities.is_some_and(|all| all >> CAP_IPC_LOCK & 1 == 1)
        && system::read("/proc/self/uid_map").ends_with(&u32::MAX.to_string());
    match getrlimit(Resource::Memlock).current {
        None => Check::good(name, "no limit"),
        Some(_) if is_exempt => Check::good(name, "no limit, with CAP_IPC_LOCK"),
        Some(bytes) if has_rdma => {
            Check::bad(name, format!("{} KiB, and RDMA locks every region", bytes >> 10), remedy)
        }
        Some(bytes @ ..RINGS_BYTES) => {
            Check::bad(name, format!("{} KiB, and io_uring's buffers take up to 8 MiB", bytes >> 10), remedy)
        }
        Some(bytes) => {
            Check::good(name, format!("{} KiB: enough for io_uring, though not for RDMA", bytes >> 10))
        }
    }
}

/// One for each active port, or else one that says why there is none.
fn rdma() -> Result<Vec<Check>> {
    let info = Endpoint::new(<_>::default())?.info();
    let Some(ports) = info["rdma"].as_array().filter(|ports| !ports.is_empty()) else {
        let remedy = "if there is an adapter, install rdma-core, load its driver and bring its link up; \
                      give a container /dev/infiniband";
        return Ok(vec![Check::absent(
            "rdma",
            info["no_rdma"].as_str().unwrap_or("no port is active"),
            remedy,
        )]);
    };
    let check = |port: &serde_json::Value| {
        let text = |field| port[field].as_str().unwrap_or_default();
        let name = format!("rdma:{}:{}", text("device"), port["port"]);
        Check::good(&name, format!("{} Gb/s, at {}", port["gigabits"], text("gid")))
    };
    Ok(ports.iter().map(check).collect())
}

/// One for each of a vendor's GPUs, or else one that says why there is none.
fn gpus(vendor: &str) -> Vec<Check> {
    let (tool, remedy) = match vendor {
        "cuda" => (
            "nvidia-smi",
            "if there is an NVIDIA GPU, install its driver, check CUDA_VISIBLE_DEVICES, \
             and give a container --gpus all",
        ),
        _ => (
            "rocminfo",
            "if there is an AMD GPU, install ROCm, check HIP_VISIBLE_DEVICES, \
             and give a container /dev/kfd and /dev/dri",
        ),
    };
    let check = |ordinal| {
        let name = format!("{vendor}:{ordinal}");
        match Device::open(&name) {
            Ok(_) => Check::good(&name, "it opened, and gave a stream"),
            Err(cause) => {
                Check::bad(&name, cause, format!("see whether {tool} shows it full, held or faulty"))
            }
        }
    };
    match Device::count(vendor) {
        Ok(0) => vec![Check::absent(vendor, "the driver found no GPU", remedy)],
        Ok(count) => (0..count).map(check).collect(),
        Err(cause) => vec![Check::absent(vendor, cause, remedy)],
    }
}

//! The copy engines, on batches of blocks that lie at random on both sides.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;
use std::{array, ptr};

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use recore_common::{Result, Workers};
use recore_copy::gpu::Device;
use recore_copy::{Copier, CopyRequest, Options, Stream};

use crate::case::{Case, Column, Unit, size_name};
use crate::plan::Plan;
use crate::system;
use crate::timing::{Latencies, bandwidth};

const BLOCKS: [usize; 5] = [64, 256, 1 << 10, 4 << 10, 256 << 10];

const CPU: &[Column] = &[("host_to_host", Unit::Bandwidth), ("memcpy", Unit::Bandwidth)];
const GPU: &[Column] = &[
    ("host_to_device", Unit::Bandwidth),
    ("device_to_host", Unit::Bandwidth),
    ("device_to_device", Unit::Bandwidth),
];

pub fn cases(plan: &Plan) -> Vec<Case<'_>> {
    let devices = ["cpu".into()].into_iter().chain(system::gpus());
    let case = |device: String, block| {
        let (name, columns) =
            (format!("copy/{device}/{}", size_name(block)), if device == "cpu" { CPU } else { GPU });
        Case::new(name, columns, move |_| measure(plan, &device, block))
    };
    devices.flat_map(|device: String| BLOCKS.map(|block| case(device.clone(), block))).collect()
}

/// Who copies, and the addresses of the two sides. With no engine, it is a loop of `memcpy`.
struct Route<'a> {
    engine: Option<&'a dyn Copier>,
    from: usize,
    to: usize,
}

fn measure(plan: &Plan, device: &str, block: usize) -> Result<Vec<f64>> {
    let options = Options { device: Some(device.into()), threads: Some(plan.threads()) };
    let engine = recore_copy::open(&options, |threads| Workers::new(threads).map(Arc::new))?;
    let bytes = plan.size.unwrap_or_else(|| system::beyond_caches(&system::cpus())).next_multiple_of(block);
    system::check_memory(2 * bytes as u64, "--size")?;
    let route = |from, to| Route { engine: Some(&*engine), from, to };
    let memory = system::touched(bytes)?;
    let host = memory.start() as usize;
    if device == "cpu" {
        let other = system::touched(bytes)?;
        let to = other.start() as usize;
        // SAFETY: the two buffers have that size, and nothing else refers to them.
        return unsafe {
            race(plan, [route(host, to), Route { engine: None, from: host, to }], bytes, block)
        };
    }
    let gpu = Device::open(device)?;
    let (first, second) = (gpu.allocate(bytes)?, gpu.allocate(bytes)?);
    let routes = [
        route(host, first.address()),
        route(first.address(), host),
        route(first.address(), second.address()),
    ];
    // SAFETY: likewise, and the allocations are on the engine's GPU.
    unsafe { race(plan, routes, bytes, block) }
}

/// Each route's median, in GB/s. They take turns, each time on fresh blocks.
///
/// # Safety
/// A route's sides are two ranges of `bytes` that nothing else uses, and that its copier can reach.
unsafe fn race<const N: usize>(
    plan: &Plan,
    routes: [Route; N],
    bytes: usize,
    block: usize,
) -> Result<Vec<f64>> {
    let (places, mut random) = (bytes / block, SmallRng::seed_from_u64(0));
    let (count, mut latencies) = (plan.batch.min(places), array::from_fn::<_, N, _>(|_| Latencies::new()));
    let (mut to, mut from, lengths) = (vec![0; count], vec![0; count], vec![block; count]);
    plan.repeat(1, || {
        routes.iter().zip(&mut latencies).try_for_each(|(route, latencies)| {
            // One place from each stretch, so that they differ. A set would leave the allocator work to do.
            for (list, side) in [(&mut to, route.to), (&mut from, route.from)] {
                let stretch = places / count;
                for (number, address) in list.iter_mut().enumerate() {
                    *address = side + (number * stretch + random.random_range(0..stretch)) * block;
                }
                list.shuffle(&mut random);
            }
            latencies.time(|| {
                let Some(engine) = route.engine else {
                    for ((&to, &from), &bytes) in to.iter().zip(&from).zip(&lengths) {
                        // SAFETY: the block lies within the two sides.
                        unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
                    }
                    return Ok(());
                };
                // SAFETY: no two blocks share a place, and the wait lasts until the work has ended.
                let work = unsafe { CopyRequest::copies(&to, &from, &lengths) }?;
                engine.submit(work, Stream::default())?.wait(Duration::MAX)
            })
        })
    })?;
    Ok(latencies.iter().map(|it| bandwidth(count * block, it.microseconds(0.5) / 1e6)).collect())
}

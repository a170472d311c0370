//! Matrix multiplication in float32 on each GPU.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use recore_common::{Result, Workers, bail};
use recore_copy::gpu::{Device, Matmul};
use recore_copy::{CopyRequest, Options, Stream};

use crate::case::{Case, Column, Unit};
use crate::plan::Plan;
use crate::system;
use crate::timing::Latencies;

/// Enough to keep the largest GPUs busy.
const SIDE: u16 = 4096;

const COLUMNS: &[Column] = &[("matmul", Unit::Flops)];

pub fn cases(plan: &Plan) -> Vec<Case<'_>> {
    let case =
        |gpu: String| Case::new(format!("compute/{gpu}"), COLUMNS, move |_| Ok(vec![measure(plan, &gpu)?]));
    system::gpus().map(case).collect()
}

/// In GFLOP/s.
fn measure(plan: &Plan, gpu: &str) -> Result<f64> {
    let side = plan.size.map_or(SIDE, |bytes| (bytes / size_of::<f32>()).isqrt().min(u16::MAX.into()) as u16);
    let device = Device::open(gpu)?;
    if gpu.starts_with("hip") && plan.only.is_empty() {
        bail!(
            Unavailable,
            "rocBLAS ends the process on a GPU that it does not support, so name this case to run it"
        );
    }
    let (matmul, side) = (Matmul::new(device, side)?, usize::from(side));
    let bytes = side * side * size_of::<f32>();
    system::check_memory(2 * bytes as u64, "--size")?;
    // Small whole numbers, whose sums are exact in any order.
    let factor = Vec::from_iter((0..side * side).map(|at| (at % 17) as f32 - 8.0));
    let mut product = vec![0f32; side * side];
    let options = Options { device: Some(gpu.into()), threads: Some(plan.threads()) };
    let copier = recore_copy::open(&options, |threads| Workers::new(threads).map(Arc::new))?;
    let copy = |to: usize, from: usize| {
        let (to, from, bytes) = ([to], [from], [bytes]);
        // SAFETY: it is called only on whole matrices, and the wait lasts until the work has ended.
        let work = unsafe { CopyRequest::copies(&to, &from, &bytes) }?;
        copier.submit(work, Stream::default())?.wait(Duration::MAX)
    };
    let [left, right, result] = matmul.matrices.each_ref().map(|it| it.address());
    [left, right].into_iter().try_for_each(|to| copy(to, factor.as_ptr() as usize))?;
    // The first loads the library's kernels.
    matmul.run()?;
    let mut latencies = Latencies::new();
    plan.repeat(1, || latencies.time(|| matmul.run()))?;
    copy(product.as_mut_ptr() as usize, result)?;
    let diagonal =
        |at: usize| (0..side).map(|it| factor[at * side + it] * factor[it * side + at]).sum::<f32>();
    if let Some(at) = (0..side).step_by(side.div_ceil(64)).find(|&at| product[at * side + at] != diagonal(at))
    {
        bail!(Device, "{gpu} computed a wrong product, in row {at}");
    }
    Ok(2.0 * (side as f64).powi(3) * latencies.calls_a_second() / 1e9)
}

//! Matrix multiplication in float32, as a model's dense layers do it.

use std::hint::black_box;

use ndarray::Array2;
use ndarray::linalg::general_mat_mul;
use recore_common::Result;

use crate::case::{Case, Column, Unit};
use crate::plan::Plan;
use crate::system;
use crate::timing::{Latencies, together};

/// A thread's three matrices fit in its own caches, so memory's speed does not count twice.
const SIDE: usize = 256;

const COLUMNS: &[Column] = &[("matmul", Unit::Flops), ("slowest_cpu", Unit::Flops)];

pub fn cases(plan: &Plan) -> Vec<Case<'_>> {
    vec![Case::new("compute/cpu".into(), COLUMNS, move |_| {
        let rates = together(system::cpus(), |cpu| system::pin(cpu).and_then(|()| multiply(plan)))?;
        Ok(vec![rates.iter().sum(), rates.into_iter().fold(f64::INFINITY, f64::min)])
    })]
}

/// In GFLOP/s.
fn multiply(plan: &Plan) -> Result<f64> {
    let factor = Array2::from_shape_fn((SIDE, SIDE), |(row, column)| ((row + 3 * column) % 17) as f32 / 17.0);
    let (other, mut product, mut latencies) = (factor.clone(), factor.clone(), Latencies::new());
    plan.repeat(1, || {
        latencies.time(|| {
            general_mat_mul(1.0, &factor, &other, 0.0, black_box(&mut product));
            Ok(())
        })
    })?;
    Ok(2.0 * SIDE.pow(3) as f64 * latencies.calls_a_second() / 1e9)
}

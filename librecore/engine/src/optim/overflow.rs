//! Steps whose gradients are finite, but so large that the rule's arithmetic might not be.
//!
//! A float32 sum stops growing at 2^25 times its largest term, and adding less than 2^103 to a finite float32
//! leaves it finite. So a step within [`safe_gradient`] needs no check, whatever steps came before it.

use super::{Arithmetic, Rule};
use crate::schema::{Ftrl, Optimizer, RmsProp, Sgd};
use crate::util::{Floats, Kernels, RacyFloats, largest_magnitude};

/// Its square is 2^100.
const SAFE_TO_SQUARE: f64 = (1u64 << 50) as f64;
/// A sum of these stays within 2^102.
const SAFE_TO_SUM: f64 = (1u128 << 77) as f64;
/// Later steps go on adding a momentum to the row, unchecked, and at rates of up to 2^12.
const LARGEST_MOMENTUM: f32 = (1u128 << 90) as f32;

/// No gradient up to this size can overflow a row or its state.
pub fn safe_gradient(optimizer: &Optimizer, lr: f64) -> f32 {
    let gain = match *optimizer {
        // These grow by themselves, never learn the scale of a gradient, or outgrow a sum of squares.
        Optimizer::Sgd(Sgd { momentum, .. }) | Optimizer::RmsProp(RmsProp { momentum, .. })
            if momentum > 1.0 =>
        {
            f64::INFINITY
        }
        Optimizer::RmsProp(RmsProp { alpha: 1.0, .. }) => f64::INFINITY,
        Optimizer::Ftrl(Ftrl { lr_power: Some(power), .. }) if power < -0.5 => f64::INFINITY,
        Optimizer::Ftrl(_) => lr.recip(),
        // Its variance can round to zero, which leaves only `eps` to divide by.
        Optimizer::RmsProp(RmsProp { centered: true, eps, keras, .. }) => {
            if keras { eps.sqrt() } else { eps }.recip()
        }
        _ => 1.0,
    };
    SAFE_TO_SQUARE.min(SAFE_TO_SUM / (gain.max(1.0) * lr.max(1.0))) as f32
}

/// As `Rule::apply`, and with the same bits if they fit. If not, it clips the gradient's largest values to half,
/// again and again, until they do. A row that no gradient would keep finite stays as it is.
#[cold]
#[inline(never)]
pub fn apply_clipped(
    rule: Rule,
    optimizer: Optimizer,
    [mut row, mut state]: [RacyFloats; 2],
    grad: &[f32],
    squares: &[f32],
) {
    let (old_row, old_state) = (row.get().to_vec(), state.get().to_vec());
    let was_finite = largest_magnitude(row.get()).is_finite() && largest_magnitude(state.get()).is_finite();
    let largest_state = match optimizer {
        Optimizer::Sgd(_) => LARGEST_MOMENTUM.max(largest_magnitude(state.get())),
        _ => f32::MAX,
    };
    let (mut grad, mut limit) = (grad.to_vec(), f32::INFINITY);
    loop {
        let mut squares: Vec<_> = squares.iter().map(|square| square.min(limit * limit)).collect();
        // A key's gradients may cancel, where their squares do not.
        let size = largest_magnitude(&grad).max(largest_magnitude(&squares).sqrt());
        rule.apply(
            row.reborrow(),
            state.reborrow(),
            &grad,
            rule.summarize(&grad),
            RacyFloats::new(Kernels::BASELINE, &mut squares),
        );
        if !was_finite
            || largest_magnitude(row.get()).is_finite() && largest_magnitude(state.get()) <= largest_state
        {
            return;
        }
        row.copy_from(&old_row);
        state.copy_from(&old_state);
        if limit == 0.0 {
            return;
        }
        limit = limit.min(size).min(f32::MAX) / 2.0;
        grad.iter_mut().for_each(|value| *value = value.clamp(-limit, limit));
    }
}

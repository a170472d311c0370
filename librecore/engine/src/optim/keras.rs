//! Keras's arithmetic on one row.
//!
//! It differs from PyTorch's in four ways. Weight decay shrinks the row first. `eps` is under the root, except in Adam.
//! Momentum holds steps, with their rates, and not gradients. And each occurrence of a key is squared on its own.

use super::flat::{FlatRule, FormulaId};
use crate::schema::{Adagrad, Adam, Ftrl, Optimizer, RmsProp, Sgd};
use crate::util::{Floats, RacyFloats, map_columns};

/// `keep` is what weight decay leaves of the row.
#[derive(Clone, Copy)]
pub struct KerasRule {
    lr: f32,
    keep: f32,
    kind: KerasFormula,
}

#[derive(Clone, Copy)]
enum KerasFormula {
    Sgd,
    Momentum { momentum: f32, nesterov: bool },
    Adagrad { eps: f32 },
    Adam { rates: (f32, f32), eps: f32, amsgrad: bool },
    RmsProp { alpha: f32, rate: f32, eps: f32, momentum: f32, centered: bool },
    Ftrl { l1: f32, l2: f32, beta: f32, shrinkage: f32, power: f32 },
}

impl KerasRule {
    /// For step number `step`, counted from 1.
    pub fn new(optimizer: &Optimizer, lr: f64, step: f64) -> Self {
        let positive = |eps: f64| (eps as f32).max(f32::MIN_POSITIVE);
        let mut step_size = lr;
        let (weight_decay, kind) = match *optimizer {
            Optimizer::Sgd(Sgd { weight_decay, momentum: 0.0, .. }) => (weight_decay, KerasFormula::Sgd),
            Optimizer::Sgd(Sgd { weight_decay, momentum, nesterov, .. }) => {
                (weight_decay, KerasFormula::Momentum { momentum: momentum as f32, nesterov })
            }
            Optimizer::Adagrad(Adagrad { weight_decay, eps, .. })
            | Optimizer::RowWiseAdagrad(Adagrad { weight_decay, eps, .. }) => {
                (weight_decay, KerasFormula::Adagrad { eps: positive(eps) })
            }
            Optimizer::Adam(Adam { betas, eps, weight_decay, amsgrad, step_offset, .. }) => {
                let step = (step + step_offset as f64).max(1.0);
                // Keras rounds a beta before it takes the power, which shows in the fifth digit of early steps.
                let correction = |beta: f64| 1.0 - f64::from(beta as f32).powf(step);
                step_size *= correction(betas.1).sqrt() / correction(betas.0).max(f64::EPSILON);
                let rates = ((1.0 - betas.0) as f32, (1.0 - betas.1) as f32);
                (weight_decay, KerasFormula::Adam { rates, eps: positive(eps), amsgrad })
            }
            Optimizer::RmsProp(RmsProp { alpha, eps, weight_decay, momentum, centered, .. }) => {
                let [rate, alpha] = [1.0 - alpha, alpha].map(|it| it as f32);
                let momentum = if momentum == 0.0 { 0.0 } else { positive(momentum) };
                (weight_decay, KerasFormula::RmsProp { alpha, rate, eps: positive(eps), momentum, centered })
            }
            Optimizer::Ftrl(Ftrl { l1, l2, beta, weight_decay, l2_shrinkage, lr_power, .. }) => {
                let [l1, l2, beta, shrinkage, power] =
                    [l1, 2.0 * l2, beta, 2.0 * l2_shrinkage, -lr_power.unwrap_or(-0.5)].map(|it| it as f32);
                (weight_decay, KerasFormula::Ftrl { l1, l2, beta, shrinkage, power })
            }
        };
        Self { lr: step_size as f32, keep: (1.0 - lr * weight_decay) as f32, kind }
    }

    pub fn flat(&self) -> FlatRule {
        let of =
            |formula, variant| FlatRule { lr: self.lr, keep: self.keep, ..FlatRule::of(formula, variant) };
        match self.kind {
            KerasFormula::Sgd => of(FormulaId::KerasSgd, false),
            KerasFormula::Momentum { momentum, nesterov } => {
                FlatRule { momentum, ..of(FormulaId::KerasMomentum, nesterov) }
            }
            KerasFormula::Adagrad { eps } => FlatRule { eps, ..of(FormulaId::KerasAdagrad, false) },
            KerasFormula::Adam { rates, eps, amsgrad } => {
                FlatRule { rates: rates.into(), eps, ..of(FormulaId::KerasAdam, amsgrad) }
            }
            KerasFormula::RmsProp { alpha, rate, eps, momentum, centered } => {
                let (rates, has_momentum) = ([rate; 2], (momentum != 0.0).into());
                FlatRule {
                    alpha,
                    rates,
                    eps,
                    momentum,
                    has_momentum,
                    ..of(FormulaId::KerasRmsProp, centered)
                }
            }
            KerasFormula::Ftrl { l1, l2, beta, shrinkage, power } => {
                FlatRule { l1, l2, beta, shrinkage, power, ..of(FormulaId::KerasFtrl, false) }
            }
        }
    }

    #[inline(always)]
    pub fn needs_squares(&self) -> bool {
        !matches!(self.kind, KerasFormula::Sgd | KerasFormula::Momentum { .. })
    }

    /// `squares` is the sum of the squares of the key's gradients, if `needs_squares`. It is used up.
    #[inline(always)]
    pub fn apply(self, row: RacyFloats, mut state: RacyFloats, grad: &[f32], mut squares: RacyFloats) {
        let (Self { lr, keep, .. }, width) = (self, grad.len());
        match self.kind {
            KerasFormula::Sgd => map_columns([row], grad, |[w], g| [keep * w - lr * g]),
            KerasFormula::Momentum { momentum, nesterov } => {
                inlined!(map_columns([row, state], grad), |[w, velocity], g| {
                    let velocity = momentum * velocity - lr * g;
                    [keep * w + if nesterov { momentum * velocity - lr * g } else { velocity }, velocity]
                })
            }
            KerasFormula::Adagrad { eps } => {
                inlined!(map_columns([row, state, squares], grad), |[w, sum, square], g| [
                    keep * w - lr * g / (sum + square + eps).sqrt(),
                    sum + square,
                    square
                ])
            }
            KerasFormula::Adam { rates, eps, amsgrad } => {
                let ([first, mut second], mut largest) = (state.take(width), state);
                map_columns([second.reborrow()], squares.get(), |[second], square| {
                    [second + rates.1 * (square - second)]
                });
                if amsgrad {
                    map_columns(
                        [largest.reborrow()],
                        second.get(),
                        |[largest], second| [largest.max(second)],
                    );
                }
                inlined!(
                    map_columns([row, first, if amsgrad { largest } else { second }], grad),
                    |[w, first, second], g| {
                        let first = first + rates.0 * (g - first);
                        [keep * w - lr * first / (second.sqrt() + eps), first, second]
                    }
                );
            }
            KerasFormula::RmsProp { alpha, rate, eps, momentum, centered } => {
                let [mean_squares] = state.take(width);
                let ([velocities], means) = (state.take(if momentum == 0.0 { 0 } else { width }), state);
                map_columns([mean_squares, squares.reborrow()], grad, |[mean, square], _| {
                    [alpha * mean + rate * square; 2]
                });
                if centered {
                    map_columns([means, squares.reborrow()], grad, |[mean, square], g| {
                        let mean = alpha * mean + rate * g;
                        // A key's occurrences can make this negative, where Keras's own rows become NaN.
                        let variance = square - mean * mean;
                        [mean, if variance + eps > 0.0 { variance } else { square }]
                    });
                }
                map_columns([squares.reborrow()], grad, |[variance], g| [lr * g / (variance + eps).sqrt()]);
                if momentum == 0.0 {
                    map_columns([row], squares.get(), |[w], step| [keep * w - step]);
                } else {
                    map_columns([row, velocities], squares.get(), |[w, velocity], step| {
                        let velocity = momentum * velocity + step;
                        [keep * w - velocity, velocity]
                    });
                }
            }
            KerasFormula::Ftrl { l1, l2, beta, shrinkage, power } => {
                let [sums, linear] = state.take(width);
                let column = |[w, before, linear, square]: [f32; 4], g: f32, raise: fn(f32, f32) -> f32| {
                    let (w, root) = (keep * w, raise(before + square, power));
                    let linear = linear + (g + shrinkage * w - (root - raise(before, power)) / lr * w);
                    let curvature = (beta + root) / lr + l2;
                    let w = if curvature == 0.0 { 0.0 } else { (linear.clamp(-l1, l1) - linear) / curvature };
                    [w, before + square, linear, square]
                };
                if power == 0.5 {
                    map_columns([row, sums, linear, squares], grad, |it, g| column(it, g, |x, _| x.sqrt()));
                } else {
                    map_columns([row, sums, linear, squares], grad, |it, g| column(it, g, f32::powf));
                }
            }
        }
    }
}

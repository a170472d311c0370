//! The optimizers' arithmetic on one row.

use super::KerasRule;
use super::flat::{FlatRule, FormulaId};
use crate::schema::{Adagrad, Adam, Ftrl, Optimizer, RmsProp, Sgd};
use crate::util::{Floats, RacyFloats, map_columns, sum_of_squares};

/// One step's arithmetic, with all that is the same for every row worked out.
pub trait Arithmetic: Copy {
    /// The caller adds this much of the row to its gradient.
    #[inline(always)]
    fn weight_decay(&self) -> f32 {
        0.0
    }

    /// What `apply` needs to know of the whole gradient. It is a long chain of additions, so it pays to
    /// start it before the row is locked.
    #[inline(always)]
    fn summarize(&self, _grad: &[f32]) -> f32 {
        0.0
    }

    /// Whether `apply` needs the sum of the squares of a key's gradients.
    #[inline(always)]
    fn needs_squares(&self) -> bool {
        false
    }

    fn apply(&self, row: RacyFloats, state: RacyFloats, grad: &[f32], summary: f32, squares: RacyFloats);
}

/// The lightest rules get loops of their own, which the others would crowd out of the registers.
pub enum Light {
    Sgd(PlainSgd),
    RowWise(RowWise),
}

#[derive(Clone, Copy)]
pub struct PlainSgd {
    lr: f32,
}

impl Arithmetic for PlainSgd {
    #[inline(always)]
    fn apply(&self, row: RacyFloats, _: RacyFloats, grad: &[f32], _: f32, _: RacyFloats) {
        map_columns([row], grad, |[w], g| [w - self.lr * g]);
    }
}

#[derive(Clone, Copy)]
pub struct RowWise {
    lr: f32,
    eps: f32,
}

impl Arithmetic for RowWise {
    #[inline(always)]
    fn summarize(&self, grad: &[f32]) -> f32 {
        sum_of_squares(grad) / grad.len() as f32
    }

    #[inline(always)]
    fn apply(&self, row: RacyFloats, mut state: RacyFloats, grad: &[f32], summary: f32, _: RacyFloats) {
        let sum = state.get()[0] + summary;
        state.set(0, [sum]);
        let rate = self.lr / (sum.sqrt() + self.eps);
        map_columns([row], grad, |[w], g| [w - rate * g]);
    }
}

/// Any optimizer's.
#[derive(Clone, Copy)]
pub struct Rule {
    weight_decay: f32,
    formula: Formula,
}

#[derive(Clone, Copy)]
enum Formula {
    Sgd { lr: f32 },
    Momentum { lr: f32, momentum: f32, share: f32, nesterov: bool },
    Adagrad { lr: f32, eps: f32 },
    RowWiseAdagrad { lr: f32, eps: f32 },
    Adam { step_size: f32, rates: (f32, f32), eps: f32, keep: f32, amsgrad: bool },
    Ftrl { lr: f32, l1: f32, l2: f32, beta: f32 },
    RmsProp(Rms),
    Keras(KerasRule),
}

#[derive(Clone, Copy)]
struct Rms {
    lr: f32,
    alpha: f32,
    /// One less `alpha`, rounded once.
    rate: f32,
    eps: f32,
    momentum: f32,
    has_momentum: bool,
    centered: bool,
}

impl Rms {
    /// One column's weight, mean square, momentum and mean. Those that are not kept come as zeros.
    #[inline(always)]
    fn column(self, [w, square, momentum, mean]: [f32; 4], g: f32, centered: bool) -> [f32; 4] {
        let square = self.alpha * square + self.rate * g * g;
        let mean = if centered { mean + self.rate * (g - mean) } else { 0.0 };
        // Rounding can take a steady gradient's variance below zero.
        let deviation = if centered { (square - mean * mean).max(0.0) } else { square }.sqrt();
        let momentum = self.momentum * momentum + g / (deviation + self.eps);
        [w - self.lr * momentum, square, momentum, mean]
    }

    #[inline(always)]
    fn apply(self, row: RacyFloats, mut state: RacyFloats, grad: &[f32]) {
        match (self.has_momentum, self.centered) {
            (false, false) => inlined!(map_columns([row, state], grad), |[w, square], g| {
                let [w, square, ..] = self.column([w, square, 0.0, 0.0], g, false);
                [w, square]
            }),
            (true, false) => {
                let [squares, momenta] = state.take(grad.len());
                inlined!(map_columns([row, squares, momenta], grad), |[w, square, momentum], g| {
                    let [w, square, momentum, _] = self.column([w, square, momentum, 0.0], g, false);
                    [w, square, momentum]
                });
            }
            (false, true) => {
                let [squares, means] = state.take(grad.len());
                inlined!(map_columns([row, squares, means], grad), |[w, square, mean], g| {
                    let [w, square, _, mean] = self.column([w, square, 0.0, mean], g, true);
                    [w, square, mean]
                });
            }
            (true, true) => {
                let [squares, momenta, means] = state.take(grad.len());
                inlined!(map_columns([row, squares, momenta, means], grad), |it, g| self.column(it, g, true));
            }
        }
    }
}

impl Rule {
    /// For step number `step`, counted from 1.
    pub fn new(optimizer: &Optimizer, lr: f64, step: u64) -> Self {
        let step = step as f64;
        let decayed = |adagrad: &Adagrad| (lr / (1.0 + (step - 1.0) * adagrad.lr_decay)) as f32;
        let (weight_decay, formula) = match optimizer {
            // FTRL divides by the rate, which a schedule may start or end at zero.
            Optimizer::Ftrl(_) if !(lr as f32).is_normal() => (0.0, Formula::Sgd { lr: 0.0 }),
            Optimizer::Sgd(Sgd { momentum: 0.0, weight_decay: 0.0, .. }) => {
                (0.0, Formula::Sgd { lr: lr as f32 })
            }
            _ if optimizer.is_keras() => (0.0, Formula::Keras(KerasRule::new(optimizer, lr, step))),
            Optimizer::Sgd(sgd) if sgd.momentum == 0.0 => (sgd.weight_decay, Formula::Sgd { lr: lr as f32 }),
            &Optimizer::Sgd(Sgd { weight_decay, momentum, dampening, nesterov, .. }) => {
                let share = if step == 1.0 { 1.0 } else { 1.0 - dampening as f32 };
                let formula = Formula::Momentum { lr: lr as f32, momentum: momentum as f32, share, nesterov };
                (weight_decay, formula)
            }
            &Optimizer::RmsProp(RmsProp { alpha, eps, weight_decay, momentum, centered, .. }) => {
                let [lr, rate, alpha, eps, momentum] =
                    [lr, 1.0 - alpha, alpha, eps, momentum].map(|it| it as f32);
                let has_momentum = optimizer.buffers().contains(&"momentum");
                let formula =
                    Formula::RmsProp(Rms { lr, alpha, rate, eps, momentum, has_momentum, centered });
                (weight_decay, formula)
            }
            Optimizer::Adagrad(it) => {
                (it.weight_decay, Formula::Adagrad { lr: decayed(it), eps: it.eps as f32 })
            }
            Optimizer::RowWiseAdagrad(it) => {
                (it.weight_decay, Formula::RowWiseAdagrad { lr: decayed(it), eps: it.eps as f32 })
            }
            &Optimizer::Adam(adam @ Adam { betas, eps, weight_decay, amsgrad, .. }) => {
                let (coupled, decoupled) =
                    if adam.decoupled_weight_decay { (0.0, weight_decay) } else { (weight_decay, 0.0) };
                let correction = (1.0 - betas.1.powf(step)).sqrt();
                let corrected_eps = ((eps * correction) as f32).max(f32::MIN_POSITIVE);
                let formula = Formula::Adam {
                    step_size: (lr * correction / (1.0 - betas.0.powf(step))) as f32,
                    rates: ((1.0 - betas.0) as f32, (1.0 - betas.1) as f32),
                    eps: if adam.corrected_eps { corrected_eps } else { eps as f32 },
                    amsgrad,
                    keep: (1.0 - lr * decoupled) as f32,
                };
                (coupled, formula)
            }
            &Optimizer::Ftrl(Ftrl { l1, l2, beta, weight_decay, .. }) => (
                weight_decay,
                Formula::Ftrl { lr: lr as f32, l1: l1 as f32, l2: l2 as f32, beta: beta as f32 },
            ),
        };
        Self { weight_decay: weight_decay as f32, formula }
    }

    pub fn flat(&self) -> FlatRule {
        let of = FlatRule::of;
        let flat = match self.formula {
            Formula::Sgd { lr } => FlatRule { lr, ..of(FormulaId::Sgd, false) },
            Formula::Momentum { lr, momentum, share, nesterov } => {
                FlatRule { lr, momentum, share, ..of(FormulaId::Momentum, nesterov) }
            }
            Formula::Adagrad { lr, eps } => FlatRule { lr, eps, ..of(FormulaId::Adagrad, false) },
            Formula::RowWiseAdagrad { lr, eps } => {
                FlatRule { lr, eps, ..of(FormulaId::RowWiseAdagrad, false) }
            }
            Formula::Adam { step_size, rates, eps, keep, amsgrad } => {
                FlatRule { lr: step_size, rates: rates.into(), eps, keep, ..of(FormulaId::Adam, amsgrad) }
            }
            Formula::Ftrl { lr, l1, l2, beta } => FlatRule { lr, l1, l2, beta, ..of(FormulaId::Ftrl, false) },
            Formula::RmsProp(Rms { lr, alpha, rate, eps, momentum, has_momentum, centered }) => {
                let (rates, has_momentum) = ([rate; 2], has_momentum.into());
                FlatRule { lr, alpha, rates, eps, momentum, has_momentum, ..of(FormulaId::RmsProp, centered) }
            }
            Formula::Keras(keras) => keras.flat(),
        };
        FlatRule { weight_decay: self.weight_decay, ..flat }
    }

    pub fn as_light(&self) -> Option<Light> {
        match self.formula {
            _ if self.weight_decay != 0.0 => None,
            Formula::Sgd { lr } => Some(Light::Sgd(PlainSgd { lr })),
            Formula::RowWiseAdagrad { lr, eps } => Some(Light::RowWise(RowWise { lr, eps })),
            _ => None,
        }
    }
}

impl Arithmetic for Rule {
    #[inline(always)]
    fn weight_decay(&self) -> f32 {
        self.weight_decay
    }

    #[inline(always)]
    fn summarize(&self, grad: &[f32]) -> f32 {
        match self.formula {
            Formula::RowWiseAdagrad { lr, eps } => RowWise { lr, eps }.summarize(grad),
            _ => 0.0,
        }
    }

    #[inline(always)]
    fn needs_squares(&self) -> bool {
        matches!(self.formula, Formula::Keras(keras) if keras.needs_squares())
    }

    #[inline(always)]
    fn apply(&self, row: RacyFloats, mut state: RacyFloats, grad: &[f32], summary: f32, squares: RacyFloats) {
        match self.formula {
            Formula::Keras(keras) => keras.apply(row, state, grad, squares),
            Formula::Sgd { lr } => PlainSgd { lr }.apply(row, state, grad, summary, squares),
            Formula::Momentum { lr, momentum, share, nesterov } => {
                inlined!(map_columns([row, state], grad), |[w, buffer], g| {
                    let buffer = momentum * buffer + share * g;
                    [w - lr * if nesterov { g + momentum * buffer } else { buffer }, buffer]
                })
            }
            Formula::RmsProp(rms) => rms.apply(row, state, grad),
            Formula::Adagrad { lr, eps } => inlined!(map_columns([row, state], grad), |[w, squares], g| {
                let squares = squares + g * g;
                [w - lr * (g / (squares.sqrt() + eps)), squares]
            }),
            Formula::RowWiseAdagrad { lr, eps } => {
                RowWise { lr, eps }.apply(row, state, grad, summary, squares)
            }
            Formula::Adam { step_size, rates, eps, keep, amsgrad: true } => {
                let [first, second, largest] = state.take(grad.len());
                let columns = [row, first, second, largest];
                inlined!(map_columns(columns, grad), |[w, first, second, largest], g| {
                    let first = first + rates.0 * (g - first);
                    let second = second + rates.1 * (g * g - second);
                    let largest = if second < largest { largest } else { second };
                    [keep * w - step_size * (first / (largest.sqrt() + eps)), first, second, largest]
                });
            }
            Formula::Adam { step_size, rates, eps, keep, amsgrad: false } => {
                let [first, second] = state.take(grad.len());
                inlined!(map_columns([row, first, second], grad), |[w, first, second], g| {
                    let first = first + rates.0 * (g - first);
                    let second = second + rates.1 * (g * g - second);
                    [keep * w - step_size * (first / (second.sqrt() + eps)), first, second]
                });
            }
            Formula::Ftrl { lr, l1, l2, beta } => {
                let [squares, linear] = state.take(grad.len());
                inlined!(map_columns([row, squares, linear], grad), |[w, before, linear], g| {
                    let squares = before + g * g;
                    let root = squares.sqrt();
                    let linear = linear + g - (root - before.sqrt()) / lr * w;
                    let curvature = (beta + root) / lr + l2;
                    let is_zero = linear.abs() <= l1 || curvature == 0.0;
                    [if is_zero { 0.0 } else { (l1.copysign(linear) - linear) / curvature }, squares, linear]
                });
            }
        }
    }
}

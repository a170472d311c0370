//! A step's arithmetic as plain numbers, for a processor that runs its own code.

use bytemuck::{Pod, Zeroable};

/// The formulas, as the GPU's kernels number them.
pub(super) enum FormulaId {
    Sgd,
    Momentum,
    Adagrad,
    RowWiseAdagrad,
    Adam,
    Ftrl,
    RmsProp,
    KerasSgd,
    KerasMomentum,
    KerasAdagrad,
    KerasAdam,
    KerasFtrl,
    KerasRmsProp,
}

/// The fields of every formula, under the names that `Rule` gives them. Those that one does not use are zero.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct FlatRule {
    pub(crate) rounding_seed: u64,
    pub(super) formula: u32,
    /// `nesterov`, `amsgrad` or `centered`.
    pub(super) variant: u32,
    pub(super) has_momentum: u32,
    pub(crate) safe_gradient: f32,
    pub(super) weight_decay: f32,
    pub(super) lr: f32,
    pub(super) keep: f32,
    pub(super) eps: f32,
    pub(super) momentum: f32,
    pub(super) share: f32,
    pub(super) alpha: f32,
    pub(super) rates: [f32; 2],
    pub(super) l1: f32,
    pub(super) l2: f32,
    pub(super) beta: f32,
    pub(super) shrinkage: f32,
    pub(super) power: f32,
}

impl FlatRule {
    pub(super) fn of(formula: FormulaId, variant: bool) -> Self {
        Self { formula: formula as u32, variant: variant.into(), ..Self::default() }
    }
}

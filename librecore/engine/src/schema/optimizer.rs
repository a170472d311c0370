//! How a step moves a row. Only rows that a step names move or decay.

use recore_common::{Result, error, require};
use serde::{Deserialize, Serialize};

use crate::util::is_default;

/// Declares an optimizer's settings together with their defaults, which are PyTorch's where it has one.
/// Those after a semicolon are written only when they are used. With `keras`, the arithmetic is Keras's.
macro_rules! optimizers {
    ($($(#[$doc:meta])* $name:ident {
        $($field:ident: $type:ty = $default:expr),+ $(; $($later:ident: $later_type:ty),+)?
    })+) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
            #[serde(default, deny_unknown_fields)]
            pub struct $name {
                $(pub $field: $type,)+
                $($(#[serde(skip_serializing_if = "is_default")] pub $later: $later_type,)+)?
            }

            impl Default for $name {
                fn default() -> Self {
                    Self { $($field: $default,)+ $($($later: Default::default(),)+)? }
                }
            }
        )+
    };
}

optimizers! {
    /// As `torch.optim.SGD`.
    Sgd { lr: f64 = 1e-3, weight_decay: f64 = 0.0; momentum: f64, dampening: f64, nesterov: bool, keras: bool }
    /// As `torch.optim.Adagrad`.
    Adagrad {
        lr: f64 = 1e-2, lr_decay: f64 = 0.0, weight_decay: f64 = 0.0, initial_accumulator_value: f64 = 0.0,
        eps: f64 = 1e-10; keras: bool
    }
    /// As `torch.optim.SparseAdam`, with `torch.optim.Adam`'s further settings. With `corrected_eps`, `eps` is
    /// added after the correction for bias, as that adds it. With `keras`, that correction adds `step_offset` to
    /// the step's number.
    Adam {
        lr: f64 = 1e-3, betas: (f64, f64) = (0.9, 0.999), eps: f64 = 1e-8, weight_decay: f64 = 0.0,
        decoupled_weight_decay: bool = false; amsgrad: bool, corrected_eps: bool, keras: bool, step_offset: i64
    }
    /// As `torch.optim.RMSprop`.
    RmsProp {
        lr: f64 = 1e-2, alpha: f64 = 0.99, eps: f64 = 1e-8, weight_decay: f64 = 0.0, momentum: f64 = 0.0,
        centered: bool = false; keras: bool
    }
    /// FTRL-Proximal (McMahan et al., 2013, algorithm 1).
    Ftrl {
        lr: f64 = 1e-3, l1: f64 = 0.0, l2: f64 = 0.0, beta: f64 = 0.0, weight_decay: f64 = 0.0,
        initial_accumulator_value: f64 = 0.1; keras: bool, l2_shrinkage: f64, lr_power: Option<f64>
    }
}

/// An optimizer and its settings. `buffers` gives the state of each.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Optimizer {
    Sgd(Sgd),
    Adagrad(Adagrad),
    RowWiseAdagrad(Adagrad),
    Adam(Adam),
    Ftrl(Ftrl),
    #[serde(rename = "rmsprop")]
    RmsProp(RmsProp),
}

impl Default for Optimizer {
    fn default() -> Self {
        Self::Sgd(Sgd::default())
    }
}

pub fn check_rate(name: &str, value: f64) -> Result<()> {
    require!(
        value >= 0.0 && (value as f32).is_finite(),
        "{name} must be finite and not negative; got {value}"
    );
    Ok(())
}

impl Optimizer {
    /// The learning rate that a table starts with.
    pub fn lr(mut self) -> f64 {
        *self.lr_mut()
    }

    pub(crate) fn lr_mut(&mut self) -> &mut f64 {
        match self {
            Self::Sgd(Sgd { lr, .. })
            | Self::Adagrad(Adagrad { lr, .. })
            | Self::RowWiseAdagrad(Adagrad { lr, .. })
            | Self::Adam(Adam { lr, .. })
            | Self::Ftrl(Ftrl { lr, .. })
            | Self::RmsProp(RmsProp { lr, .. }) => lr,
        }
    }

    pub(crate) fn is_keras(&self) -> bool {
        match *self {
            Self::Sgd(Sgd { keras, .. })
            | Self::Adagrad(Adagrad { keras, .. })
            | Self::RowWiseAdagrad(Adagrad { keras, .. })
            | Self::Adam(Adam { keras, .. })
            | Self::Ftrl(Ftrl { keras, .. })
            | Self::RmsProp(RmsProp { keras, .. }) => keras,
        }
    }

    /// Whether a step needs each of a key's gradients, and not only their sum.
    pub fn squares_each_occurrence(&self) -> bool {
        self.is_keras() && !matches!(self, Self::Sgd(_))
    }

    /// Whether it keeps anything beside a row's values.
    pub fn has_state(&self) -> bool {
        !self.buffers().is_empty()
    }

    pub(crate) fn is_same_kind(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
    }

    /// Whether the state that one has made means the same to the other.
    pub fn shares_state_with(&self, other: &Self) -> bool {
        self.is_same_kind(other) && self.buffers() == other.buffers()
    }

    /// Refuses the settings that its arithmetic would ignore.
    fn check_used(&self) -> Result<()> {
        let unused = match (*self, self.is_keras()) {
            (Self::Sgd(it), true) if it.dampening != 0.0 => "dampening",
            (Self::Adagrad(it), true) if it.lr_decay != 0.0 => "lr_decay",
            (Self::RowWiseAdagrad(_), true) => "RowWiseAdagrad",
            (Self::Adam(it), true) if it.corrected_eps => "corrected_eps",
            (Self::Adam(it), false) if it.step_offset != 0 => "step_offset",
            (Self::Ftrl(it), false) if it.l2_shrinkage != 0.0 || it.lr_power.is_some() => {
                "l2_shrinkage or lr_power"
            }
            _ => return Ok(()),
        };
        Err(error!(InvalidArgument, "there is no {unused} when keras is {}", self.is_keras()))
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.check_used()?;
        // A zero gradient would otherwise give 0 / 0.
        let check_eps = |eps: f64| {
            require!(eps as f32 > 0.0 || self.is_keras(), "eps must be positive in float32; got {eps}");
            check_rate("eps", eps)
        };
        let rates = match *self {
            Self::Sgd(Sgd { weight_decay, momentum, dampening, nesterov, .. }) => {
                require!(
                    !nesterov || momentum > 0.0 && dampening == 0.0,
                    "nesterov needs a momentum, and no dampening"
                );
                vec![("weight_decay", weight_decay), ("momentum", momentum), ("dampening", dampening)]
            }
            Self::RmsProp(RmsProp { alpha, eps, weight_decay, momentum, .. }) => {
                check_eps(eps)?;
                require!((0.0..=1.0).contains(&alpha), "alpha must be in [0, 1]; got {alpha}");
                vec![("weight_decay", weight_decay), ("momentum", momentum)]
            }
            Self::Adagrad(adagrad) | Self::RowWiseAdagrad(adagrad) => {
                check_eps(adagrad.eps)?;
                vec![
                    ("lr_decay", adagrad.lr_decay),
                    ("weight_decay", adagrad.weight_decay),
                    ("initial_accumulator_value", adagrad.initial_accumulator_value),
                ]
            }
            Self::Adam(Adam { betas, eps, weight_decay, .. }) => {
                check_eps(eps)?;
                let unit = 0.0..1.0;
                require!(
                    unit.contains(&betas.0) && unit.contains(&betas.1),
                    "betas must be in [0, 1); got {betas:?}"
                );
                vec![("weight_decay", weight_decay)]
            }
            Self::Ftrl(ftrl) => vec![
                ("l1", ftrl.l1),
                ("l2", ftrl.l2),
                ("beta", ftrl.beta),
                ("l2_shrinkage", ftrl.l2_shrinkage),
                ("the negative of lr_power", -ftrl.lr_power.unwrap_or(-0.5)),
                ("weight_decay", ftrl.weight_decay),
                ("initial_accumulator_value", ftrl.initial_accumulator_value),
            ],
        };
        rates.into_iter().chain([("lr", self.lr())]).try_for_each(|(name, value)| check_rate(name, value))
    }

    /// The parts of a row's state, in order. They all have one length.
    pub(crate) fn buffers(&self) -> &'static [&'static str] {
        match *self {
            Self::Sgd(Sgd { momentum: 0.0, .. }) => &[],
            Self::Sgd(Sgd { keras: true, .. }) => &["velocity"],
            Self::Sgd(_) => &["momentum"],
            Self::Adagrad(_) => &["sum of squares"],
            Self::RowWiseAdagrad(_) => &["sum of mean squares"],
            Self::Adam(Adam { amsgrad: false, .. }) => &["first moment", "second moment"],
            Self::Adam(_) => &["first moment", "second moment", "largest second moment"],
            Self::Ftrl(_) => &["sum of squares", "linear term"],
            Self::RmsProp(RmsProp { momentum: 0.0, centered: false, .. }) => &["mean square"],
            Self::RmsProp(RmsProp { momentum: 0.0, .. }) => &["mean square", "mean"],
            Self::RmsProp(RmsProp { centered: false, keras: true, .. }) => &["mean square", "velocity"],
            Self::RmsProp(RmsProp { keras: true, .. }) => &["mean square", "velocity", "mean"],
            Self::RmsProp(RmsProp { centered: false, .. }) => &["mean square", "momentum"],
            Self::RmsProp(_) => &["mean square", "momentum", "mean"],
        }
    }

    /// The floats of state that a row of `width` has.
    pub(crate) fn state_width(&self, width: usize) -> usize {
        if matches!(self, Self::RowWiseAdagrad(_)) { 1 } else { self.buffers().len() * width }
    }

    /// The part of a row's state that grows as the row is trained. It is empty if none does.
    pub fn squared_gradients<'a>(&self, state: &'a [f32]) -> &'a [f32] {
        let len = state.len() / self.buffers().len().max(1);
        match self {
            Self::Sgd(_) => &[],
            Self::Adam(_) => &state[len..2 * len],
            Self::Adagrad(_) | Self::RowWiseAdagrad(_) | Self::Ftrl(_) | Self::RmsProp(_) => &state[..len],
        }
    }

    /// Gives a row the state of one that has never been trained.
    #[inline(always)]
    pub fn reset(&self, state: &mut [f32]) {
        match self {
            Self::Adagrad(adagrad) | Self::RowWiseAdagrad(adagrad) => {
                state.fill(adagrad.initial_accumulator_value as f32)
            }
            Self::Sgd(_) | Self::Adam(_) | Self::RmsProp(_) => state.fill(0.0),
            Self::Ftrl(ftrl) => {
                let (squares, linear) = state.split_at_mut(state.len() / 2);
                squares.fill(ftrl.initial_accumulator_value as f32);
                linear.fill(0.0);
            }
        }
    }
}

//! The outcome of one check.

use serde::Serialize;

/// One thing, such as "io_uring" or "cuda:1".
#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub usable: bool,
    /// Whether a store would be slower for it, or fail. Hardware that is simply absent does not hurt.
    pub hurts: bool,
    /// What was found.
    pub detail: String,
    /// What to do, if it is not usable.
    pub remedy: Option<String>,
}

impl Check {
    pub(super) fn good(name: &str, detail: impl ToString) -> Self {
        Self { name: name.into(), usable: true, hurts: false, detail: detail.to_string(), remedy: None }
    }

    pub(super) fn bad(name: &str, detail: impl ToString, remedy: impl ToString) -> Self {
        Self { usable: false, hurts: true, remedy: Some(remedy.to_string()), ..Self::good(name, detail) }
    }

    pub(super) fn absent(name: &str, detail: impl ToString, remedy: impl ToString) -> Self {
        Self { hurts: false, ..Self::bad(name, detail, remedy) }
    }

    pub(super) fn of(name: &str, is_good: bool, detail: impl ToString, remedy: impl ToString) -> Self {
        if is_good { Self::good(name, detail) } else { Self::bad(name, detail, remedy) }
    }
}

/// As in "1.5 GiB" and "64 MiB".
pub fn size(bytes: u64) -> String {
    match bytes {
        ..0x4000_0000 => format!("{} MiB", bytes >> 20),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

//! Numbers as people read them.

pub const MIB: f64 = (1 << 20) as f64;

pub fn time(micros: f64) -> String {
    match micros {
        ..999.5 => format!("{} µs", digits(micros)),
        ..999_500.0 => format!("{} ms", digits(micros / 1e3)),
        _ => format!("{} s", digits(micros / 1e6)),
    }
}

pub fn bytes(bytes: f64) -> String {
    match bytes / MIB {
        mib @ ..1024.0 => format!("{} MiB", digits(mib)),
        mib => format!("{} GiB", digits(mib / 1024.0)),
    }
}

pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.01 { "under 1%".into() } else { format!("{:.0}%", share * 100.0) }
}

/// With a decimal only where it matters.
pub fn digits(number: f64) -> String {
    let text = format!("{number:.*}", usize::from(number < 10.0));
    text.strip_suffix(".0").unwrap_or(&text).into()
}

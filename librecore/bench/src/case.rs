//! One measurement, before and after it is taken.

use std::fmt;

use recore_common::{Error, Result, Status, contain_panic};
use serde::{Deserialize, Serialize};

/// What a figure counts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Unit {
    #[serde(rename = "GB/s")]
    Bandwidth,
    #[serde(rename = "ops/s")]
    Operations,
    #[serde(rename = "keys/s")]
    Keys,
    #[serde(rename = "us")]
    Microseconds,
    #[serde(rename = "ns")]
    Nanoseconds,
    #[serde(rename = "%")]
    Percent,
}

impl Unit {
    /// Less of a time is better, and more of anything else.
    pub(crate) fn is_time(self) -> bool {
        matches!(self, Self::Microseconds | Self::Nanoseconds)
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

/// The last part of a metric's name, and its unit.
pub type Column = (&'static str, Unit);

type Measure<'a> = Box<dyn FnOnce(&[Row]) -> Result<Vec<f64>> + 'a>;

/// Making one costs nothing, so all can be listed before any is chosen.
pub struct Case<'a> {
    pub name: String,
    columns: &'static [Column],
    measure: Measure<'a>,
}

impl<'a> Case<'a> {
    /// `measure` is given the rows so far, and gives a figure for each column.
    pub fn new(
        name: String,
        columns: &'static [Column],
        measure: impl FnOnce(&[Row]) -> Result<Vec<f64>> + 'a,
    ) -> Self {
        Self { name, columns, measure: Box::new(measure) }
    }

    pub fn measure(self, earlier: &[Row]) -> Row {
        Row { name: self.name, columns: self.columns, figures: contain_panic(|| (self.measure)(earlier)) }
    }
}

/// What a case gave.
pub struct Row {
    /// The case's.
    pub name: String,
    /// The last part of each metric's name, and its unit.
    pub columns: &'static [Column],
    /// One for each column. A share is NaN if its limit could not be measured.
    pub figures: Result<Vec<f64>>,
}

impl Row {
    /// Whether it went wrong, which absent hardware does not.
    pub fn has_failed(&self) -> bool {
        !matches!(self.figures, Ok(_) | Err(Error { status: Status::Unavailable, .. }))
    }

    pub(crate) fn figure(&self, column: &str) -> Option<f64> {
        Some(self.figures.as_ref().ok()?[self.columns.iter().position(|it| it.0 == column)?])
    }
}

/// As in "64B" and "4KiB".
pub fn size_name(bytes: usize) -> String {
    match bytes {
        ..1024 => format!("{bytes}B"),
        1024..0x10_0000 => format!("{}KiB", bytes >> 10),
        _ => format!("{}MiB", bytes >> 20),
    }
}

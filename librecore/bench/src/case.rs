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
    #[serde(rename = "GFLOP/s")]
    Flops,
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

type Measure<'a> = Box<dyn Fn(&Round) -> Result<Vec<f64>> + 'a>;

/// Making one costs nothing, so all can be listed before any is chosen.
pub struct Case<'a> {
    pub name: String,
    columns: &'static [Column],
    measure: Measure<'a>,
}

impl<'a> Case<'a> {
    /// `measure` takes one round, and gives a figure for each column.
    pub fn new(
        name: String,
        columns: &'static [Column],
        measure: impl Fn(&Round) -> Result<Vec<f64>> + 'a,
    ) -> Self {
        Self { name, columns, measure: Box::new(measure) }
    }
}

/// Every case takes its first round before any takes its second, so a burst of noise spoils few of each.
pub fn measure_all(
    cases: &[Case],
    rounds: usize,
    mut before_each: impl FnMut(&str) -> Result<()>,
) -> Result<Vec<Row>> {
    let new = |case: &Case| Row { name: case.name.clone(), columns: case.columns, rounds: Ok(Vec::new()) };
    let mut rows = Vec::from_iter(cases.iter().map(new));
    for (at, case) in (0..rounds).flat_map(|_| cases.iter().enumerate()) {
        before_each(&case.name)?;
        if rows[at].rounds.is_ok() {
            match contain_panic(|| (case.measure)(&Round(&rows[..at]))) {
                Ok(figures) => rows[at].rounds.iter_mut().for_each(|rounds| rounds.push(figures.clone())),
                Err(cause) => rows[at].rounds = Err(cause),
            }
        }
    }
    Ok(rows)
}

/// The figures of a round so far.
pub struct Round<'a>(&'a [Row]);

impl Round<'_> {
    pub fn figure(&self, case: &str, column: &str) -> Option<f64> {
        let row = self.0.iter().find(|row| row.name == case)?;
        Some(row.rounds.as_ref().ok()?.last()?[row.columns.iter().position(|it| it.0 == column)?])
    }
}

/// What a case gave.
pub struct Row {
    /// The case's.
    pub name: String,
    /// The last part of each metric's name, and its unit.
    pub columns: &'static [Column],
    /// For each round, a figure for each column. A share is NaN if its limit could not be measured.
    rounds: Result<Vec<Vec<f64>>>,
}

/// One metric over the rounds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Row {
    /// Why it has no figures.
    pub fn error(&self) -> Option<&Error> {
        self.rounds.as_ref().err()
    }

    /// Whether it went wrong, which absent hardware does not.
    pub fn has_failed(&self) -> bool {
        self.error().is_some_and(|cause| cause.status != Status::Unavailable)
    }

    pub fn spread(&self, column: usize) -> Option<Spread> {
        let all = self.rounds.iter().flatten().map(|figures| figures[column]);
        let mut all = Vec::from_iter(all.filter(|figure| figure.is_finite()));
        all.sort_by(f64::total_cmp);
        Some(Spread { low: *all.first()?, median: median(&all), high: *all.last()? })
    }
}

/// Of sorted values, of which there is at least one.
pub fn median(sorted: &[f64]) -> f64 {
    sorted[sorted.len() / 2].midpoint(sorted[(sorted.len() - 1) / 2])
}

/// As in "64B" and "4KiB".
pub fn size_name(bytes: usize) -> String {
    match bytes {
        ..1024 => format!("{bytes}B"),
        1024..0x10_0000 => format!("{}KiB", bytes >> 10),
        _ => format!("{}MiB", bytes >> 20),
    }
}

#[test]
fn cases_take_their_rounds_in_turn() {
    let clock = std::cell::Cell::new(0.0);
    let columns: &[Column] = &[("x", Unit::Keys)];
    let tick = |_: &Round| Ok(vec![clock.replace(clock.get() + 1.0)]);
    let cases = [
        Case::new("a".into(), columns, tick),
        Case::new("b".into(), columns, tick),
        Case::new("twice a".into(), columns, |round| Ok(vec![2.0 * round.figure("a", "x").unwrap()])),
    ];
    let rows = measure_all(&cases, 3, |_| Ok(())).unwrap();
    let spreads = rows.iter().map(|row| row.spread(0).map(|it| [it.low, it.median, it.high]).unwrap());
    assert_eq!(Vec::from_iter(spreads), [[0.0, 2.0, 4.0], [1.0, 3.0, 5.0], [0.0, 4.0, 8.0]]);
}

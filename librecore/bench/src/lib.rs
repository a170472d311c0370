//! Measures a machine and a store on it, and says what falls short. `docs/guides/bench.md` is the manual.
//!
//! A *case* is one measurement, such as `disk/random_4KiB`, and gives a row of figures. A *metric* is one of
//! those, such as `disk/random_4KiB/iops`. Users' baselines and rules hold these names, so they never change.

mod case;
pub mod doctor;
mod machine;
mod pattern;
mod plan;
mod results;
mod store;
mod system;
mod timing;

pub use case::{Row, Unit};
pub use pattern::Pattern;
pub use plan::Plan;
pub use results::Results;

use recore_common::{Result, require};

use case::Case;
use store::Store;

/// Measures the cases that the plan chooses, and tells `starting` of each. A failure spoils only its row.
pub fn run(plan: &Plan, mut starting: impl FnMut(&str)) -> Result<Vec<Row>> {
    let store = Store::open(plan)?;
    let (mut cases, mut of_store) = (machine::cases(plan)?, store.cases());
    for pattern in &plan.only {
        let is_known = cases.iter().chain(&of_store).any(|case| pattern.matches(&case.name));
        require!(
            is_known,
            "no case is called {pattern}; give memory, copy, disk, transport or store, or one of their rows"
        );
    }
    of_store.retain(|case| plan.chooses(&case.name));
    let limits = if of_store.is_empty() { Vec::new() } else { store.limits() };
    cases.retain(|case| plan.chooses(&case.name) || limits.contains(&case.name));

    let mut rows = Vec::new();
    let measure = |case: Case| {
        starting(&case.name);
        rows.push(case.measure(&rows));
        plan.check_going()
    };
    let measured = cases.into_iter().chain(of_store).try_for_each(measure);
    store.drop_table().and(measured).map(|()| rows)
}

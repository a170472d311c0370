//! Measures a machine and a store on it, and says what falls short. `docs/guides/bench.md` is the manual.
//!
//! A *case* is one measurement, such as `disk/random_4KiB`, and gives a row of figures. A *metric* is one of
//! those, such as `disk/random_4KiB/iops`. Users' baselines and rules hold these names, so they never change.

mod case;
pub mod doctor;
mod links;
mod machine;
mod model;
mod pattern;
mod plan;
mod results;
mod store;
mod system;
mod timing;

pub use case::{Row, Spread, Unit};
pub use links::Listener;
pub use pattern::Pattern;
pub use plan::{Plan, parse_size};
pub use results::Results;

use recore_common::{Result, require};

use case::{Case, measure_all};
use store::Store;

/// A host's name, or a link's, with its figures.
pub type Subject = (String, Vec<Row>);

/// Measures the cases that the plan chooses, and tells `starting` of each. A failure spoils only its row.
pub fn run(plan: &Plan, mut starting: impl FnMut(&str)) -> Result<Vec<Subject>> {
    let before_each = |case: &str| plan.check_going().map(|()| starting(case));
    match plan.links.is_empty() {
        true => Ok(vec![(system::hostname(), run_here(plan, before_each)?)]),
        false => run_on_links(plan, before_each),
    }
}

fn run_here(plan: &Plan, before_each: impl FnMut(&str) -> Result<()>) -> Result<Vec<Row>> {
    let store = Store::open(plan)?;
    let (mut cases, mut of_store) = (machine::cases(plan)?, store.cases());
    let known = "memory, compute, copy, disk, transport or store, or some of their rows, as in compute/cuda*";
    check_patterns(plan, &Vec::from_iter(cases.iter().chain(&of_store)), known)?;
    of_store.retain(|case| plan.chooses(&case.name));
    let limits = if of_store.is_empty() { Vec::new() } else { store.limits() };
    cases.retain(|case| plan.chooses(&case.name) || limits.contains(&case.name));
    cases.extend(of_store);
    let rows = measure_all(&cases, plan.rounds, before_each);
    store.drop_table().and(plan.check_going()).and(rows)
}

fn run_on_links(plan: &Plan, before_each: impl FnMut(&str) -> Result<()>) -> Result<Vec<Subject>> {
    let links = links::all(plan)?;
    let mut cases = Vec::from_iter(links.iter().flat_map(|link| link.cases(plan)));
    check_patterns(plan, &Vec::from_iter(&cases), "transport, or one of its rows, with --links")?;
    cases.retain(|case| plan.chooses(&case.name));
    let mut rows = measure_all(&cases, plan.rounds, before_each)?.into_iter();
    let subject = |link: &links::Link| (link.name(), rows.by_ref().take(cases.len() / links.len()).collect());
    Ok(links.iter().map(subject).collect())
}

fn check_patterns(plan: &Plan, cases: &[&Case], known: &str) -> Result<()> {
    for pattern in &plan.only {
        require!(
            cases.iter().any(|it| pattern.matches(&it.name)),
            "no case is called {pattern}; give {known}"
        );
    }
    Ok(())
}

//! Running the checker, on one thread, and judging what it finds.

use std::iter::repeat_n;
use std::time::Instant;

use stateright::{Checker, Chooser, Expectation, HasDiscoveries, Model};

use crate::cluster::{Cluster, Step};
use crate::scenario::{Bug, Scenario};

impl Scenario {
    /// Visits every state. `reached` are the properties that some state must have.
    pub fn check(self, reached: &[&'static str]) {
        let began = Instant::now();
        let checker = self.checker().finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join();
        let (states, depth) = (checker.unique_state_count(), checker.max_depth());
        println!("{states} states, to a depth of {depth}, in {:.1?}", began.elapsed());
        self.judge(&checker, reached);
    }

    /// Takes that many steps in all, on random paths, for bounds that are too wide to exhaust.
    pub fn sample(self, steps: usize, reached: &[&'static str]) {
        let (began, builder) = (Instant::now(), self.checker().finish_when(HasDiscoveries::AnyFailures));
        let checker = builder.target_state_count(steps).spawn_simulation(1, RareFaults(self)).join();
        let (steps, depth) = (checker.state_count(), checker.max_depth());
        println!("{steps} steps, to a depth of {depth}, in {:.1?}", began.elapsed());
        self.judge(&checker, reached);
    }

    fn judge(&self, checker: &impl Checker<Self>, reached: &[&'static str]) {
        for property in self.properties().iter().filter(|it| it.expectation == Expectation::Always) {
            checker.assert_no_discovery(property.name);
        }
        reached.iter().for_each(|name| assert!(checker.discovery(name).is_some(), "never seen: {name}"));
    }

    pub fn assert_caught(self, bug: Bug, property: &'static str) {
        let builder = Self { bug: Some(bug), ..self }.checker();
        let checker = builder.finish_when(HasDiscoveries::AnyOf([property].into())).spawn_dfs().join();
        let steps = checker.discovery(property).expect("the bug has gone unnoticed").into_actions();
        println!("{bug:?} breaks {property:?} in {} steps", steps.len());
    }
}

/// A uniform choice would spend the whole budget before any mutation or attempt got far.
#[derive(Clone)]
struct RareFaults(Scenario);

impl Chooser<Scenario> for RareFaults {
    type State = fastrand::Rng;

    fn new_state(&self, seed: u64) -> fastrand::Rng {
        fastrand::Rng::with_seed(seed)
    }

    fn choose_initial_state(&self, _: &mut fastrand::Rng, _: &[Cluster]) -> usize {
        0
    }

    /// It passes over steps that are not enabled, since the checker could not retrace a path after trying
    /// one.
    fn choose_action(&self, random: &mut fastrand::Rng, cluster: &Cluster, steps: &[Step]) -> usize {
        let weight = |step: &Step| match step {
            Step::Crash { .. } | Step::Break { .. } | Step::Withdraw { .. } => 1,
            Step::Request { is_refused: true, .. } => 1,
            Step::Begin { .. } => 4,
            Step::Request { .. } | Step::Cut { .. } | Step::EndMove { has_succeeded: false, .. } => 16,
            _ => 64,
        };
        let mut tickets = Vec::from_iter((0..steps.len()).flat_map(|at| repeat_n(at, weight(&steps[at]))));
        while let Some(&at) = random.choice(&tickets) {
            if self.0.next_state(cluster, steps[at]).is_some() {
                return at;
            }
            tickets.retain(|&it| it != at);
        }
        0
    }
}

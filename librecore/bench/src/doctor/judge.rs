//! Holding nodes' results to a baseline.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use recore_common::{Result, require};
use serde::Serialize;

use super::files::load;
use super::rules::Rule;
use crate::case::{Unit, median};
use crate::results::{Metric, Results};

/// What was found.
#[derive(Default, Serialize)]
pub struct Verdict {
    /// How many nodes' results were judged.
    pub nodes: usize,
    /// How many metrics each was held to.
    pub metrics: usize,
    /// By node, in the order of the files.
    pub shortfalls: Vec<Shortfall>,
    /// Why a comparison may be unfair, and which figures were too noisy to judge.
    pub warnings: Vec<String>,
}

/// A metric of one node that is too far from the baseline, or missing.
#[derive(Serialize)]
pub struct Shortfall {
    pub node: String,
    pub file: String,
    pub metric: String,
    pub value: Option<f64>,
    pub baseline: f64,
    pub unit: Unit,
    pub reason: String,
}

/// What one metric is held to.
struct Standard {
    baseline: f64,
    unit: Unit,
    tolerance: f64,
}

/// Reads the files, and holds each node in `results` to the rules.
pub fn judge(results: &[PathBuf], baseline: &Path, rules: &Path) -> Result<Verdict> {
    let baseline = load(baseline, Results::parse)?;
    let standards = load(rules, |text| standards(&baseline, &Rule::parse(text)?))?;
    let mut verdict = Verdict { metrics: standards.len(), ..Verdict::default() };
    for path in results {
        for node in load(path, Results::parse)? {
            verdict.add(&node, &path.display().to_string(), &standards)?;
            let (own, usual) = (&node.settings, &baseline[0].settings);
            if own != usual && !own.is_null() && !usual.is_null() {
                verdict.warnings.push(format!("{} ran with {own}, and the baseline with {usual}", node.node));
            }
        }
    }
    Ok(verdict)
}

/// A metric's baseline is its median over the nodes that have it. Of the rules that match it, the last holds.
fn standards<'a>(baseline: &'a [Results], rules: &[Rule]) -> Result<BTreeMap<&'a str, Standard>> {
    let mut known = BTreeMap::<&str, (Unit, Vec<f64>)>::new();
    for (name, metric) in baseline.iter().flat_map(|node| &node.metrics) {
        let Some(value) = metric.value else { continue };
        let (unit, values) = known.entry(name).or_insert((metric.unit, Vec::new()));
        require!(*unit == metric.unit, "the baseline has {name} both in {unit} and in {}", metric.unit);
        values.push(value);
    }
    let idle = rules.iter().filter(|rule| !known.keys().any(|name| rule.pattern.matches(name)));
    let idle: Vec<_> = idle.map(Rule::to_string).collect();
    require!(idle.is_empty(), "the baseline has no figure for the rule {}", idle.join(", nor for "));
    let standard = |(name, (unit, mut values)): (&'a str, (Unit, Vec<f64>))| {
        let tolerance = rules.iter().rfind(|rule| rule.pattern.matches(name))?.tolerance;
        values.sort_by(f64::total_cmp);
        Some((name, Standard { baseline: median(&values), unit, tolerance }))
    };
    Ok(known.into_iter().filter_map(standard).collect())
}

impl Standard {
    /// In percent of the baseline.
    fn how_much_worse(&self, value: f64) -> f64 {
        100.0 * if self.unit.is_time() { value - self.baseline } else { self.baseline - value }
            / self.baseline
    }

    /// Rounding must not fail a figure that is just on its bound.
    fn allows(&self, value: f64) -> bool {
        self.how_much_worse(value) <= self.tolerance + 1e-9
    }
}

impl Verdict {
    fn add(&mut self, node: &Results, file: &str, standards: &BTreeMap<&str, Standard>) -> Result<()> {
        self.nodes += 1;
        for (&name, standard @ &Standard { baseline, unit, tolerance }) in standards {
            let metric = node.metrics.get(name);
            require!(
                metric.is_none_or(|it| it.unit == unit),
                "{file}: {name} must be in {unit}, as the baseline's is"
            );
            let value = metric.and_then(|metric| metric.value);
            let reason =
                match (value.zip(metric.and_then(Metric::best)), metric.and_then(|it| it.reason.as_ref())) {
                    (None, None) => "not measured".into(),
                    (None, Some(reason)) => format!("not available: {reason}"),
                    (Some((value, _)), _) if standard.allows(value) => continue,
                    // Noise only ever slows a round, so a node is as fast as its best.
                    (Some((_, best)), _) if standard.allows(best) => {
                        self.warnings
                            .push(format!("{name} of {} is too noisy to judge; measure it again", node.node));
                        continue;
                    }
                    (Some((value, _)), _) => {
                        format!("{:.1}% worse, and {tolerance}% is allowed", standard.how_much_worse(value))
                    }
                };
            let (node, file, metric) = (node.node.clone(), file.into(), name.into());
            self.shortfalls.push(Shortfall { node, file, metric, value, baseline, unit, reason });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn node(rate: Option<f64>, time: f64) -> Results {
        let metrics =
            json!({"a/rate": {"value": rate, "unit": "GB/s"}, "a/time": {"value": time, "unit": "us"}});
        serde_json::from_value(json!({"format": 1, "node": "n", "metrics": metrics})).unwrap()
    }

    fn short(node: Results, baseline: &[Results], rules: &str) -> Result<Vec<String>> {
        let mut verdict = Verdict::default();
        verdict.add(&node, "", &standards(baseline, &Rule::parse(rules)?)?)?;
        Ok(verdict.shortfalls.into_iter().map(|it| it.metric).collect())
    }

    #[test]
    fn noise_is_no_shortfall() {
        let ranging = |value: f64, [low, high]: [f64; 2]| {
            let mut node = node(Some(value), 1.0 / value);
            node.metrics.get_mut("a/rate").unwrap().range = Some([low, high]);
            node.metrics.get_mut("a/time").unwrap().range = Some([1.0 / high, 1.0 / low]);
            node
        };
        let count = |node, usual| short(node, &[ranging(1.0, usual)], "a 10%").unwrap().len();
        assert_eq!(count(ranging(0.5, [0.4, 0.8]), [0.9, 1.1]), 2);
        assert_eq!(count(ranging(0.5, [0.4, 0.95]), [1.0, 1.0]), 0);
        assert_eq!(count(ranging(0.5, [0.4, 0.8]), [0.5, 1.1]), 2);
    }

    #[test]
    fn rates_may_not_fall_and_times_may_not_rise() {
        let short = |rate, time| short(node(Some(rate), time), &[node(Some(1.0), 1.0)], "a 10%").unwrap();
        assert!(short(0.9, 1.1).is_empty() && short(50.0, 0.01).is_empty());
        assert_eq!(short(0.89, 1.0), ["a/rate"]);
        assert_eq!(short(1.0, 1.11), ["a/time"]);
    }

    #[test]
    fn the_last_rule_that_matches_holds() {
        let short = |rules| short(node(Some(0.5), 1.5), &[node(Some(1.0), 1.0)], rules).unwrap();
        assert_eq!(short("a 10%\na/time 60%"), ["a/rate"]);
        assert_eq!(short("a/time 60%\na 10%"), ["a/rate", "a/time"]);
        assert_eq!(short("a/time 10%"), ["a/time"]);
    }

    #[test]
    fn the_baseline_of_many_nodes_is_their_median() {
        let nodes = [node(Some(9.0), 1.0), node(None, 100.0), node(Some(1.0), 2.0)];
        let standards = standards(&nodes, &Rule::parse("a 0%").unwrap()).unwrap();
        assert_eq!((standards["a/rate"].baseline, standards["a/time"].baseline), (5.0, 2.0));
    }

    #[test]
    fn a_null_falls_short_and_is_no_baseline() {
        assert_eq!(short(node(None, 1.0), &[node(Some(1.0), 1.0)], "a 100%").unwrap(), ["a/rate"]);
        let error = short(node(Some(1.0), 1.0), &[node(None, 1.0)], "a 1%\na/rate 1%\nb 1%").unwrap_err();
        assert!(error.to_string().ends_with("rule \"a/rate\" on line 2, nor for \"b\" on line 3"), "{error}");
    }
}

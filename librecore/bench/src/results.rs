//! One node's metrics, as `recore bench --json` writes them and `recore doctor` reads them.

use std::collections::BTreeMap;

use recore_common::{Error, Result, error, require};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Subject;
use crate::case::Unit;
use crate::plan::Plan;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a metric, with its value and unit")]
pub struct Metric {
    /// Null must be spelled out, so that a misspelt name is not taken for absent hardware.
    #[serde(deserialize_with = "Option::deserialize")]
    pub value: Option<f64>,
    pub unit: Unit,
    /// The lowest round's figure, and the highest's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<[f64; 2]>,
    /// Why there is no value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Metric {
    /// Its best round's figure.
    pub(crate) fn best(&self) -> Option<f64> {
        self.range.map(|[low, high]| if self.unit.is_time() { low } else { high }).or(self.value)
    }
}

/// One run on one node, or on one link.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "an object from `recore bench --json`")]
pub struct Results {
    format: u32,
    #[serde(default)]
    version: String,
    pub(crate) node: String,
    /// Those that the figures depend on.
    #[serde(default)]
    pub(crate) settings: Value,
    pub(crate) metrics: BTreeMap<String, Metric>,
}

impl Results {
    pub fn new(plan: &Plan, (node, rows): &Subject) -> Self {
        let mut metrics = BTreeMap::new();
        for row in rows {
            for (at, &(column, unit)) in row.columns.iter().enumerate() {
                let spread = row.spread(at);
                let why = || row.error().map_or("its limit is not known".into(), Error::to_string);
                let (value, range) = spread.map(|it| (it.median, [it.low, it.high])).unzip();
                let metric = Metric { value, unit, range, reason: value.is_none().then(why) };
                metrics.insert(format!("{}/{column}", row.name), metric);
            }
        }
        let Plan { size, rows, width, batch, servers, .. } = plan;
        Self {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            node: node.clone(),
            settings: json!({
                "size": size, "rows": rows, "width": width, "batch": batch,
                "threads": plan.threads(), "shards": servers.len(),
            }),
            metrics,
        }
    }

    /// One or more, with any white space between them.
    pub(crate) fn parse(text: &str) -> Result<Vec<Self>> {
        let all: Result<Vec<Self>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
        let all = all.map_err(|cause| {
            error!(InvalidArgument, "it must hold what `recore bench --json` prints: {cause}")
        })?;
        require!(!all.is_empty(), "it is empty; fill it with `recore bench --json`");
        for Self { format, metrics, .. } in &all {
            require!(*format == FORMAT, "it has format {format}, and this release reads {FORMAT}");
            for (name, metric) in metrics {
                require!(metric.value.is_none_or(|value| value > 0.0), "{name} must be above zero, or null");
                let has_value =
                    |[low, high]: [f64; 2]| metric.value.is_some_and(|it| (low..=high).contains(&it));
                require!(metric.range.is_none_or(has_value), "{name} must lie within its range");
            }
        }
        Ok(all)
    }
}

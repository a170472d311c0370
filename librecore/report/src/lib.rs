//! Turns traces into a page that says where the time and memory went. `docs/guides/report.md` is its manual.
//!
//! [`Trace`] holds the records, [`Run`] sums them up, and [`page`] wraps that with the scripts in `page/`.
//! Everything that depends on the number of spans is done here, so the scripts only filter and draw.

mod advice;
mod calls;
mod chrome;
mod comparison;
mod flame;
mod group;
mod gzip;
mod hit_curves;
mod json;
mod keys;
mod latency;
mod memory;
mod page;
mod run;
mod shards;
mod stalls;
mod stats;
mod step;
#[cfg(test)]
mod tests;
mod trace;
mod units;

pub use advice::Advice;
pub use chrome::write_chrome;
pub use comparison::{Change, compare};
pub use json::json;
pub use page::page;
pub use run::Run;
pub use trace::Trace;

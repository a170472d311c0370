//! The store, embedded or on servers, in a table of the benchmark's own.

mod calls;
mod workload;

use std::cell::OnceCell;
use std::sync::Arc;

use recore_cluster::Client;
use recore_common::{Error, Result, Workers, random, require};
use recore_engine::{Backend, Engine, Mutation, Optimizer, Settings, TableHandle};
use serde_json::json;

use crate::case::{Case, Column, Round, Unit};
use crate::machine::{ALL_MEMORY, largest_messages};
use crate::plan::Plan;
use crate::system;
use crate::timing::Latencies;
use calls::{Calls, Traffic};
use workload::{Generator, WORKLOADS, Workload, key_of};

/// An embedded store lacks the last.
const COLUMNS: &[Column] = &[
    ("rate", Unit::Keys),
    ("p50", Unit::Microseconds),
    ("p99", Unit::Microseconds),
    ("p999", Unit::Microseconds),
    ("memory_share", Unit::Percent),
    ("transport_share", Unit::Percent),
];

/// A client has others, such as `recover`, that would change the user's store.
const CLIENT_OPTIONS: [&str; 4] = ["transport", "timeout", "tls", "rdma"];

/// The table is filled in calls of about this many values.
const FILL_VALUES: usize = 1 << 20;

pub struct Store<'a> {
    plan: &'a Plan,
    backend: Box<dyn Backend>,
    /// What reaches the first server.
    transport: Option<String>,
    name: String,
    /// Made and filled by the first case.
    table: OnceCell<Result<Arc<TableHandle>>>,
}

impl<'a> Store<'a> {
    pub fn open(plan: &'a Plan) -> Result<Self> {
        let workers = Arc::new(Workers::new(plan.threads())?);
        let backend: Box<dyn Backend> = if plan.servers.is_empty() {
            let options =
                serde_json::from_value(json!({"memory": system::spare_bytes()})).expect("they are options");
            Box::new(Engine::open(&options, workers)?)
        } else {
            let mut options = plan.connect.clone().unwrap_or_default();
            for name in options.keys() {
                require!(
                    CLIENT_OPTIONS.contains(&&**name),
                    "--connect takes {}, not {name:?}",
                    CLIENT_OPTIONS.join(", ")
                );
            }
            options.insert("servers".into(), json!(plan.servers));
            Box::new(Client::connect(options, workers)?)
        };
        backend.check_writable()?;
        let transport =
            backend.stats()?.get("shards").and_then(|all| all[0]["transport"].as_str().map(Into::into));
        let name = format!("recore-bench-{:016x}", random());
        Ok(Self { plan, backend, transport, name, table: OnceCell::new() })
    }

    pub fn cases(&self) -> Vec<Case<'_>> {
        let columns = &COLUMNS[..COLUMNS.len() - usize::from(self.transport.is_none())];
        let case = |(name, workload)| {
            Case::new(format!("store/{name}"), columns, move |round| self.measure(workload, round))
        };
        WORKLOADS.map(case).into()
    }

    /// The cases that its shares are of.
    pub fn limits(&self) -> Vec<String> {
        [ALL_MEMORY.into()].into_iter().chain(self.transport.as_deref().map(largest_messages)).collect()
    }

    pub fn drop_table(&self) -> Result<()> {
        let dropped =
            self.table.get().map(|_| self.backend.apply(Mutation::DropTable(&self.name))).transpose();
        dropped.map(drop).map_err(|cause| cause.within(&format!("the table {} is left to drop", self.name)))
    }

    fn fill(&self) -> Result<Arc<TableHandle>> {
        let Plan { rows, width, batch, .. } = *self.plan;
        let rows_here = 2 * batch as u64 + if self.transport.is_none() { rows } else { 0 };
        system::check_memory(rows_here * (4 * width as u64 + 32), "--rows, --width or --batch")?;
        let settings = Settings { optimizer: Optimizer::RowWiseAdagrad(<_>::default()), ..<_>::default() };
        let table = self.backend.create_table(&self.name, width, settings.into(), false)?;
        let step = FILL_VALUES.div_ceil(width);
        let calls = Calls::new(&*self.backend, &table, step);
        for start in (0..rows).step_by(step) {
            self.plan.check_going()?;
            calls.write(&Vec::from_iter((start..rows).take(step).map(key_of)))?;
        }
        Ok(table)
    }

    fn measure(&self, workload: Workload, round: &Round) -> Result<Vec<f64>> {
        let (plan, table) =
            (self.plan, self.table.get_or_init(|| self.fill()).as_ref().map_err(Error::clone)?);
        let (mut calls, mut batch) =
            (Calls::new(&*self.backend, table, plan.batch), Generator::new(plan.rows, random()));
        // The first call sets up buffers.
        batch.draw(workload, plan.batch);
        calls.send(workload, &batch)?;
        let (mut latencies, mut traffic, mut batches) = (Latencies::new(), Traffic::default(), 0);
        let is_over = plan.timer(1);
        // However long the run, inserts must not fill the user's servers.
        while batches == 0 || !is_over() && batch.rows < 2 * plan.rows {
            batch.draw(workload, plan.batch);
            latencies.time(|| calls.send(workload, &batch))?;
            calls.count(workload, &batch, &mut traffic);
            batches += 1;
        }
        // Every round must find the same rows.
        if batch.rows > plan.rows {
            self.backend
                .apply(Mutation::Delete(table, &Vec::from_iter((plan.rows..batch.rows).map(key_of))))?;
        }

        let share = |case: &str, column, bytes: usize| {
            100.0 * (bytes as f64 / batches as f64 * latencies.calls_a_second() / 1e9)
                / round.figure(case, column).unwrap_or(f64::NAN)
        };
        let mut figures = vec![plan.batch as f64 * latencies.calls_a_second()];
        figures.extend([0.5, 0.99, 0.999].map(|quantile| latencies.microseconds(quantile)));
        figures.push(share(ALL_MEMORY, "copy", traffic.memory_bytes));
        figures.extend(
            self.transport.as_ref().map(|it| share(&largest_messages(it), "read", traffic.wire_bytes)),
        );
        Ok(figures)
    }
}

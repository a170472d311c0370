//! A table without its rows.

use recore_common::{Result, bail, require};
use serde::{Deserialize, Serialize};

use super::{DropCounts, Initializer, MAX_WIDTH, RowLayout, Schema, check_rate};
use crate::util::is_default;

const MAX_NAME_BYTES: usize = 255;

/// The most floats of state in a row, so that it fits one frame of the protocol.
const MAX_STATE_WIDTH: usize = 2 * MAX_WIDTH;

/// All that a checkpoint holds of a table, besides its rows and admission counters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub name: String,
    /// The floats in a row.
    pub width: usize,
    /// Its settings and base rate.
    #[serde(flatten)]
    pub schema: Schema,
    pub steps: u64,
    /// Those of them that came before the optimizer's state last started afresh.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restarted_at: u64,
    /// Steps left out for a NaN or infinite gradient.
    pub skipped_steps: u64,
    /// Writes and steps, if `max_rows` is set.
    pub calls: u64,
    pub dropped: DropCounts,
}

impl Description {
    /// Of a table that has just been made.
    pub fn new(name: &str, width: usize, schema: impl Into<Schema>) -> Self {
        let mut schema = schema.into();
        schema.settings.init = schema.settings.init.seeded(name);
        let (name, dropped) = (name.into(), DropCounts::default());
        Self { name, width, schema, steps: 0, restarted_at: 0, skipped_steps: 0, calls: 0, dropped }
    }

    /// Fails if no table can be like this.
    pub fn check(&self) -> Result<()> {
        let Self { name, width, schema, dropped, .. } = self;
        require!(
            (1..=MAX_NAME_BYTES).contains(&name.len()),
            "a table's name must be 1 to {MAX_NAME_BYTES} bytes long, not {}",
            name.len()
        );
        require!(!name.contains('\0'), "a table's name must not hold NUL");
        require!((1..=MAX_WIDTH).contains(width), "width must be from 1 to {MAX_WIDTH}, not {width}");
        schema.settings.check()?;
        require!(
            self.state_width() <= MAX_STATE_WIDTH,
            "a row has at most {MAX_STATE_WIDTH} floats of optimizer state, but this would have {}",
            self.state_width()
        );
        Initializer::new(schema.settings.init, *width)?;
        check_rate("lr", schema.lr)?;
        let counts = [self.steps, self.calls, schema.revision, schema.restarts];
        let dropped = [dropped.expired_rows, dropped.evicted_rows, dropped.unadmitted_keys];
        require!(
            counts.iter().chain(&dropped).all(|&count| count < u64::MAX / 4 * 3),
            "a table's counts are impossible"
        );
        Ok(())
    }

    /// Adds the counts of another shard of the same table.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        other.check()?;
        if (&self.name, self.width, self.schema.settings) != (&other.name, other.width, other.schema.settings)
        {
            bail!(Damaged, "the shards disagree about table {:?}", self.name);
        }
        self.steps = self.steps.max(other.steps);
        self.skipped_steps = self.skipped_steps.max(other.skipped_steps);
        self.calls = self.calls.max(other.calls);
        self.dropped.merge(other.dropped);
        Ok(())
    }

    pub(crate) fn layout(&self) -> RowLayout {
        RowLayout::new(self.width, &self.schema.settings)
    }

    /// The floats in a row's optimizer state.
    pub fn state_width(&self) -> usize {
        self.layout().state_width
    }

    /// The steps that the optimizer's state has seen.
    pub fn optimizer_steps(&self) -> u64 {
        self.steps.saturating_sub(self.restarted_at)
    }
}

//! Counting steps whose outcome the GPU has yet to give, and telling the backend of them.
//!
//! A step with a gradient that is not finite may be left out, and then does not count. The host does not wait to
//! learn which: it gives the GPU a rule for each number that a step may turn out to have.

use std::collections::VecDeque;

use bytemuck::cast_slice;
use recore_common::{Result, error};
use recore_copy::Block;
use recore_copy::gpu::{Allocation, PinnedBuffer};
use recore_engine::{Description, FlatRule, Gradients, Keys, Matrix, Mutation, flat_rule};

use crate::context::Context;
use crate::kernels::{FAULT, SKIPPED, Shape, TAKEN, TableStep};

/// A step waits for the GPU if it is this many behind.
const MAX_IN_FLIGHT: usize = 16;

#[derive(Clone, Copy, Default)]
struct Counts {
    /// Of the last step that is known to have been taken, as `TableHandle::begin_step` gives them.
    numbers: (u64, u64),
    in_flight: u64,
    /// Those known not to have been taken, ever. It wraps.
    untaken: u32,
}

/// One step's tables, each with its verdict.
pub struct Outcome(Vec<(usize, u32)>);

pub struct Steps {
    tables: Vec<Counts>,
    /// The GPU's own count of each table's untaken steps.
    untaken: Allocation,
    /// Each step's tables, and the buffer that their verdicts will be in.
    in_flight: VecDeque<(Vec<usize>, PinnedBuffer)>,
    /// Those that the backend has yet to count.
    pub outcomes: VecDeque<Outcome>,
    /// The table that was at fault in a step that was refused, until a caller has been told.
    refused: Option<usize>,
}

impl Steps {
    #[allow(unsafe_code)]
    pub fn new(context: &Context) -> Result<Self> {
        let (count, stream) = (context.tables.len(), context.side_stream.get());
        let (untaken, mut zeros) =
            (context.device.allocate(4 * count)?, context.device.pinned_buffer(4 * count, stream)?);
        zeros.bytes()?[..4 * count].fill(0);
        let block = Block { to: untaken.address(), from: zeros.address(), bytes: 4 * count };
        // SAFETY: both are that long, and outlast the wait.
        let copy = || unsafe { context.device.driver().copy(block, 1, 0, stream) };
        zeros.queue(stream, copy).and(zeros.wait())?;
        let (in_flight, outcomes) = Default::default();
        Ok(Self { tables: vec![Counts::default(); count], untaken, in_flight, outcomes, refused: None })
    }

    /// While none is in flight.
    pub fn count_from(&mut self, table: usize, description: &Description) {
        self.tables[table].numbers = (description.steps, description.optimizer_steps());
    }

    /// For the table's next step, at its learning rate now.
    pub fn next(&self, context: &Context, table: usize, shape: Shape) -> (TableStep, Vec<FlatRule>) {
        let (handle, Counts { numbers, in_flight, untaken }) = (&context.tables[table], self.tables[table]);
        let (lr, on_nonfinite) = (handle.lr(), handle.settings().nonfinite as u32);
        let rule = |taken| flat_rule(handle, lr, (numbers.0 + taken + 1, numbers.1 + taken + 1));
        let (known_untaken, untaken) = (untaken, self.untaken.address() + 4 * table);
        let step = TableStep { shape, on_nonfinite, known_untaken, untaken, ..TableStep::default() };
        (step, (0..=in_flight).rev().map(rule).collect())
    }

    pub fn add(&mut self, tables: Vec<usize>, verdicts: PinnedBuffer) {
        tables.iter().for_each(|&table| self.tables[table].in_flight += 1);
        self.in_flight.push_back((tables, verdicts));
    }

    /// Takes the verdicts that have come. If it `waits`, that is all of them.
    pub fn poll(&mut self, waits: bool) -> Result<()> {
        while let Some((_, verdicts)) = self.in_flight.front() {
            if !waits && self.in_flight.len() < MAX_IN_FLIGHT && !verdicts.is_idle()? {
                break;
            }
            self.take_verdicts()?;
        }
        Ok(())
    }

    /// Waits for those of the oldest step.
    fn take_verdicts(&mut self) -> Result<()> {
        let Some((tables, verdicts)) = self.in_flight.front_mut() else { return Ok(()) };
        let verdicts: &[u32] = cast_slice(&verdicts.bytes()?[..4 * tables.len()]);
        let outcome = Outcome(tables.iter().copied().zip(verdicts.iter().copied()).collect());
        for &(table, verdict) in &outcome.0 {
            let Counts { numbers, in_flight, untaken } = &mut self.tables[table];
            *in_flight -= 1;
            match verdict {
                TAKEN => *numbers = (numbers.0 + 1, numbers.1 + 1),
                _ => *untaken = untaken.wrapping_add(1),
            }
            self.refused = self.refused.or((verdict == FAULT).then_some(table));
        }
        self.outcomes.push_back(outcome);
        self.in_flight.pop_front();
        Ok(())
    }

    /// Forgets the steps that the backend has yet to count.
    pub fn discard(&mut self) {
        _ = self.poll(true);
        self.outcomes.clear();
        self.refused = None;
    }

    /// Waits for the last step, and fails if that one was refused.
    pub fn check_last(&mut self, context: &Context) -> Result<()> {
        while self.in_flight.len() > 1 {
            self.take_verdicts()?;
        }
        let earlier = self.refused.take();
        let own = self.take_verdicts().map(|()| self.refused);
        self.refused = earlier;
        own?.map_or(Ok(()), |table| context.tables[table].accepts_step(false).map(drop))
    }

    /// Fails once for a step that was refused after its call had returned.
    pub fn check_refused(&mut self, context: &Context) -> Result<()> {
        self.refused.take().map_or(Ok(()), |table| {
            Err(error!(
                NonFinite,
                "an earlier step on the GPU was left out, since a gradient or weight for table {:?} was NaN or \
                 infinite; the steps since have been taken. A table made with nonfinite=\"skip\" leaves out such \
                 steps with no error",
                context.tables[table].name()
            ))
        })
    }
}

impl Outcome {
    /// Has the backend take a step that names no row, or skip one whose only gradient is NaN.
    pub fn report(&self, context: &Context) -> Result<()> {
        let counted =
            self.0.iter().filter(|&&(table, it)| [TAKEN, SKIPPED].contains(&it) && context.is_alive(table));
        let grads = |&(table, verdict): &(usize, u32)| {
            (
                &context.tables[table],
                vec![f32::NAN; usize::from(verdict == SKIPPED) * context.tables[table].width()],
            )
        };
        let (grads, mut parts) = (Vec::from_iter(counted.map(grads)), Vec::new());
        for (table, grads) in &grads {
            let keys = Keys::new(&[0][..grads.len().min(1)], None, None)?;
            let grads = Matrix::new("grads", grads, None, (keys.rows(), table.width()))?;
            parts.push(Gradients::new((*table).clone(), keys, grads)?);
        }
        if parts.is_empty() { Ok(()) } else { context.backend.apply(Mutation::Update(parts)).map(drop) }
    }
}

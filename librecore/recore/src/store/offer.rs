//! What a framework's layer and optimizer give a table that has no settings of its own.

use recore_common::{Result, bail, require};
use recore_engine::{
    Adam, Backend, Mutation, Offer, Optimizer, OptimizerStep, SchemaEdit, Shards, TableHandle,
};

/// Says whether the table inherits its optimizer. It is called at every step, so it asks no server unless the
/// offer would change something.
pub fn take(store: &dyn Backend, table: &TableHandle, mut offer: Offer) -> Result<bool> {
    if let Some(step) = offer.step.filter(|_| table.schema().inherits.optimizer) {
        reconcile(store, table, step, &mut offer)?;
    }
    let changes =
        |offer| table.schema().edited(table.name(), &SchemaEdit::Offer(offer)).map(|it| it != table.schema());
    if offer.init.is_some() && changes(offer)? && store.table_stats(table)?.rows > 0 {
        offer.init = None;
    }
    let is_idle = offer.optimizer.is_none() && offer.init.is_none() && offer.dense_keys == 0;
    if !is_idle && changes(offer)? {
        store.apply(Mutation::Configure(table, SchemaEdit::Offer(offer)))?;
    }
    if let Some(step) = offer.step {
        let is_new_optimizer = table.last_recorded_step().is_none_or(|last| last.id != step.id);
        table.schedule(step.lr, step.unscaled, is_new_optimizer)?;
        table.record_step(step);
    }
    Ok(table.schema().inherits.optimizer)
}

/// Works out whether the optimizer is new to the table, and whether the table's state is that optimizer's.
fn reconcile(store: &dyn Backend, table: &TableHandle, step: OptimizerStep, offer: &mut Offer) -> Result<()> {
    let (name, last) = (table.name(), table.last_recorded_step().filter(|last| last.id == step.id));
    offer.again = last.is_some();
    let Some(rule) = &mut offer.optimizer else {
        bail!(InvalidArgument, "table {name:?} needs its own optimizer: this one has no fused version");
    };
    if !rule.has_state() {
        return Ok(());
    }
    require!(
        offer.again || step.number == 0 || !table.has_recorded(step.id),
        "two optimizers take turns to step table {name:?}, which holds the state of only one; leave it out of \
         the other, or give its layer its own optimizer="
    );
    let is_next = last.is_some_and(|last| step.number.checked_sub(1) == Some(last.number));
    let mut offset = None;
    if !is_next {
        let seen = store.describe(table)?.optimizer_steps();
        // Other clients may be training it, each with an optimizer of its own.
        let is_only_writer = |shards: &dyn Shards| -> Result<bool> {
            Ok(shards.writers(table)?.iter().all(|it| !it.is_connected || it.client == shards.client_id()))
        };
        if store.shards().map_or(Ok(true), is_only_writer)? {
            offer.restart = step.number == 0 && seen > 0;
            let goes_on = !offer.restart && matches!(table.settings().optimizer, Optimizer::Adam(_));
            offset = Some(step.number.wrapping_sub(if goes_on { seen } else { 0 }) as i64);
        }
    }
    // Keras's Adam counts the optimizer's steps, and the table may have missed some.
    if let Optimizer::Adam(adam @ Adam { keras: true, .. }) = rule {
        adam.step_offset = match table.settings().optimizer {
            Optimizer::Adam(own) => offset.unwrap_or(own.step_offset),
            _ => offset.unwrap_or(0),
        };
    }
    Ok(())
}

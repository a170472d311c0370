//! What a framework's layer and optimizer give a table that has no settings of its own.

use recore_engine::{Backend, Offer, OptimizerStep, Result, Table, require};

/// Says whether the table inherits its optimizer. It is called at every step, so it asks no server unless the
/// offer would change something.
pub fn take(store: &dyn Backend, table: &Table, mut offer: Offer) -> Result<bool> {
    if let Some(step) = offer.step.filter(|_| table.schema().inherits.optimizer) {
        judge(store, table, step, &mut offer)?;
    }
    let changes = |offer| table.schema().offered(table.name(), offer).map(|it| it != table.schema());
    if offer.init.is_some() && changes(offer)? && store.row_count(table)? > 0 {
        offer.init = None;
    }
    if changes(offer)? {
        store.configure(table, &|old| old.offered(table.name(), offer))?;
    }
    if let Some(OptimizerStep { id, lr, unscaled, .. }) = offer.step {
        table.schedule(lr, unscaled, table.last_optimizer() != Some(id))?;
        table.follow(id);
    }
    Ok(table.schema().inherits.optimizer)
}

/// Works out whether the optimizer is new to the table, and whether the table's state is that optimizer's.
fn judge(store: &dyn Backend, table: &Table, step: OptimizerStep, offer: &mut Offer) -> Result<()> {
    let name = table.name();
    require!(
        offer.optimizer.is_some(),
        "table {name:?} has no rule of its own, and its optimizer has none for it"
    );
    offer.again = table.last_optimizer() == Some(step.id);
    if offer.optimizer.is_some_and(|it| it.has_state()) {
        require!(
            offer.again || step.number == 0 || !table.has_followed(step.id),
            "two optimizers take turns to step table {name:?}, which holds the state of only one; leave it out of \
             the other, or give its layer a rule of its own with optimizer="
        );
        // Other clients may be training it, each with an optimizer of its own.
        offer.restart = step.number == 0
            && store.describe(table)?.optimizer_steps() > 0
            && store.writers(table)?.iter().all(|it| !it.is_connected || Some(it.client) == store.client());
    }
    Ok(())
}

//! A table's settings and learning rate.

use std::ffi::c_char;

use recore_common::Status;
use recore_engine::{Backend, Mutation, SchemaEdit};
use serde_json::json;

use super::guard::guard;
use super::pointers::{In, Out};
use super::table::recore_table;

/// Gives the floats in a row's optimizer state.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_state_width(table: In<recore_table>, width: Out<usize>) -> Status {
    guard(|| width.set("width", || Ok(table.get()?.describe()?.state_width())))
}

/// Gives the table's settings, defaults filled in, as JSON for recore_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_settings(table: In<recore_table>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_json(|| Ok(table.get()?.describe()?.schema.settings)))
}

/// Gives a JSON object, to be freed with recore_text_free:
///   "base_lr"          the rate without any schedule
///   "inherits"         whether it takes each of "optimizer", "lr" and "init" from recore_table_offer
///   "dense_keys"       as it was last given, or 0
///   "optimizer_steps"  the steps since its optimizer state last started afresh
///   "identity"         a number that tells it from a table of its name that was made with other settings
///   "client"           on servers, a number that tells this client from the others
///   "writers"          on servers, the latest clients to change its rows on each shard. Each has its
///                      "client", "shard", "is_connected", and the "time" of its last change by that shard's clock
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_info(table: In<recore_table>, json: Out<*mut c_char>) -> Status {
    guard(|| {
        let open = table.get()?;
        let (table, shards) = (open.describe()?, open.store().backend().shards());
        let writers = shards.zip(open.check_alive().ok()).map(|(shards, table)| shards.writers(table));
        let info = json!({
            "client": shards.map(|it| it.client_id()),
            "writers": writers.transpose()?.unwrap_or_default(),
            "base_lr": table.schema.lr,
            "inherits": table.schema.inherits,
            "dense_keys": table.schema.dense_keys,
            "optimizer_steps": table.optimizer_steps(),
            "identity": table.schema.identity(),
        });
        json.set_json(|| Ok(info))
    })
}

/// Changes the settings that `settings` names, between two calls. It is a JSON object as for
/// recore_store_create_table, and also takes "lr", the base rate. Rows, pending gradients and handles stay.
/// Optimizer state that the new optimizer cannot use starts afresh. A null "optimizer" or "init" is inherited again.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_configure(table: In<recore_table>, settings: In<c_char>) -> Status {
    guard(|| {
        let (table, fields) = (table.get()?, settings.json("settings")?);
        table.apply(|table| Mutation::Configure(table, SchemaEdit::Set(&fields))).map(drop)
    })
}

/// For a framework: offers the table what it may not have been given. `offer` is a JSON object:
///   "optimizer"  taken, with its rate, unless the table has its own
///   "restart"    false; whether that optimizer is a new one, so that the state starts afresh
///   "again"      false; whether the table has taken that optimizer before. Then its base rate stays, and it is an
///                error if another client has given it another kind
///   "step"       in place of those two and of recore_table_schedule_lr, the step that the optimizer is about to take:
///                an "id" of the optimizer, the "number" of steps that it has taken, its "lr" and its "unscaled" one
///   "init"       taken while the table is empty and has none
///   "dense_keys" a layer's size; taken if it is more than the table's
/// `inherits` is whether the table uses the framework's optimizer. An offer that changes nothing is cheap.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_offer(
    table: In<recore_table>,
    offer: In<c_char>,
    inherits: Out<bool>,
) -> Status {
    guard(|| inherits.set("inherits", || table.get()?.offer(offer.json("offer")?)))
}

/// Gives the learning rate of the calls made from now on.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_lr(table: In<recore_table>, lr: Out<f64>) -> Status {
    guard(|| lr.set("lr", || Ok(table.get()?.check_alive()?.lr())))
}

/// Sets the base rate, which checkpoints keep, for the calls made from now on. It ends any schedule.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_set_lr(table: In<recore_table>, lr: f64) -> Status {
    guard(|| {
        let table = table.get()?;
        table.store().backend().apply(Mutation::SetRate(table.check_alive()?, lr)).map(drop)
    })
}

/// For a framework whose schedule has taken an optimizer's rate from `unscaled` to `lr`. A table with a rate of its
/// own scales it by the same factor, and any other uses `lr`. The base rate stays. Pass `starts` for a new optimizer:
/// without it, the call does nothing once recore_table_set_lr has ended the schedule.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_schedule_lr(
    table: In<recore_table>,
    lr: f64,
    unscaled: f64,
    starts: bool,
) -> Status {
    guard(|| table.get()?.check_alive()?.schedule(lr, unscaled, starts))
}

//! Calls with several tables, with options, or in the background.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use recore_common::{Future, Result, Status, require};
use recore_engine::Missing;

use super::args::{Kind, TableArgs};
use super::builder::CallBuilder;
use super::guard::guard;
use super::pointers::{In, Out, Owned, handle};
use super::table::recore_table;

/// A call being put together: parts of one kind, for tables of one store. recore_call_add_* adds a part,
/// and recore_call_set_*, but for _set_device, changes the last one added. It keeps pointers, not copies, and
/// checks lengths when it runs. It can run any number of times, for as long as its buffers are valid.
pub struct recore_call;
handle!(recore_call, "call", Mutex<CallBuilder>);

/// A call that was started in the background.
pub struct recore_future;
handle!(recore_future, "future", OwnedFuture);

pub struct OwnedFuture {
    future: Arc<Future>,
    uses_callers_memory: bool,
}

impl OwnedFuture {
    /// For work that uses none of the caller's memory.
    pub fn detached(future: Arc<Future>) -> Self {
        Self { future, uses_callers_memory: false }
    }

    /// For work that does, so that freeing the future must wait for it.
    pub fn borrowing(future: Arc<Future>) -> Self {
        Self { future, uses_callers_memory: true }
    }
}

impl Drop for OwnedFuture {
    fn drop(&mut self) {
        if self.uses_callers_memory {
            self.future.join();
        }
    }
}

fn add(call: Out<recore_call>, part: impl FnOnce() -> Result<TableArgs>) -> Status {
    guard(|| call.get()?.lock().unwrap().add(part()?))
}

/// Changes the last part.
fn set<T>(call: Out<recore_call>, change: impl FnOnce(&mut TableArgs) -> Result<T>) -> Status {
    guard(|| change(call.get()?.lock().unwrap().last()?).map(drop))
}

fn set_on_read(call: Out<recore_call>, change: impl FnOnce(&mut TableArgs) -> Result<()>) -> Status {
    set(call, |part| {
        require!(part.kind == Kind::Read, "this option is only for reads");
        change(part)
    })
}

/// Makes a call with no parts.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_new(call: Out<*mut recore_call>) -> Status {
    guard(|| call.set_handle(|| Ok(Mutex::default())))
}

/// Frees the call. What it started goes on.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_free(call: Owned<recore_call>) {
    call.free();
}

/// Adds a read of one row for each key, or with bags, for each bag.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_add_read(
    call: Out<recore_call>,
    table: In<recore_table>,
    keys: In<u64>,
    key_count: usize,
    out: Out<f32>,
    out_len: usize,
) -> Status {
    add(call, || TableArgs::new(Kind::Read, table.get()?, keys, key_count, out.into_raw("out", out_len)))
}

/// Adds a write of one row for each key. Of equal keys in the call, the last wins.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_add_write(
    call: Out<recore_call>,
    table: In<recore_table>,
    keys: In<u64>,
    key_count: usize,
    rows: In<f32>,
    rows_len: usize,
) -> Status {
    add(call, || TableArgs::new(Kind::Write, table.get()?, keys, key_count, rows.into_raw("rows", rows_len)))
}

/// Adds one gradient for each key, or with bags, for each bag. All parts for a table make one step.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_add_update(
    call: Out<recore_call>,
    table: In<recore_table>,
    keys: In<u64>,
    key_count: usize,
    grads: In<f32>,
    grads_len: usize,
) -> Status {
    add(call, || {
        TableArgs::new(Kind::Update, table.get()?, keys, key_count, grads.into_raw("grads", grads_len))
    })
}

/// As recore_call_add_update, but the table keeps a copy of the gradients for recore_step.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_add_accumulate(
    call: Out<recore_call>,
    table: In<recore_table>,
    keys: In<u64>,
    key_count: usize,
    grads: In<f32>,
    grads_len: usize,
) -> Status {
    add(call, || {
        TableArgs::new(Kind::Accumulate, table.get()?, keys, key_count, grads.into_raw("grads", grads_len))
    })
}

/// Puts the keys into bags: bag b has those from offsets[b] up to offsets[b + 1]. The offsets start at 0,
/// never fall, and end at the number of keys. `mode` is RECORE_POOL_SUM or RECORE_POOL_MEAN.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_bags(
    call: Out<recore_call>,
    offsets: In<i64>,
    offset_count: usize,
    mode: u32,
) -> Status {
    set(call, |part| part.set_bags(offsets.into_raw("offsets", offset_count)?, mode))
}

/// Gives each key of the bags a weight.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_weights(
    call: Out<recore_call>,
    weights: In<f32>,
    weight_count: usize,
) -> Status {
    set(call, |part| weights.into_raw("weights", weight_count).map(|weights| part.weights = Some(weights)))
}

/// Names a key that reads as zeros, is never written or trained, and does not count in a mean.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_padding(call: Out<recore_call>, key: u64) -> Status {
    set(call, |part| Ok(part.padding.replace(key)))
}

/// Says that the part's rows or gradients start `stride` floats apart, as columns of a wider array do.
/// Its length need only reach the end of the last row. Parts may fill one another's gaps.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_stride(call: Out<recore_call>, stride: usize) -> Status {
    set(call, |part| Ok(part.stride.replace(stride)))
}

/// Makes a read give zeros for a key that has no row, in place of its initial row.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_missing_zeros(call: Out<recore_call>) -> Status {
    set_on_read(call, |part| {
        part.missing = Missing::Zeros;
        Ok(())
    })
}

/// Makes a read without bags also give 1 for each key that has a row, and 0 for the others.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_found(call: Out<recore_call>, found: Out<u8>, found_len: usize) -> Status {
    set_on_read(call, |part| found.into_raw("found", found_len).map(|found| part.found = Some(found)))
}

/// Makes a read without bags also give each key's optimizer state, from the same moment as its row.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_state_out(
    call: Out<recore_call>,
    state: Out<f32>,
    state_len: usize,
) -> Status {
    set_on_read(call, |part| state.into_raw("state", state_len).map(|state| part.state = Some(state)))
}

/// Makes a write set each key's optimizer state, which otherwise starts afresh.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_state_in(
    call: Out<recore_call>,
    state: In<f32>,
    state_len: usize,
) -> Status {
    set(call, |part| {
        require!(part.kind == Kind::Write, "this option is only for writes");
        state.into_raw("state", state_len).map(|state| part.state = Some(state))
    })
}

/// Runs the call. If any part is refused, no table changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn recore_call_run(call: In<recore_call>) -> Status {
    // SAFETY: the header asks that the arrays that were added be valid now.
    guard(|| unsafe { call.get()?.lock().unwrap().run() })
}

/// Checks the call, copies its inputs, and runs it in the background, with the learning rates as they are
/// now. A store's calls take effect in the order they were made, started or not. Outputs must stay valid
/// and untouched until the call ends. With 64 calls waiting, this blocks until one has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn recore_call_start(call: In<recore_call>, future: Out<*mut recore_future>) -> Status {
    let start = || {
        let call = call.get()?.lock().unwrap();
        // SAFETY: the header asks that the arrays be valid now, and the outputs until the call ends.
        Ok(OwnedFuture { future: unsafe { call.start() }?, uses_callers_memory: call.is_read() })
    };
    guard(|| future.set_handle(start))
}

/// Returns the call's status once it ends, or RECORE_PENDING after `seconds`: 0 polls, INFINITY waits.
#[unsafe(no_mangle)]
pub extern "C" fn recore_future_wait(future: In<recore_future>, seconds: f64) -> Status {
    guard(|| future.get()?.future.wait(to_duration(seconds)?))
}

pub fn to_duration(seconds: f64) -> Result<Duration> {
    require!(seconds >= 0.0, "a timeout must not be negative; got {seconds}");
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// Says whether the call has ended. Unlike a wait, it leaves an error for a flush to report.
#[unsafe(no_mangle)]
pub extern "C" fn recore_future_done(future: In<recore_future>, done: Out<bool>) -> Status {
    guard(|| done.set("done", || Ok(future.get()?.future.is_done())))
}

/// Frees the future. It first waits for work that uses the caller's buffers (a read, a copy, a transfer), so
/// that they can be freed next; other calls go on.
#[unsafe(no_mangle)]
pub extern "C" fn recore_future_free(future: Owned<recore_future>) {
    future.free();
}

//! Calls with several tables, with options, or in the background.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use recore_common::{Future, Result, Status, error, require};
use recore_engine::Missing;

use super::device::Gpu;
use super::part::{GradientPart, Part, Parts, ReadPart, WritePart};
use super::pointers::{Handle, In, Out, Owned};
use super::status::guard;
use super::table::TableHandle;

/// A call being put together: parts of one kind, for tables of one store. recore_call_add_* adds a part,
/// and recore_call_set_*, but for _set_device, changes the last one added. It keeps pointers, not copies, and
/// checks lengths when it runs. It can run any number of times.
pub struct CallHandle;

impl Handle for CallHandle {
    type Value = Mutex<Draft>;
    const NAME: &str = "call";
}

#[derive(Default)]
pub struct Draft {
    parts: Option<Parts>,
    pub gpu: Option<Gpu>,
}

impl Draft {
    fn run(&mut self) -> Result<()> {
        match (&mut self.parts, &self.gpu) {
            (None, _) => Ok(()),
            (Some(parts), None) => parts.run(),
            (Some(parts), Some(gpu)) => gpu.run(parts),
        }
    }

    fn start(&mut self) -> Result<Started> {
        let future = match (&mut self.parts, &self.gpu) {
            (None, _) => Arc::new(Future::finished()),
            (Some(parts), None) => parts.described().around(|| parts.start(|| Ok(())))?,
            (Some(parts), Some(gpu)) => gpu.start(parts)?,
        };
        Ok(Started { future, uses_callers_memory: matches!(self.parts, Some(Parts::Read(_))) })
    }
}

/// A call that was started in the background.
pub struct FutureHandle;

impl Handle for FutureHandle {
    type Value = Started;
    const NAME: &str = "future";
}

pub struct Started {
    future: Arc<Future>,
    uses_callers_memory: bool,
}

impl Started {
    /// For work that uses none of the caller's memory.
    pub fn detached(future: Arc<Future>) -> Self {
        Self { future, uses_callers_memory: false }
    }

    /// For work that does, and which freeing the future so waits for.
    pub fn borrowing(future: Arc<Future>) -> Self {
        Self { future, uses_callers_memory: true }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        if self.uses_callers_memory {
            self.future.join();
        }
    }
}

fn add(call: Out<CallHandle>, make: impl FnOnce() -> Result<Parts>) -> Status {
    guard(|| {
        let call = call.shared();
        match &mut call.get()?.lock().unwrap().parts {
            Some(parts) => parts.append(make()?),
            none => make().map(|parts| *none = Some(parts)),
        }
    })
}

fn set(call: Out<CallHandle>, change: impl FnOnce(&mut Parts) -> Result<()>) -> Status {
    let no_parts = || error!(InvalidArgument, "the call has no parts yet; add one first");
    guard(|| change(call.shared().get()?.lock().unwrap().parts.as_mut().ok_or_else(no_parts)?))
}

fn last_read(parts: &mut Parts) -> Result<&mut ReadPart> {
    let last = if let Parts::Read(parts) = parts { parts.last_mut() } else { None };
    last.ok_or_else(|| error!(InvalidArgument, "this option is only for reads"))
}

/// Makes a call with no parts.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_new(call: Out<*mut CallHandle>) -> Status {
    guard(|| call.set_handle(|| Ok(Mutex::default())))
}

/// Frees the call. What it started goes on.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_free(call: Owned<CallHandle>) {
    call.free();
}

/// Adds a read of one row for each key, or with bags, for each bag.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_add_read(
    call: Out<CallHandle>,
    table: In<TableHandle>,
    keys: In<u64>,
    key_count: usize,
    out: Out<f32>,
    out_len: usize,
) -> Status {
    add(call, || {
        Ok(Parts::Read(vec![ReadPart::new(Part::new(table, keys, key_count)?, out.buffer("out", out_len)?)]))
    })
}

/// Adds a write of one row for each key. Of equal keys in the call, the last wins.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_add_write(
    call: Out<CallHandle>,
    table: In<TableHandle>,
    keys: In<u64>,
    key_count: usize,
    rows: In<f32>,
    rows_len: usize,
) -> Status {
    add(call, || {
        Ok(Parts::Write(vec![WritePart::new(
            Part::new(table, keys, key_count)?,
            rows.buffer("rows", rows_len)?,
        )]))
    })
}

/// Adds one gradient for each key, or with bags, for each bag. All parts for a table make one step.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_add_update(
    call: Out<CallHandle>,
    table: In<TableHandle>,
    keys: In<u64>,
    key_count: usize,
    grads: In<f32>,
    grads_len: usize,
) -> Status {
    add(call, || {
        Ok(Parts::Update(vec![GradientPart::new(
            Part::new(table, keys, key_count)?,
            grads.buffer("grads", grads_len)?,
        )]))
    })
}

/// As recore_call_add_update, but the table keeps a copy of the gradients for recore_step.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_add_accumulate(
    call: Out<CallHandle>,
    table: In<TableHandle>,
    keys: In<u64>,
    key_count: usize,
    grads: In<f32>,
    grads_len: usize,
) -> Status {
    add(call, || {
        Ok(Parts::Accumulate(vec![GradientPart::new(
            Part::new(table, keys, key_count)?,
            grads.buffer("grads", grads_len)?,
        )]))
    })
}

/// Puts the keys into bags: bag b has those from offsets[b] up to offsets[b + 1]. The offsets start at 0,
/// never fall, and end at the number of keys. `mode` is RECORE_POOL_SUM or RECORE_POOL_MEAN.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_bags(
    call: Out<CallHandle>,
    offsets: In<i64>,
    offset_count: usize,
    mode: u32,
) -> Status {
    set(call, |parts| parts.last().set_bags(offsets.buffer("offsets", offset_count)?, mode))
}

/// Gives each key of the bags a weight.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_weights(
    call: Out<CallHandle>,
    weights: In<f32>,
    weight_count: usize,
) -> Status {
    set(call, |parts| {
        weights.buffer("weights", weight_count).map(|weights| parts.last().weights = Some(weights))
    })
}

/// Names a key that reads as zeros, is never written or trained, and does not count in a mean.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_padding(call: Out<CallHandle>, key: u64) -> Status {
    set(call, |parts| {
        parts.last().padding = Some(key);
        Ok(())
    })
}

/// Says that the part's rows or gradients start `stride` floats apart, as columns of a wider array do.
/// Its length need only reach the end of the last row. Parts may fill one another's gaps.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_stride(call: Out<CallHandle>, stride: usize) -> Status {
    set(call, |parts| {
        parts.last().stride = Some(stride);
        Ok(())
    })
}

/// Makes a read give zeros for a key that has no row, in place of its initial row.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_missing_zeros(call: Out<CallHandle>) -> Status {
    set(call, |parts| last_read(parts).map(|read| read.missing = Missing::Zeros))
}

/// Makes a read without bags also give 1 for each key that has a row, and 0 for the others.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_found(call: Out<CallHandle>, found: Out<u8>, found_len: usize) -> Status {
    set(call, |parts| {
        last_read(parts)?.found = Some(found.buffer("found", found_len)?);
        Ok(())
    })
}

/// Makes a read without bags also give each key's optimizer state, from the same moment as its row.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_state_out(
    call: Out<CallHandle>,
    state: Out<f32>,
    state_len: usize,
) -> Status {
    set(call, |parts| {
        last_read(parts)?.state = Some(state.buffer("state", state_len)?);
        Ok(())
    })
}

/// Makes a write set each key's optimizer state, which otherwise starts afresh.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_state_in(
    call: Out<CallHandle>,
    state: In<f32>,
    state_len: usize,
) -> Status {
    set(call, |parts| {
        let last = if let Parts::Write(parts) = parts { parts.last_mut() } else { None };
        let write = last.ok_or_else(|| error!(InvalidArgument, "this option is only for writes"))?;
        write.state = Some(state.buffer("state", state_len)?);
        Ok(())
    })
}

/// Runs the call. If any part is refused, no table changes.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_run(call: In<CallHandle>) -> Status {
    guard(|| call.get()?.lock().unwrap().run())
}

/// Checks the call, copies its inputs, and runs it in the background, with the learning rates as they are
/// now. A store's calls take effect in the order they were made, started or not. Outputs must stay valid
/// and untouched until the call ends. With 64 calls waiting, this waits for room.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_start(call: In<CallHandle>, future: Out<*mut FutureHandle>) -> Status {
    guard(|| future.set_handle(|| call.get()?.lock().unwrap().start()))
}

/// Returns the call's status once it ends, or RECORE_PENDING after `seconds`: 0 polls, INFINITY waits.
#[unsafe(no_mangle)]
pub extern "C" fn recore_future_wait(future: In<FutureHandle>, seconds: f64) -> Status {
    guard(|| future.get()?.future.wait(time_of(seconds)?))
}

pub fn time_of(seconds: f64) -> Result<Duration> {
    require!(seconds >= 0.0, "a timeout must not be negative; got {seconds}");
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// Says whether the call has ended. Unlike a wait, it leaves an error for a flush to report.
#[unsafe(no_mangle)]
pub extern "C" fn recore_future_done(future: In<FutureHandle>, done: Out<bool>) -> Status {
    guard(|| done.set("done", || Ok(future.get()?.future.is_done())))
}

/// Frees the future. It first waits for work that uses the caller's buffers (a read, a copy, a transfer), so
/// that they can be freed next; other calls go on.
#[unsafe(no_mangle)]
pub extern "C" fn recore_future_free(future: Owned<FutureHandle>) {
    future.free();
}

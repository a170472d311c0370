//! The functions of `include/recore.h` that Python uses.

use std::ffi::c_char;

pub type Status = i32;

pub enum Store {}
pub enum Server {}
pub enum Table {}
pub enum Call {}
pub enum Future {}
pub enum Scan {}

/// A pointer that may go with a call to another thread.
#[repr(transparent)]
pub struct Ptr<T>(pub *mut T);

// SAFETY: handles may be shared between threads, and buffers are only passed on to the library.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Ptr<T> {}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::new(std::ptr::null())
    }
}

impl<T> Ptr<T> {
    pub fn new(pointer: *const T) -> Self {
        Self(pointer.cast_mut())
    }
}

type Text = Ptr<c_char>;

unsafe extern "C" {
    pub fn recore_last_error() -> *const c_char;
    pub fn recore_version() -> *const c_char;
    pub fn recore_text_free(text: Text);

    pub fn recore_set_interrupt(is_interrupted: extern "C" fn() -> bool) -> Status;
    pub fn recore_list_checkpoints(path: Text, json: &mut Text) -> Status;
    pub fn recore_reshard(options: Text, json: &mut Text) -> Status;
    pub fn recore_trace_start(options: Text) -> Status;
    pub fn recore_trace_stop() -> Status;
    pub fn recore_server_start(options: Text, server: &mut Ptr<Server>) -> Status;
    pub fn recore_server_address(server: Ptr<Server>, address: &mut Text) -> Status;
    pub fn recore_server_close(server: Ptr<Server>) -> Status;
    pub fn recore_server_abandon(server: Ptr<Server>) -> Status;
    pub fn recore_server_free(server: Ptr<Server>);

    pub fn recore_store_connect(options: Text, store: &mut Ptr<Store>) -> Status;
    pub fn recore_store_open(options: Text, store: &mut Ptr<Store>) -> Status;
    pub fn recore_store_find(name: Text, store: &mut Ptr<Store>) -> Status;
    pub fn recore_store_flush(store: Ptr<Store>) -> Status;
    pub fn recore_store_close(store: Ptr<Store>) -> Status;
    pub fn recore_prepare_exit() -> Status;
    pub fn recore_store_abandon(store: Ptr<Store>) -> Status;
    pub fn recore_store_free(store: Ptr<Store>);
    pub fn recore_store_stats(store: Ptr<Store>, json: &mut Text) -> Status;
    pub fn recore_store_create_table(
        store: Ptr<Store>,
        name: Text,
        width: usize,
        settings: Text,
        exist_ok: bool,
        table: &mut Ptr<Table>,
    ) -> Status;
    pub fn recore_store_table(store: Ptr<Store>, name: Text, table: &mut Ptr<Table>) -> Status;
    pub fn recore_store_drop_table(store: Ptr<Store>, name: Text) -> Status;

    pub fn recore_store_checkpoint_start(
        store: Ptr<Store>,
        label: Text,
        future: &mut Ptr<Future>,
        json: &mut Text,
    ) -> Status;
    pub fn recore_store_checkpoints(store: Ptr<Store>, json: &mut Text) -> Status;
    pub fn recore_store_current_checkpoint(store: Ptr<Store>, json: &mut Text) -> Status;
    pub fn recore_store_rollback(store: Ptr<Store>, checkpoint: Text) -> Status;
    pub fn recore_store_refresh(store: Ptr<Store>, moved: &mut bool) -> Status;
    pub fn recore_store_drop_checkpoint(store: Ptr<Store>, checkpoint: Text) -> Status;
    pub fn recore_store_copy_checkpoint(store: Ptr<Store>, path: Text, checkpoint: Text) -> Status;
    pub fn recore_store_compact(store: Ptr<Store>) -> Status;

    pub fn recore_table_free(table: Ptr<Table>);
    pub fn recore_table_width(table: Ptr<Table>, width: &mut usize) -> Status;
    pub fn recore_table_state_width(table: Ptr<Table>, width: &mut usize) -> Status;
    pub fn recore_table_settings(table: Ptr<Table>, json: &mut Text) -> Status;
    pub fn recore_table_info(table: Ptr<Table>, json: &mut Text) -> Status;
    pub fn recore_table_configure(table: Ptr<Table>, settings: Text) -> Status;
    pub fn recore_table_offer(table: Ptr<Table>, offer: Text, inherits: &mut bool) -> Status;
    pub fn recore_table_schedule_lr(table: Ptr<Table>, lr: f64, unscaled: f64, starts: bool) -> Status;
    pub fn recore_table_gradients(
        table: Ptr<Table>,
        keys: Ptr<u64>,
        key_count: usize,
        occurrences: Ptr<u32>,
        occurrences_len: usize,
        grads: Ptr<f32>,
        grads_len: usize,
        count: &mut usize,
    ) -> Status;
    pub fn recore_table_stats(table: Ptr<Table>, json: &mut Text) -> Status;
    pub fn recore_table_len(table: Ptr<Table>, rows: &mut u64) -> Status;
    pub fn recore_table_lr(table: Ptr<Table>, lr: &mut f64) -> Status;
    pub fn recore_table_set_lr(table: Ptr<Table>, lr: f64) -> Status;
    pub fn recore_table_steps(table: Ptr<Table>, steps: &mut u64) -> Status;
    pub fn recore_table_set_steps(table: Ptr<Table>, steps: u64) -> Status;
    pub fn recore_table_contains(
        table: Ptr<Table>,
        keys: Ptr<u64>,
        count: usize,
        found: Ptr<u8>,
        len: usize,
    ) -> Status;
    pub fn recore_table_delete(table: Ptr<Table>, keys: Ptr<u64>, count: usize, deleted: &mut u64) -> Status;
    pub fn recore_table_prefetch(table: Ptr<Table>, keys: Ptr<u64>, count: usize) -> Status;
    pub fn recore_table_clear(table: Ptr<Table>) -> Status;

    pub fn recore_scan_new(table: Ptr<Table>, scan: &mut Ptr<Scan>) -> Status;
    pub fn recore_scan_next(
        scan: Ptr<Scan>,
        keys: Ptr<u64>,
        key_count: usize,
        rows: Ptr<f32>,
        rows_len: usize,
        state: Ptr<f32>,
        state_len: usize,
        count: &mut usize,
    ) -> Status;
    pub fn recore_scan_free(scan: Ptr<Scan>);

    pub fn recore_call_new(call: &mut Ptr<Call>) -> Status;
    pub fn recore_call_free(call: Ptr<Call>);
    pub fn recore_call_add_read(
        call: Ptr<Call>,
        table: Ptr<Table>,
        keys: Ptr<u64>,
        count: usize,
        out: Ptr<f32>,
        len: usize,
    ) -> Status;
    pub fn recore_call_add_write(
        call: Ptr<Call>,
        table: Ptr<Table>,
        keys: Ptr<u64>,
        count: usize,
        rows: Ptr<f32>,
        len: usize,
    ) -> Status;
    pub fn recore_call_add_update(
        call: Ptr<Call>,
        table: Ptr<Table>,
        keys: Ptr<u64>,
        count: usize,
        grads: Ptr<f32>,
        len: usize,
    ) -> Status;
    pub fn recore_call_add_accumulate(
        call: Ptr<Call>,
        table: Ptr<Table>,
        keys: Ptr<u64>,
        count: usize,
        grads: Ptr<f32>,
        len: usize,
    ) -> Status;
    pub fn recore_call_set_bags(call: Ptr<Call>, offsets: Ptr<i64>, count: usize, mode: u32) -> Status;
    pub fn recore_call_set_weights(call: Ptr<Call>, weights: Ptr<f32>, count: usize) -> Status;
    pub fn recore_call_set_padding(call: Ptr<Call>, key: u64) -> Status;
    pub fn recore_call_set_stride(call: Ptr<Call>, stride: usize) -> Status;
    pub fn recore_call_set_missing_zeros(call: Ptr<Call>) -> Status;
    pub fn recore_call_set_found(call: Ptr<Call>, found: Ptr<u8>, len: usize) -> Status;
    pub fn recore_call_set_state_out(call: Ptr<Call>, state: Ptr<f32>, len: usize) -> Status;
    pub fn recore_call_set_state_in(call: Ptr<Call>, state: Ptr<f32>, len: usize) -> Status;
    pub fn recore_call_run(call: Ptr<Call>) -> Status;
    pub fn recore_call_start(call: Ptr<Call>, future: &mut Ptr<Future>) -> Status;
    pub fn recore_future_wait(future: Ptr<Future>, seconds: f64) -> Status;
    pub fn recore_future_done(future: Ptr<Future>, done: &mut bool) -> Status;
    pub fn recore_future_free(future: Ptr<Future>);

    pub fn recore_step(tables: *const Ptr<Table>, count: usize) -> Status;
    pub fn recore_apply_gradients(tables: *const Ptr<Table>, count: usize) -> Status;
    pub fn recore_discard(tables: *const Ptr<Table>, count: usize) -> Status;
    pub fn recore_scale_gradients(tables: *const Ptr<Table>, count: usize, factor: f64) -> Status;
    pub fn recore_gradient_norm(
        tables: *const Ptr<Table>,
        count: usize,
        order: f64,
        norm: &mut f64,
    ) -> Status;
}

//! Taking, listing and choosing the checkpoints of a store with a path.

use std::ffi::c_char;
use std::time::Duration;

use recore_common::Status;
use recore_engine::Backend;

use super::call::{OwnedFuture, recore_future};
use super::guard::guard;
use super::pointers::{In, Out};
use super::store::recore_store;
use crate::store::checkpoints::{list_checkpoints, parse_label};

/// Writes the store as it is now, between calls, and returns once that will outlast a crash. Other threads'
/// calls go on meanwhile. `label` is a JSON object, which may give a "name" to keep it under, and "metadata":
/// any JSON up to 64 KiB. `json`, for recore_text_free, has those and its "id", "uid" and "time".
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_checkpoint(
    store: In<recore_store>,
    label: In<c_char>,
    json: Out<*mut c_char>,
) -> Status {
    guard(|| {
        json.set_json(|| {
            let (future, checkpoint) = store.get()?.start_checkpoint(parse_label(label.text("label")?)?)?;
            future.wait(Duration::MAX).map(|()| checkpoint)
        })
    })
}

/// As recore_store_checkpoint, but returns as soon as its snapshot has been taken, which is after any
/// earlier checkpoint has ended. It counts only once `future` has succeeded.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_checkpoint_start(
    store: In<recore_store>,
    label: In<c_char>,
    future: Out<*mut recore_future>,
    json: Out<*mut c_char>,
) -> Status {
    let mut info = None;
    let start = |info: &mut _| {
        let (future, checkpoint) = store.get()?.start_checkpoint(parse_label(label.text("label")?)?)?;
        *info = Some(checkpoint);
        Ok(OwnedFuture::detached(future))
    };
    guard(|| json.set_json(|| future.set_handle(|| start(&mut info)).map(|()| info)))
}

/// Gives a JSON array of the complete checkpoints, oldest first, for recore_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_checkpoints(store: In<recore_store>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_json(|| store.get()?.checkpoints()))
}

/// Lists the checkpoints in a store's or a shard's directory, without opening it. `json`, for recore_text_free, has
/// "checkpoints", as recore_store_checkpoints gives them, and "head": an id, or null.
#[unsafe(no_mangle)]
pub extern "C" fn recore_list_checkpoints(path: In<c_char>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_json(|| list_checkpoints(path.text("path")?)))
}

/// Gives the checkpoint that the store was last equal to, or else null, as JSON for recore_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_current_checkpoint(store: In<recore_store>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_json(|| store.get()?.current_checkpoint()))
}

/// Puts the store at `checkpoint`: a name, a uid, or an id in decimal. A writer loses its changes since the last
/// checkpoint, and will open at this one. A reader stays at it until recore_store_refresh.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_rollback(store: In<recore_store>, checkpoint: In<c_char>) -> Status {
    guard(|| store.get()?.roll_back(checkpoint.text("checkpoint")?))
}

/// Moves a read-only store to the writer's last checkpoint now, and says whether that was a new one. Each call
/// sees all of one checkpoint. If the new one is damaged, the store goes on serving the old.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_refresh(store: In<recore_store>, moved: Out<bool>) -> Status {
    guard(|| moved.set("moved", || store.get()?.enter()?.checkpoints()?.refresh()))
}

/// Deletes a checkpoint, other than the one that the store opens at.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_drop_checkpoint(store: In<recore_store>, checkpoint: In<c_char>) -> Status {
    guard(|| store.get()?.drop_checkpoint(checkpoint.text("checkpoint")?))
}

/// Makes a new store at `path` that holds only `checkpoint`; with "", the one that this store was last at.
/// With an "s3://" URL, it replaces this store's earlier copy there, and uploads only the files that are new.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_copy_checkpoint(
    store: In<recore_store>,
    path: In<c_char>,
    checkpoint: In<c_char>,
) -> Status {
    guard(|| {
        let which = Some(checkpoint.text("checkpoint")?).filter(|which| !which.is_empty());
        store.get()?.copy_checkpoint(which, path.text("path")?)
    })
}

/// Frees all the disk space that no checkpoint needs. It first checkpoints any changes.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_compact(store: In<recore_store>) -> Status {
    guard(|| store.get()?.compact())
}

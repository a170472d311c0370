//! Taking, listing and choosing the checkpoints of a store with a path.

use std::ffi::c_char;
use std::time::Duration;

use recore_common::Status;

use super::call::{FutureHandle, Started};
use super::pointers::{In, Out};
use super::status::guard;
use super::store::StoreHandle;
use crate::checkpoints::{list_at, parse_label};
use crate::store::to_json;

/// Writes the store as it is now, between calls, and returns once that will outlast a crash. Other threads'
/// calls go on meanwhile. `label` is a JSON object, which may give a "name" to keep it under, and "metadata":
/// any JSON up to 64 KiB. `json`, for recore_text_free, has those and its "id", "uid" and "time".
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_checkpoint(
    store: In<StoreHandle>,
    label: In<c_char>,
    json: Out<*mut c_char>,
) -> Status {
    guard(|| {
        json.set_text(|| {
            let (future, checkpoint) = store.get()?.start_checkpoint(parse_label(label.text("label")?)?)?;
            future.wait(Duration::MAX).map(|()| to_json(&checkpoint))
        })
    })
}

/// As recore_store_checkpoint, but returns as soon as later calls will be left out of it, which is after any
/// earlier checkpoint has ended. It counts only once `future` has succeeded.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_checkpoint_start(
    store: In<StoreHandle>,
    label: In<c_char>,
    future: Out<*mut FutureHandle>,
    json: Out<*mut c_char>,
) -> Status {
    guard(|| {
        json.set_text(|| {
            let mut text = String::new();
            future.set_handle(|| {
                let (future, checkpoint) =
                    store.get()?.start_checkpoint(parse_label(label.text("label")?)?)?;
                text = to_json(&checkpoint);
                Ok(Started::detached(future))
            })?;
            Ok(text)
        })
    })
}

/// Gives a JSON array of the complete checkpoints, oldest first, for recore_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_checkpoints(store: In<StoreHandle>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_text(|| Ok(to_json(&store.get()?.list_checkpoints()?))))
}

/// Lists the checkpoints in a store's or a shard's directory, without opening it. `json`, for recore_text_free, has
/// "checkpoints", as recore_store_checkpoints gives them, and "head": an id, or null.
#[unsafe(no_mangle)]
pub extern "C" fn recore_list_checkpoints(path: In<c_char>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_text(|| Ok(to_json(&list_at(path.text("path")?)?))))
}

/// Gives the checkpoint that the store was last equal to, or else null, as JSON for recore_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_current_checkpoint(store: In<StoreHandle>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_text(|| Ok(to_json(&store.get()?.current_checkpoint()?))))
}

/// Puts the store at `checkpoint`: a name, a uid, or an id in decimal. A writer loses its changes since the last
/// checkpoint, and will open at this one. A reader stays at it until recore_store_refresh.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_rollback(store: In<StoreHandle>, checkpoint: In<c_char>) -> Status {
    guard(|| store.get()?.roll_back(checkpoint.text("checkpoint")?))
}

/// Moves a read-only store to the writer's last checkpoint now, and says whether that was a new one. Each call
/// sees all of one checkpoint. If the new one is damaged, the store goes on serving the old.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_refresh(store: In<StoreHandle>, moved: Out<bool>) -> Status {
    guard(|| moved.set("moved", || store.get()?.refresh()))
}

/// Deletes a checkpoint, other than the one that the store opens at.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_drop_checkpoint(store: In<StoreHandle>, checkpoint: In<c_char>) -> Status {
    guard(|| store.get()?.drop_checkpoint(checkpoint.text("checkpoint")?))
}

/// Makes a new store at `path` that holds only `checkpoint`; with "", the one that this store was last at.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_copy_checkpoint(
    store: In<StoreHandle>,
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
pub extern "C" fn recore_store_compact(store: In<StoreHandle>) -> Status {
    guard(|| store.get()?.compact())
}

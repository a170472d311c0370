//! The kinds of error. The C header is made from this file, and servers send the names, so neither changes.

use serde::{Deserialize, Serialize};

/// What became of a call. The numbers never change; later releases may add more.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// It succeeded.
    #[serde(skip)]
    Ok = 0,
    /// An argument is null, malformed or past a limit.
    InvalidArgument = 1,
    /// No such store, table or checkpoint, or the table was dropped.
    NotFound = 2,
    /// The name is taken.
    AlreadyExists = 3,
    /// The store's budget, or the system, has no room.
    OutOfMemory = 4,
    /// A gradient or its weight is NaN or infinite.
    NonFinite = 5,
    /// The store was closed.
    Closed = 6,
    /// The handle was made before a fork, and this is the child.
    Forked = 7,
    /// A wait ran out. The call goes on.
    Pending = 8,
    /// The call failed after changing some of its rows. No row is torn.
    Incomplete = 9,
    /// A bug in recore.
    Internal = 10,
    /// The disk refused a read or a write. It may be full.
    #[serde(rename = "io")]
    Disk = 11,
    /// A file is damaged, missing or from another store. The message names it.
    Damaged = 12,
    /// A file has the format of a later release.
    NewerFormat = 13,
    /// Another writer has the directory open.
    Locked = 14,
    /// The call would change a store that was opened read-only, or with a token that only reads.
    ReadOnly = 15,
    /// It cannot be done here or now: say, a driver is missing, or a server is full. The message says why.
    Unavailable = 16,
    /// The peer could not be reached, or the connection has ended.
    Disconnected = 17,
    /// The peer did not answer in time. The call has ended, and so has its connection.
    Deadline = 18,
    /// The peer refused a token, or an access to its memory.
    Denied = 19,
    /// A GPU or a network adapter failed a call.
    Device = 20,
    /// A server has restarted without some of its updates. Roll the store back to go on.
    LostUpdates = 21,
    /// The check given to recore_set_interrupt ended a wait.
    Interrupted = 22,
}

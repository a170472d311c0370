//! The protocol. Rows travel in flat pieces, and all else as JSON.

mod ask;
mod epoch;
mod piece;
mod session;

use bytemuck::{Pod, Zeroable};
use recore_common::{Error, Result, error};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use ask::{Alter, Ask, Greeting, Hello, Listing, Seat, ShardStatus, StopSave};
pub use epoch::{MAX_ROLLBACKS, Rollback, epoch_after};
pub use piece::{Answer, Flags, Head, Piece, PieceMut, Pieces, decode_rows};
pub use recore_transfer::MAX_FRAME_BYTES;
pub use session::{
    Held, LastChange, Numbers, Outcome, Presence, Standing, has_changed, is_final, is_tallied, last_changes,
    mark,
};

const _: () = assert!(cfg!(target_endian = "little"), "arrays travel as they lie in memory");

pub const VERSION: u16 = 1;

/// The most bytes of one request or reply in JSON.
pub const MAX_JSON_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The body goes on in the next frame.
    More = 1,
    /// The sender is alive, and has nothing to say yet.
    Working,
    Done,
    /// The body is an `Error`.
    Refused,
    Ask,
    Read,
    Contains,
    Prefetch,
    Write,
    Update,
    Delete,
    /// Of all ranks' gradients.
    Norm,
    Alter,
    /// The next requests belong to a trace. The body is a `Traced`.
    Trace,
}

impl Kind {
    /// For a request: what traces and metrics call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Contains => "contains",
            Self::Prefetch => "prefetch",
            Self::Write => "write",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Norm => "norm",
            Self::Alter => "alter",
            _ => "ask",
        }
    }

    /// Whether its pieces come with rows.
    pub fn has_rows(self) -> bool {
        matches!(self, Self::Write | Self::Update | Self::Norm)
    }
}

/// The span that awaits some requests, and how many they are.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Traced {
    pub trace: u64,
    pub parent: u64,
    pub weight: u32,
    pub requests: u32,
}

/// What each frame begins with.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    version: u16,
    kind: u16,
    /// For a change: rises each time that the caller has it tried again.
    pub attempt: u32,
    /// For a change: its place among its session's, from 1.
    pub number: u64,
}

impl Header {
    pub const BYTES: usize = size_of::<Self>();

    pub fn of(kind: Kind) -> Self {
        Self { version: VERSION, kind: kind as u16, attempt: 0, number: 0 }
    }

    pub fn write_to(self, frame: &mut [u8]) {
        frame[..Self::BYTES].copy_from_slice(bytemuck::bytes_of(&self));
    }

    pub fn parse(frame: &[u8]) -> Result<(Kind, Self)> {
        use Kind::*;
        let header: Self =
            bytemuck::pod_read_unaligned(frame.get(..Self::BYTES).ok_or_else(|| malformed("header"))?);
        let kinds = [
            More, Working, Done, Refused, Ask, Read, Contains, Prefetch, Write, Update, Delete, Norm, Alter,
            Trace,
        ];
        let kind = kinds.into_iter().find(|&kind| kind as u16 == header.kind && header.version == VERSION);
        Ok((kind.ok_or_else(|| malformed("version or kind"))?, header))
    }
}

/// It ends the connection.
pub fn malformed(what: &str) -> Error {
    error!(Disconnected, "a message has a malformed {what}")
}

pub fn lost_updates() -> Error {
    error!(
        LostUpdates,
        "the server has restarted without saving, or was left in a rollback, and lost updates; connect with \
         `recover` to go back to what was last saved, or roll the store back to a checkpoint"
    )
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("its keys are text or numbers")
}

/// JSON that is well formed, but not understood, may be a later release's. Another try would not help.
pub fn from_json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|cause| match cause.is_data() {
        true => error!(
            Unavailable,
            "a message is not of this release's protocol: {cause:.200}",
            cause = cause.to_string()
        ),
        false => malformed("body"),
    })
}

/// The frames of a message whose body may be too long for one.
pub fn frames(kind: Kind, body: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let room = MAX_FRAME_BYTES - Header::BYTES;
    let count = body.len().div_ceil(room).max(1);
    (0..count).map(move |at| {
        let header = Header::of(if at + 1 < count { Kind::More } else { kind });
        [bytemuck::bytes_of(&header), &body[at * room..body.len().min((at + 1) * room)]].concat()
    })
}

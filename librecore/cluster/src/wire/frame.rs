//! Frames, and the JSON bodies that may span several.

use std::time::Instant;

use bytemuck::{CheckedBitPattern, Pod, Zeroable};
use recore_common::{Error, Result, error};
use recore_transfer::{Channel, MAX_FRAME_BYTES};
use serde::Serialize;
use serde::de::DeserializeOwned;

const _: () = assert!(cfg!(target_endian = "little"), "arrays travel as they lie in memory");

pub const VERSION: u16 = 1;

/// The most bytes of one request or reply in JSON.
pub const MAX_JSON_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, CheckedBitPattern)]
#[repr(u16)]
pub enum Kind {
    /// The body continues in the next frame.
    Continuation = 1,
    /// The sender is alive, and has nothing to say yet.
    Heartbeat,
    Reply,
    /// The body is an `Error`.
    ErrorReply,
    Control,
    Read,
    Contains,
    Prefetch,
    Write,
    Update,
    Delete,
    /// Of all ranks' gradients.
    Norm,
    Ddl,
    /// The next requests belong to a trace. The body is a `Traced`.
    Trace,
    /// `Records` for the checkpoint that is being restored.
    Restore,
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
            Self::Ddl => "alter",
            _ => "ask",
        }
    }

    pub fn is_read(self) -> bool {
        matches!(self, Self::Read | Self::Contains | Self::Prefetch)
    }

    /// Whether it is a barrier for the ranks of a group.
    pub fn has_gradients(self) -> bool {
        matches!(self, Self::Update | Self::Norm)
    }

    /// Whether its batches come with rows.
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
    /// For a mutation: rises each time that the caller retries it.
    pub attempt: u32,
    /// For a mutation: its sequence number in its session, from 1.
    pub sequence: u64,
}

impl Header {
    pub const BYTES: usize = size_of::<Self>();

    pub fn of(kind: Kind) -> Self {
        Self { version: VERSION, kind: kind as u16, attempt: 0, sequence: 0 }
    }

    pub fn write_to(self, frame: &mut [u8]) {
        frame[..Self::BYTES].copy_from_slice(bytemuck::bytes_of(&self));
    }

    pub fn parse(frame: &[u8]) -> Result<(Kind, Self)> {
        let bytes = frame.get(..Self::BYTES).ok_or_else(|| malformed("header"))?;
        let header: Self = bytemuck::pod_read_unaligned(bytes);
        let kind = bytemuck::checked::try_cast(header.kind).ok().filter(|_| header.version == VERSION);
        Ok((kind.ok_or_else(|| malformed("version or kind"))?, header))
    }
}

/// This error closes the connection.
pub fn malformed(what: &str) -> Error {
    error!(Disconnected, "a message has a malformed {what}")
}

pub fn lost_updates() -> Error {
    error!(
        LostUpdates,
        "the server was killed without a log, or was left in a rollback, and lost updates; connect with \
         `recover` to go back to what was last saved, or roll the store back to a checkpoint"
    )
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("its keys are text or numbers")
}

/// JSON that is well formed, but not understood, may be a later release's. A retry would not help.
pub fn from_json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|cause| match cause.is_data() {
        true => {
            error!(Unavailable, "a message is not of this release's protocol: {:.200}", cause.to_string())
        }
        false => malformed("body"),
    })
}

/// A u64 length, that much JSON, and then bytes.
pub fn join_body(json: &impl Serialize, bytes: &[u8]) -> Vec<u8> {
    let json = to_json(json);
    [&(json.len() as u64).to_le_bytes()[..], &json, bytes].concat()
}

pub fn split_body<T: DeserializeOwned>(body: &[u8]) -> Result<(T, &[u8])> {
    let split =
        |(length, rest): (&[u8; 8], _)| <[u8]>::split_at_checked(rest, u64::from_le_bytes(*length) as usize);
    let (json, bytes) = body.split_first_chunk().and_then(split).ok_or_else(|| malformed("length"))?;
    Ok((from_json(json)?, bytes))
}

/// Sends a message in as many frames as it needs. Each has until `deadline()`.
pub fn send(channel: &mut Channel, kind: Kind, body: &[u8], deadline: impl Fn() -> Instant) -> Result<()> {
    let most = MAX_FRAME_BYTES - Header::BYTES;
    let count = body.len().div_ceil(most).max(1);
    (0..count).try_for_each(|at| {
        let header = Header::of(if at + 1 < count { Kind::Continuation } else { kind });
        let frame = [bytemuck::bytes_of(&header), &body[at * most..body.len().min((at + 1) * most)]].concat();
        channel.send_from(&frame, deadline())
    })
}

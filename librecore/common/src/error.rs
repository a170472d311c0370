//! Why a call failed.

use std::collections::{HashMap, TryReserveError};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::status::Status;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// On the wire it is an object with one field: `{"not_found": "..."}`.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display, derive_more::Error)]
#[display("{message}")]
pub struct Error {
    /// What callers decide by. It is never `Ok`.
    pub status: Status,
    /// What was wrong, and what to do.
    pub message: String,
}

/// Makes an [`Error`] with that [`Status`] and a formatted message.
#[macro_export]
macro_rules! error {
    ($status:ident, $($message:tt)+) => {
        $crate::Error::new($crate::Status::$status, format!($($message)+))
    };
}

/// Returns such an error.
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error!($($error)+))
    };
}

/// Returns [`Status::InvalidArgument`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!(InvalidArgument, $($message)+);
        }
    };
}

impl Error {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    /// For a failure that comes after the call has begun to change rows.
    pub fn part_way(self) -> Self {
        Self::new(Status::Incomplete, format!("only some rows were changed: {self}"))
    }

    /// The same error, with `context` before its message.
    pub fn within(self, context: &str) -> Self {
        Self::new(self.status, format!("{context}: {self}"))
    }
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map([(self.status, &self.message)])
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Vec::from_iter(HashMap::<Status, String>::deserialize(deserializer)?);
        let [(status, message)] =
            fields.try_into().map_err(|_| de::Error::custom("an error has one field"))?;
        Ok(Self { status, message })
    }
}

impl From<TryReserveError> for Error {
    fn from(cause: TryReserveError) -> Self {
        error!(OutOfMemory, "no memory for this call's working space ({cause}); send smaller batches")
    }
}

//! The protobuf messages of RecStore's service, which are the same over gRPC and bRPC.
//!
//! Fields numbered 1000 are recore's [extension](super::extension).

use bytes::Bytes;
use prost::Message;

pub const CLEAR: i32 = 0;
pub const RELOAD: i32 = 1;
pub const LOAD_FAKE: i32 = 2;
pub const DUMP_FAKE: i32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Get,
    Put,
    Update,
    Init,
    Command,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Get => "GetParameter",
            Self::Put => "PutParameter",
            Self::Update => "UpdateParameter",
            Self::Init => "InitEmbeddingTable",
            Self::Command => "Command",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Get, Self::Put, Self::Update, Self::Init, Self::Command]
            .into_iter()
            .find(|it| it.name() == name)
    }
}

pub enum Response {
    Message(Vec<u8>),
    /// A get's payload.
    Rows(Vec<u8>),
}

#[derive(Message)]
pub struct GetRequest {
    #[prost(bytes = "bytes", tag = "1")]
    pub keys: Bytes,
    /// An `ExtRequest` as JSON, which takes the place of the keys.
    #[prost(string, optional, tag = "1000")]
    pub ask: Option<String>,
}

#[derive(Message)]
pub struct GetResponse {
    #[prost(bytes = "bytes", tag = "1")]
    pub parameter_value: Bytes,
    #[prost(string, optional, tag = "1000")]
    pub answer: Option<String>,
}

#[derive(Message)]
pub struct PutRequest {
    #[prost(bytes = "bytes", tag = "2")]
    pub parameter_value: Bytes,
}

/// An update's, with gradients, and an init's, with JSON.
#[derive(Message)]
pub struct TableRequest {
    #[prost(string, optional, tag = "1")]
    pub table_name: Option<String>,
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub payload: Option<Bytes>,
    #[prost(double, optional, tag = "1000")]
    pub lr: Option<f64>,
}

/// The response to a put, an update and an init.
#[derive(Message)]
pub struct Success {
    #[prost(bool, optional, tag = "1")]
    pub success: Option<bool>,
}

/// Its third list of arguments has no use.
#[derive(Message)]
pub struct CommandRequest {
    #[prost(int32, tag = "1")]
    pub command: i32,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub arg1: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    pub arg2: Vec<Bytes>,
}

#[derive(Message)]
pub struct CommandResponse {
    #[prost(bytes = "bytes", tag = "1")]
    pub reply: Bytes,
}

//! gRPC's service name and codec.

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

use super::messages::{GetResponse, Response};

pub const NAME: &str = "recstoreps.ParameterService";

/// Leaves decoding to the service, which bRPC shares.
pub struct Raw;

impl Codec for Raw {
    type Encode = Response;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Response;
    type Error = Status;

    fn encode(&mut self, response: Response, out: &mut EncodeBuf) -> Result<(), Status> {
        match response {
            Response::Message(message) => out.put_slice(&message),
            Response::Rows(rows) => {
                let response = GetResponse { parameter_value: rows.into(), answer: None };
                out.reserve(response.encoded_len());
                response.encode(out).expect("the buffer grows");
            }
        }
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}

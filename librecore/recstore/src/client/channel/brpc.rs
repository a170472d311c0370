//! Calls over bRPC, one at a time.

use std::io;

use bytes::Bytes;
use recore_common::{Error, Result, error};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::protocol::brpc::*;
use crate::protocol::messages::Method;

/// The stream, and the id of its last call.
pub struct Brpc(Mutex<(TcpStream, i64)>);

impl Brpc {
    pub fn over(stream: TcpStream) -> Self {
        Self((stream, 0).into())
    }

    /// Gives the reply's message and its attachment.
    pub async fn call(
        &self,
        method: Method,
        message: Vec<u8>,
        token: Option<String>,
    ) -> Result<(Bytes, Bytes)> {
        let (stream, id) = &mut *self.0.lock().await;
        *id += 1;
        let request = Meta {
            request: Some(RequestMeta { service_name: NAME.into(), method_name: method.name().into() }),
            correlation_id: Some(*id),
            authentication_data: token.filter(|_| *id == 1).map(String::into_bytes),
            ..Meta::default()
        };
        let (meta, mut rest) = exchange(stream, request, &message)
            .await
            .map_err(|cause| error!(Disconnected, "bRPC failed: {cause}"))?;
        let is_its_reply = meta.correlation_id == Some(*id) && meta.compress_type == 0;
        match (meta.take_attachment(&mut rest).filter(|_| is_its_reply), meta.response) {
            (Some(attachment), Some(ResponseMeta { error_code: None | Some(0), .. })) => {
                Ok((rest, attachment))
            }
            (Some(_), Some(ResponseMeta { error_code: Some(code), error_text })) => {
                Err(error(code, &error_text))
            }
            _ => Err(error!(Disconnected, "the reply is malformed, compressed, or another call's")),
        }
    }
}

async fn exchange(stream: &mut TcpStream, request: Meta, message: &[u8]) -> io::Result<(Meta, Bytes)> {
    request.send(stream, message, &[]).await?;
    let first = stream.read_u8().await?;
    let ((meta, len), mut rest) = (Meta::read(stream, first).await?, Vec::new());
    // Memory is taken only as bytes come, whatever length they claim.
    if stream.take(len as u64).read_to_end(&mut rest).await? < len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((meta, rest.into()))
}

fn error(code: i32, text: &str) -> Error {
    match code {
        EINVAL | EREQUEST => error!(InvalidArgument, "{text}"),
        ELIMIT => error!(OutOfMemory, "{text}"),
        ERPCAUTH => error!(Denied, "{text}"),
        EPERM => error!(ReadOnly, "{text}"),
        ENOSERVICE | ENOMETHOD => error!(Unavailable, "{text}"),
        code => error!(Disconnected, "bRPC gave error {code}: {text}"),
    }
}

//! The service over bRPC's baidu_std: "PRPC", two big-endian sizes, then meta, message and attachment.

use std::io;

use bytes::{Buf, Bytes};
use prost::Message;
use recore_cluster::Charge;
use recore_common::{Error, Result, Status};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::peer::{Peer, Stream};
use super::service::{Request, Service};
use crate::protocol::messages::{Method, Response};

const MAGIC: &[u8; 4] = b"PRPC";
const NAME: &str = "recstoreps_brpc.ParameterService";
const MAX_META_BYTES: usize = 64 << 10;
const CHUNK_BYTES: usize = 1 << 20;

// bRPC's codes, and the system's that it passes on.
const EPERM: i32 = 1;
const EINVAL: i32 = 22;
const ENOSERVICE: i32 = 1001;
const ENOMETHOD: i32 = 1002;
const EREQUEST: i32 = 1003;
const ERPCAUTH: i32 = 1004;
const EINTERNAL: i32 = 2001;
const ELOGOFF: i32 = 2003;
const ELIMIT: i32 = 2004;

#[derive(Message)]
struct Meta {
    #[prost(message, optional, tag = "1")]
    request: Option<RequestMeta>,
    #[prost(message, optional, tag = "2")]
    response: Option<ResponseMeta>,
    #[prost(int32, tag = "3")]
    compress_type: i32,
    #[prost(int64, optional, tag = "4")]
    correlation_id: Option<i64>,
    #[prost(int32, tag = "5")]
    attachment_size: i32,
    /// A client sends it only with a connection's first request.
    #[prost(bytes = "vec", optional, tag = "7")]
    authentication_data: Option<Vec<u8>>,
}

#[derive(Message)]
struct RequestMeta {
    #[prost(string, tag = "1")]
    service_name: String,
    #[prost(string, tag = "2")]
    method_name: String,
}

#[derive(Message)]
struct ResponseMeta {
    #[prost(int32, optional, tag = "1")]
    error_code: Option<i32>,
    #[prost(string, tag = "2")]
    error_text: String,
}

fn outcome(code: i32, error_text: String) -> ResponseMeta {
    ResponseMeta { error_code: Some(code), error_text }
}

impl From<Error> for ResponseMeta {
    fn from(cause: Error) -> Self {
        let code = match cause.status {
            Status::InvalidArgument | Status::NonFinite => EINVAL,
            Status::OutOfMemory | Status::Unavailable => ELIMIT,
            Status::Denied => ERPCAUTH,
            Status::ReadOnly => EPERM,
            Status::Disconnected | Status::Closed => ELOGOFF,
            Status::NewerFormat => ENOMETHOD,
            _ => EINTERNAL,
        };
        outcome(code, cause.to_string())
    }
}

/// Ends when the client does, or its framing is broken, or a request is refused before it has all been read.
pub async fn serve(mut stream: impl Stream, peer: &Peer) -> io::Result<()> {
    let (service, limit, mut is_read_only) = (&peer.service, peer.service.server.timeout(), None);
    loop {
        let first = stream.read_u8().await?;
        let (meta, rest) = timeout(limit, read_meta(&mut stream, first)).await??;
        let rights = || peer.authenticate(meta.authentication_data.as_deref());
        let received = match is_read_only.map_or_else(rights, Ok) {
            Ok(rights) => {
                let mut charge = service.server.charge(*is_read_only.insert(rights));
                timeout(limit, read_body(&mut stream, rest, &mut charge))
                    .await??
                    .map(|body| (body, rights, charge))
            }
            Err(cause) => Err(cause),
        };
        let (result, is_body_read) = match received {
            Ok((body, rights, _charge)) => (call(service, &meta, body, rights), true),
            Err(cause) => (Err(cause.into()), false),
        };
        timeout(limit, reply(&mut stream, meta.correlation_id, result)).await??;
        if !is_body_read {
            // Closing with bytes unread would reset the connection, and the reply might be lost.
            stream.shutdown().await?;
            return timeout(limit, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop);
        }
    }
}

/// Also gives the size of the rest of the frame.
async fn read_meta(stream: &mut impl Stream, first: u8) -> io::Result<(Meta, usize)> {
    let mut header = [first; 12];
    stream.read_exact(&mut header[1..]).await?;
    let mut sizes = header.strip_prefix(MAGIC).ok_or(io::ErrorKind::InvalidData)?;
    let (body, meta) = (sizes.get_u32() as usize, sizes.get_u32() as usize);
    let rest = body.checked_sub(meta).filter(|_| meta <= MAX_META_BYTES).ok_or(io::ErrorKind::InvalidData)?;
    let mut bytes = vec![0; meta];
    stream.read_exact(&mut bytes).await?;
    Ok((Meta::decode(&bytes[..])?, rest))
}

/// Memory is taken only as bytes come, whatever length they claim.
async fn read_body(stream: &mut impl Stream, len: usize, charge: &mut Charge) -> io::Result<Result<Bytes>> {
    let mut body = Vec::new();
    while body.len() < len {
        let (start, more) = (body.len(), CHUNK_BYTES.min(len - body.len()));
        if let Err(cause) = charge.add(more).and_then(|()| Ok(body.try_reserve(more)?)) {
            return Ok(Err(cause));
        }
        body.resize(start + more, 0);
        stream.read_exact(&mut body[start..]).await?;
    }
    Ok(Ok(body.into()))
}

fn call(
    service: &Service,
    meta: &Meta,
    mut body: Bytes,
    is_read_only: bool,
) -> Result<(Response, Charge), ResponseMeta> {
    let RequestMeta { service_name, method_name } =
        meta.request.as_ref().ok_or_else(|| outcome(EREQUEST, "it is no request".into()))?;
    // bRPC's own servers also take a name without its package.
    if service_name != NAME && service_name != "ParameterService" {
        return Err(outcome(ENOSERVICE, format!("there is no service {service_name:.200}")));
    }
    let method = Method::named(method_name)
        .ok_or_else(|| outcome(ENOMETHOD, format!("there is no method {method_name:.200}")))?;
    if meta.compress_type != 0 {
        return Err(outcome(EREQUEST, "compressed requests are not taken".into()));
    }
    let start = usize::try_from(meta.attachment_size).ok().and_then(|size| body.len().checked_sub(size));
    let attachment =
        body.split_off(start.ok_or_else(|| outcome(EREQUEST, "the attachment's size is impossible".into()))?);
    Ok(service.call(Request { side: "brpc_server", method, message: body, attachment, is_read_only })?)
}

async fn reply(
    stream: &mut impl Stream,
    correlation_id: Option<i64>,
    result: Result<(Response, Charge), ResponseMeta>,
) -> io::Result<()> {
    let (result, _charge) = result.map_or_else(|it| (Err(it), None), |(it, charge)| (Ok(it), Some(charge)));
    let (outcome, message, attachment) = match result {
        Ok(Response::Message(message)) => (outcome(0, String::new()), message, Vec::new()),
        Ok(Response::Rows(rows)) => (outcome(0, String::new()), Vec::new(), rows),
        Err(outcome) => (outcome, Vec::new(), Vec::new()),
    };
    let meta = Meta {
        response: Some(outcome),
        correlation_id,
        attachment_size: attachment.len() as i32,
        ..Meta::default()
    };
    let meta = meta.encode_to_vec();
    let sizes =
        [meta.len() + message.len() + attachment.len(), meta.len()].map(|size| (size as u32).to_be_bytes());
    let head = [MAGIC, sizes.as_flattened(), &meta, &message].concat();
    stream.write_all_buf(&mut Buf::chain(&head[..], &attachment[..])).await?;
    stream.flush().await
}

//! The service over bRPC.

use std::io;

use bytes::Bytes;
use recore_cluster::Charge;
use recore_common::{Error, Result, Status};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::peer::{Peer, Stream};
use super::service::{Request, Service};
use crate::protocol::brpc::*;
use crate::protocol::messages::{Method, Response};

const CHUNK_BYTES: usize = 1 << 20;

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
        let (meta, rest) = timeout(limit, Meta::read(&mut stream, first)).await??;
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
    let attachment = meta
        .take_attachment(&mut body)
        .ok_or_else(|| outcome(EREQUEST, "the attachment's size is impossible".into()))?;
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
    Meta { response: Some(outcome), correlation_id, ..Meta::default() }
        .send(stream, &message, &attachment)
        .await
}

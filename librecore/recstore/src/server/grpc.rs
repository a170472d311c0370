//! The service over gRPC, beside the standard health service.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Frame, Incoming};
use hyper::header::AUTHORIZATION;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use recore_cluster::Charge;
use recore_common::{Error, Result};
use recore_transfer::Auth;
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service as _;
use tonic::server::{Grpc, UnaryService};
use tonic_health::ServingStatus;

use super::peer::{Peer, Stream};
use super::service::{Request, Service};
use crate::protocol::codec::{NAME, Raw};
use crate::protocol::messages::{Method, Response};

const HEALTH: &str = "/grpc.health.v1.Health/";

/// What one connection may have under way. A client's further calls are queued.
const STREAMS: u32 = 16;
const WINDOW_BYTES: u32 = 4 << 20;

/// A connection's responses, each with when it was made. One goes when its last byte has been sent.
type Unsent = Mutex<VecDeque<(Instant, Weak<Charge>)>>;

pub async fn serve(stream: impl Stream, peer: Arc<Peer>) -> io::Result<()> {
    let (limit, unsent) = (peer.service.server.timeout(), Arc::<Unsent>::default());
    let (reporter, health) = tonic_health::server::health_reporter();
    let shared = (peer.clone(), unsent.clone(), reporter, health.max_decoding_message_size(4096));
    let answer = service_fn(move |request: hyper::Request<Incoming>| {
        let (peer, unsent, reporter, mut health) = shared.clone();
        async move {
            if !request.uri().path().starts_with(HEALTH) {
                let response = answer(&peer, request, &unsent).await;
                return Ok::<_, Infallible>(response.unwrap_or_else(Status::into_http));
            }
            let is_serving = peer.service.server.read(|_| Ok(())).is_ok();
            for name in ["", NAME] {
                let status = if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
                reporter.set_service_status(name, status).await;
            }
            health.call(request).await
        }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).max_concurrent_streams(STREAMS).max_frame_size(1 << 20);
    builder.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
    // Calls whose deadlines pass while an earlier one waits are reset unseen.
    builder.max_pending_accept_reset_streams(1024);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), answer));
    loop {
        if let Ok(result) = timeout(limit, &mut connection).await {
            return result.map_err(io::Error::other);
        }
        let is_stalled =
            |(made, charge): &(Instant, Weak<_>)| charge.strong_count() > 0 && made.elapsed() > limit;
        if peer.is_unauthenticated() || unsent.lock().unwrap().iter().any(is_stalled) {
            return Err(io::ErrorKind::TimedOut.into());
        }
    }
}

async fn answer(
    peer: &Peer,
    request: hyper::Request<Incoming>,
    unsent: &Unsent,
) -> Result<hyper::Response<Body>, Status> {
    let path = request.uri().path();
    let method = path.rsplit_once('/').filter(|(name, _)| name.strip_prefix('/') == Some(NAME));
    let method = method.and_then(|(_, method)| Method::named(method));
    let method = method.ok_or_else(|| Status::unimplemented(format!("there is no method {path:.200}")))?;
    let token = request.headers().get(AUTHORIZATION).and_then(|it| Auth::bearer(it.as_bytes()));
    let (service, is_read_only) = (&peer.service, peer.authenticate(token).map_err(status)?);

    let ((head, body), mut charge) = (request.into_parts(), service.server.charge(is_read_only));
    let late = |_| Status::deadline_exceeded("the request took too long to arrive");
    let body = timeout(service.server.timeout(), receive(body, &mut charge)).await.map_err(late)??;
    let (mut grpc, mut reply_charge) = (Grpc::new(Raw).max_decoding_message_size(body.len()), None);
    let call = Call { service, method, is_read_only, charge: &mut reply_charge };
    let response = grpc.unary(call, hyper::Request::from_parts(head, Full::new(body))).await;
    let Some(charge) = reply_charge.map(Arc::new) else { return Ok(response) };
    let mut unsent = unsent.lock().unwrap();
    unsent.retain(|(_, charge)| charge.strong_count() > 0);
    unsent.push_back((Instant::now(), Arc::downgrade(&charge)));
    let hold = move |frame: Frame<Bytes>| {
        frame.map_data(|bytes| Bytes::from_owner(Charged { bytes, _charge: charge.clone() }))
    };
    Ok(response.map(|body| Body::new(body.map_frame(hold))))
}

#[derive(derive_more::AsRef)]
struct Charged {
    #[as_ref([u8])]
    bytes: Bytes,
    _charge: Arc<Charge>,
}

/// Memory is taken only as bytes come, whatever length they claim.
async fn receive(mut body: Incoming, charge: &mut Charge) -> Result<Bytes, Status> {
    let mut chunks = Vec::new();
    while let Some(frame) = body.frame().await {
        if let Ok(data) = frame.map_err(|cause| Status::cancelled(cause.to_string()))?.into_data() {
            charge.add(data.len()).map_err(status)?;
            chunks.try_reserve(data.len()).map_err(|cause| status(cause.into()))?;
            chunks.extend_from_slice(&data);
        }
    }
    Ok(chunks.into())
}

fn status(cause: Error) -> Status {
    use recore_common::Status::*;
    let make = match cause.status {
        InvalidArgument | NonFinite => Status::invalid_argument,
        OutOfMemory => Status::resource_exhausted,
        Denied => Status::unauthenticated,
        ReadOnly => Status::permission_denied,
        Disconnected | Closed | Unavailable => Status::unavailable,
        LostUpdates | Damaged | Incomplete => Status::data_loss,
        NewerFormat => Status::unimplemented,
        _ => Status::internal,
    };
    make(cause.to_string())
}

struct Call<'a> {
    service: &'a Service,
    /// Gets the response's.
    charge: &'a mut Option<Charge>,
    method: Method,
    is_read_only: bool,
}

impl UnaryService<Bytes> for Call<'_> {
    type Response = Response;
    type Future = Ready<Result<tonic::Response<Response>, Status>>;

    fn call(&mut self, request: tonic::Request<Bytes>) -> Self::Future {
        let Self { method, is_read_only, .. } = *self;
        let (message, attachment) = (request.into_inner(), Bytes::new());
        let request = Request { side: "grpc_server", method, message, attachment, is_read_only };
        ready(self.service.call(request).map_err(status).map(|(response, charge)| {
            *self.charge = Some(charge);
            tonic::Response::new(response)
        }))
    }
}

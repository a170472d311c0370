//! Calls over gRPC, any number at a time.

use std::error::Error as _;
use std::io;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::Uri;
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use recore_common::{Error, Result, error};
use tokio::net::TcpStream;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service};
use tonic::{Code, Status};

use crate::protocol::codec::{NAME, Raw};
use crate::protocol::messages::{Method, Response};

const WINDOW_BYTES: u32 = 16 << 20;

pub struct Grpc(tonic::client::Grpc<Sender>);

#[derive(Clone)]
struct Sender(SendRequest<Body>);

impl Service<hyper::Request<Body>> for Sender {
    type Response = hyper::Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: hyper::Request<Body>) -> Self::Future {
        Box::pin(self.0.send_request(request))
    }
}

impl Grpc {
    pub async fn over(stream: TcpStream, origin: Uri) -> io::Result<Self> {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
        let handshake = builder.max_frame_size(1 << 20).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self(
            tonic::client::Grpc::with_origin(Sender(sender), origin)
                .max_decoding_message_size(i32::MAX as usize),
        ))
    }

    pub async fn call(&self, method: Method, message: Vec<u8>, token: Option<String>) -> Result<Bytes> {
        let (mut grpc, mut request) = (self.0.clone(), tonic::Request::new(Response::Message(message)));
        if let Some(token) = token {
            let value = format!("Bearer {token}").parse();
            let value = value.map_err(|_| error!(InvalidArgument, "a token must be one line"))?;
            request.metadata_mut().insert("authorization", value);
        }
        let path = format!("/{NAME}/{}", method.name()).parse().expect("it is a path");
        grpc.ready().await.map_err(|cause| error(Status::from_error(cause.into())))?;
        grpc.unary(request, path, Raw).await.map(tonic::Response::into_inner).map_err(error)
    }
}

fn error(status: Status) -> Error {
    let text = status.message();
    match status.code() {
        // The server did not say it: the connection failed.
        _ if status.source().is_some() => error!(Disconnected, "gRPC failed: {text}"),
        Code::InvalidArgument => error!(InvalidArgument, "{text}"),
        Code::ResourceExhausted => error!(OutOfMemory, "{text}"),
        Code::Unauthenticated => error!(Denied, "{text}"),
        Code::PermissionDenied => error!(ReadOnly, "{text}"),
        Code::DataLoss => error!(Damaged, "{text}"),
        Code::DeadlineExceeded => error!(Deadline, "{text}"),
        Code::Unimplemented => error!(Unavailable, "{text}"),
        code => error!(Disconnected, "gRPC gave {code:?}: {text}"),
    }
}

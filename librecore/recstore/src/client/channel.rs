//! One gRPC connection. It makes progress only while its caller's runtime runs.

use std::error::Error as _;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use recore_common::{Error, Result, error};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codegen::{BoxFuture, Service};
use tonic::metadata::AsciiMetadataValue;
use tonic::{Code, Status};

use crate::grpc::{NAME, Raw};
use crate::service::{Method, Response};

const WINDOW_BYTES: u32 = 16 << 20;

#[derive(Clone)]
pub struct Terms {
    pub timeout: Duration,
    pub authorization: Option<AsciiMetadataValue>,
}

pub struct Channel {
    grpc: Grpc<Sender>,
    socket: OwnedFd,
    terms: Terms,
}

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

impl Channel {
    pub async fn open(address: &str, terms: &Terms) -> Result<Self> {
        let origin = format!("http://{address}").parse();
        let origin = origin.map_err(|_| error!(InvalidArgument, "an address must be HOST:PORT"))?;
        let connect = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let socket = stream.as_fd().try_clone_to_owned()?;
            let mut builder = Builder::new(TokioExecutor::new());
            builder.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
            let handshake = builder.max_frame_size(1 << 20).handshake(TokioIo::new(stream));
            let (sender, connection) = handshake.await.map_err(io::Error::other)?;
            tokio::spawn(connection);
            io::Result::Ok((Sender(sender), socket))
        };
        let connected = timeout(terms.timeout, connect).await.map_err(|_| late(terms))?;
        let (sender, socket) = connected.map_err(|cause| error!(Disconnected, "cannot connect: {cause}"))?;
        let grpc = Grpc::with_origin(sender, origin).max_decoding_message_size(i32::MAX as usize);
        Ok(Self { grpc, socket, terms: terms.clone() })
    }

    /// Whether the server hung up while this was idle. An update sent now could not be tried again.
    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], Some(&Timespec::default())) != Ok(0)
    }

    pub async fn call<R: Message + Default>(&self, method: Method, message: impl Message) -> Result<R> {
        let (mut grpc, mut request) =
            (self.grpc.clone(), tonic::Request::new(Response::Message(message.encode_to_vec())));
        if let Some(token) = &self.terms.authorization {
            request.metadata_mut().insert("authorization", token.clone());
        }
        let path = format!("/{NAME}/{}", method.name()).parse().expect("it is a path");
        let exchange = async {
            grpc.ready().await.map_err(|cause| Status::from_error(cause.into()))?;
            grpc.unary(request, path, Raw).await
        };
        let response =
            timeout(self.terms.timeout, exchange).await.map_err(|_| late(&self.terms))?.map_err(error)?;
        R::decode(response.into_inner()).map_err(|cause| malformed(&cause))
    }
}

pub fn malformed(cause: &dyn std::fmt::Display) -> Error {
    error!(Disconnected, "the reply is malformed: {cause}")
}

fn late(terms: &Terms) -> Error {
    error!(Deadline, "no answer within {:?}", terms.timeout)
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

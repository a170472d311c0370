//! One gRPC connection. It makes progress only while its caller's runtime runs.

use std::error::Error as _;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{env, io};

use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use recore_common::{Error, Result, error, require};
use recore_transfer::TokenFile;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codegen::{BoxFuture, Service};
use tonic::metadata::AsciiMetadataValue;
use tonic::{Code, Status};

use crate::protocol::codec::{NAME, Raw};
use crate::protocol::messages::{Method, Response};

const WINDOW_BYTES: u32 = 16 << 20;
const DEFAULT_TIMEOUT: f64 = 30.0;

#[derive(Clone)]
pub struct ChannelOptions {
    timeout: Duration,
    authorization: Option<AsciiMetadataValue>,
    /// If there is one, it takes the place of `authorization`.
    token_file: Option<Arc<TokenFile>>,
}

impl ChannelOptions {
    /// The token goes as it is, so RECORE_TOKEN, which recore's own protocol never sends, is not read.
    pub fn new(timeout: Option<f64>, token: Option<String>) -> Result<Self> {
        let seconds = timeout.unwrap_or(DEFAULT_TIMEOUT);
        require!(
            seconds > 0.0 && seconds <= 1e9,
            "timeout must be above 0, and at most 1e9 seconds; got {seconds}"
        );
        let token = token.or(env::var("RECSTORE_TOKEN").ok()).filter(|token| !token.is_empty());
        let authorization = token.as_deref().map(bearer).transpose()?;
        Ok(Self { timeout: Duration::from_secs_f64(seconds), authorization, token_file: None })
    }

    /// It is read for each call, since each shows its token.
    pub fn with_token_file(self, path: Option<PathBuf>) -> Result<Self> {
        Ok(Self { token_file: path.map(TokenFile::open).transpose()?.map(Arc::new), ..self })
    }

    fn authorization(&self) -> Result<Option<AsciiMetadataValue>> {
        self.token_file
            .as_ref()
            .map_or_else(|| Ok(self.authorization.clone()), |file| bearer(&file.token()).map(Some))
    }
}

fn bearer(token: &str) -> Result<AsciiMetadataValue> {
    format!("Bearer {}", token.trim())
        .parse()
        .map_err(|_| error!(InvalidArgument, "a token must be one line"))
}

pub struct Channel {
    grpc: Grpc<Sender>,
    socket: OwnedFd,
    options: ChannelOptions,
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
    pub async fn open(address: &str, options: &ChannelOptions) -> Result<Self> {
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
        let connected = timeout(options.timeout, connect).await.map_err(|_| late(options))?;
        let (sender, socket) = connected.map_err(|cause| error!(Disconnected, "cannot connect: {cause}"))?;
        let grpc = Grpc::with_origin(sender, origin).max_decoding_message_size(i32::MAX as usize);
        Ok(Self { grpc, socket, options: options.clone() })
    }

    /// Whether the server hung up while this was idle. An update sent now could not be tried again.
    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], Some(&Timespec::default())) != Ok(0)
    }

    pub async fn call<R: Message + Default>(&self, method: Method, message: impl Message) -> Result<R> {
        let (mut grpc, mut request) =
            (self.grpc.clone(), tonic::Request::new(Response::Message(message.encode_to_vec())));
        if let Some(token) = self.options.authorization()? {
            request.metadata_mut().insert("authorization", token);
        }
        let path = format!("/{NAME}/{}", method.name()).parse().expect("it is a path");
        let exchange = async {
            grpc.ready().await.map_err(|cause| Status::from_error(cause.into()))?;
            grpc.unary(request, path, Raw).await
        };
        let response =
            timeout(self.options.timeout, exchange).await.map_err(|_| late(&self.options))?.map_err(error)?;
        R::decode(response.into_inner()).map_err(|cause| malformed(&cause))
    }
}

pub fn malformed(cause: &dyn std::fmt::Display) -> Error {
    error!(Disconnected, "the reply is malformed: {cause}")
}

fn late(options: &ChannelOptions) -> Error {
    error!(Deadline, "no answer within {:?}", options.timeout)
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

//! One gRPC connection to one of etcd's members.

use std::error::Error as _;
use std::task::{Context, Poll};

use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use recore_common::{Error, Result, error};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codegen::{BoxFuture, Service};
use tonic::metadata::AsciiMetadataValue;
use tonic::{Code, Status};
use tonic_prost::ProstCodec;

use crate::credentials::Credentials;
use crate::messages::{AuthenticateRequest, AuthenticateResponse};

const MAX_REPLY_BYTES: usize = 64 << 20;

pub struct Connection {
    grpc: Grpc<Sender>,
    token: Option<AsciiMetadataValue>,
    credentials: Credentials,
}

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

async fn handshake(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Sender> {
    let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await;
    let (sender, connection) = handshake.map_err(|cause| error!(Disconnected, "{cause}"))?;
    tokio::spawn(connection);
    Ok(Sender(sender))
}

impl Connection {
    pub async fn open(address: &str, credentials: &Credentials) -> Result<Self> {
        let malformed = || error!(InvalidArgument, "an address must be HOST:PORT");
        let tls = credentials.tls()?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let origin: hyper::Uri = format!("{scheme}://{address}").parse().map_err(|_| malformed())?;
        let stream = TcpStream::connect(address).await.and_then(|it| it.set_nodelay(true).map(|()| it));
        let stream = stream.map_err(|cause| error!(Disconnected, "cannot connect: {cause}"))?;
        let sender = match tls {
            Some(config) => {
                let host = origin.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
                let name = ServerName::try_from(host).map_err(|_| malformed())?;
                let stream = TlsConnector::from(config).connect(name, stream).await;
                handshake(stream.map_err(|cause| error!(Disconnected, "no TLS: {cause}"))?).await?
            }
            None => handshake(stream).await?,
        };
        let grpc = Grpc::with_origin(sender, origin).max_decoding_message_size(MAX_REPLY_BYTES);
        let mut this = Self { grpc, token: None, credentials: credentials.clone() };
        if let Some((name, password)) = credentials.login()? {
            let reply: AuthenticateResponse =
                this.call("Auth/Authenticate", AuthenticateRequest { name, password }).await?;
            this.token =
                Some(reply.token.parse().map_err(|_| error!(Disconnected, "its token is malformed"))?);
        }
        Ok(this)
    }

    /// A streaming method gets a stream of one.
    pub async fn call<R>(&mut self, method: &str, message: impl Message + 'static) -> Result<R>
    where
        R: Message + Default + 'static,
    {
        let mut request = tonic::Request::new(message);
        // A member that is cut off from the others then refuses at once.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        self.token.iter().for_each(|token| _ = request.metadata_mut().insert("token", token.clone()));
        let path = format!("/etcdserverpb.{method}").parse().expect("it is a path");
        let exchange = async {
            self.grpc.ready().await.map_err(|cause| Status::from_error(cause.into()))?;
            self.grpc.unary(request, path, ProstCodec::default()).await
        };
        let reply = exchange.await;
        reply.map(tonic::Response::into_inner).map_err(|status| self.error(&status))
    }

    /// `Disconnected` if a new connection, or another member, may do better.
    fn error(&self, status: &Status) -> Error {
        let text = status.message();
        match status.code() {
            _ if status.source().is_some() => {
                error!(Disconnected, "the connection failed ({text}); {}", self.credentials.tls_hint())
            }
            // A token lasts only minutes, and only until etcd's users change.
            _ if text.contains("invalid auth token") || text.contains("auth store is old") => {
                error!(Disconnected, "{text}")
            }
            Code::PermissionDenied | Code::InvalidArgument | Code::FailedPrecondition => {
                error!(Denied, "{text}; {}", self.credentials.hint())
            }
            Code::NotFound => error!(NotFound, "{text}"),
            _ => error!(Disconnected, "{text}"),
        }
    }
}

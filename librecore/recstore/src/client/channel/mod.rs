//! One connection, by either protocol. It makes progress only while its caller's runtime runs.

mod brpc;
mod grpc;

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use bytes::Bytes;
use prost::Message;
use recore_common::{Error, Result, error, require};
use recore_transfer::TokenFile;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::protocol::messages::{GetRequest, GetResponse, Method};
use brpc::Brpc;
use grpc::Grpc;

const DEFAULT_TIMEOUT: f64 = 30.0;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Grpc,
    Brpc,
}

#[derive(Clone)]
pub struct ChannelOptions {
    pub protocol: Protocol,
    timeout: Duration,
    token: Option<String>,
    /// If there is one, it takes the place of `token`.
    token_file: Option<Arc<TokenFile>>,
}

impl ChannelOptions {
    /// The token goes as it is, so RECORE_TOKEN, which recore's own protocol never sends, is not read.
    pub fn new(protocol: Protocol, timeout: Option<f64>, token: Option<String>) -> Result<Self> {
        let seconds = timeout.unwrap_or(DEFAULT_TIMEOUT);
        require!(
            seconds > 0.0 && seconds <= 1e9,
            "timeout must be above 0, and at most 1e9 seconds; got {seconds}"
        );
        let token = token.or(env::var("RECSTORE_TOKEN").ok()).filter(|token| !token.is_empty());
        Ok(Self { protocol, timeout: Duration::from_secs_f64(seconds), token, token_file: None })
    }

    /// It is read for each call, since over gRPC each shows its token.
    pub fn with_token_file(self, path: Option<PathBuf>) -> Result<Self> {
        Ok(Self { token_file: path.map(TokenFile::open).transpose()?.map(Arc::new), ..self })
    }

    fn token(&self) -> Option<String> {
        let token = self.token_file.as_ref().map(|file| file.token()).or(self.token.clone());
        token.map(|token| token.trim().into())
    }
}

enum Transport {
    Grpc(Grpc),
    Brpc(Brpc),
}

pub struct Channel {
    transport: Transport,
    socket: OwnedFd,
    options: ChannelOptions,
}

impl Channel {
    pub async fn open(address: &str, options: &ChannelOptions) -> Result<Self> {
        let origin = format!("http://{address}").parse();
        let origin = origin.map_err(|_| error!(InvalidArgument, "an address must be HOST:PORT"))?;
        let connect = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let socket = stream.as_fd().try_clone_to_owned()?;
            let transport = match options.protocol {
                Protocol::Grpc => Transport::Grpc(Grpc::over(stream, origin).await?),
                Protocol::Brpc => Transport::Brpc(Brpc::over(stream)),
            };
            io::Result::Ok(Self { transport, socket, options: options.clone() })
        };
        let connected = timeout(options.timeout, connect).await.map_err(|_| late(options))?;
        connected.map_err(|cause| error!(Disconnected, "cannot connect: {cause}"))
    }

    /// Whether the server hung up while this was idle. An update sent now could not be tried again.
    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], Some(&Timespec::default())) != Ok(0)
    }

    /// Gives the reply's message and its attachment.
    async fn exchange<R: Message + Default>(
        &self,
        method: Method,
        message: impl Message,
    ) -> Result<(R, Bytes)> {
        let (message, token) = (message.encode_to_vec(), self.options.token());
        let exchange = async {
            match &self.transport {
                Transport::Grpc(grpc) => Ok((grpc.call(method, message, token).await?, Bytes::new())),
                Transport::Brpc(brpc) => brpc.call(method, message, token).await,
            }
        };
        let (reply, attachment) =
            timeout(self.options.timeout, exchange).await.map_err(|_| late(&self.options))??;
        Ok((R::decode(reply).map_err(|cause| malformed(&cause))?, attachment))
    }

    pub async fn call<R: Message + Default>(&self, method: Method, message: impl Message) -> Result<R> {
        self.exchange(method, message).await.map(|(reply, _)| reply)
    }

    pub async fn get(&self, request: GetRequest) -> Result<GetResponse> {
        let (reply, rows) = self.exchange(Method::Get, request).await?;
        Ok(if rows.is_empty() { reply } else { GetResponse { parameter_value: rows, ..reply } })
    }
}

pub fn malformed(cause: &dyn std::fmt::Display) -> Error {
    error!(Disconnected, "the reply is malformed: {cause}")
}

fn late(options: &ChannelOptions) -> Error {
    error!(Deadline, "no answer within {:?}", options.timeout)
}

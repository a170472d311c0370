//! bRPC's baidu_std frames: "PRPC", two big-endian sizes, then meta, message and attachment.

use std::io;

use bytes::{Buf, Bytes};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const NAME: &str = "recstoreps_brpc.ParameterService";

const MAGIC: &[u8; 4] = b"PRPC";
const MAX_META_BYTES: usize = 64 << 10;

// bRPC's codes, and the system's that it passes on.
pub const EPERM: i32 = 1;
pub const EINVAL: i32 = 22;
pub const ENOSERVICE: i32 = 1001;
pub const ENOMETHOD: i32 = 1002;
pub const EREQUEST: i32 = 1003;
pub const ERPCAUTH: i32 = 1004;
pub const EINTERNAL: i32 = 2001;
pub const ELOGOFF: i32 = 2003;
pub const ELIMIT: i32 = 2004;

#[derive(Message)]
pub struct Meta {
    #[prost(message, optional, tag = "1")]
    pub request: Option<RequestMeta>,
    #[prost(message, optional, tag = "2")]
    pub response: Option<ResponseMeta>,
    #[prost(int32, tag = "3")]
    pub compress_type: i32,
    #[prost(int64, optional, tag = "4")]
    pub correlation_id: Option<i64>,
    #[prost(int32, tag = "5")]
    pub attachment_size: i32,
    /// A client sends it only with a connection's first request.
    #[prost(bytes = "vec", optional, tag = "7")]
    pub authentication_data: Option<Vec<u8>>,
}

#[derive(Message)]
pub struct RequestMeta {
    #[prost(string, tag = "1")]
    pub service_name: String,
    #[prost(string, tag = "2")]
    pub method_name: String,
}

#[derive(Message)]
pub struct ResponseMeta {
    #[prost(int32, optional, tag = "1")]
    pub error_code: Option<i32>,
    #[prost(string, tag = "2")]
    pub error_text: String,
}

impl Meta {
    /// Reads a frame's beginning, whose first byte has come. Also gives the size of the rest of the frame.
    pub async fn read(stream: &mut (impl AsyncRead + Unpin), first: u8) -> io::Result<(Self, usize)> {
        let mut header = [first; 12];
        stream.read_exact(&mut header[1..]).await?;
        let mut sizes = header.strip_prefix(MAGIC).ok_or(io::ErrorKind::InvalidData)?;
        let (body, meta) = (sizes.get_u32() as usize, sizes.get_u32() as usize);
        let rest =
            body.checked_sub(meta).filter(|_| meta <= MAX_META_BYTES).ok_or(io::ErrorKind::InvalidData)?;
        let mut bytes = vec![0; meta];
        stream.read_exact(&mut bytes).await?;
        Ok((Self::decode(&bytes[..])?, rest))
    }

    /// Leaves the message in `rest`. `None` if the attachment's size is impossible.
    pub fn take_attachment(&self, rest: &mut Bytes) -> Option<Bytes> {
        Some(rest.split_off(rest.len().checked_sub(self.attachment_size.try_into().ok()?)?))
    }

    pub async fn send(
        self,
        stream: &mut (impl AsyncWrite + Unpin),
        message: &[u8],
        attachment: &[u8],
    ) -> io::Result<()> {
        let meta = Self { attachment_size: attachment.len() as i32, ..self }.encode_to_vec();
        let sizes = [meta.len() + message.len() + attachment.len(), meta.len()]
            .map(|size| (size as u32).to_be_bytes());
        let head = [MAGIC, sizes.as_flattened(), &meta].concat();
        stream.write_all_buf(&mut Buf::chain(&head[..], message).chain(attachment)).await?;
        stream.flush().await
    }
}

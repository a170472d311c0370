//! One HTTP request on one connection, within limits of size and time.

use std::cell::Cell;
use std::convert::Infallible;
use std::fmt::Display;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;

const MAX_REQUEST_BYTES: usize = 16 << 10;

/// For the whole of a request to come, and again for the whole of its response to go.
const TIMEOUT: Duration = Duration::from_secs(5);

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<String>;

pub fn response(status: u16, content_type: &str, body: String) -> Response {
    let response = hyper::Response::builder().status(status).header(CONTENT_TYPE, content_type).body(body);
    response.expect("the status and the type are valid")
}

pub fn text(status: u16, text: impl Display) -> Response {
    response(status, "text/plain; charset=utf-8", format!("{text}\n"))
}

/// `respond` may block, since the connection has this thread to itself.
pub fn serve(
    socket: std::net::TcpStream,
    tls: Option<TlsAcceptor>,
    respond: impl Fn(&Request) -> Response,
) -> Result<()> {
    let (deadline, mut http) = (Cell::new(Instant::now() + TIMEOUT), http1::Builder::new());
    http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES).title_case_headers(true);
    let service = service_fn(|request| {
        let response = respond(&request);
        deadline.set(Instant::now() + TIMEOUT);
        std::future::ready(Ok::<_, Infallible>(response))
    });
    socket.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let socket = tokio::net::TcpStream::from_std(socket)?;
        let mut exchange = pin!(async {
            Ok(match tls {
                Some(tls) => http.serve_connection(TokioIo::new(tls.accept(socket).await?), service).await,
                None => http.serve_connection(TokioIo::new(socket), service).await,
            }?)
        });
        while Instant::now() < deadline.get() {
            if let Ok(result) = timeout_at(deadline.get(), &mut exchange).await {
                return result;
            }
        }
        bail!("the client is too slow")
    })
}

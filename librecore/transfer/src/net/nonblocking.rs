//! A socket's bytes, in the clear or through TLS. No call waits: it fails with `WouldBlock` instead.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags, recvmsg, sendmsg};

use super::socket::not_at_end;

pub struct NonBlocking<S> {
    socket: S,
    pub(super) tls: Option<Box<rustls::Connection>>,
}

impl<S: AsFd> NonBlocking<S> {
    pub fn new(socket: S, tls: Option<Box<rustls::Connection>>) -> Self {
        Self { socket, tls }
    }

    pub fn socket(&self) -> &S {
        &self.socket
    }

    /// Fills some of `first`, and then of `second`. The end of the stream is an error.
    pub fn read(&mut self, first: &mut [u8], second: &mut [u8]) -> io::Result<usize> {
        let mut parts = [IoSliceMut::new(first), IoSliceMut::new(second)];
        let count = loop {
            let Some(tls) = &mut self.tls else {
                break RawSocket(self.socket.as_fd()).read_vectored(&mut parts)?;
            };
            match tls.reader().read_vectored(&mut parts) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => self.read_records()?,
                result => break result?,
            }
        };
        not_at_end(count)
    }

    /// Gives TLS what has come. Its errors are inside the `io::Error`.
    pub fn read_records(&mut self) -> io::Result<()> {
        let (Some(tls), mut socket) = (&mut self.tls, RawSocket(self.socket.as_fd())) else { return Ok(()) };
        not_at_end(tls.read_tls(&mut socket)?)?;
        let processed = tls.process_new_packets().map(drop);
        // The alert tells the peer why.
        processed.inspect_err(|_| _ = tls.write_tls(&mut socket)).map_err(io::Error::other)
    }

    /// Takes from the front of `parts`, and succeeds once the kernel has them all.
    pub fn write(&mut self, parts: &mut &mut [IoSlice]) -> io::Result<()> {
        let mut socket = RawSocket(self.socket.as_fd());
        loop {
            let count = match &mut self.tls {
                Some(tls) if tls.wants_write() => tls.write_tls(&mut socket).map(|_| 0),
                _ if parts.is_empty() => return Ok(()),
                Some(tls) => tls.writer().write_vectored(parts),
                None => socket.write_vectored(parts),
            };
            IoSlice::advance_slices(parts, count?);
        }
    }
}

/// Neither waits nor raises SIGPIPE.
struct RawSocket<'a>(BorrowedFd<'a>);

impl Read for RawSocket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        Ok(recvmsg(self.0, parts, &mut RecvAncillaryBuffer::default(), RecvFlags::DONTWAIT)?.bytes)
    }
}

impl Write for RawSocket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        Ok(sendmsg(self.0, parts, &mut SendAncillaryBuffer::default(), flags)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! A connected TCP or Unix socket, which a forked child does not keep.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, Shutdown, sockopt,
};

use super::fork::{CloseOnFork, close_on_fork};
use super::wait::poll;

/// Its calls block until they move a byte, or it is shut down. None raises SIGPIPE.
pub struct Socket(CloseOnFork<OwnedFd>);

impl Socket {
    /// The kernel probes a silent peer, so that an idle connection also ends when its link is cut.
    pub fn tcp(socket: &TcpStream, timeout: Duration) -> io::Result<Self> {
        let pause = timeout.clamp(Duration::from_secs(1), Duration::from_secs(600));
        sockopt::set_socket_keepalive(socket, true)?;
        sockopt::set_tcp_keepidle(socket, pause)?;
        sockopt::set_tcp_keepintvl(socket, pause)?;
        sockopt::set_tcp_keepcnt(socket, 3)?;
        sockopt::set_tcp_user_timeout(socket, 4 * timeout.max(pause).as_millis().min(1 << 28) as u32)?;
        Ok(Self(close_on_fork(socket.try_clone()?.into())))
    }

    pub fn local(socket: UnixStream) -> Self {
        _ = sockopt::set_socket_send_buffer_size(&socket, 1 << 20);
        Self(close_on_fork(socket.into()))
    }

    pub fn shutdown(&self) {
        _ = rustix::net::shutdown(&*self.0, Shutdown::Both);
    }

    /// Whether either side has shut it down, though bytes may be left to read.
    pub fn has_ended(&self) -> bool {
        poll(self, PollFlags::RDHUP, Duration::ZERO)
    }

    /// The file goes with the first byte.
    pub fn send_with_file(&self, head: &[u8], file: &OwnedFd) -> io::Result<usize> {
        let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let head = [IoSlice::new(head)];
        Ok(retry_on_intr(|| rustix::net::sendmsg(&*self.0, &head, &mut control, SendFlags::NOSIGNAL))?)
    }

    /// Gives how many bytes came, which is never zero, and any file that came with them.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut buffer) = (RecvAncillaryBuffer::new(&mut space), [IoSliceMut::new(buffer)]);
        let receive = || rustix::net::recvmsg(&*self.0, &mut buffer, &mut control, RecvFlags::CMSG_CLOEXEC);
        let count = not_at_end(retry_on_intr(receive)?.bytes)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Ok((count, file))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn not_at_end(count: usize) -> io::Result<usize> {
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
}

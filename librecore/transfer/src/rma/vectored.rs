//! Sends from regions and receives into them, with no copy in between.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use crate::memory::RegionGuard;
use crate::net::{Socket, not_at_end};

/// The kernel's limit for one call.
const MAX_VECTORS: usize = 1024;

/// The ranges of a region that have yet to be sent or filled, each an offset and a length.
pub struct RegionRanges {
    memory: RegionGuard,
    left: VecDeque<(u64, u64)>,
}

impl RegionRanges {
    pub fn new(memory: RegionGuard, ranges: impl Iterator<Item = (u64, u64)>) -> Self {
        let mut left = VecDeque::<(u64, u64)>::new();
        for (offset, len) in ranges.filter(|range| range.1 > 0) {
            match left.back_mut() {
                Some(last) if last.0 + last.1 == offset => last.1 += len,
                _ => left.push_back((offset, len)),
            }
        }
        Self { memory, left }
    }

    pub fn is_empty(&self) -> bool {
        self.left.is_empty()
    }

    pub fn is_within(&self, bytes: u64) -> bool {
        self.left.iter().try_fold(bytes, |left, range| left.checked_sub(range.1)).is_some()
    }

    pub fn advance(&mut self, bytes: usize) {
        let mut bytes = bytes as u64;
        while let Some(first) = self.left.front_mut().filter(|_| bytes > 0) {
            let step = bytes.min(first.1);
            (*first, bytes) = ((first.0 + step, first.1 - step), bytes - step);
            if first.1 == 0 {
                self.left.pop_front();
            }
        }
    }

    /// Copies in as much of `bytes` as fits, and returns the rest.
    pub fn fill<'a>(&mut self, mut bytes: &'a [u8]) -> &'a [u8] {
        while let Some(&(offset, len)) = self.left.front().filter(|_| !bytes.is_empty()) {
            let (part, rest) = bytes.split_at(len.min(bytes.len() as u64) as usize);
            // SAFETY: the pointer is checked for that length, and the guard keeps its memory valid.
            unsafe { self.memory.host_pointer(offset, len).copy_from(part.as_ptr(), part.len()) };
            self.advance(part.len());
            bytes = rest;
        }
        bytes
    }

    fn vectors(&self) -> impl Iterator<Item = libc::iovec> {
        let vector = |&(offset, len)| libc::iovec {
            iov_base: self.memory.host_pointer(offset, len).cast(),
            iov_len: len as usize,
        };
        self.left.iter().map(vector)
    }
}

/// Sends some of `head` and then of `body`. Unless it `waits`, that may be nothing.
pub fn send(socket: &Socket, head: &[u8], body: Option<&RegionRanges>, waits: bool) -> io::Result<usize> {
    let head = libc::iovec { iov_base: head.as_ptr().cast_mut().cast(), iov_len: head.len() };
    let vectors = std::iter::once(head).chain(body.into_iter().flat_map(RegionRanges::vectors));
    let flags = libc::MSG_NOSIGNAL | if waits { 0 } else { libc::MSG_DONTWAIT };
    // SAFETY: the kernel only reads the vectors' memory, which the borrows keep valid.
    match with_header(vectors, |header| unsafe { libc::sendmsg(socket.as_fd().as_raw_fd(), header, flags) }) {
        Err(cause) if !waits && cause.kind() == io::ErrorKind::WouldBlock => Ok(0),
        result => result,
    }
}

pub fn receive_into(socket: &Socket, ranges: &mut RegionRanges) -> io::Result<()> {
    while !ranges.is_empty() {
        // SAFETY: the vectors are checked ranges of a region, which its guard keeps valid and writable.
        let receive =
            |header: &mut _| unsafe { libc::recvmsg(socket.as_fd().as_raw_fd(), header, libc::MSG_WAITALL) };
        let count = with_header(ranges.vectors(), receive)?;
        ranges.advance(not_at_end(count)?);
    }
    Ok(())
}

fn with_header(
    vectors: impl Iterator<Item = libc::iovec>,
    call: impl Fn(&mut libc::msghdr) -> isize,
) -> io::Result<usize> {
    let mut vectors: Vec<_> = vectors.take(MAX_VECTORS).collect();
    // SAFETY: zeros are a header with no address, vectors or control data.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
    loop {
        match usize::try_from(call(&mut header)).map_err(|_| io::Error::last_os_error()) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

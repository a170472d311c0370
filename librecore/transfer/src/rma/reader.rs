//! Reads and validates the peer's frames. One that breaks the protocol ends the connection.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use recore_common::{Error, Result, Status};

use super::frame::{self, Header, Kind, RANGE_BYTES, Resolved};
use super::multiplexer::{Multiplexer, Request, Route, local_ranges};
use super::outbox::OutgoingFrame;
use super::vectored::{self, RegionRanges};
use crate::memory::{Descriptor, Direction, MAX_EXTENTS, Mapping, RegionGuard};
use crate::net::{MAX_MESSAGE_BYTES, MAX_REQUESTS, Transport, io_failure};

/// Small frames share a system call. Most of a large one goes straight to its destination.
const BUFFER_BYTES: usize = 16 << 10;
const MAX_TEXT_BYTES: usize = 64 << 10;

pub struct Reader<'a> {
    mux: &'a Multiplexer,
    buffer: Vec<u8>,
    unread: Range<usize>,
    files: VecDeque<OwnedFd>,
}

impl<'a> Reader<'a> {
    pub fn new(mux: &'a Multiplexer) -> Self {
        Self { mux, buffer: vec![0; BUFFER_BYTES], unread: 0..0, files: VecDeque::new() }
    }

    /// Returns why the connection ended.
    pub fn run(mut self) -> Result<Infallible> {
        let state = &self.mux.state;
        loop {
            let header = Header::parse(&self.bytes(Header::BYTES, Header::BYTES)?);
            let header = header.ok_or_else(|| state.protocol_error("an unknown kind of frame"))?;
            match header.kind {
                Kind::Read => self.serve_transfer(header, Direction::Read)?,
                Kind::Write => self.serve_transfer(header, Direction::Write)?,
                Kind::Resolve => self.serve_resolve(header)?,
                Kind::Done | Kind::Refused => self.take_reply(header)?,
                Kind::Message => state.deliver(self.bytes(header.count as usize, MAX_MESSAGE_BYTES)?),
                Kind::Credit => state.add_credit(header.count as usize)?,
                Kind::Revoke => _ = self.mux.requests.lock().unwrap().routes.remove(&header.region),
                Kind::Goodbye => state.expect_last(header.ticket),
            }
        }
    }

    fn receive(&mut self, into: Option<&mut [u8]>) -> Result<usize> {
        let mux = self.mux;
        let (count, file) = mux
            .socket
            .receive(into.unwrap_or(&mut self.buffer))
            .map_err(|it| io_failure(mux.state.peer(), &it))?;
        self.files.extend(file);
        if self.files.len() > MAX_REQUESTS {
            Err(mux.state.protocol_error("files that were not asked for"))
        } else {
            Ok(count)
        }
    }

    /// At least one byte, and at most `most`.
    fn chunk(&mut self, most: u64) -> Result<&[u8]> {
        if self.unread.is_empty() {
            self.unread = 0..self.receive(None)?;
        }
        let start = self.unread.start;
        self.unread.start += most.min(self.unread.len() as u64) as usize;
        Ok(&self.buffer[start..self.unread.start])
    }

    fn bytes(&mut self, len: usize, limit: usize) -> Result<Vec<u8>> {
        if len > limit {
            return Err(self.mux.state.protocol_error("a frame that is too long"));
        }
        let (mut bytes, mut filled) = (vec![0; len], 0);
        while filled < len {
            filled += if self.unread.is_empty() && len - filled >= BUFFER_BYTES {
                self.receive(Some(&mut bytes[filled..]))?
            } else {
                let chunk = self.chunk((len - filled) as u64)?;
                bytes[filled..][..chunk.len()].copy_from_slice(chunk);
                chunk.len()
            };
        }
        Ok(bytes)
    }

    fn fill(&mut self, mut ranges: RegionRanges) -> Result<()> {
        self.unread.start = self.unread.end - ranges.fill(&self.buffer[self.unread.clone()]).len();
        vectored::receive_into(&self.mux.socket, &mut ranges)
            .map_err(|it| io_failure(self.mux.state.peer(), &it))
    }

    fn skip(&mut self, mut len: u64) -> Result<()> {
        while len > 0 {
            len -= self.chunk(len)?.len() as u64;
        }
        Ok(())
    }

    fn serve_transfer(&mut self, header: Header, direction: Direction) -> Result<()> {
        let deadline = self.mux.state.start_deadline();
        let listed = self.bytes(header.count as usize * RANGE_BYTES, MAX_EXTENTS * RANGE_BYTES)?;
        let ranges = self.mux.regions.find(header.region).and_then(|region| {
            region.descriptor().check(direction, frame::ranges(&listed))?;
            region.check_on_host()?;
            Ok(RegionRanges::new(region, frame::ranges(&listed)))
        });
        let reply = match (direction, ranges) {
            (Direction::Read, Ok(ranges)) => {
                Ok(OutgoingFrame { body: Some(ranges), _held: Some(Arc::new(deadline)), ..done(header, &[]) })
            }
            (Direction::Write, Ok(ranges)) => self.fill(ranges).map(|()| Ok(done(header, &[])))?,
            (Direction::Read, Err(refusal)) => Err(refusal),
            (Direction::Write, Err(refusal)) => {
                frame::ranges(&listed).try_for_each(|(_, len)| self.skip(len))?;
                Err(refusal)
            }
        };
        self.reply(header, reply)
    }

    fn serve_resolve(&mut self, header: Header) -> Result<()> {
        // The guard lasts until the reply is posted, so that a revocation comes after it.
        let region = self.mux.regions.find(header.region);
        self.reply(
            header,
            region.as_ref().map_err(Error::clone).and_then(|region| self.resolve(header, region)),
        )
    }

    fn resolve(&self, header: Header, region: &RegionGuard) -> Result<OutgoingFrame> {
        let Descriptor { id, len, access } = region.descriptor();
        region.descriptor().check(Direction::Read, std::iter::empty())?;
        let rdma = self.mux.link.as_ref().map(|link| link.expose(region)).transpose()?;
        let file = (self.mux.transport == Transport::Shm).then(|| region.share_file()).flatten();
        let json =
            serde_json::to_vec(&Resolved { len, access, inode: file.as_deref().and_then(inode_of), rdma });
        self.mux.requests.lock().unwrap().resolved.insert(id);
        Ok(OutgoingFrame { file, ..done(header, &json.expect("it has only text keys")) })
    }

    fn reply(&self, request: Header, reply: Result<OutgoingFrame>) -> Result<()> {
        if self.mux.outbox.replies() >= MAX_REQUESTS {
            return Err(self.mux.state.protocol_error("too many requests at once"));
        }
        let frame = reply.unwrap_or_else(|cause| {
            let region = u128::from(!matches!(cause, Error { status: Status::Denied, .. }));
            let refused = Header { ticket: request.ticket, region, ..Header::of(Kind::Refused) };
            refused.encode_counted(cause.to_string().as_bytes()).into()
        });
        self.mux.post(OutgoingFrame { is_reply: true, ..frame });
        Ok(())
    }

    fn take_reply(&mut self, header: Header) -> Result<()> {
        let state = &self.mux.state;
        let text = self.bytes(header.count as usize, MAX_TEXT_BYTES)?;
        let request = self.mux.requests.lock().unwrap().pending.remove(&header.ticket);
        match request.ok_or_else(|| state.protocol_error("an answer to no request"))? {
            request if header.kind == Kind::Refused => {
                let kind = if header.region == 0 { Status::Denied } else { Status::Unavailable };
                request.fail(Error::new(
                    kind,
                    format!("at {}, {}", state.peer(), String::from_utf8_lossy(&text)),
                ));
            }
            Request::Transfer(transfer) => {
                let is_read = transfer.direction == Direction::Read;
                let result = if is_read { self.fill(local_ranges(&transfer)) } else { Ok(()) };
                let result = result.map_err(|cause| state.end(cause));
                transfer.outcome.set(result.clone());
                result?;
            }
            Request::Resolve(id, reply_to) => {
                let route = self.route(id, &text).ok_or_else(|| state.protocol_error("a malformed route"))?;
                self.mux.requests.lock().unwrap().routes.insert(id, route.clone());
                _ = reply_to.send(Ok(route));
            }
        }
        Ok(())
    }

    /// A file that did not come, or cannot be mapped, only makes the route slower.
    fn route(&mut self, id: u128, json: &[u8]) -> Option<Route> {
        let Resolved { len, access, inode, rdma } = serde_json::from_slice(json).ok()?;
        let descriptor = Descriptor { id, len, access };
        if self.mux.link.is_some() {
            return Some(Route::Rdma(descriptor, rdma?));
        }
        let file = inode.and_then(|_| self.files.pop_front()).filter(|file| inode_of(file) == inode);
        let mapping = file.and_then(|file| Mapping::of_peer(&file, len, access));
        Some(mapping.map_or(Route::Socket, |mapping| Route::Mapped(descriptor, Arc::new(mapping))))
    }
}

fn inode_of(file: &OwnedFd) -> Option<u64> {
    rustix::fs::fstat(file).ok().map(|status| status.st_ino)
}

fn done(request: Header, json: &[u8]) -> OutgoingFrame {
    Header { ticket: request.ticket, ..Header::of(Kind::Done) }.encode_counted(json).into()
}

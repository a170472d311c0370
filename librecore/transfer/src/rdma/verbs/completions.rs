//! Completion queues, and sleeping until one has an entry.

#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{io, ptr};

use recore_common::{Error, Result, Status};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::Device;
use super::abi::*;
use super::library::{Owned, check, text};

pub struct CompletionQueue {
    is_interrupted: AtomicBool,
    interruption: OwnedFd,
    // Dropped in this order.
    pub(super) queue: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    pub(super) device: Arc<Device>,
}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, capacity: u32) -> Result<Arc<Self>> {
        let (library, context) = (device.library, device.context.get());
        let create = || {
            // SAFETY: the device is open and is kept so, and each object gets its own destructor.
            let (queue, channel) = unsafe {
                let channel =
                    Owned::new((library.ibv_create_comp_channel)(context), library.ibv_destroy_comp_channel)?;
                let queue =
                    (library.ibv_create_cq)(context, capacity as i32, ptr::null_mut(), channel.get(), 0);
                (Owned::new(queue, library.ibv_destroy_cq)?, channel)
            };
            let (is_interrupted, interruption) = (false.into(), eventfd(0, EventfdFlags::CLOEXEC)?);
            io::Result::Ok(Self { is_interrupted, interruption, queue, channel, device: device.clone() })
        };
        create().map(Arc::new).map_err(device.failed_to("create a completion queue"))
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Takes as many completions as are there and fit.
    pub fn poll<'a>(&self, entries: &'a mut [ibv_wc]) -> Result<&'a [ibv_wc]> {
        let poll = self.device.calls.poll_cq.expect("every provider polls");
        // SAFETY: the queue is alive, and the call is told how many fit.
        let count = unsafe { poll(self.queue.get(), entries.len() as i32, entries.as_mut_ptr()) };
        check(count.min(0)).map_err(self.device.failed_to("report completions"))?;
        Ok(&entries[..count as usize])
    }

    /// Makes the next completion end a sleep. Those already there do not, so poll between this and the sleep.
    pub fn arm(&self) -> Result<()> {
        let notify = self.device.calls.req_notify_cq.expect("every provider notifies");
        // SAFETY: the queue is alive.
        check(unsafe { notify(self.queue.get(), 0) }).map_err(self.device.failed_to("arm a completion queue"))
    }

    /// May return early. Only one thread may sleep.
    pub fn sleep(&self) -> Result<()> {
        // SAFETY: the channel is alive, and owns this descriptor.
        let channel = unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) };
        let mut files =
            [PollFd::new(&channel, PollFlags::IN), PollFd::new(&self.interruption, PollFlags::IN)];
        if poll(&mut files, None).is_err() || files[0].revents().is_empty() {
            return Ok(());
        }
        let (library, mut queue, mut context) = (self.device.library, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and the arguments are places for the results.
        let code = unsafe { (library.ibv_get_cq_event)(self.channel.get(), &mut queue, &mut context) };
        check(code).map_err(self.device.failed_to("report an event"))?;
        // SAFETY: the event is this queue's, whose destruction would wait for the acknowledgement.
        unsafe { (library.ibv_ack_cq_events)(queue, 1) };
        Ok(())
    }

    /// Ends this sleep and all later ones.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, SeqCst);
        // Adding one to an event counter cannot fail.
        let _ = rustix::io::write(&self.interruption, &1u64.to_ne_bytes());
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(SeqCst)
    }

    /// What a completion says of its request.
    pub fn outcome(&self, completion: &ibv_wc) -> Result<()> {
        let (kind, meaning) = match completion.status {
            IBV_WC_SUCCESS => return Ok(()),
            IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR => {
                (Status::Denied, "the peer's adapter refused an access; its region may have been closed")
            }
            IBV_WC_RETRY_EXC_ERR => (Status::Disconnected, "the peer's adapter does not answer"),
            IBV_WC_WR_FLUSH_ERR => (Status::Disconnected, "the adapter ended the connection"),
            _ => (Status::Device, "a request failed"),
        };
        // SAFETY: the call takes any number, and returns a constant string.
        let status = unsafe { text((self.device.library.ibv_wc_status_str)(completion.status)) };
        let (device, code) = (&self.device.name, completion.vendor_err);
        Err(Error::new(kind, format!("{meaning} ({device}: {status}, vendor code {code})")))
    }
}

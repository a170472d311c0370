//! Reliable, connected queue pairs.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use recore_common::Result;

use super::CompletionQueue;
use super::abi::*;
use super::library::{Owned, check};

/// A sender waits for ever for the receiver to post a buffer,
const RECEIVER_RETRIES: u8 = 7;
/// trying every 0.64 ms.
const RECEIVER_DELAY: u8 = 12;

#[derive(Clone, Copy)]
pub enum Opcode {
    Read { address: u64, key: u32 },
    Write { address: u64, key: u32 },
    Send { immediate: u32 },
}

#[derive(Clone, Copy)]
pub struct WorkRequest {
    pub operation: Opcode,
    pub local: ibv_sge,
}

/// Once this is dropped, the adapter has done with all its requests.
pub struct QueuePair {
    // Dropped in this order.
    pair: Owned<ibv_qp>,
    completions: Arc<CompletionQueue>,
}

impl QueuePair {
    pub fn new(
        completions: &Arc<CompletionQueue>,
        (port, pkey_index): (u8, u16),
        sends: u32,
        receives: u32,
    ) -> Result<Self> {
        let (device, queue) = (&completions.device, completions.queue.get());
        let library = device.library;
        let cap = ibv_qp_cap {
            max_send_wr: sends,
            max_recv_wr: receives,
            max_send_sge: 1,
            max_recv_sge: 1,
            _inline: 0,
        };
        let mut shape =
            ibv_qp_init_attr { send_cq: queue, recv_cq: queue, cap, qp_type: IBV_QPT_RC, ..<_>::default() };
        // SAFETY: the domain and the completion queue are alive, and are kept so.
        let pair = unsafe {
            Owned::new((library.ibv_create_qp)(device.domain.get(), &mut shape), library.ibv_destroy_qp)
        };
        let pair = pair.map_err(device.failed_to("create a queue pair"))?;
        let pair = Self { pair, completions: completions.clone() };

        let qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: port,
            pkey_index,
            qp_access_flags,
            ..<_>::default()
        };
        let mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        pair.modify(attributes, mask, &format!("use port {port} with pkey_index {pkey_index}")).map(|()| pair)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair is alive, and its number does not change.
        unsafe { (*self.pair.get()).qp_num }
    }

    /// `path` has what a connection's queue pairs have in common: the route, timeouts and first packets.
    pub fn connect(&self, path: &ibv_qp_attr, dest_qp_num: u32) -> Result<()> {
        let (min_rnr_timer, rnr_retry) = (RECEIVER_DELAY, RECEIVER_RETRIES);
        let attributes =
            ibv_qp_attr { qp_state: IBV_QPS_RTR, dest_qp_num, min_rnr_timer, rnr_retry, ..*path };
        let route = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.modify(attributes, route | receiving, "find a route to the peer")?;

        let sending = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
        let retrying = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let attributes = ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attributes };
        self.modify(attributes, sending | retrying, "start a queue pair")
    }

    /// Moves to the error state, in which the adapter serves neither side.
    pub fn halt(&self) {
        // This fails only if the adapter has gone, which has the same effect.
        let _ = self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..<_>::default() }, 0, "halt a queue pair");
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int, action: &str) -> Result<()> {
        let device = &self.completions.device;
        // SAFETY: the pair is alive, and the attributes hold no pointer.
        let code =
            unsafe { (device.library.ibv_modify_qp)(self.pair.get(), &mut attributes, mask | IBV_QP_STATE) };
        check(code).map_err(device.failed_to(action))
    }

    /// Posts a chain with one call. Unless one fails, only its last request completes, and speaks for all.
    pub fn post(&self, id: u64, chain: &[WorkRequest]) -> Result<()> {
        let mut requests: Vec<_> = chain.iter().map(|request| request.encode(id)).collect();
        let Some(last) = requests.last_mut() else { return Ok(()) };
        last.send_flags = IBV_SEND_SIGNALED;
        let (device, first) = (&self.completions.device, requests.as_mut_ptr());
        let post = device.calls.post_send.expect("every provider sends");
        // SAFETY: the links stay inside `requests`. The call only reads them and `chain`, and keeps neither.
        let code = unsafe {
            (1..chain.len()).for_each(|index| (*first.add(index - 1)).next = first.add(index));
            post(self.pair.get(), first, &mut ptr::null_mut())
        };
        check(code).map_err(device.failed_to("take a request"))
    }

    pub fn post_receive(&self, id: u64, mut buffer: ibv_sge) -> Result<()> {
        let mut request = ibv_recv_wr { wr_id: id, sg_list: &mut buffer, num_sge: 1, _next: 0 };
        let device = &self.completions.device;
        let post = device.calls.post_recv.expect("every provider receives");
        // SAFETY: the pair is alive, and the call keeps no pointer.
        let code = unsafe { post(self.pair.get(), &mut request, &mut ptr::null_mut()) };
        check(code).map_err(device.failed_to("take a receive buffer"))
    }
}

impl WorkRequest {
    fn encode(&self, id: u64) -> ibv_send_wr {
        let (opcode, remote_addr, rkey, imm_data) = match self.operation {
            Opcode::Read { address, key } => (IBV_WR_RDMA_READ, address, key, 0),
            Opcode::Write { address, key } => (IBV_WR_RDMA_WRITE, address, key, 0),
            Opcode::Send { immediate } => (IBV_WR_SEND_WITH_IMM, 0, 0, immediate.to_be()),
        };
        let sg_list = ptr::from_ref(&self.local).cast_mut();
        // To some adapters, a length of zero means 2 GiB.
        let num_sge = (self.local.length > 0).into();
        ibv_send_wr { wr_id: id, sg_list, num_sge, opcode, imm_data, remote_addr, rkey, ..<_>::default() }
    }
}

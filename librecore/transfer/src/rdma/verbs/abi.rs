//! The structures and constants of `<infiniband/verbs.h>` that we use, under the header's names.
//!
//! Fields that we never touch are lumped into padding, whose names begin with an underscore. The macros
//! record each size, offset and value, and a test has the C compiler compare them with the header's.

#![allow(non_camel_case_types, unsafe_code)]

use std::ffi::{c_int, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub fn constants() -> Vec<(String, usize)> {
            vec![$((stringify!($name).into(), $name as usize)),*]
        }
    };
}

/// A structure is `whole` if the library uses all of ours. Of a `head`, we declare only the first fields.
macro_rules! structures {
    ($($extent:ident $name:ident { $($field:ident $(as $path:literal)?: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is made of integers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C expressions, and the values that we take them to have.
        #[cfg(test)]
        pub fn layouts() -> Vec<(String, usize)> {
            let mut facts = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                if stringify!($extent) == "whole" {
                    facts.push((format!("sizeof({name})"), size_of::<$name>()));
                    facts.push((format!("_Alignof({name})"), align_of::<$name>()));
                }
                $(
                    let field = [$($path,)? stringify!($field)][0];
                    if !field.starts_with('_') {
                        let offset = std::mem::offset_of!($name, $field);
                        facts.push((format!("offsetof({name}, {field})"), offset));
                        facts.push((format!("sizeof((({name} *)0)->{field})"), size_of::<$type>()));
                    }
                )*
            )*
            facts
        }
    };
}

constants! {
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_QPF_GRH_REQUIRED: u8 = 1;
    IBV_FORK_UNNEEDED: u32 = 2;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;
    IBV_MTU_256: u32 = 1;
    IBV_MTU_4096: u32 = 5;

    IBV_ACCESS_LOCAL_WRITE: c_int = 1;
    IBV_ACCESS_REMOTE_WRITE: c_int = 1 << 1;
    IBV_ACCESS_REMOTE_READ: c_int = 1 << 2;

    IBV_QPT_RC: u32 = 2;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QPS_ERR: u32 = 6;

    IBV_QP_STATE: c_int = 1;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_PATH_MTU: c_int = 1 << 8;
    IBV_QP_TIMEOUT: c_int = 1 << 9;
    IBV_QP_RETRY_CNT: c_int = 1 << 10;
    IBV_QP_RNR_RETRY: c_int = 1 << 11;
    IBV_QP_RQ_PSN: c_int = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    IBV_QP_DEST_QPN: c_int = 1 << 20;

    IBV_WR_RDMA_WRITE: u32 = 0;
    IBV_WR_SEND_WITH_IMM: u32 = 3;
    IBV_WR_RDMA_READ: u32 = 4;
    IBV_SEND_SIGNALED: u32 = 1 << 1;

    IBV_WC_SUCCESS: u32 = 0;
    IBV_WC_WR_FLUSH_ERR: u32 = 5;
    IBV_WC_REM_INV_REQ_ERR: u32 = 9;
    IBV_WC_REM_ACCESS_ERR: u32 = 10;
    IBV_WC_RETRY_EXC_ERR: u32 = 12;
}

/// Opaque to us.
pub type ibv_device = c_void;
/// Opaque to us.
pub type ibv_pd = c_void;

type Post<Request> = unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;

structures! {
    // The header's inline functions for the data path call through this table.
    head ibv_context {
        _device_and_ops: [usize; 12],
        poll_cq as "ops.poll_cq": Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq as "ops.req_notify_cq": Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _ops: [usize; 12],
        post_send as "ops.post_send": Option<Post<ibv_send_wr>>,
        post_recv as "ops.post_recv": Option<Post<ibv_recv_wr>>,
    }
    head ibv_comp_channel { _context: usize, fd: c_int }
    head ibv_cq { _context: usize }
    head ibv_qp { _pointers: [usize; 6], _handle: u32, qp_num: u32 }
    head ibv_mr { _pointers_and_length: [usize; 4], _handle: u32, lkey: u32, rkey: u32 }

    whole ibv_device_attr {
        _identity: [u64; 13], _version_and_max_qp: [u32; 2], max_qp_wr: c_int, _flags_to_max_cq: [u32; 4],
        max_cqe: c_int, _max_mr_and_pd: [u32; 2], max_qp_rd_atom: c_int, _others_rd_atom: [u32; 2],
        max_qp_init_rd_atom: c_int, _more_limits: [u32; 16], _pkeys_and_delay: [u8; 3], phys_port_cnt: u8,
    }
    // The exported `ibv_query_port` fills only the older structure, which ends at `flags`. Later ones grow.
    head ibv_port_attr {
        state: u32, _max_mtu: u32, active_mtu: u32, _gids_and_flags: [u32; 2], max_msg_sz: u32,
        _counters: [u32; 2], pkey_tbl_len: u16, lid: u16, _subnet_and_speed: [u8; 10], link_layer: u8, flags: u8,
    }
    whole ibv_gid_entry {
        _align: [u64; 0], gid: [u8; 16], gid_index: u32, port_num: u32, gid_type: u32, _interface: u32,
    }
    whole ibv_ah_attr {
        _align: [u64; 0], dgid as "grh.dgid": [u8; 16], _flow_label: u32,
        sgid_index as "grh.sgid_index": u8, hop_limit as "grh.hop_limit": u8,
        traffic_class as "grh.traffic_class": u8, _padding: u8,
        dlid: u16, sl: u8, _path_and_rate: [u8; 2], is_global: u8, port_num: u8,
    }
    whole ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, _inline: u32,
    }
    whole ibv_qp_init_attr {
        _context: usize, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, _srq: usize, cap: ibv_qp_cap,
        qp_type: u32, _signal_all: c_int,
    }
    whole ibv_qp_attr {
        qp_state: u32, _current_state: u32, path_mtu: u32, _migration_and_qkey: [u32; 2], rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: c_int, _cap: ibv_qp_cap, ah_attr: ibv_ah_attr,
        _alternate: ibv_ah_attr, pkey_index: u16, _alternate_pkey_and_draining: [u8; 4],
        max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8, _rest: [u8; 7],
    }
    whole ibv_sge { addr: u64, length: u32, lkey: u32 }
    whole ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32,
        send_flags: u32, imm_data: u32, remote_addr as "wr.rdma.remote_addr": u64,
        rkey as "wr.rdma.rkey": u32, _rest: [u64; 9],
    }
    whole ibv_recv_wr { wr_id: u64, _next: usize, sg_list: *mut ibv_sge, num_sge: c_int }
    whole ibv_wc {
        wr_id: u64, status: u32, _opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, _rest: [u32; 5],
    }
}

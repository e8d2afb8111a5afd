//! The part of `ucp/api/ucp.h` that is used, as of UCX 1.13 and under its own names.
//!
//! Later versions append fields, and read those only when a mask names them.
#![allow(non_camel_case_types)]

#[cfg(test)]
mod tests;

use std::ffi::{c_char, c_int, c_uint, c_void};

/// A context, worker, endpoint, request, registration or key.
pub type Handle = *mut c_void;
/// `ucs_status_t` is a packed enum.
pub type ucs_status_t = i8;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        #[cfg(test)]
        const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {
        $(
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: each field is made of integers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        /// The struct, name, offset and size of each field.
        #[cfg(test)]
        const FIELDS: &[(&str, &str, usize, usize)] = &[$($((
            stringify!($name),
            stringify!($field),
            std::mem::offset_of!($name, $field),
            size_of::<$type>(),
        ),)*)*];
    };
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// # Safety
            ///
            /// `library` is UCP, and is never unloaded.
            pub unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of UCP's header.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?),* }) }
            }
        }
    };
}

constants! {
    UCS_OK: ucs_status_t = 0;
    UCS_INPROGRESS: ucs_status_t = 1;
    UCS_ERR_NO_MEMORY: ucs_status_t = -4;
    UCS_ERR_MESSAGE_TRUNCATED: ucs_status_t = -9;
    UCS_ERR_CANCELED: ucs_status_t = -16;
    UCS_ERR_LAST: ucs_status_t = -100;
    UCS_THREAD_MODE_SERIALIZED: c_uint = 1;
    UCS_MEMORY_TYPE_HOST: c_uint = 0;
    UCS_MEMORY_TYPE_CUDA: c_uint = 1;
    UCP_PARAM_FIELD_FEATURES: u64 = 1;
    UCP_FEATURE_TAG: u64 = 1;
    UCP_FEATURE_RMA: u64 = 1 << 1;
    UCP_FEATURE_AMO64: u64 = 1 << 3;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    UCP_FEATURE_AM: u64 = 1 << 6;
    UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
    UCP_WORKER_PARAM_FIELD_FLAGS: u64 = 1 << 5;
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK: u64 = 1;
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    UCP_ERR_HANDLING_MODE_PEER: c_uint = 1;
    UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1;
    UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
    UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1;
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
    UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    UCP_AM_FLAG_WHOLE_MSG: u32 = 1;
    UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;
    UCP_OP_ATTR_FIELD_DATATYPE: u32 = 1 << 3;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    UCP_OP_ATTR_FIELD_REPLY_BUFFER: u32 = 1 << 5;
    UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16;
    UCP_ATOMIC_OP_ADD: c_uint = 0;
    UCP_ATOMIC_OP_CSWAP: c_uint = 2;
    UCP_DATATYPE_CONTIG: u64 = 0;
    UCP_DATATYPE_SHIFT: u64 = 3;
}

pub type ucp_err_handler_cb_t = unsafe extern "C" fn(*mut c_void, Handle, ucs_status_t);
pub type ucp_am_recv_callback_t = unsafe extern "C" fn(
    *mut c_void,
    *const c_void,
    usize,
    *mut c_void,
    usize,
    *const ucp_am_recv_param_t,
) -> ucs_status_t;

structs! {
    ucp_params_t {
        field_mask: u64, features: u64, request_size: usize, request_init: Handle,
        request_cleanup: Handle, tag_sender_mask: u64, mt_workers_shared: c_int,
        estimated_num_eps: usize, estimated_num_ppn: usize, name: *const c_char
    }
    ucp_worker_params_t {
        field_mask: u64, thread_mode: c_uint, cpu_mask: [u64; 16], events: c_uint,
        user_data: *mut c_void, event_fd: c_int, flags: u64, name: *const c_char,
        am_alignment: usize, client_id: u64
    }
    ucp_err_handler_t { cb: Option<ucp_err_handler_cb_t>, arg: *mut c_void }
    ucp_ep_params_t {
        field_mask: u64, address: *const u8, err_mode: c_uint, err_handler: ucp_err_handler_t,
        user_data: *mut c_void, flags: c_uint, sockaddr: [usize; 2], conn_request: Handle,
        name: *const c_char, local_sockaddr: [usize; 2]
    }
    ucp_mem_map_params_t {
        field_mask: u64, address: *const u8, length: usize, flags: c_uint, prot: c_uint,
        memory_type: c_uint
    }
    ucp_request_param_t {
        op_attr_mask: u32, flags: u32, request: Handle, cb: Handle, datatype: u64,
        user_data: *mut c_void, reply_buffer: *mut u8, memory_type: c_uint, recv_info: Handle,
        memh: Handle
    }
    ucp_am_handler_param_t {
        field_mask: u64, id: c_uint, flags: u32, cb: Option<ucp_am_recv_callback_t>,
        arg: *mut c_void
    }
    ucp_am_recv_param_t { recv_attr: u64, reply_ep: Handle }
    ucp_generic_dt_ops_t {
        start_pack: Option<unsafe extern "C" fn(Handle, Handle, usize) -> Handle>,
        start_unpack: Option<unsafe extern "C" fn(Handle, Handle, usize) -> Handle>,
        packed_size: Option<unsafe extern "C" fn(Handle) -> usize>,
        pack: Option<unsafe extern "C" fn(Handle, usize, *mut c_void, usize) -> usize>,
        unpack: Option<unsafe extern "C" fn(Handle, usize, *const c_void, usize) -> ucs_status_t>,
        finish: Option<unsafe extern "C" fn(Handle)>
    }
}

type Params = *const ucp_request_param_t;

functions! {
    ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    ucs_status_string(ucs_status_t) -> *const c_char;
    ucm_vm_munmap(*const u8, usize);
    ucp_config_read(*const c_char, *const c_char, *mut Handle) -> ucs_status_t;
    ucp_config_modify(Handle, *const c_char, *const c_char) -> ucs_status_t;
    ucp_config_release(Handle);
    ucp_init_version(c_uint, c_uint, *const ucp_params_t, Handle, *mut Handle) -> ucs_status_t;
    ucp_context_print_info(Handle, *mut libc::FILE);
    ucp_cleanup(Handle);
    ucp_mem_map(Handle, *const ucp_mem_map_params_t, *mut Handle) -> ucs_status_t;
    ucp_mem_unmap(Handle, Handle) -> ucs_status_t;
    ucp_rkey_pack(Handle, Handle, *mut *mut u8, *mut usize) -> ucs_status_t;
    ucp_rkey_buffer_release(*mut u8);
    ucp_ep_rkey_unpack(Handle, *const u8, *mut Handle) -> ucs_status_t;
    ucp_rkey_destroy(Handle);
    ucp_dt_create_generic(*const ucp_generic_dt_ops_t, Handle, *mut u64) -> ucs_status_t;
    ucp_dt_destroy(u64);
    ucp_worker_create(Handle, *const ucp_worker_params_t, *mut Handle) -> ucs_status_t;
    ucp_worker_destroy(Handle);
    ucp_worker_get_address(Handle, *mut *mut u8, *mut usize) -> ucs_status_t;
    ucp_worker_release_address(Handle, *mut u8);
    ucp_worker_set_am_recv_handler(Handle, *const ucp_am_handler_param_t) -> ucs_status_t;
    ucp_worker_get_efd(Handle, *mut c_int) -> ucs_status_t;
    ucp_worker_arm(Handle) -> ucs_status_t;
    ucp_worker_progress(Handle) -> c_uint;
    ucp_ep_create(Handle, *const ucp_ep_params_t, *mut Handle) -> ucs_status_t;
    ucp_ep_close_nbx(Handle, Params) -> Handle;
    ucp_ep_flush_nbx(Handle, Params) -> Handle;
    ucp_am_send_nbx(Handle, c_uint, *const u8, usize, *const u8, usize, Params) -> Handle;
    ucp_tag_send_nbx(Handle, *const u8, usize, u64, Params) -> Handle;
    ucp_tag_recv_nbx(Handle, *mut u8, usize, u64, u64, Params) -> Handle;
    ucp_put_nbx(Handle, *const u8, usize, u64, Handle, Params) -> Handle;
    ucp_get_nbx(Handle, *mut u8, usize, u64, Handle, Params) -> Handle;
    ucp_atomic_op_nbx(Handle, c_uint, *const u64, usize, u64, Handle, Params) -> Handle;
    ucp_request_check_status(Handle) -> ucs_status_t;
    ucp_request_cancel(Handle, Handle);
    ucp_request_free(Handle);
}

//! The memory that is registered with a context, and what other memory it can use.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use allfold_transport_core::{Result, Span};

use super::Context;
use crate::ffi::*;

/// How long a refusal stands. UCX prints each, and a staged transfer asks again for every part.
const REFUSAL_LIFE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Memory {
    /// Whether UCX registers the buffer of a long transfer, if nobody has.
    pub is_pinned_for_use: bool,
    /// Each registration and its handle, by its address.
    registered: BTreeMap<usize, (Span, Handle)>,
    refused: Option<(Span, Instant)>,
}

fn is_within(part: Span, whole: Span) -> bool {
    part.start >= whole.start && part.start.addr() + part.len <= whole.start.addr() + whole.len
}

impl Context {
    /// # Safety
    ///
    /// The memory stays mapped until the handle is unmapped.
    unsafe fn map(&self, span: Span) -> Result<Handle> {
        let params = ucp_mem_map_params_t {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: span.start,
            length: span.len,
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let mut memory = null_mut();
        // SAFETY: the caller keeps the memory.
        let status = unsafe { (self.library.call.ucp_mem_map)(self.handle, &params, &mut memory) };
        if status != UCS_OK {
            let what = format!("register {} bytes (see `ulimit -l`)", span.len);
            self.library.check(&what, status)?;
        }
        Ok(memory)
    }

    /// Whether `span` can be the local side of a transfer.
    ///
    /// UCX registers even a source for writing, and fails the transfer if it cannot, as with
    /// read-only pages. So that is tried first, and the transfer finds the result in UCX's cache.
    pub fn can_use(&mut self, span: Span) -> bool {
        let Memory { is_pinned_for_use, registered, refused } = &self.memory;
        let before = || registered.range(..=span.start.addr()).next_back();
        if !is_pinned_for_use || before().is_some_and(|(_, it)| is_within(span, it.0)) {
            return true;
        }
        if refused.is_some_and(|(it, at)| is_within(span, it) && at.elapsed() < REFUSAL_LIFE) {
            return false;
        }
        // SAFETY: registering reads and writes none of the memory, and is undone at once.
        let tried = unsafe {
            self.map(span).map(|memory| (self.library.call.ucp_mem_unmap)(self.handle, memory))
        };
        tried.inspect_err(|_| self.memory.refused = Some((span, Instant::now()))).is_ok()
    }

    /// Returns the packed key.
    ///
    /// # Safety
    ///
    /// The memory stays mapped until it is unregistered, or this context is dropped.
    pub unsafe fn register(&mut self, span: Span) -> Result<Vec<u8>> {
        let (library, mut packed, mut len) = (self.library, null_mut(), 0);
        // SAFETY: the caller keeps the memory.
        let memory = unsafe { self.map(span) }?;
        self.memory.registered.insert(span.start.addr(), (span, memory));
        // SAFETY: the registration is this context's.
        let status =
            unsafe { (library.call.ucp_rkey_pack)(self.handle, memory, &mut packed, &mut len) };
        library.check("make a key", status).inspect_err(|_| self.unregister(span.start))?;
        // SAFETY: UCX has given us `len` bytes, until their release.
        unsafe {
            let key = std::slice::from_raw_parts(packed, len).to_vec();
            (library.call.ucp_rkey_buffer_release)(packed);
            Ok(key)
        }
    }

    pub fn unregister(&mut self, start: *const u8) {
        let registration = self.memory.registered.remove(&start.addr());
        if let Some((span, memory)) = registration.filter(|_| !self.origin.is_inherited()) {
            // SAFETY: the registration is this context's, and nothing uses it any more.
            unsafe {
                (self.library.call.ucp_mem_unmap)(self.handle, memory);
                // UCX caches registrations by address until its hooks see them unmapped. They
                // miss the direct system calls by which allfold's own memory goes.
                (self.library.call.ucm_vm_munmap)(start, span.len);
            }
        }
    }

    pub(super) fn unregister_all(&mut self) {
        while let Some((_, &(span, _))) = self.memory.registered.first_key_value() {
            self.unregister(span.start);
        }
    }
}

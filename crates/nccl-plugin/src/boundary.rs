//! What every entry point does on its way back to NCCL.

use std::panic::{AssertUnwindSafe, catch_unwind};

use allfold::{Error, ErrorKind, Result};
use allfold_nccl_abi::Status;

use crate::log;

/// Runs the body of the entry point `call`. An error or a panic is logged, and becomes a status.
#[inline]
pub(crate) fn enter(call: &str, body: impl FnOnce() -> Result<()>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::SUCCESS,
        Ok(Err(error)) => {
            log::warn(format_args!("{call}: {error}"));
            status_of(error.kind())
        }
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            log::warn(format_args!("{call}: a bug in allfold: {text}"));
            Status::INTERNAL_ERROR
        }
    }
}

fn status_of(kind: ErrorKind) -> Status {
    match kind {
        ErrorKind::InvalidArgument | ErrorKind::Mismatch => Status::INVALID_USAGE,
        ErrorKind::PeerLost | ErrorKind::Aborted | ErrorKind::Deadline | ErrorKind::Protocol => {
            Status::REMOTE_ERROR
        }
        _ => Status::SYSTEM_ERROR,
    }
}

/// The error for a wrong argument or setting.
pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(enter("test", || panic!("on purpose")), Status::INTERNAL_ERROR);
    }
}

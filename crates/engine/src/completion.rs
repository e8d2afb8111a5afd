//! How the end of a call reaches a caller that does not block on it.

use std::sync::Arc;

use allfold_collectives::{Op, Request};
use allfold_transport_core::Result;
use rustix_futex_sync::Mutex;

/// Hears how a call that nobody blocks on ended. It keeps that call's buffers alive.
pub trait Completion: Send + Sync {
    /// Called once, when nothing touches the buffers any more, and with no lock held.
    fn complete(self: Arc<Self>, result: Result<()>);

    /// Whether the caller is waiting for the call.
    fn is_awaited(&self) -> bool {
        false
    }
}

/// Completions that are due, to be called once the engine is unlocked.
pub(crate) type Finished = Vec<(Arc<dyn Completion>, Result<()>)>;

/// Has `completion` keep a custom operator, whose drop is the user's code and so must not run
/// while the engine is locked.
pub(crate) fn keeping_op(
    request: &Request,
    completion: Arc<dyn Completion>,
) -> Arc<dyn Completion> {
    struct Keeping(Arc<dyn Completion>, #[expect(dead_code, reason = "only dropped")] Op);
    impl Completion for Keeping {
        fn complete(self: Arc<Self>, result: Result<()>) {
            self.0.clone().complete(result);
        }
    }
    match &request.op {
        Some(op @ Op::Custom(_)) => Arc::new(Keeping(completion, op.clone())),
        _ => completion,
    }
}

/// A completion that only keeps `value`, whose drop must not run while the engine is locked.
pub(crate) fn dropping<T: Send + 'static>(value: T) -> Arc<dyn Completion> {
    struct Dropping<T>(Mutex<T>);
    impl<T: Send> Completion for Dropping<T> {
        fn complete(self: Arc<Self>, _: Result<()>) {}
    }
    Arc::new(Dropping(Mutex::new(value)))
}

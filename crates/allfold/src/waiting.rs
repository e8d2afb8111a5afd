//! Waiting for a call, but not for ever.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::communicator::Communicator;

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

/// A future cannot tell that it is no longer waited for, so it is polled once more, with this.
static GIVING_UP: OnceLock<Waker> = OnceLock::new();

/// Whether a poll only says that the wait is over. It must not take the call's result.
pub(crate) fn gives_up(context: &Context<'_>) -> bool {
    GIVING_UP.get().is_some_and(|waker| std::ptr::eq(context.waker(), waker))
}

impl Communicator {
    /// Blocks until `call` ends, and helps this job's calls along meanwhile. Gives `None` within
    /// 50 ms of `timeout`, and the call can then be waited for again. In a simulation it never waits.
    ///
    /// The group's timeout for a send or a receive stands still between such waits.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let comm = allfold::Communicator::from_env()?;
    /// let mut receiving = comm.receive_async(vec![0u8; 4], 0, 7);
    /// assert!(comm.wait_for(&mut receiving, Duration::from_millis(1)).is_none());
    /// comm.send(b"ping", 0, 7)?;
    /// assert!(comm.wait_for(&mut receiving, Duration::MAX).is_some());
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn wait_for<F: Future + Unpin>(
        &self,
        call: &mut F,
        timeout: Duration,
    ) -> Option<F::Output> {
        let give_up = self.now().saturating_add(timeout);
        let woken = Arc::new(Flag::default());
        let waker = Waker::from(woken.clone());
        loop {
            let polled = Pin::new(&mut *call).poll(&mut Context::from_waker(&waker));
            if let Poll::Ready(output) = polled {
                return Some(output);
            }
            let has_ended = || woken.0.load(Ordering::Acquire) || self.now() >= give_up;
            if self.driver.wait(has_ended).is_err() || !woken.0.swap(false, Ordering::Acquire) {
                return match Self::stop_waiting(Pin::new(call)) {
                    Poll::Ready(output) => Some(output),
                    Poll::Pending => None,
                };
            }
        }
    }

    /// Says that nobody waits for `call` until it is next polled. A call of allfold's stays pending.
    #[doc(hidden)]
    pub fn stop_waiting<F: Future + ?Sized>(call: Pin<&mut F>) -> Poll<F::Output> {
        let waker = GIVING_UP.get_or_init(|| Arc::new(Flag::default()).into());
        call.poll(&mut Context::from_waker(waker))
    }
}

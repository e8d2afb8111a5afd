//! Waiting for a call, but not for ever.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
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

impl Communicator {
    /// Blocks until `call` ends, and helps this job's calls along meanwhile. Gives `None` within
    /// 50 ms of `timeout`, and the call can then be waited for again. In a simulation it never waits.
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
            self.driver.wait(|| woken.0.load(Ordering::Acquire) || self.now() >= give_up).ok()?;
            if !woken.0.swap(false, Ordering::Acquire) {
                return None;
            }
        }
    }
}

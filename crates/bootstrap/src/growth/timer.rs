//! Short sleeps for a future that runs under any executor.

use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::support::blocking::BlockingCall;

/// Its thread ends soon after it is dropped.
pub struct Timer(mpsc::Sender<(Duration, oneshot::Sender<()>)>);

impl Default for Timer {
    fn default() -> Self {
        let (requests, requested) = mpsc::channel::<(Duration, oneshot::Sender<()>)>();
        drop(BlockingCall::start(move || {
            requested.into_iter().for_each(|(duration, _wakes)| std::thread::sleep(duration));
            Ok(())
        }));
        Self(requests)
    }
}

impl Timer {
    /// If the process could not make the thread, this ends at once.
    pub fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + use<> {
        let (wakes, woken) = oneshot::channel();
        let _no_thread = self.0.send((duration, wakes));
        async { _ = woken.await }
    }
}

//! How the end of a call reaches the thread of `_watcher.py`.

use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use rustix_futex_sync::Mutex;

use crate::options::duration;

/// Wakes by putting its token on a [`Queue`].
struct QueueWaker {
    queue: mpsc::Sender<u64>,
    token: u64,
}

impl Wake for QueueWaker {
    fn wake(self: Arc<Self>) {
        _ = self.queue.send(self.token);
    }
}

/// Takes tokens from threads that must not wait for the GIL.
#[pyclass(frozen, module = "allfold._native")]
pub struct Queue {
    sender: mpsc::Sender<u64>,
    receiver: Mutex<mpsc::Receiver<u64>>,
}

impl Queue {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(QueueWaker { queue: self.sender.clone(), token }).into()
    }
}

#[pymethods]
impl Queue {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { sender, receiver: Mutex::new(receiver) }
    }

    fn put(&self, token: u64) {
        _ = self.sender.send(token);
    }

    /// Gives `None` after `timeout` seconds.
    fn take(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<u64>> {
        let timeout = duration("timeout", timeout)?;
        Ok(py.detach(|| self.receiver.lock().recv_timeout(timeout).ok()))
    }
}

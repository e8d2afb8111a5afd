//! Simulated graphs and events. A graph is what one stream was given while it was capturing.

use std::sync::Arc;

use allfold_gpu_core::device::{DeviceLaunch, Section};
use allfold_gpu_core::{Address, Event, Launch, SavedLaunch, Shape, Stream};
use allfold_transport_core::Result;

use super::Gpus;
use super::device::Kernel;
use super::launch::SimLaunch;
use super::stream::{Arrival, Point, Work};
use crate::Mutex;

pub(super) struct SimSavedLaunch(Gpus, Arrival);

impl SimSavedLaunch {
    pub fn new(gpus: &Gpus, stream: Stream, shape: Shape) -> Self {
        let saved = Self(gpus.clone(), Arrival::default());
        let arrival = saved.1.clone();
        gpus.add(stream, move || Work::Replay(shape, arrival.clone()));
        saved
    }
}

impl SavedLaunch for SimSavedLaunch {
    fn take_replay(&mut self) -> Option<Box<dyn Launch>> {
        let ((fifo, stream), gpus) = (self.1.lock().take()?, self.0.clone());
        let wake_stream = move || gpus.wake_stream(stream, std::time::Duration::ZERO);
        Some(Box::new(SimLaunch { fifo, wake_stream }))
    }
}

pub(super) struct SimDeviceLaunch(pub Gpus, pub Arc<[Section]>);

impl DeviceLaunch for SimDeviceLaunch {
    unsafe fn enqueue(&self, stream: Stream) -> Result<()> {
        let sections = self.1.clone();
        self.0.add(stream, move || Work::Kernel(Kernel::new(sections.clone())));
        Ok(())
    }
}

pub(super) struct SimEvent {
    pub gpus: Gpus,
    pub process: usize,
    pub point: Point,
}

impl Event for SimEvent {
    fn record(&mut self, stream: Stream) -> Result<()> {
        if !self.gpus.is_capturing(stream) {
            self.point = Arc::new(Mutex::new(Some(Vec::new())));
            self.gpus.push(stream, Work::Reach(self.point.clone()));
        }
        Ok(())
    }

    fn hold(&mut self, _: Stream) -> Result<()> {
        unreachable!(
            "only the streams of one capture wait for each other, and a simulated one has one"
        )
    }

    unsafe fn report(&mut self, word: Address, value: u64) -> Result<()> {
        let is_pending =
            self.point.lock().as_mut().map(|words| words.push((word, value))).is_some();
        if !is_pending {
            self.gpus.lock().heap.store(self.process, word, value);
        }
        Ok(())
    }
}

//! Growth among real processes, through the ordinary start-up.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use allfold_bootstrap::growth::{self, Admission, Plan, Timer};
use allfold_bootstrap::{Options, Settings, in_background};
use allfold_collectives::GroupSpec;
use allfold_transport_core::{Result, host};

use crate::communicator::Communicator;
use crate::communicator::origin::{JobOrigin, Members, Origin, StartUp};

type Starting = Pin<Box<dyn Future<Output = Result<Communicator>> + Send>>;

impl From<growth::Origin> for JobOrigin {
    fn from(origin: growth::Origin) -> Self {
        Self { origin: Arc::new(origin), newcomers: Arc::default() }
    }
}

impl Origin for growth::Origin {
    fn prepare(
        &self,
        group: &GroupSpec,
        options: &Options,
        is_blocking: bool,
    ) -> Result<Box<dyn StartUp>> {
        let (origin, name) = (self.for_growth(group, options)?, options.name_or(&group.name));
        let timer = (!is_blocking).then(Timer::default);
        Ok(Box::new(ProcessStartUp { origin, name, timer, admission: None, starting: None }))
    }
}

struct ProcessStartUp {
    origin: growth::Origin,
    name: String,
    /// `None` in a blocking call.
    timer: Option<Timer>,
    starting: Option<Starting>,
    admission: Option<Admission>,
}

impl StartUp for ProcessStartUp {
    fn settings(&self) -> &Settings {
        &self.origin.settings
    }

    fn launch_rank(&self) -> Option<u32> {
        self.origin.launch_rank
    }

    fn host(&self) -> u64 {
        bytemuck::pod_read_unaligned(&host::identity()[..8])
    }

    fn admit(&mut self, Members { launch_ranks, share_host }: Members, count: usize) {
        let (origin, name) = (self.origin.clone(), self.name.clone());
        self.admission = Some(Admission::open(origin, name, (launch_ranks, share_host), count));
    }

    fn poll_admission(&mut self) -> Result<Option<Plan>> {
        self.admission.as_mut().map_or(Ok(None), Admission::poll)
    }

    fn start(&mut self, plan: Plan, rank: usize) {
        let (origin, name) = (self.origin.clone(), self.name.clone());
        let start = move |cancellation| {
            Communicator::from_started(plan.start(origin, (rank, name), cancellation)?)
        };
        self.starting = Some(Box::pin(in_background(start)));
    }

    fn poll_start(&mut self) -> Result<Option<Communicator>> {
        let Some(starting) = &mut self.starting else { return Ok(None) };
        match starting.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Pending => Ok(None),
            Poll::Ready(started) => {
                self.starting = None;
                started.map(Some)
            }
        }
    }

    fn confirm(&mut self) {
        self.admission.take().into_iter().for_each(Admission::confirm);
    }

    fn pause(&mut self, duration: Duration) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        if let Some(timer) = &self.timer {
            return Box::pin(timer.sleep(duration));
        }
        std::thread::sleep(duration);
        self.origin.settings.while_waiting.inspect(|hook| hook());
        Box::pin(ready(()))
    }
}

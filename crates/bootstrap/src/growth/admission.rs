//! What rank 0 does in the background while its group grows.

use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::{Error, Result};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::order::Order;
use super::origin::Origin;
use super::plan::Plan;
use crate::launcher::identity::Identity;
use crate::launcher::job::{Job, RendezvousMethod};
use crate::net::address::Address;
use crate::net::socket::{Listener, Sockets, Tcp};
use crate::rendezvous::{Connector, Process, Reception, StoreEntry};
use crate::store::StoreClient;
use crate::support::blocking::{BlockingCall, ask, on_own_thread};
use crate::support::error::{failure, invalid};
use crate::support::wire;

/// Its thread does not block, so only a process without CPU time takes this long to end it.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
const GIVE_A_PLACE: &str = "Give grow and the newcomers an Options::store, or an Options::address \
                            that is free on the host of this group's rank 0.";

/// Dropping it sends the newcomers away, and blocks for the moment that it takes to free the port.
pub struct Admission {
    news: mpsc::UnboundedReceiver<Result<Plan>>,
    confirm: Option<oneshot::Sender<()>>,
    thread: BlockingCall<()>,
}

/// The group that grows.
struct Group {
    origin: Origin,
    name: String,
    launch_ranks: Vec<Option<u32>>,
    is_local: bool,
}

impl Admission {
    /// Starts to wait for `count` newcomers. `launch_ranks` are those of the members, who are all
    /// on this host if the group `is_local`.
    pub fn open(
        origin: Origin,
        name: String,
        (launch_ranks, is_local): (Vec<Option<u32>>, bool),
        count: usize,
    ) -> Self {
        let ((report, news), (confirm, confirmed)) =
            (mpsc::unbounded_channel(), oneshot::channel());
        let group = Group { origin, name, launch_ranks, is_local };
        let thread = BlockingCall::start(move || {
            // The future is not `Send`, so it runs as a local task.
            let ended = on_own_thread(async {
                let outcome =
                    tokio::task::spawn_local(group.admit(count, report.clone(), confirmed));
                outcome.await.unwrap_or_else(|error| Err(failure(error.to_string())))
            });
            let _cancelled = ended.err().map(|error| report.send(Err(error)).is_err());
            Ok(())
        });
        Self { news, confirm: Some(confirm), thread }
    }

    /// The plan, once all newcomers have come. An error may come before that, or after.
    pub fn poll(&mut self) -> Result<Option<Plan>> {
        match self.news.try_recv() {
            Ok(news) => news.map(Some),
            Err(mpsc::error::TryRecvError::Empty) => Ok(None),
            Err(mpsc::error::TryRecvError::Disconnected) => {
                self.thread.wait(RELEASE_TIMEOUT).transpose()?;
                Err(failure("the admission of newcomers has ended"))
            }
        }
    }

    /// Tells the newcomers that the members go on in the new job.
    pub fn confirm(mut self) {
        let _has_failed = self.confirm.take().map(|confirm| confirm.send(()));
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.confirm = None;
        self.thread.wait(RELEASE_TIMEOUT);
    }
}

impl Group {
    async fn admit(
        self,
        count: usize,
        report: mpsc::UnboundedSender<Result<Plan>>,
        mut confirmed: oneshot::Receiver<()>,
    ) -> Result<()> {
        let settings = &self.origin.settings;
        let deadline = Instant::now() + settings.timeout;
        let found = async {
            let job = self.job().await?;
            Ok::<_, Error>((job.token(settings).await?, job))
        };
        let (token, job) = tokio::select! {
            _ = &mut confirmed => return Ok(()),
            found = found => found?,
        };
        let (identity, process) =
            (Identity::new(&job, settings), (Process::current(), Arc::new(Tcp) as _));
        let connector = Connector::new(&job, (&identity, token), process, settings, deadline);
        let (mut reception, newcomers) = tokio::select! {
            _ = &mut confirmed => return Ok(()),
            gathered = self.gather((&job, &identity, &connector), count, deadline) => gathered?,
        };

        let (order, positions) = Order::new(&self.launch_ranks, &newcomers);
        let address = reception.serve_start_up(order.size, self.is_local)?;
        let plan = Plan::new(order, &self.name, settings);
        let theirs = plan.at(&address, reception.key()).encode();
        reception.invite(positions.iter().map(|position| wire::encode(&(position, &theirs))));
        let _cancelled = report.send(Ok(plan.at(&address, self.origin.key)));

        // The members may have voted already, and then the other newcomers must still be told.
        let mut has_lost = false;
        loop {
            tokio::select! {
                confirmed = &mut confirmed => {
                    if confirmed.is_ok() {
                        reception.confirm().await;
                    }
                    return Ok(());
                }
                error = reception.loss(), if !has_lost => {
                    has_lost = true;
                    let _cancelled = report.send(Err(error));
                }
            }
        }
    }

    async fn job(&self) -> Result<Job> {
        let Origin { settings, launch, has_met, .. } = self.origin.clone();
        if !has_met {
            return Err(invalid(format!(
                "a job of threads, or on a transport of your own, has no place where newcomers can \
                 find it. {GIVE_A_PLACE}"
            )));
        }
        let timeout = settings.timeout;
        let find = move || Job::of_growth(&settings.given, &settings.environment, launch.as_ref());
        ask("the launcher", timeout, find).await
    }

    async fn gather<'a>(
        &self,
        (job, identity, connector): (&Job, &Identity<'_>, &'a Connector<'a>),
        count: usize,
        deadline: Instant,
    ) -> Result<(Reception<'a>, Vec<Option<u32>>)> {
        let (settings, log) = (&self.origin.settings, self.origin.settings.log);
        // The key leaves the store with its client.
        let (mut reception, _store) = match (&job.method, job.method.store()) {
            (RendezvousMethod::Address(address), _) => {
                let listener = self.listen_at(address, deadline).await?;
                (Reception::open(connector, listener, &address.job, log), None)
            }
            (_, store) => {
                let (store, prefix) = store.ok_or_else(|| invalid(GIVE_A_PLACE))?;
                let store = StoreClient::open(store, move |it| log.warn(it)).await?;
                // The launcher knows nothing of who else can read the user's store.
                let is_local = job.is_local
                    && !settings.given.has_place_to_meet()
                    && !settings.environment.has("ALLFOLD_STORE");
                let (listener, published) = connector.listen(is_local, None)?;
                let entry =
                    StoreEntry::new(&store, &format!("{prefix}{}", settings.name), identity);
                entry.publish(&published, deadline).await?;
                (Reception::open(connector, listener, &published.secret, log), Some(store))
            }
        };
        let newcomers = reception.gather(count, deadline).await?;
        Ok((reception, newcomers))
    }

    async fn listen_at(&self, address: &Address, deadline: Instant) -> Result<Box<dyn Listener>> {
        let refuse = |cause| {
            failure(format!("rank 0 cannot take newcomers at {address}: {cause}. {GIVE_A_PLACE}"))
        };
        // Behind address translation a host cannot tell that an address leads to it. So the one
        // that the job began with as rank 0 is believed, and so is the user.
        if self.origin.launch_rank != Some(0) && !self.origin.is_place_new {
            let resolved =
                timeout_at(deadline, address.resolve()).await.map_err(Into::into).flatten();
            let ips = resolved.map_err(|error| refuse(error.to_string()).with_source(error))?;
            if !ips.iter().any(|at| Tcp.listen(Some(at.ip()), 0).is_ok()) {
                return Err(refuse(format!("it runs on another host ({})", Process::current())));
            }
        }
        match Tcp.listen(address.loopback(), address.port) {
            Ok((listener, _)) => Ok(listener),
            Err(error) => Err(refuse(error.to_string()).with_source(error)),
        }
    }
}

//! Takes a newcomer into a running job. It applies again whenever a growth fails.

use std::sync::Arc;
use std::time::Duration;

use allfold_transport_core::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep, timeout_at};

use super::order::Position;
use super::origin::Origin;
use super::plan::{Plan, Started, malformed};
use crate::launcher::Launch;
use crate::launcher::identity::Identity;
use crate::launcher::job::{Job, RendezvousMethod};
use crate::launcher::notify::notify_launcher;
use crate::net::socket::Tcp;
use crate::options::Settings;
use crate::rendezvous::{Application, Connector, Locator, Process, StoreEntry};
use crate::store::StoreClient;
use crate::support::blocking::{BlockingCall, ask};
use crate::support::cancellation::Cancellation;
use crate::support::error::{failure, invalid};
use crate::support::wire;

const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Blocks until a group has taken this process in, or it is cancelled. `complete` makes the rank
/// ready for calls. What it gives is dropped if the members then do not go on in the new job.
pub fn join_as_newcomer<T: Send + 'static>(
    settings: &Settings,
    cancellation: Cancellation,
    complete: fn(Started) -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + settings.timeout;
    let (given, environment) = (settings.given.clone(), settings.environment.clone());
    let find = move || {
        let launch = Job::launch(&given, &environment)?;
        Ok((Job::of_growth(&given, &environment, launch.as_ref())?, launch))
    };
    let joined = cancellation.run(async {
        let (job, launch) = ask("the launcher", settings.timeout, find).await?;
        let (identity, token) = (Identity::new(&job, settings), job.token(settings).await?);
        let process = (Process::current(), Arc::new(Tcp) as _);
        let connector = Connector::new(&job, (&identity, token), process, settings, deadline);
        let newcomer = Newcomer { connector, settings, launch, deadline, complete };
        if let RendezvousMethod::Address(address) = &job.method {
            return newcomer.join(Locator::Address(address)).await;
        }
        let (store, prefix) = job.method.store().ok_or_else(|| invalid("the job has no store"))?;
        let (log, group) = (settings.log, format!("{prefix}{}", settings.name));
        let store = StoreClient::open(store, move |it| log.warn(it)).await?;
        newcomer.join(Locator::StoreEntry(&StoreEntry::new(&store, &group, &identity))).await
    });
    let joined = joined.inspect(|_| notify_launcher(&settings.environment));
    let place = format!("a newcomer could not join group {:?}", settings.name);
    // It has no group in which ranks would have numbers.
    joined.map_err(|error| error.within(place).blaming([]))
}

struct Newcomer<'a, T> {
    connector: Connector<'a>,
    settings: &'a Settings,
    launch: Option<Launch>,
    deadline: Instant,
    complete: fn(Started) -> Result<T>,
}

/// How one application has ended, unless with an error that another would meet again.
enum Outcome<T> {
    Joined(T),
    TryAgain(Error),
}

impl<T: Send + 'static> Newcomer<'_, T> {
    async fn join(&self, locator: Locator<'_>) -> Result<T> {
        let mut earlier = None;
        loop {
            let application =
                self.connector.seek(&locator).await.map_err(|error| match &earlier {
                    Some(earlier) => {
                        error.within(format_args!("one try failed ({earlier}), and then"))
                    }
                    None => error,
                })?;
            match self.apply(Application(application)).await? {
                Outcome::Joined(rank) => return Ok(rank),
                Outcome::TryAgain(error) if self.deadline <= Instant::now() => return Err(error),
                Outcome::TryAgain(error) => {
                    self.settings.log.info(format_args!("a newcomer tries again: {error}"));
                    earlier = Some(error);
                }
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn apply(&self, mut application: Application) -> Result<Outcome<T>> {
        let given_up =
            || Outcome::TryAgain(failure("the group stopped growing, or its rank 0 was lost"));
        let Ok(invitation) = timeout_at(self.deadline, application.invitation()).await else {
            return Err(failure("the group still waited for other newcomers at the timeout"));
        };
        let Ok(invitation) = invitation else { return Ok(given_up()) };
        let (position, plan): (Position, Vec<u8>) =
            wire::decode(&invitation).ok_or_else(malformed)?;
        let (plan, mut settings, key) =
            (Plan::decode(&plan)?, self.settings.clone(), application.key());
        if !plan.order.newcomers.contains(&position.rank) {
            return Err(malformed());
        }
        let name = plan.impose(&mut settings)?;
        let mut origin = Origin::of_process(settings, self.launch.clone(), 0, key);
        origin.launch_rank = position.launch_rank;

        let start = async {
            let started = plan.start_with(key, origin, (position.rank, name)).await?;
            let complete = self.complete;
            BlockingCall::start(move || complete(started)).await
        };
        let ended = {
            let (mut start, mut is_confirmed) =
                (Box::pin(start), Box::pin(application.is_confirmed()));
            tokio::select! {
                biased;
                started = &mut start => match started {
                    Ok(rank) => Ok(is_confirmed.await.then_some(rank)),
                    Err(error) => Err(error),
                },
                // The members may be ready before this rank is.
                is_confirmed = &mut is_confirmed => match is_confirmed {
                    true => start.await.map(Some),
                    false => Ok(None),
                },
            }
        };
        let error = match ended {
            Ok(rank) => return Ok(rank.map_or_else(given_up, Outcome::Joined)),
            Err(error) => error,
        };
        application.withdraw(&error);
        let is_own = error.blamed().is_empty() || error.blamed().contains(&position.rank);
        match error.kind() {
            ErrorKind::Unavailable | ErrorKind::InvalidArgument if is_own => Err(error),
            _ => Ok(Outcome::TryAgain(error)),
        }
    }
}

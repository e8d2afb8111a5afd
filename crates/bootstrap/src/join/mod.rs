//! The entry points, which take a rank through every step of start-up.
//!
//! This file starts ranks that are threads of one process. `processes` starts one of several
//! processes, by whichever rendezvous method its job has.

mod processes;
#[cfg(test)]
pub(crate) mod tests;

use allfold_transport_core::{Error, Peer, Result};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::Instrument;

use crate::launcher::Launch;
use crate::launcher::job::Job;
use crate::launcher::notify::notify_launcher;
use crate::options::Settings;
use crate::rendezvous::LocalRendezvous;
use crate::select::Joined;
use crate::select::backends::System;
use crate::select::peer_info::PeerInfo;
use crate::select::selector::select_transport;
use crate::support::blocking::{ask, on_own_thread};
use crate::support::cancellation::Cancellation;
use crate::support::error::{failure, invalid};

/// Every pair of local ranks holds descriptors, so far fewer than this fit in most processes.
const MAX_THREADS: usize = 1024;

/// Joins the job that `settings` name, and blocks until all of its ranks have, or it is cancelled.
/// Also gives what a launcher has said.
pub fn join(settings: &Settings, cancellation: Cancellation) -> Result<(Joined, Option<Launch>)> {
    let deadline = Instant::now() + settings.timeout;
    let (given, environment) = (settings.given.clone(), settings.environment.clone());
    let find = move || {
        let launch = Job::launch(&given, &environment)?;
        Ok((Job::find(&given, &environment, launch.as_ref())?, launch))
    };
    cancellation.run(async {
        let (job, launch) = ask("the launcher", settings.timeout, find).await?;
        let Some(job) = job else {
            let mut alone = join_as_tasks(vec![PeerInfo::probe(settings)], settings).await?;
            return Ok((alone.remove(0), launch));
        };
        let (name, rank, size) = (&settings.name, job.rank, job.size);
        let span = tracing::info_span!(target: "allfold", "start_up", group = name, rank, size);
        let joined = processes::join(&job, settings, deadline).instrument(span).await;
        let joined = joined.inspect(|_| notify_launcher(&settings.environment));
        let place = format_args!("rank {rank}: start-up of group {name:?} failed");
        Ok((joined.map_err(|error| error.within(place))?, launch))
    })
}

/// Starts a job of `ranks` ranks within this process, and returns them in order.
pub fn threads(ranks: usize, settings: &Settings) -> Result<Vec<Joined>> {
    if !(1..=MAX_THREADS).contains(&ranks) {
        return Err(invalid(format!("one process can hold 1 to {MAX_THREADS} ranks, not {ranks}")));
    }
    on_own_thread(join_as_tasks(vec![PeerInfo::probe(settings); ranks], settings))
}

/// Starts a rank for each of `infos`.
async fn join_as_tasks(infos: Vec<PeerInfo>, settings: &Settings) -> Result<Vec<Joined>> {
    let deadline = Instant::now() + settings.timeout;
    let mut tasks = JoinSet::new();
    for (rank, mut rendezvous) in LocalRendezvous::for_ranks(infos.len()).enumerate() {
        let (info, settings) = (infos[rank].clone(), settings.clone());
        tasks.spawn(async move {
            let peers = info.exchange(&mut rendezvous, rank, deadline).await?;
            let backends = System { me: Peer(rank as u32), settings: &settings };
            select_transport(&mut rendezvous, &backends, rank, &settings, peers).await
        });
    }
    let (mut ranks, name) = (Vec::new(), &settings.name);
    let within = |error: Error| error.within(format_args!("start-up of group {name:?} failed"));
    while let Some(outcome) = tasks.join_next().await {
        let joined = outcome.unwrap_or_else(|error| Err(failure(error.to_string())));
        ranks.push(joined.map_err(within)?);
    }
    ranks.sort_by_key(|joined| joined.rank);
    Ok(ranks)
}

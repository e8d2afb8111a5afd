//! Brings a rank to the meeting that rank 0 serves, by whatever way the job has, and wires it.

use std::future::pending;
use std::time::{Duration, Instant};

use allfold_transport_core::Result;

use super::job::{Place, Served};
use super::launcher::{pmi, pmix};
use super::meeting::{Guide, TcpMeeting, Visitor};
use super::notice::{Board, Notice};
use super::store::{FileStore, TorchStore};
use super::wiring::{Machine, wire};
use super::{Joined, failure};
use crate::options::Settings;
use crate::store::Store;

const TIDYING_PATIENCE: Duration = Duration::from_secs(5);

pub(super) async fn join(job: &Served, settings: &Settings, deadline: Instant) -> Result<Joined> {
    let visitor = Visitor::new(job.rank, job.size, settings, deadline);
    let way = Way { job, visitor, settings, deadline };
    match &job.place {
        Place::Address(address) if job.rank == 0 => {
            way.attend(way.visitor.host_at(address).await?).await
        }
        Place::Address(address) => way.follow(Guide::Address(address)).await,
        Place::Store(store) => way.by_store(&*store.0, "").await,
        Place::Folder(folder, prefix) => way.by_store(&FileStore::new(folder), prefix).await,
        Place::Torchrun(address, prefix) => {
            way.by_store(&TorchStore::new(address.clone()), prefix).await
        }
        Place::Pmi(channel) => way.by_launcher(|own| pmi::broadcast(channel, own, deadline)).await,
        Place::Pmix => way.by_launcher(|own| pmix::broadcast(own, deadline)).await,
    }
}

struct Way<'a> {
    job: &'a Served,
    visitor: Visitor<'a>,
    settings: &'a Settings,
    deadline: Instant,
}

impl Way<'_> {
    async fn by_store(&self, store: &dyn Store, prefix: &str) -> Result<Joined> {
        let board = Board::new(store, &format!("{prefix}{}", self.settings.name));
        if self.job.rank != 0 {
            return self.follow(Guide::Board(&board)).await;
        }
        let (listener, notice) = Notice::listen(self.job.is_local, self.settings)?;
        let (meeting, give_way) = self.visitor.host(listener, notice.venue()).await?;
        board.post(&notice, self.deadline).await?;
        let watch = async {
            board.defend(&notice, self.deadline).await;
            let _has_all_its_ranks = give_way.send(());
            pending().await
        };
        let joined = tokio::select! {
            joined = self.attend(meeting) => joined,
            never = watch => never,
        };
        if let Err(error) = board.take_down(&notice, Instant::now() + TIDYING_PATIENCE).await {
            self.settings.log.warn(format_args!("cannot remove {:?}: {error}", board.key));
        }
        joined
    }

    /// `broadcast` may block this thread: no rank comes to the meeting before it has ended.
    async fn by_launcher(
        &self,
        broadcast: impl FnOnce(Option<&[u8]>) -> Result<Vec<u8>>,
    ) -> Result<Joined> {
        if self.job.rank != 0 {
            let notice = Notice::decode(&broadcast(None)?);
            let notice = notice.ok_or_else(|| failure("the launcher garbled rank 0's address"))?;
            return self.follow(Guide::Notice(&notice)).await;
        }
        let (listener, notice) = Notice::listen(self.job.is_local, self.settings)?;
        broadcast(Some(&notice.encode()))?;
        self.attend(self.visitor.host(listener, notice.venue()).await?.0).await
    }

    async fn follow(&self, guide: Guide<'_>) -> Result<Joined> {
        self.attend(self.visitor.seek(&guide).await?).await
    }

    async fn attend(&self, mut meeting: TcpMeeting) -> Result<Joined> {
        let rank = self.job.rank as usize;
        let joined = wire(&mut meeting, rank, Machine::probe(), self.settings, self.deadline).await;
        meeting.close().await;
        joined
    }
}

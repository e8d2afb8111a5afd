//! How a rank came into its job, which is what it needs to grow that job.

use allfold_collectives::GroupSpec;
use allfold_transport_core::{JobKey, Result};

use crate::launcher::Launch;
use crate::options::{Options, Settings};

#[derive(Clone)]
pub struct Origin {
    /// Their name is the one that newcomers know the job by.
    pub settings: Settings,
    /// As in a [`Position`](super::Position).
    pub launch_rank: Option<u32>,
    pub(super) launch: Option<Launch>,
    /// What all the job's ranks know, and others do not.
    pub(super) key: JobKey,
    /// Whether the launcher's variables and the job's options say where its ranks meet.
    pub(super) has_met: bool,
    /// Whether the user has named the place to meet for this very growth.
    pub(super) is_place_new: bool,
}

impl Origin {
    /// That of a process which has joined as `rank`, in the job with this `key`.
    pub fn of_process(
        settings: Settings,
        launch: Option<Launch>,
        rank: usize,
        key: JobKey,
    ) -> Self {
        Self {
            settings,
            launch_rank: Some(rank as u32),
            launch,
            key,
            has_met: true,
            is_place_new: false,
        }
    }

    /// That of a thread, or of a rank on the user's own transport. Such a job has met nowhere, and
    /// its links are as private as the user has made them.
    pub fn without_rendezvous(mut settings: Settings, rank: usize) -> Self {
        settings.given.rank_and_size = Some((0, 1));
        Self { has_met: false, ..Self::of_process(settings, None, rank, JobKey([0; 32])) }
    }

    /// This origin with the settings of the job that `group` grows into.
    pub fn for_growth(&self, group: &GroupSpec, options: &Options) -> Result<Self> {
        let settings = options.resolve_over(&self.settings, group)?;
        let is_place_new = options.has_place_to_meet();
        Ok(Self { settings, has_met: self.has_met || is_place_new, is_place_new, ..self.clone() })
    }
}

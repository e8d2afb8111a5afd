//! Making groups from a group. They share the job's links and its progress thread.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use allfold_bootstrap::Options;
use allfold_collectives::{GroupSpec, KeyNamespace};
use allfold_engine::{AttachedGpus, Driver, GroupId, SharedOptions};
use allfold_transport_core::{Error, Result};
use bytemuck::{Pod, Zeroable};

use crate::communicator::Communicator;
use crate::communicator::origin::JobOrigin;
use crate::pending::{Failed, Pending};

/// A longer name is inherited as it is, so that names do not grow with each generation.
const LONGEST_PATH_BYTES: usize = 64;

impl Communicator {
    /// Splits the group into one for each `colour`. Every rank must call it, like a collective.
    ///
    /// The ranks of a new group are numbered in the order of their `key`, and then of their rank
    /// here. They must choose the same options, but for the name and the timeout. A rank with no
    /// colour gets no group.
    ///
    /// ```
    /// use allfold::{Communicator, Options};
    ///
    /// let world = Communicator::from_env()?;
    /// let row = world.split(Some(world.rank() as u64 / 4), 0, &Options::default().name("row"))?;
    /// assert_eq!(row.unwrap().rank(), world.rank() % 4);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn split(&self, colour: Option<u64>, key: i64, options: &Options) -> Result<Option<Self>> {
        let (split, mut infos) = self.begin_split(colour, key, options)?;
        self.all_gather(&mut infos)?;
        split.finish(&infos)
    }

    /// Starts a [`split`](Self::split).
    pub fn split_async(&self, colour: Option<u64>, key: i64, options: &Options) -> Splitting {
        let begun = self.begin_split(colour, key, options);
        Splitting(begun.map(|(split, infos)| (split, self.all_gather_async(infos))))
    }

    /// A group of `ranks`, numbered in the order given. Nothing is sent, and nobody is waited for.
    ///
    /// Only those ranks call it, each with the same list. Calls with equal lists pair up in the
    /// order in which each rank makes them. If their options differ in more than the name and the
    /// timeout, the group fails with a mismatch that names the option.
    pub fn subset(&self, ranks: &[usize], options: &Options) -> Result<Self> {
        let namespace = self.spec.namespace_of(ranks.iter().copied());
        let made = self.spec.subgroup(ranks).and_then(|spec| self.add(spec, namespace, options));
        made.map_err(|error| refusal(error, &self.spec, "subset"))
    }

    /// The [`subset`](Self::subset) of all ranks: a group whose calls and messages never meet this
    /// one's. Give one to each thread or library that makes calls in an order of its own.
    pub fn duplicate(&self, options: &Options) -> Result<Self> {
        let made = self.add(self.spec.clone(), self.spec.namespace_of(0..self.size()), options);
        made.map_err(|error| refusal(error, &self.spec, "duplicate"))
    }

    fn add(&self, spec: GroupSpec, namespace: KeyNamespace, options: &Options) -> Result<Self> {
        self.driver.check_process()?;
        let mut spec = self.customize(spec, options)?;
        // A call that is refused takes no number.
        spec.check()?;
        spec.set_key(namespace, self.subgroup_counter.next_of(namespace));
        self.inherited_state().open(spec)
    }

    pub(crate) fn inherited_state(&self) -> InheritedState {
        let (driver, gpus) = (self.driver.clone(), self.gpu.gpus.clone());
        InheritedState { driver, backend: self.backend, gpus, origin: self.growth.job.clone() }
    }

    fn customize(&self, mut spec: GroupSpec, options: &Options) -> Result<GroupSpec> {
        let number = self.subgroup_counter.all.fetch_add(1, Ordering::Relaxed) + 1;
        if spec.name.len() < LONGEST_PATH_BYTES {
            spec.name = format!("{}/{number}", spec.name);
        }
        spec.timeout = self.timeout();
        options.apply_to(&mut spec, self.backend)?;
        Ok(spec)
    }

    /// Returns the buffer for the all-gather too, with this rank's `SplitInfo` in its place.
    fn begin_split(
        &self,
        colour: Option<u64>,
        key: i64,
        options: &Options,
    ) -> Result<(Split, Vec<u64>)> {
        let customized = self.customize(self.spec.clone(), options);
        let template = customized.map_err(|error| refusal(error, &self.spec, "split"))?;
        let split = self.subgroup_counter.splits.fetch_add(1, Ordering::Relaxed);
        let info = SplitInfo {
            colour: colour.unwrap_or(0),
            key,
            number: split << 1 | u64::from(colour.is_some()),
            options: SharedOptions::of(&template).0,
        };
        let mut infos = vec![SplitInfo::zeroed(); self.size()];
        infos[self.rank()] = info;
        let (inherited, parent) = (self.inherited_state(), self.spec.clone());
        Ok((Split { inherited, parent, template }, bytemuck::cast_slice(&infos).to_vec()))
    }
}

/// What a group passes on to those that are made from it.
pub(crate) struct InheritedState {
    driver: Arc<Driver>,
    backend: &'static str,
    gpus: OnceLock<Arc<AttachedGpus>>,
    origin: JobOrigin,
}

impl InheritedState {
    pub fn open(&self, spec: GroupSpec) -> Result<Communicator> {
        Ok(self.adopt(self.driver.open(spec.clone())?, spec))
    }

    /// The handle on a `group` that the driver has opened.
    pub fn adopt(&self, group: GroupId, spec: GroupSpec) -> Communicator {
        let mut child =
            Communicator::new(self.driver.clone(), group, spec, self.backend, self.origin.clone());
        child.gpu.gpus = self.gpus.clone();
        child
    }
}

pub(crate) fn refusal(error: Error, parent: &GroupSpec, call: &str) -> Error {
    parent.failed(error, call, None, "of group")
}

/// What each rank tells the others in a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SplitInfo {
    colour: u64,
    key: i64,
    /// Which of the parent's splits this is. Threads that split at once may number them in another
    /// order on each rank, so rank 0's count holds for all. Below that, one bit says
    /// whether it has a colour.
    number: u64,
    options: u64,
}

impl SplitInfo {
    fn colour(&self) -> Option<u64> {
        (self.number & 1 == 1).then_some(self.colour)
    }
}

/// A split that waits for the other ranks' `SplitInfo`s.
struct Split {
    inherited: InheritedState,
    parent: GroupSpec,
    /// The parent's ranks, with the new group's options.
    template: GroupSpec,
}

impl Split {
    fn finish(&self, words: &[u64]) -> Result<Option<Communicator>> {
        let infos: &[SplitInfo] = bytemuck::cast_slice(words);
        let joined = infos[self.parent.rank].colour().map(|colour| self.join(colour, infos));
        joined.transpose().map_err(|error| refusal(error, &self.parent, "split"))
    }

    fn join(&self, colour: u64, infos: &[SplitInfo]) -> Result<Communicator> {
        let members = || infos.iter().enumerate().filter(|(_, b)| b.colour() == Some(colour));
        SharedOptions::require_same(members().map(|(rank, it)| (rank, SharedOptions(it.options))))?;

        let mut ranks: Vec<_> = members().map(|(rank, _)| rank).collect();
        ranks.sort_by_key(|&rank| infos[rank].key);
        let mut spec = self.template.subgroup(&ranks)?;
        spec.set_key(self.parent.namespace_of_splits(colour), infos[0].number >> 1);
        self.inherited.open(spec)
    }
}

/// A split in flight. Await it, or [`wait`](Self::wait), to get this rank's new group.
///
/// If this is dropped the split still ends on the other ranks, but this one never joins its group.
#[must_use = "the other ranks will wait for this one in the new group"]
pub struct Splitting(Result<(Split, Pending<Vec<u64>>)>);

impl Splitting {
    /// Whether the split has ended, so that awaiting it would not wait.
    pub fn is_finished(&self) -> bool {
        self.0.as_ref().map_or(true, |(_, infos)| infos.is_finished())
    }

    /// Blocks until the split ends. It panics where [`Pending::wait`] does.
    pub fn wait(self) -> Result<Option<Communicator>> {
        let (split, infos) = self.0?;
        split.finish(&infos.wait()?)
    }
}

impl Future for Splitting {
    type Output = Result<Option<Communicator>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (split, infos) = self.0.as_mut().map_err(|error| error.clone())?;
        let finish = |infos: Result<Vec<u64>, Failed<_>>| split.finish(&infos?);
        Pin::new(infos).poll(context).map(finish)
    }
}

impl fmt::Debug for Splitting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Splitting").field("finished", &self.is_finished()).finish()
    }
}
